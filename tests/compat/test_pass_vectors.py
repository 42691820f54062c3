"""The pass pipelines and weight formulas, against PaddlePaddle's own outputs."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import qatkit
from qatkit import passes
from qatkit.compat.paddle.passes.weights import bias_corrected, to_codes
from qatkit.quantizers import search
from qatkit.tuning.rounding import adaround

FUNCTIONS = json.loads((Path(__file__).parents[1] / "vectors" / "paddle.json").read_text())["functions"]
PIPELINES = {
    "transform_then_freeze": (
        passes.QuantizationTransformPass,
        [passes.QuantizationFreezePass, passes.ConvertToInt8Pass],
    ),
    "transform_v2_then_quant_weight": (passes.QuantizationTransformPassV2, [passes.QuantWeightPass]),
}


def cases(*functions):
    found = [case for case in FUNCTIONS if case["function"] in functions]
    return pytest.mark.parametrize("case", found, ids=[case["id"] for case in found])


def tensors(stored):
    return {
        name: torch.tensor(t["data"], dtype=getattr(torch, t["dtype"])).reshape(t["shape"])
        for name, t in stored.items()
    }


@cases(*PIPELINES)
def test_pipelines(case, backend):
    (call,), attrs = case["calls"], dict(case["attrs"])
    given, (transform, finishers) = tensors(call["inputs"]), PIPELINES[case["function"]]
    outputs, inputs, *kernel = given["weight"].shape
    model = nn.Linear(inputs, outputs) if attrs.pop("op") == "Linear" else nn.Conv2d(inputs, outputs, kernel)
    model.load_state_dict({name: given[name] for name in ("weight", "bias")})
    graph = transform(**attrs).apply(qatkit.capture(model, given["x"]))
    assert graph.module() is model
    found = {"train_outputs": torch.stack([model(batch) for batch in given["train_batches"]])}
    found["eval_output"] = model.eval()(given["x"])
    found["input_scale"], found["weight_scale"] = (q.threshold for q in qatkit.quantizers(model).values())
    for finisher in finishers:
        finisher().apply(graph)
    found |= {"converted_output": graph.module()(given["x"]), "int_weight": graph.module().weight.data}
    torch.testing.assert_close(found, tensors(call["outputs"]), rtol=0, atol=case["atol"])
    assert torch.equal(model.weight, given["weight"]) and torch.equal(model(given["x"]), found["eval_output"])


@cases("quant_tensor", "bias_correction_w")
def test_weight_formulas(case):
    attrs = case["attrs"]
    top = 2 ** (attrs["weight_bits"] - 1) - 1
    for call in case["calls"]:
        given = tensors(call["inputs"])
        x, scale = given["x"], given["scale"]
        scale = scale.reshape(-1, *[1] * (x.dim() - attrs["quant_axis"] - 1)) if len(scale) > 1 else scale
        if "x_quant" in given:
            found = bias_corrected(x, given["x_quant"], scale, top)
        else:
            found = to_codes(x, scale, top, full_range=attrs["onnx_format"])
        torch.testing.assert_close(found, tensors(call["outputs"])["out"], rtol=0, atol=case["atol"])


@cases("adaround_init")
def test_adaround_starts_unrounded(case):
    (call,) = case["calls"]
    given, expected = tensors(call["inputs"]), tensors(call["outputs"])
    weight, axis = given["weight"], case["attrs"]["quant_axis"]
    threshold = given["scale"].reshape(-1, *[1] * (weight.dim() - axis - 1))
    alpha = adaround.first_alpha(to_codes(weight, threshold, 2 ** (case["attrs"]["weight_bits"] - 1) - 1))
    torch.testing.assert_close({"alpha": alpha, "h": adaround.soft_step(alpha)}, expected, atol=case["atol"], rtol=0)


@cases("adaround_loss")
def test_adaround_losses(case):
    for call in case["calls"]:
        given, expected = tensors(call["inputs"]), tensors(call["outputs"])
        h, when = adaround.soft_step(given["alpha"]), (int(given["iteration"]), case["attrs"]["num_iterations"])
        found = {
            "h": h,
            "beta": torch.tensor([adaround.sharpness(*when)]),
            "round_loss": adaround.round_loss(h, *when)[None],
            "recon_loss": adaround.reconstruction_loss(given["output"] - given["reference"])[None],
        }
        torch.testing.assert_close(found, expected, atol=case["atol"], rtol=0)


@cases("cal_kl_threshold")
def test_kl_threshold(case):
    (call,) = case["calls"]
    given, levels = tensors(call["inputs"]), 2 ** (case["attrs"]["bits"] - 1) - 1
    found = search.kl_threshold(given["hist"].numpy(), float(given["bin_width"]), levels)
    assert found == pytest.approx(call["outputs"]["threshold"]["data"][0], abs=case["atol"])
