"""The ops against results recorded from PaddlePaddle."""

import json
from pathlib import Path

import pytest
import torch

from qatkit.ops import paddle as ops

VECTORS = json.loads((Path(__file__).parents[1] / "vectors" / "paddle.json").read_text())
CASES = [case for case in VECTORS["functions"] if case["function"] in (*ops.__all__, "quantize_dequantize_linear")]


def tensor(entry):
    return torch.tensor(entry["data"], dtype=getattr(torch, entry["dtype"])).reshape(entry["shape"])


def run(name, inputs, attrs, carried):
    if name == "quantize_dequantize_linear":
        codes = ops.quantize_linear(**inputs, **attrs)
        return {"quantized": codes, "dequantized": ops.dequantize_linear(codes, inputs["scale"], **attrs)}
    if name == "fake_quantize_range_abs_max":
        inputs = {"x": inputs["x"], "is_test": not inputs["training"].item(), **carried}
    result = getattr(ops, name)(**inputs, **attrs)
    return inputs | (dict(zip(("out", "scale"), result, strict=True)) if isinstance(result, tuple) else {"out": result})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_op_matches_paddle(case, backend):
    ring = torch.zeros(case["attrs"].get("window_size", 1))
    carried = {"scale": torch.tensor([0.001]), "ring": ring, "counter": torch.tensor([0])}
    for call in case["calls"]:
        inputs = {name: tensor(entry) for name, entry in call["inputs"].items()}
        found = run(case["function"], inputs, case["attrs"], carried)
        for name, entry in call["outputs"].items():
            torch.testing.assert_close(found[name], tensor(entry), atol=case["atol"], rtol=0)
