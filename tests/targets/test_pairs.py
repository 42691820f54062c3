"""The default ONNX target keeps 8 bits, with a bound on each pair of weights so that no kernel overflows 16 bits."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.kernels.rows import pair_sums
from tests.support import calibrated, needs_integer_kernels, run_file, snr

LAYERS = {
    "linear": lambda: (nn.Linear(768, 16), (24, 768)),
    "one row": lambda: (nn.Linear(64, 16), (1, 64)),
    "halves of odd length": lambda: (nn.Linear(702, 16), (24, 702)),
    "odd": lambda: (nn.Linear(33, 16), (2, 12, 33)),
    "transposed": lambda: (Conv1D(16, 64), (2, 12, 64)),
    "convolution": lambda: (nn.Conv2d(16, 16, 3, padding=1), (2, 16, 6, 6)),
    "photos": lambda: (nn.Conv2d(3, 16, 5), (2, 3, 8, 8)),
    "one channel": lambda: (nn.Conv2d(1, 16, 3), (2, 1, 8, 8)),
    "groups": lambda: (nn.Conv1d(12, 16, 3, groups=2), (2, 12, 9)),
}


def worst_case(name):
    """Return a layer in which only the bound keeps two large weights apart, and inputs near their greatest code."""
    layer, shape = LAYERS[name]()
    weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
    ordered = weight.movedim(1, -1)
    firsts = torch.rand(len(weight), -(-weight[0].numel() // 2), 1) < (1 if weight.shape[1] % 4 else 0.5)
    ordered.copy_(torch.cat([firsts, ~firsts], 2).flatten(1)[:, : weight[0].numel()].view(ordered.shape))
    return nn.Sequential(layer), 1 + torch.rand(shape) / 20


def codes_in(path):
    tensors = onnx.load(path).graph.initializer
    return [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.name.endswith("weight.codes")]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_the_greatest_codes_stay_signed_and_exact_in_the_runtime(name, tmp_path):
    model, x = worst_case(name)
    result = qatkit.export(calibrated(model, x), x, tmp_path / "model.onnx")
    (codes,) = codes_in(result.path)
    assert codes.dtype == np.int8 and codes.max() == 127 and not result.float_layers
    assert snr(model.eval()(x), run_file(result.path, input=x)[0]) > 50


@needs_integer_kernels
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_they_are_exact_in_pytorchs_integer_kernels_too(name, count, on_codes, threads):
    model, x = worst_case(name)
    wanted, results = calibrated(model, x).eval()(x), on_codes()
    threads(count)
    assert snr(wanted, model(x)) > 50 and results[0] is not None


@pytest.mark.parametrize("methods", [["gptq"], ["adaround"]], ids=str)
@pytest.mark.slow
def test_refining_keeps_the_scales_and_the_bound(methods, tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 8), Conv1D(4, 8)
    x = torch.randn(64, 1, 6, 6) + torch.randn(64, 3, 6, 6) / 10
    model = calibrated(nn.Sequential(*layers), x).eval()

    def scales():
        model(x)
        return {name: q.scale for name, q in qatkit.quantizers(model).items() if q.role == "weight"}

    before, weight = scales(), layers[2].weight.detach().clone()
    qatkit.refine(model, x.split(16), methods=methods)
    torch.testing.assert_close(scales(), before, rtol=1e-5, atol=0)
    assert not layers[2].weight.equal(weight)
    assert {codes.dtype for codes in codes_in(qatkit.export(model, x, tmp_path / "model.onnx").path)} == {
        np.dtype("i1")
    }


def test_weights_of_eight_bits_without_the_bound_are_stored_unsigned(tmp_path):
    """A checkpoint of an earlier release has such."""
    model, x = nn.Sequential(nn.Linear(64, 16)), 1 + torch.rand(3, 64) / 20
    model[0].weight.data.uniform_(0.9, 1)
    engine = qatkit.prepare(model, x, target="onnxruntime-vnni")[0].qatkit
    qatkit.calibrate(model, [x])
    engine.plan.target = "onnxruntime"
    result = qatkit.export(model, x, tmp_path / "model.onnx")
    assert codes_in(result.path)[0].dtype == np.uint8 and result.snr > 60


@pytest.mark.parametrize(
    ("recipe", "target", "tied", "formats"),
    [
        ("int8", "onnxruntime", False, [(8, "minmax"), (8, "paired")]),
        ("w8a8", "onnxruntime", True, [(8, "paired")]),
        ("w8a16", "onnxruntime", False, [(8, "minmax"), (8, "minmax")]),
        (Recipe(weight=Format(range="learned")), "onnxruntime", False, [(8, "learned"), (8, "learned")]),
        ("int8", "onnxruntime-7bit", False, [(7, "minmax"), (7, "minmax")]),
        ("int8", "onnxruntime-vnni", False, [(8, "minmax"), (8, "minmax")]),
    ],
    ids=range(6),
)
def test_only_weights_that_meet_inputs_of_a_byte_are_bounded(recipe, target, tied, formats):
    model, ids = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)), torch.randint(32, (2, 4))
    model[1].weight = model[0].weight if tied else model[1].weight
    found = qatkit.quantizers(calibrated(model, ids, recipe, target=target)).values()
    assert [(q.format.bits, q.format.range) for q in found if q.role == "weight"] == formats
    with torch.no_grad():
        wanted = copy.deepcopy(model).eval()(ids)
    for _ in range(2):  # The fast path rounds the rows that are looked up, and then the whole table.
        torch.testing.assert_close(model.eval()(ids), wanted)


def test_a_pair_is_two_channels_or_else_any_two_neighbours():
    assert pair_sums(torch.arange(8.0).view(1, 4, 2)).tolist() == [[2, 10, 4, 12]]
    assert pair_sums(torch.arange(6.0).view(1, 3, 2)).tolist() == [[2, 6, 5, 4, 8]]
    with pytest.raises(QuantizationError, match="weights with a scale per channel"):
        qatkit.prepare(nn.Linear(4, 4), torch.ones(1, 4), Recipe(activation=Format(range="paired")))
