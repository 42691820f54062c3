"""When ranges move, and what a state_dict holds."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.kernels.rows import pair_sums
from qatkit.plan import Plan
from tests.support import ConvNet, assert_same_state, calibrated, images, scales, snapshot, snr

INPUT = ":linear#0.input"


def linear(**activation):
    return qatkit.prepare(nn.Linear(2, 2), torch.zeros(1, 2), Recipe(activation=Format(**activation)))


def top(model):
    return pytest.approx(qatkit.quantizers(model)[INPUT].scale.item() * 255, rel=1e-5)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def test_eval_before_any_data_is_an_error_and_one_training_forward_is_enough():
    model = linear()
    with pytest.raises(QuantizationError, match=r"no range yet; call qatkit\.calibrate"):
        model.eval()(torch.ones(1, 2))
    model.train()(torch.tensor([[0.0, 3.0]]))
    model.eval()(torch.ones(1, 2) * 100)
    assert top(model) == 3


@pytest.mark.parametrize(("rule", "expected"), [("moving_minmax", [4, 6, 4]), ("minmax", [4, 8, 8])])
def test_ranges_move_once_per_step_after_backward(rule, expected):
    model = linear(range=rule, decay=0.5)
    for peak, before, after in zip([4.0, 8.0, 2.0], [4, *expected], expected, strict=False):
        loss = model(torch.tensor([[0.0, peak]])).sum() + model(torch.tensor([[0.0, 1.0]])).sum()
        assert top(model) == before
        loss.backward()
        assert top(model) == after


def test_a_kept_graph_does_not_hold_the_ranges_still():
    model = linear(range="minmax")
    kept = model(torch.ones(1, 2))
    train(model, [torch.full((1, 2), 5.0), torch.ones(1, 2)])
    assert top(model) == 5
    assert kept.requires_grad


def test_training_forwards_without_gradients_move_ranges_and_frozen_ones_stay():
    model = linear(range="minmax")
    with torch.no_grad():
        for peak in (1.0, 7.0):
            model(torch.full((1, 2), peak))
        qatkit.quantizers(model)[INPUT].frozen = True
        model(torch.full((1, 2), 9.0))
    assert top(model) == 7


def test_weight_scales_follow_a_write_through_data():
    model, x = calibrated(nn.Linear(8, 8, bias=False), torch.randn(4, 8)).eval(), torch.randn(4, 8)
    before = model(x)
    model.weight.data.mul_(64)
    assert torch.equal(model(x), before * 64)
    assert_close(
        qatkit.quantizers(model)["weight"].scale,
        torch.cat([model.weight, pair_sums(model.weight)], 1).abs().amax(1) / 127,
    )


def test_training_lowers_the_loss_through_every_parameter():
    model, x = qatkit.prepare(ConvNet(), images(), Recipe(activation=Format(range="learned"))), images(16)
    first = model(x).square().mean()
    first.backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())
    train(model, [x] * 30)
    assert model(x).square().mean() < first / 2


def test_state_has_fixed_keys_and_shapes_and_resumes_bit_for_bit():
    model, batches = qatkit.prepare(ConvNet(), images()), [images() for _ in range(4)]
    layout = {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    train(model, batches[:2])
    assert {key: (value.shape, value.dtype) for key, value in model.state_dict().items()} == layout
    resumed = qatkit.prepare(ConvNet(), images(1))
    resumed.load_state_dict(snapshot(model))
    for each in (model, resumed):
        train(each, batches[2:])
    assert_same_state(resumed, model.state_dict())


def edit_plan(state, edit):
    plan = json.loads(bytes(state["qatkit.plan"].tolist()))
    edit(plan)
    return state | {"qatkit.plan": torch.tensor(list(json.dumps(plan).encode()), dtype=torch.uint8)}


def test_a_version_1_state_dict_still_gives_its_results():
    """The file is kept for good: never write it again."""
    state = load_file(Path(__file__).with_name("state-v1.safetensors"))
    x, expected = state.pop("test.input"), state.pop("test.output")
    model = qatkit.prepare(ConvNet(), x, rules=[qatkit.Rule("blocks.1", activation=Format(range="learned"))]).eval()
    model.load_state_dict(state)
    assert snr(expected, model(x)) > 60


def test_a_checkpoint_brings_its_own_placement():
    x = images()
    older = calibrated(ConvNet(), x, skip=["blocks.0"]).eval()
    state = edit_plan(older.state_dict(), lambda plan: plan["request"].update(skip=[]))
    model = qatkit.prepare(ConvNet(), x).eval()
    model.load_state_dict(state)
    assert torch.equal(model(x), older(x))


def test_a_newer_or_differently_prepared_checkpoint_is_refused_before_anything_loads():
    model, state = calibrated(ConvNet(), images()), calibrated(ConvNet(), images(), skip=["head"]).state_dict()
    before = snapshot(model)
    with pytest.raises(QuantizationError, match="prepared with skip="):
        model.load_state_dict(state)
    with pytest.raises(QuantizationError, match="format version 99"):
        model.load_state_dict(edit_plan(state, lambda plan: plan.update(version=99)))
    assert_same_state(model, before)


def test_a_float_checkpoint_loads_and_then_needs_calibrating():
    model, other, x = calibrated(ConvNet(), images()).eval(), ConvNet().eval(), images()
    model.load_state_dict(other.state_dict())
    with pytest.raises(QuantizationError, match="no range yet"):
        model(x)
    qatkit.calibrate(model, [x])
    assert snr(other(x), model(x)) > 25


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_share_no_state(clone):
    model, x = calibrated(ConvNet(), images()), images()
    train(model, [x])
    other, before = clone(model), snapshot(model)
    assert torch.equal(other.eval()(x), model.eval()(x))
    train(other.train(), [x * 10])
    assert_same_state(model, before)
    assert scales(other)["stem.0:conv#0.input"] > scales(model)["stem.0:conv#0.input"]


def test_scales_stay_float32_in_a_half_precision_model():
    model, x = calibrated(ConvNet(), images()).eval(), images()
    expected = model(x)
    model.to(torch.bfloat16)
    assert {scale.dtype for scale in scales(model).values()} == {torch.float32}
    assert snr(expected, model(x.bfloat16())) > 20


def test_a_copy_made_while_disabled_is_quantized():
    model, x = calibrated(ConvNet(), images()).eval(), images()
    with qatkit.disabled(model):
        other = copy.deepcopy(model)
    assert torch.equal(other(x), model(x))


def test_ranges_catch_up_with_training_even_without_a_backward():
    with torch.inference_mode():
        model = linear()
    qatkit.calibrate(model, [torch.ones(1, 2)])
    for _ in range(40):
        held = model(torch.full((1, 2), 2.0))
    assert held.requires_grad and qatkit.quantizers(model)[INPUT].scale * 255 > 1.8


@pytest.mark.parametrize("early", [False, True])
def test_an_optimizer_made_before_prepare_is_noticed(early, recwarn):
    model, x = torch.nn.Linear(8, 4), torch.randn(4, 8)
    floats = list(model.parameters())
    qatkit.prepare(model, x, Recipe(weight=Format(bits=4, range="learned")))
    optimizer = torch.optim.SGD(floats if early else model.parameters(), 0.01)
    for step in range(20):
        model(x).square().mean().backward()
        if step % 6 == 5:
            optimizer.step()
            optimizer.zero_grad()
    assert sum("no optimizer moves them" in str(warning.message) for warning in recwarn) == early


def switches(model):
    return [(quantizer.enabled, quantizer.frozen) for quantizer in qatkit.quantizers(model).values()]


def test_switches_are_in_every_kind_of_stored_state(tmp_path):
    model, restored = (qatkit.prepare(ConvNet(), images()) for _ in range(2))
    qatkit.calibrate(model, [images()])
    first, second, *_ = qatkit.quantizers(model).values()
    first.enabled, second.frozen = False, True
    list(qatkit.quantizers(restored).values())[-1].enabled = False
    restored.load_state_dict(model.state_dict())
    qatkit.save(model, tmp_path / "model.safetensors")
    for other in (restored, copy.deepcopy(model), qatkit.load(ConvNet(), tmp_path / "model.safetensors")):
        assert switches(other) == switches(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_tuned_and_switched_model_loads_into_a_fresh_one(tmp_path):
    from torch.distributed import checkpoint

    model, restored = (qatkit.prepare(ConvNet(), images()) for _ in range(2))
    qatkit.refine(model, [images()])
    next(iter(qatkit.quantizers(model).values())).frozen = True
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(state := restored.state_dict(), checkpoint_id=tmp_path)
    restored.load_state_dict(state)
    assert switches(restored) == switches(model)
    assert_same_state(restored, model.state_dict())


def test_the_default_recipe_takes_the_checkpoint_of_an_earlier_default():
    default, then = Plan({"recipe": "w8a8", "by_default": True}), Plan({"recipe": "int8"})
    default.check_same_request(then)
    default.check_same_request(Plan({"recipe": "w4", "by_default": True}))
    converted = Plan({"recipe": {"converted": "w8a8"}, "by_default": True})
    for ours, theirs in ((default, Plan({"recipe": "w4"})), (default, converted), (then, default)):
        with pytest.raises(qatkit.QuantizationError, match="recipe"):
            ours.check_same_request(theirs)
