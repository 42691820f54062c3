"""The layers against results recorded from PaddlePaddle."""

import json
from pathlib import Path

import pytest
import torch

from qatkit import nn as qnn

CASES = json.loads((Path(__file__).parents[1] / "vectors" / "paddle.json").read_text())["cases"]


def tensor(entry):
    return torch.tensor(entry["data"], dtype=getattr(torch, entry["dtype"])).reshape(entry["shape"])


def lookup(layer, key):
    site, _, name = key.rpartition(".")
    return getattr(getattr(layer, f"{site}_quantizer") if site else layer, name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_layer_matches_paddle(case, backend):
    def check(found, entry):
        torch.testing.assert_close(found.detach(), tensor(entry), atol=case["atol"], rtol=0)

    wrapped = []
    if wraps := case["wraps"]:
        wrapped.append(getattr(torch.nn, wraps["type"])(**wraps["kwargs"]))
        wrapped[0].load_state_dict({name: tensor(wraps[name]) for name in ("weight", "bias") if wraps[name]})
    layer = getattr(qnn, case["layer"])(*wrapped, **case["attrs"])
    for step in case["steps"]:
        layer.train(step["training"]).zero_grad()
        inputs = [tensor(entry).requires_grad_() for entry in step["inputs"]]
        output = layer(*inputs, **step.get("call_kwargs", {}))
        check(output, step["output"])
        for key, entry in step["state"].items():
            check(lookup(layer, key), entry)
        output.backward(tensor(step["grad_output"]))
        for x, entry in zip(inputs, step["grad_inputs"], strict=True):
            check(x.grad, entry)
        for key, entry in step.get("grad_params", {}).items():
            check(lookup(wrapped[0] if key in ("weight", "bias") else layer, key).grad, entry)
