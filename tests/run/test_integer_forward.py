"""Layers run on their codes where that is exact and faster, and give what the float path gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import qatkit
from qatkit import Format, Recipe
from qatkit.kernels import Grid, products
from qatkit.kernels.products import Geometry, WeightGrid
from tests.kernels.test_step import CUDA
from tests.support import calibrated, needs_integer_kernels

pytestmark = needs_integer_kernels

LAYERS = {
    "linear": lambda: (nn.Linear(33, 7), (2, 5, 33)),
    "vector": lambda: (nn.Linear(33, 7, bias=False), (33,)),
    "transposed": lambda: (Conv1D(7, 33), (2, 5, 33)),
    "conv1d": lambda: (nn.Conv1d(5, 6, 3, stride=2, padding=2), (2, 5, 17)),
    "conv2d": lambda: (nn.Conv2d(3, 6, (3, 5), (1, 2), (1, 2)), (2, 3, 9, 11)),
    "one pixel": lambda: (nn.Conv2d(8, 6, 3), (2, 8, 3, 3)),
    "one output": lambda: (nn.Conv2d(1, 1, 3, padding="valid"), (2, 1, 6, 6)),
    "same": lambda: (nn.Conv2d(8, 6, 3, padding="same", dilation=2, bias=False), (1, 8, 7, 7)),
    "reflected": lambda: (nn.Conv2d(8, 6, 3, padding=1, padding_mode="reflect"), (2, 8, 5, 5)),
    "groups": lambda: (nn.Conv2d(12, 6, 3, padding=1, groups=3), (2, 12, 5, 5)),
    "pointwise": lambda: (nn.Conv2d(8, 6, 1, stride=2), (2, 8, 5, 5)),
    "conv3d": lambda: (nn.Conv3d(4, 6, 3, padding=1), (2, 4, 3, 4, 5)),
}
RECIPES = {
    "int8": "int8",
    "w8a8": "w8a8",
    "w4a4": Recipe(weight=Format(bits=4, range="learned"), activation=Format(bits=4, range="learned")),
    "per tensor": Recipe(weight=Format(bits=7, granularity="tensor"), activation=Format(symmetric=True)),
}


def steps(model, x):
    """Return results and gradients of a step on the plain path and one on the fast path, and a result in eval."""
    found = []
    for _ in range(2):
        given = x.clone().requires_grad_()
        y = model.train()(given).tanh_()
        gradients = torch.autograd.grad(y.square().sum(), (given, *model.parameters()), allow_unused=True)
        found.append((y, y.is_contiguous(), gradients))
    with torch.no_grad():
        return found, model.eval()(x), model(2 * x)


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", LAYERS)
def test_codes_give_the_float_paths_results_and_gradients(name, recipe, on_codes):
    layer, shape = LAYERS[name]()
    model = calibrated(nn.Sequential(layer), x := torch.randn(shape) + 0.5, RECIPES[recipe])
    for quantizer in qatkit.quantizers(model).values():  # No tie after the layer may hang on a last bit.
        quantizer.enabled = not quantizer.name.endswith("conv#0")
    wanted = steps(copy.deepcopy(model), x)
    results = on_codes()
    assert_close(steps(model, x), wanted, rtol=1e-4, atol=1e-4)
    assert len(results) == 4 and None not in results


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("turned", ["input", "model", "both", "neither"])
def test_the_result_has_the_layout_that_pytorch_gives_it(turned, size, on_codes):
    model, x = calibrated(nn.Sequential(nn.Conv2d(8, 6, size)), torch.randn(2, 8, 5, 5)), torch.randn(2, 8, 5, 5)
    x = x.contiguous(memory_format=torch.channels_last) if turned in ("input", "both") else x
    model = model.to(memory_format=torch.channels_last) if turned in ("model", "both") else model
    wanted, results = model.eval()(x), on_codes()
    assert model(x).stride() == wanted.stride() and results[0] is not None


@pytest.mark.parametrize("where", ["input", "weight"])
def test_nan_reaches_the_result(where, on_codes):
    model = calibrated(nn.Sequential(nn.Linear(16, 4)), x := torch.randn(3, 16))
    (x if where == "input" else model[0].weight.data)[1, 2] = torch.nan
    wanted, results = model.eval()(x).isnan(), on_codes()
    assert wanted.any() and model(x).isnan().equal(wanted) and results == [None]


def test_an_input_that_dropout_took_off_its_grid_stays_in_float(on_codes):
    layers = nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Dropout(0.3), nn.Conv2d(8, 8, 1)
    model, results = calibrated(nn.Sequential(*layers), x := torch.randn(2, 3, 8, 8)), on_codes()
    model.train()(x)
    assert [y is not None for y in results] == [True, True, False]


@pytest.mark.parametrize(("pairs", "runs"), [(2**15 - 1, False), (torch.inf, True)])
def test_eight_bits_need_a_cpu_whose_pairs_do_not_overflow(pairs, runs, on_codes, monkeypatch):
    model = calibrated(nn.Sequential(nn.Linear(16, 4)), x := torch.randn(3, 16), target="onnxruntime-vnni")
    monkeypatch.setattr(products, "exact_pairs", lambda: pairs)
    results = on_codes()
    model.eval()(x)
    assert (results[0] is not None) == runs


def test_sums_are_exact_at_the_greatest_codes_that_this_cpu_takes():
    limit, one = 127 if products.exact_pairs() == torch.inf else 64, torch.ones(())
    x, weight = torch.full((40, 512), 255.0), torch.tensor([[limit], [-limit]]).float().repeat(16, 512)
    found = products.multiply(x, Grid(one, 0 * one, 0, 255), weight, WeightGrid(one, -limit, limit), None, None)
    assert found.double().equal(x.double() @ weight.double().T)


def test_packed_weights_follow_a_change_in_eval(on_codes):
    model = calibrated(nn.Sequential(nn.Linear(16, 4, bias=False)), x := torch.randn(3, 16)).eval()
    on_codes()
    with torch.inference_mode():
        before = model(x)
        model[0].weight.data.neg_()
        assert model(x).equal(-before)


def test_second_derivatives_are_those_of_the_float_path(on_codes):
    def second(model):
        slopes = torch.autograd.grad(model(x).square().sum(), leaves := (x, *model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    model = calibrated(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Flatten(), nn.Linear(36, 3)), x.detach()).eval()
    wanted, results = second(model), on_codes()
    assert_close(second(model), wanted, rtol=1e-3, atol=1e-3)
    assert len(results) == 2 and None not in results


def test_autocast_and_the_reference_kernels_keep_the_float_path(on_codes):
    model, results = calibrated(nn.Sequential(nn.Linear(16, 4)), x := torch.randn(3, 16)).eval(), on_codes()
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    with qatkit.kernels.fused_kernels(False):
        model(x)
    assert results == [None, None]


@pytest.mark.parametrize(
    ("shape", "weight", "groups", "repays"),
    [
        ((16, 64, 768), (3072, 768), 0, True),
        ((1, 16, 768), (3072, 768), 0, False),
        ((8, 32, 128), (128, 128), 0, False),
        ((1024, 100_000), (768, 100_000), 0, False),
        ((16, 64, 56, 56), (64, 64, 3, 3), 1, True),
        ((16, 144, 56, 56), (144, 1, 3, 3), 144, False),
        ((16, 24, 56, 56), (144, 24, 1, 1), 1, False),
        ((64, 56, 56), (64, 64, 3, 3), 1, False),
    ],
)
def test_the_rule_takes_large_products_alone(shape, weight, groups, repays):
    geometry = Geometry((1, 1), (0, 0), (1, 1), groups) if groups else None
    assert products.repays("cpu", torch.Size(shape), torch.Size(weight), geometry) == repays


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("zero", [None, 0, 37, 255])
def test_the_gpus_product_is_exact_and_keeps_nan(zero, device):
    with torch.device(device):
        rows, columns = torch.rand(4, 8, 1) if zero is None else torch.rand(()), torch.rand(16)
        grid = Grid(rows, None, -128, 127) if zero is None else Grid(rows, torch.tensor(float(zero)), 0, 255)
        x = (torch.randint(256, (4, 8, 24)) - (128 if zero is None else zero)) * rows
        weight, bias = torch.randint(-127, 128, (16, 24)) * columns[:, None], torch.randn(16)
    x[1, 2, 3] = weight[5, 6] = torch.nan
    found = products.on_any_device(x, grid, weight, WeightGrid(columns, -127, 127), bias)
    assert_close(
        found, F.linear(x.double(), weight.double(), bias.double()).float(), rtol=1e-5, atol=1e-2, equal_nan=True
    )
