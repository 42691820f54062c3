"""Tuning and export inside the caller's inference mode or autocast."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import qatkit
from qatkit.tuning.refinement import METHODS
from qatkit.tuning.rounding import adaround
from tests import language_models
from tests.support import ConvNet, calibrated, images

AUTOCAST = functools.partial(torch.autocast, "cpu")


def test_refine_gives_the_same_in_inference_mode(monkeypatch):
    monkeypatch.setattr(adaround, "ITERATIONS", 2)
    found = []
    for mode in (contextlib.nullcontext, torch.inference_mode):
        torch.manual_seed(0)
        model = calibrated(ConvNet(nn.Identity), x := images(), "w4a8")
        with mode():
            qatkit.refine(model, [x], methods=METHODS)
        found.append(list(model.parameters()))
    assert all(map(torch.equal, *found))


def test_a_float_layer_trains_under_autocast():
    x, layers = torch.randn(16, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model, seen = qatkit.prepare(layers, x, skip="1"), []

    def evaluate(model):
        weight = model[1].weight
        seen.append(torch.equal(torch.eye(8) @ weight, weight.bfloat16()))
        return len(seen)

    before = model[1].weight.clone()
    with AUTOCAST():
        qatkit.finetune(model, [x], steps=4, teacher=torch.neg, evaluate=evaluate)
    assert all(seen) and not torch.equal(model[1].weight, before)


@pytest.mark.slow
def test_a_language_model_gets_the_same_in_every_mode():
    found = []
    for mode in (contextlib.nullcontext, torch.inference_mode, AUTOCAST):
        model, data = language_models.build(num_hidden_layers=1)[0], language_models.batches(2)
        qatkit.prepare(model, data[0], "q4_0")
        with mode():
            layers, rules = qatkit.report(model, data).layers, qatkit.choose_bits(model, data, size=0.4)
            qatkit.finetune(model, data, steps=1)
        found.append((layers, rules, [parameter.tolist() for parameter in model.parameters()]))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(("recipe", "target"), [("q4_0", "llama.cpp"), ("nvfp4", "vllm")])
def test_a_first_step_under_autocast_searches_the_same_scales(recipe, target):
    found = []
    for mode in (contextlib.nullcontext, AUTOCAST):
        model, (batch,) = language_models.build(num_hidden_layers=1)[0], language_models.batches(1)
        qatkit.prepare(model, batch, recipe, target=target)
        with mode():
            logits = model.train()(**batch).logits
        logits.float().sum().backward()
        found.append(model.eval()(**batch).logits)
    assert torch.equal(*found)


def test_a_file_written_under_autocast_is_the_same(tmp_path):
    model = calibrated(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), x := torch.randn(8, 32))
    plain = qatkit.export(model, x, tmp_path / "model.onnx")
    with AUTOCAST():
        result = qatkit.export(model, x, tmp_path / "model.onnx")
    assert result.verified and (result.snr, result.quality) == (plain.snr, plain.quality)
