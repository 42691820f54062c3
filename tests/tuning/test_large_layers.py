"""Wide layers go in spans and tall ones in chunks. The limits are lowered here, so that small layers count."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qatkit
from qatkit import Format, Recipe
from qatkit.support.torch_internals import tree_leaves
from qatkit.tuning import layers
from qatkit.tuning.rounding import adaround
from tests.support import calibrated, snr
from tests.tuning.test_refinement import correlated, gain


class Sizes(TorchDispatchMode):
    """Notes the elements of each tensor that is made, views left out."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen += [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not func.is_view]
        return result


class Transposed(nn.Module):
    """A head whose weight is [inputs, outputs]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 301))

    def forward(self, x):
        return x @ self.weight


@pytest.fixture
def narrow_spans(monkeypatch):
    monkeypatch.setattr(layers, "_WIDEST", 64)
    monkeypatch.setattr(layers, "_SPAN", 48)
    monkeypatch.setattr(layers, "_WIDE_SAMPLE", 1 << 15)


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(576, 4), (32, 576)), (nn.Conv2d(64, 4, 3), (2, 64, 12, 12))], ids=["linear", "conv"]
)
def test_no_tensor_has_the_square_of_a_wide_layers_inputs(layer, shape, narrow_spans):
    x = torch.randn(shape)
    model = calibrated(layer, x, "w4")
    with Sizes() as sizes:
        qatkit.refine(model, [x, x])
    assert max(sizes.seen) < 576**2 / 8


def test_each_span_makes_up_for_the_earlier_ones(narrow_spans):
    mixing = torch.randn(6, 200)
    assert gain(nn.Linear(200, 8), lambda: torch.randn(64, 6) @ mixing, "w4", methods="gptq") > 15


@pytest.mark.parametrize("method", ["gptq", "adaround"])
@pytest.mark.parametrize(
    "weight",
    [Format(bits=4), Format(bits=4, granularity="tensor"), Format(bits=4, block_size=12, symmetric=False)],
    ids=["channel", "tensor", "block"],
)
@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(32, 301), nn.BatchNorm1d(301)), Transposed])
def test_a_tall_layer_gets_in_chunks_what_it_gets_whole(make, weight, method, monkeypatch):
    monkeypatch.setattr(adaround, "ITERATIONS", 20)
    x, model = correlated(), make().eval()
    next(model.parameters()).data[::3, ::5] = 0
    whole = calibrated(model, x, Recipe(weight=weight, activation=None))
    chunked, before = copy.deepcopy(whole), whole(x)
    qatkit.refine(whole, [x], methods=method)
    monkeypatch.setattr(layers, "_LEAST_CHUNK", 1)
    qatkit.refine(chunked, [x], methods=method)
    assert snr(whole(x), chunked(x)) > 45
    assert method == "adaround" or not torch.equal(whole(x), before)
