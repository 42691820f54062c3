"""Recorded results of MindSpore, CANN and TensorFlow, and the same calls in other types and on the meta device."""

import json
from pathlib import Path

import pytest
import torch

from qatkit import ops

VECTORS = Path(__file__).parent.parent / "vectors"
CASES = [
    pytest.param(case, id=f"{name}/{case['id']}")
    for name in ("mindspore", "tensorflow", "per-channel")
    for case in json.loads((VECTORS / f"{name}.json").read_text(encoding="utf-8"))["cases"]
]
ONE_EACH = list({case.values[0]["op"]: case for case in CASES}.values())
ALWAYS_FLOAT32 = {"IFMR", "ActULQClampMinGrad", "ActULQClampMaxGrad"}


def tensors(entries):
    return [torch.tensor(e["data"], dtype=getattr(torch, e["dtype"])).reshape(e["shape"]) for e in entries]


def run(case, inputs):
    outputs = getattr(ops, case["op"])(**case.get("attrs", {}))(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def cast(values, dtype):
    return [value.to(dtype, copy=True) if value.is_floating_point() else value for value in values]


@pytest.mark.parametrize("case", CASES)
def test_recorded_results(case, backend):
    inputs = tensors(case["inputs"])
    torch.testing.assert_close(run(case, inputs), tensors(case["outputs"]), atol=case["atol"], rtol=0)
    written = {entry["index"]: entry for entry in case.get("inputs_after", [])}
    for index, (found, entry) in enumerate(zip(inputs, case["inputs"], strict=True)):
        (expected,) = tensors([written.get(index, entry)])
        torch.testing.assert_close(found, expected, atol=case["atol"] if index in written else 0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("case", ONE_EACH)
def test_meta_tensors_give_shapes_and_types(case, dtype):
    found = run(case, [value.to("meta") for value in cast(tensors(case["inputs"]), dtype)])
    expected = cast(tensors(case["outputs"]), torch.float32 if case["op"] in ALWAYS_FLOAT32 else dtype)
    assert [(y.shape, y.dtype, y.is_meta) for y in found] == [(y.shape, y.dtype, True) for y in expected]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ONE_EACH)
def test_half_precision_is_float32_rounded_once(case, dtype):
    inputs = cast(tensors(case["inputs"]), dtype)
    expected = run(case, cast(inputs, torch.float32))
    for found, wide in zip(run(case, inputs), expected, strict=True):
        assert torch.equal(found, wide.to(found.dtype))
