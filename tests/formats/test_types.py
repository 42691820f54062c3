"""The table of number types, and the codes that every writer gets."""

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.deploy.freeze.freezing import freeze
from qatkit.formats.types import NUMBER_TYPES
from tests.support import ConvNet, calibrated, images, run_file, snr


@pytest.mark.parametrize(
    "format",
    [
        Format(),
        Format(bits=3, symmetric=False, granularity="tensor"),
        Format(bits=4, block_size=5),
        Format(bits=4, range="learned_offset"),
        Format(bits=12),
        Format(type="e4m3", block_size=4),
    ],
    ids=range(6),
)
def test_the_frozen_weight_is_the_trained_one_bit_for_bit(format):
    x = torch.eye(12)
    model = calibrated(nn.Linear(12, 7, bias=False), x, Recipe(weight=format, activation=None))
    with freeze(model, x) as frozen:
        (layer,) = frozen.layers.values()
    assert torch.equal(layer.weight.dequantize(), model(x).T)
    assert torch.equal(layer.weight.transposed().dequantize(), model(x))


@pytest.mark.parametrize("rule", ["minmax", "learned"])
@pytest.mark.slow
def test_a_new_type_is_one_row(rule, monkeypatch, tmp_path):
    monkeypatch.setitem(NUMBER_TYPES, "half scales", NUMBER_TYPES["int"]._replace(scale_dtype=torch.float16))
    model = calibrated(ConvNet(), x := images(), Recipe(weight=Format(type="half scales", range=rule)))
    model(x).square().mean().backward()
    assert all(parameter.grad.abs().sum() > 0 for name, parameter in model.named_parameters() if "weight" in name)
    with freeze(model, x) as frozen:
        assert all(torch.equal(use.weight.scale, use.weight.scale.half().float()) for use in frozen.layers.values())
    assert snr(model.eval()(x), run_file(qatkit.export(model, x, tmp_path / "model.onnx").path, x=x)[0]) > 40


def test_an_unknown_type_is_refused():
    with pytest.raises(QuantizationError, match="unknown type 'e5m2'"):
        Format(type="e5m2")
