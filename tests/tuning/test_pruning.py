import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import qatkit
from qatkit.run.engine import engine_of
from qatkit.tuning.pruning import find_pruned
from qatkit.tuning.refinement import METHODS
from qatkit.tuning.rounding import adaround
from tests.support import ConvNet, calibrated, images, snr
from tests.tuning.test_refinement import correlated


def two_of_four(layer):
    ranks = layer.weight.abs().view(-1, 4).argsort(1).argsort(1)
    prune.custom_from_mask(layer, "weight", (ranks >= 2).view_as(layer.weight))


def channels(layer):
    prune.ln_structured(layer, "weight", 0.25, 2, 0)
    prune.custom_from_mask(layer, "bias", layer.weight_mask[:, 0])


PATTERNS = {
    "unstructured": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "2:4": two_of_four,
    "channels": channels,
    "one input": lambda layer: prune.ln_structured(layer, "weight", 1, 2, 1),
}


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


def trained(model, batches):
    """Fine-tune, and keep the last state whatever it scores."""
    return qatkit.finetune(model, batches, steps=6, evaluate=lambda _: 0)


@pytest.mark.parametrize(("removed", "recipe"), [(False, "w4a8"), (True, "w4"), (True, "w4a8")])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow
def test_pruned_zeros_outlast_refine_and_finetune(pattern, removed, recipe, monkeypatch):
    monkeypatch.setattr(adaround, "ITERATIONS", 10)
    model, x = mlp(), correlated()
    layer = model[2]
    PATTERNS[pattern](layer)
    for name in ("weight", "bias"):
        if removed and hasattr(layer, f"{name}_mask"):
            prune.remove(layer, name)
    zeros, weight = [layer.weight == 0, layer.bias == 0], layer.weight.detach().clone()
    calibrated(model, x, recipe)
    for call in (*(lambda m, b, one=one: qatkit.refine(m, b, methods=one) for one in METHODS), trained):
        call(model, [x])
        model(x)
        assert torch.equal(layer.weight == 0, zeros[0]) and torch.equal(layer.bias == 0, zeros[1])
    assert not torch.equal(layer.weight, weight)


@pytest.mark.parametrize("removed", [False, True])
def test_rounding_still_helps_a_pruned_layer(removed):
    model, x = nn.Linear(32, 16), correlated()
    two_of_four(model)
    expected = (prune.remove(model, "weight") if removed else model)(x)
    before = snr(expected, calibrated(model, x, "w4")(x))
    qatkit.refine(model, [x], methods="gptq")
    assert snr(expected, model(x)) > before + 2


def test_a_channel_that_its_norm_switched_off_stays_off():
    model = ConvNet()
    norm = model.blocks[0].bn1
    norm.weight.data[:2], norm.bias.data[:] = 0, 0
    trained(calibrated(model, images(), "w4a8"), [images(16)])
    assert not norm.weight[:2].any() and not norm.bias[:2].any() and norm.bias[2:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_what_refine_rounds_to_zero_is_not_pruned(dtype):
    model, x = nn.Linear(32, 16).to(dtype), correlated().to(dtype)
    qatkit.refine(calibrated(model, x, "w4"), [x])
    (quantizer,) = qatkit.quantizers(model).values()
    at_zero = quantizer(model.weight) == 0
    assert at_zero.sum() > 20 and model.weight[at_zero].abs().max() < 1e-7
    assert not find_pruned(engine_of(model))


@pytest.mark.parametrize("initialize", [nn.init.zeros_, nn.init.eye_])
def test_a_layer_that_starts_as_zeros_or_an_identity_learns(initialize):
    model, x = mlp(), correlated()
    initialize(model[2].weight)
    nn.init.zeros_(model[2].bias)
    qatkit.finetune(calibrated(model, x, "w4"), [x], steps=6, teacher=mlp(), evaluate=lambda _: 0)
    assert (model[2].weight.abs() > 1e-6).float().mean() > 0.9 and model[2].bias.all()


def rounded(weight, bits, block):
    """Round as another tool would, with a scale for each ``block`` of weights."""
    blocks = weight.detach().reshape(-1, block)
    step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((blocks / step).round() * step).view_as(weight)


def is_pruned(weight):
    model = nn.Linear(*weight.shape[::-1]).to(weight.dtype)
    model.weight.data = weight
    return model.weight in find_pruned(engine_of(qatkit.prepare(model, weight[:1], "w4")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [32, 128, 128 * 64])
def test_zeros_of_an_earlier_rounding_are_told_from_pruned_ones(block, dtype):
    weight = torch.distributions.StudentT(6.0).sample((64, 128))
    sparse = weight * (weight.abs().view(-1, 4).argsort(1).argsort(1) >= 2).view_as(weight)
    assert not any(is_pruned(rounded(weight, bits, block).to(dtype)) for bits in (2, 3, 4, 8))
    pruned = [weight * (weight.abs() > least) for least in (0.05, 0.7, 2.5)] + [weight * (torch.rand(64, 128) > 0.3)]
    pruned += [rounded(sparse, 4, block), rounded(pruned[1], 8, block)]
    assert all(is_pruned(each.to(dtype)) for each in pruned)


def test_new_inputs_and_outputs_learn_from_a_teacher_and_pruned_ones_do_not():
    teacher, x = mlp(), torch.randn(64, 32)
    model = copy.deepcopy(teacher)
    model[0].weight.data[:, -2:], model[4].weight.data[-1], model[4].bias.data[-1] = 0, 0, 0
    prune.remove(prune.ln_structured(model[2], "weight", 1, 2, 1), "weight")
    zeros = model[2].weight == 0
    qatkit.finetune(calibrated(model, x), [x], steps=6, teacher=teacher, evaluate=lambda _: 0)
    assert all(new.abs().max() > 1e-6 for new in (model[0].weight[:, -1], model[4].weight[-1], model[4].bias[-1]))
    assert torch.equal(model[2].weight == 0, zeros)
