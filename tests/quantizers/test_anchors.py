"""Training keeps the ranges that were chosen, and still follows activations that change."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import Format, Recipe
from qatkit.formats.ranges import RANGE_RULES
from tests.support import scales, snr

MOVING = [name for name, rule in RANGE_RULES.items() if rule.update]


def heavy(*shape):
    return torch.distributions.StudentT(5.0).sample((*shape, 32))


def mlp():
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 8, bias=False))


def calibrated(batches, **settings):
    model = qatkit.prepare(mlp(), batches[0], Recipe(activation=Format(**{"bits": 4, "window": 8} | settings)))
    qatkit.calibrate(model, list(batches))
    return model


def train(model, batches):
    for x in batches:
        model.train()(x).square().mean().backward()


@torch.no_grad()
def quality(model, x):
    with qatkit.disabled(model.eval()):
        exact = model(x)
    return snr(exact, model(x))


@pytest.mark.parametrize("rule", MOVING)
@pytest.mark.parametrize("rows", [4, 256])
def test_steps_that_change_no_weight_keep_the_calibrated_ranges(rule, rows):
    batches = heavy(8, 256)
    model = calibrated(batches, range=rule)
    before, resumed = scales(model), calibrated(batches * 3, range=rule)
    resumed.load_state_dict(model.state_dict())
    train(resumed, batches.flatten(0, 1).split(rows)[:24])
    assert_close(scales(resumed), before, rtol=0.05, atol=0)


@pytest.mark.parametrize("way", ["no_grad", "compiled"])
@pytest.mark.slow
def test_the_plain_and_the_compiled_path_keep_them_too(way):
    batches = heavy(8, 64)
    model = calibrated(batches)
    before, run = scales(model), torch.compile(model, backend="eager") if way == "compiled" else model
    with torch.set_grad_enabled(way == "compiled"):
        for x in batches:
            y = run.train()(x)
            if y.requires_grad:
                y.sum().backward()
    assert model.state_dict()["0.qatkit.steps"] == 8
    assert_close(scales(model), before, rtol=0.05, atol=0)


@pytest.mark.parametrize("calibrates", [True, False])
def test_they_keep_what_refine_has_clipped(calibrates):
    model, batches = mlp(), torch.randn(8, 64, 32)
    batches[..., 0] *= 100
    model[0].weight.data[:, 0] *= 1e-4
    qatkit.prepare(model, batches[0])
    qatkit.calibrate(model, list(batches)) if calibrates else train(model, batches)
    plain = quality(model, batches)
    qatkit.refine(model, list(batches), methods="clipping")
    before = quality(model, batches)
    train(model, [*batches] * 3)
    assert before > plain + 10 and quality(model, batches) > before - 0.5


@pytest.mark.parametrize("rule", MOVING)
def test_ranges_follow_activations_that_grow_and_stay_clipped(rule):
    batches = heavy(16, 128)
    model = calibrated(batches, range=rule, window=16, decay=0.8)
    before = quality(model, batches)
    train(model, [*batches * 10] * 2)
    assert quality(model, batches * 10) > before - 1


@pytest.mark.parametrize("change", [lambda x: x / 10, lambda x: -x, lambda x: x + 5], ids=["shrunk", "sign", "shift"])
def test_ranges_follow_other_changes(change):
    batches = torch.rand(8, 64, 32)
    model = calibrated(batches, bits=8, decay=0.8)
    train(model, [*change(batches)] * 4)
    qatkit.calibrate(fresh := copy.deepcopy(model), list(change(batches)))
    assert quality(model, change(batches)) > quality(fresh, change(batches)) - 2


def test_a_model_that_was_calibrated_at_random_trains_from_scratch():
    layers = [nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()]
    model = nn.Sequential(*copy.deepcopy(layers), *layers, nn.Linear(32, 4))
    batches = torch.randn(40, 64, 32) / 20  # Untrained batch norms pass this on in eval, and not in training.
    uncalibrated = copy.deepcopy(qatkit.prepare(model, batches[0]))
    qatkit.calibrate(model, list(batches))
    for each in (model, uncalibrated):
        train(each, batches)
    assert_close(scales(model), scales(uncalibrated), rtol=0.25, atol=0)
