import copy
import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.run.padding import real_positions
from qatkit.tuning.distillation import distillation_loss
from qatkit.tuning.training.trainer import Trainer
from tests.support import ConvNet, TextNet, assert_same_state, calibrated, images, snapshot, snr, text

TWO_BITS = Recipe(weight=Format(bits=2, range="learned"), activation=None)


def mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 4))


def rows(count=12):
    return list(torch.randn(count, 32, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_training_gains_beyond_the_corrections(dtype):
    model, batches, unseen = mlp().eval().to(dtype), [x.to(dtype) for x in rows(30)], torch.randn(256, 8).to(dtype)
    expected = model(unseen)
    refined = qatkit.prepare(copy.deepcopy(model), unseen, TWO_BITS)
    qatkit.refine(refined, batches)
    assert qatkit.finetune(qatkit.prepare(model, unseen, TWO_BITS), batches, steps=200) is model
    assert snr(expected, model(unseen)) > snr(expected, refined(unseen))


@pytest.mark.parametrize("recipe", ["int8", "w4a4", "w4", "fp8"])
@pytest.mark.slow
def test_an_uncalibrated_model_with_keyword_arguments_gets_closer_to_float(recipe):
    model, batches, unseen = TextNet().eval(), [text(16) for _ in range(10)], text(64)
    expected = model(**unseen)["logits"]
    plain = calibrated(copy.deepcopy(model), batches[1], recipe)
    qatkit.finetune(qatkit.prepare(model, unseen, recipe), batches, steps=12)
    assert snr(expected, model(**unseen)["logits"]) > snr(expected, plain(**unseen)["logits"])


def test_modes_gradients_frozen_parameters_and_the_random_state_stay():
    model, batches = ConvNet(), [(images(8), torch.zeros(8)) for _ in range(3)] + [(images(1), torch.zeros(1))]
    calibrated(model, batches[0][0], "w4a4").blocks.eval()
    model.head.weight.requires_grad_(False)
    model.head.bias.grad = gradient = torch.ones(5)
    frozen, random = model.head.weight.clone(), torch.get_rng_state()
    with torch.no_grad():
        qatkit.finetune(model, batches, steps=8)
    assert model.stem[1].training and not model.blocks[0].bn1.training
    assert model.head.bias.grad is gradient and model.stem[0].weight.grad is None
    assert torch.equal(model.head.weight, frozen) and torch.equal(torch.get_rng_state(), random)


def test_a_model_that_training_only_harms_comes_back_as_it_was():
    model, batches = mlp(), rows()
    before = snapshot(calibrated(model, batches[0]))
    scores = itertools.chain([1.0, 0.5, float("nan")], itertools.repeat(0.9))
    qatkit.finetune(model, batches, steps=8, evaluate=lambda _: next(scores))
    assert_same_state(model, before)


def test_the_best_state_is_kept_though_it_is_not_the_last():
    model, batches, states = mlp(), rows(), []

    def evaluate(model):
        states.append(snapshot(model))
        model.train()
        return -abs(len(states) - 4)

    qatkit.finetune(qatkit.prepare(model, batches[0], "w4a8"), batches, steps=8, evaluate=evaluate)
    assert all(torch.equal(tensor, states[3][name]) for name, tensor in model.named_parameters())
    assert not torch.equal(states[3]["0.bias"], states[-1]["0.bias"])


def test_the_users_teacher_and_loss_get_their_arguments():
    model, teacher, batches = mlp(), mlp(), [(x, (x[:, 0] > 0).long()) for x in rows()]
    (x, labels), kept = batches[0], snapshot(teacher)
    qatkit.prepare(model, x, TWO_BITS).eval()
    pupil = qatkit.finetune(copy.deepcopy(model), batches, steps=100, teacher=teacher, loss=nn.MSELoss())
    assert teacher.training
    assert_same_state(teacher, kept)
    assert snr(teacher.eval()(x), model(x)) < 0 < 6 < snr(teacher(x), pupil(x))
    qatkit.finetune(model, batches, steps=100, loss=lambda ours, _, batch: F.cross_entropy(ours, batch[1]))
    assert (model(x).argmax(1) == labels).float().mean() > 0.85


def test_without_steps_it_still_rounds_and_has_a_state_to_resume_from():
    exact, batches = mlp().eval(), rows()
    plain, first, second = (calibrated(copy.deepcopy(exact), batches[0], TWO_BITS) for _ in range(3))
    tuning = Trainer(first, batches, steps=0)
    tuning.run()
    Trainer(second, batches, steps=0).run(state=tuning.state())
    x = torch.randn(256, 8)
    assert snr(exact(x), first(x)) > snr(exact(x), plain(x)) + 1 and torch.equal(first(x), second(x))


def test_a_16_bit_model_resumes_to_the_same_result():
    exact, batches, kept = mlp().bfloat16(), [x.bfloat16() for x in rows(4)], {}
    models = [qatkit.prepare(copy.deepcopy(exact), batches[0], "w4a8") for _ in range(2)]
    whole, resumed = (Trainer(model, batches, steps=12, evaluate=lambda _: 0) for model in models)
    whole.run(between_steps=lambda: kept.update(copy.deepcopy(whole.state()) if whole.step == 6 else {}))
    resumed.run(state=kept)
    assert_same_state(models[1], snapshot(models[0]))


def test_an_endless_stream_and_a_batch_of_nans_do_no_harm():
    model, unseen = mlp().eval(), torch.randn(64, 8)
    expected, stream = model(unseen), (torch.randn(32, 8) / (index != 74) for index in itertools.count())
    qatkit.finetune(qatkit.prepare(model, unseen, "w4a8"), stream, steps=80)
    assert snr(expected, model(unseen)) > 20


def test_an_interrupt_keeps_the_best_state_and_an_error_the_first():
    batches = rows()
    model = calibrated(mlp(), batches[0], TWO_BITS)
    model(batches[0])
    before = snapshot(model)

    def failing(error):
        calls = itertools.count()

        def loss(ours, theirs):
            if next(calls) == 12:
                raise error
            return F.mse_loss(ours, theirs)

        return loss

    with pytest.raises(ZeroDivisionError):
        qatkit.finetune(model, batches, loss=failing(ZeroDivisionError))
    assert_same_state(model, before)
    with pytest.raises(KeyboardInterrupt):
        qatkit.finetune(model, batches, loss=failing(KeyboardInterrupt))
    assert not torch.equal(model[0].weight, before["0.weight"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be an integer"),
        ({"batches": []}, "there were none"),
        ({"loss": "mse"}, "loss must be callable"),
        ({"loss": lambda ours, theirs: ours - theirs}, "one element"),
        ({"loss": lambda ours, theirs: theirs.sum()}, "no gradient"),
        ({"teacher": nn.Linear(8, 3)}, "the teacher gives"),
        ({"teacher": nn.Linear(3, 3)}, "the teacher rejected batch 0"),
        ({"evaluate": lambda _: None}, "must return a number"),
    ],
)
def test_mistakes_are_named_and_change_nothing(options, message):
    model = qatkit.prepare(mlp(), torch.randn(2, 8), "w4a8")
    before = snapshot(model)
    with pytest.raises(QuantizationError, match=message):
        qatkit.finetune(model, **{"batches": rows(3), "steps": 2, **options})
    assert_same_state(model, before)


def test_the_loss_leaves_out_padding_masked_logits_and_the_models_own_loss():
    theirs, mask = torch.randn(2, 3, 5), torch.tensor([[1, 1, 0], [1, 1, 1]])
    theirs[..., 0] = -torch.inf
    ours = theirs.clone()
    ours[0, 2] = 9
    masks = real_positions([("attention_mask", mask)])
    assert distillation_loss({"loss": torch.ones(()), "logits": ours}, (theirs,), masks) < 1e-6
    ours[1, 2, 1] += 3
    distillation_loss({"logits": ours.requires_grad_()}, {"logits": theirs}, masks).backward()
    assert ours.grad.isfinite().all() and ours.grad[1, 2, 1] > 0


def test_dampening_keeps_weights_from_oscillating():
    def flips(dampening):
        torch.manual_seed(0)
        model, target = nn.Linear(64, 8, bias=False), nn.Linear(64, 8, bias=False).requires_grad_(False)
        recipe = dataclasses.replace(TWO_BITS, dampening=dampening)
        (quantizer,) = qatkit.quantizers(qatkit.prepare(model, torch.randn(1, 64), recipe)).values()
        optimizer, codes = torch.optim.Adam(model.parameters(), 2e-3), []
        for x in torch.randn(300, 32, 64):
            optimizer.zero_grad()
            (1000 * F.mse_loss(model(x), target(x))).backward()
            optimizer.step()
            codes.append((quantizer(model.weight).detach() / quantizer.scale[:, None]).round())
        return torch.stack(codes[200:]).diff(dim=0).count_nonzero()

    assert flips(1.0) < flips(0.0) / 2


@pytest.mark.parametrize(("size", "is_classifier"), [(0.1, False), (4, True), (1e3, False)])
def test_below_four_bits_a_classifiers_predictions_come_first(size, is_classifier):
    target = size * torch.randn(64, 10)
    shifted = target + size  # The same predictions.
    usual, first = (distillation_loss(shifted, target, [], predictions_first=flag) for flag in (False, True))
    assert (first < 0.1 * usual) if is_classifier else (first == usual)
