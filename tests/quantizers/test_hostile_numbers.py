"""Every range rule, on the numbers that real training meets."""

import math

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, Recipe
from qatkit.formats.ranges import RANGE_RULES, SEARCHED
from qatkit.tuning.calibration import METHODS
from tests.support import calibrated, run_file, scales

FORMATS = {
    name: Format(range=name)
    for name, rule in RANGE_RULES.items()
    if name not in SEARCHED and not (rule.fixed or rule.pairs)
} | {
    "4-bit learned": Format(bits=4, range="learned"),
    "token": Format(granularity="token"),
    "fp8": Format(type="e4m3"),
}
EACH = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
INPUT = ":linear#0.input"
DEGENERATE = {"zeros": 0.0, "constant": -3.0, "denormal": 1e-42, "huge": 1e30}


def recipe_of(format):
    for_weights = (
        format.range != "ifmr"
        and format.granularity != "token"
        and RANGE_RULES[format.range or "minmax"].symmetric is not False
    )
    return Recipe(weight=format if for_weights else Format(), activation=format)


def layer(format):
    return qatkit.prepare(nn.Linear(8, 4), torch.zeros(1, 8), recipe_of(format))


def assert_usable(model):
    assert all(((scale > 0) & scale.isfinite()).all() for scale in scales(model).values())


@EACH
@pytest.mark.parametrize("starts", ["calibration", "training"])
def test_nan_and_infinity_are_counted_and_stay_out_of_the_range(format, starts):
    clean = torch.randn(64, 8)
    clean[0, :3] = 0
    spoiled, models = clean.clone(), (layer(format), layer(format))
    spoiled[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    for model, x in zip(models, (clean, spoiled), strict=True):
        if starts == "calibration":
            qatkit.calibrate(model, [x])
        for _ in range(2):
            y = model(x)
            y.sum().backward()
    ours, theirs = (qatkit.quantizers(model)[INPUT] for model in models)
    torch.testing.assert_close(theirs.scale, ours.scale, rtol=0.02, atol=0)
    assert theirs.nonfinite == (0 if theirs.dynamic else 6 + 3 * (starts == "calibration"))
    assert y[0].isnan().all() and y[1:].isfinite().all()
    values = theirs(spoiled)
    assert values[0, 0].isnan() and 0 < values[0, 1] < 10 and -10 < values[0, 2] < 0


@EACH
def test_a_batch_without_a_finite_value_changes_no_range(format):
    model = layer(format)
    model(torch.full((2, 8), math.nan)).sum().backward()
    model(torch.empty(0, 8)).sum().backward()
    x = torch.randn(64, 8)
    model(x).sum().backward()
    quantizer = qatkit.quantizers(model)[INPUT]
    assert (quantizer(x) - x).abs().mean() < 0.15


@EACH
def test_an_overflowed_gradient_is_not_hidden_by_clipping(format):
    model, x = layer(format), torch.randn(4, 8)
    qatkit.calibrate(model, [x])
    x = (x.sign() * 1000).requires_grad_()
    model(x).backward(torch.full((4, 4), math.inf))
    assert not x.grad.isfinite().any()


@EACH
@pytest.mark.parametrize("value", DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_tensors_give_positive_scales_and_finite_gradients(format, value):
    for method in (None, *METHODS):
        model, x = layer(format), torch.full((3, 8), value, requires_grad=True)
        model.weight.data[0], model.weight.data[1], model.weight.data[2] = 0, 1e-42, 0.5
        if method:
            qatkit.calibrate(model, [x.detach(), torch.empty(0, 8)], method=method)
        for batch in (x, x[:0], x):
            model(batch).sum().backward()
        assert_usable(model)
        assert all(tensor.grad.isfinite().all() for tensor in (x, *model.parameters()))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
            for _ in FORMATS
        )

    def forward(self, x):
        return torch.stack([branch(x) for branch in self.branches], 1)


@pytest.mark.parametrize("value", [0.0, 1e-42, None])
@pytest.mark.slow
def test_dead_channels_and_odd_gammas_give_a_file_that_loads(value, tmp_path):
    model, x = Branches(), torch.randn(4, 2, 3) if value is None else torch.full((4, 2, 3), value)
    for convolution, norm, *_ in model.branches:
        convolution.weight.data[0], norm.running_var[0] = 0, 0
        norm.weight.data = torch.tensor([1.0, 0.0, -2.0, 1.0])
        norm.bias.data[3] = -100
    recipes = [recipe_of(format) for format in FORMATS.values()]
    rules = [qatkit.Rule(f"branches.{i}", weight=r.weight, activation=r.activation) for i, r in enumerate(recipes)]
    calibrated(model, x, Recipe(freeze_bn=0), rules=rules)(x).sum().backward()
    assert_usable(model)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert qatkit.export(model, x, tmp_path / "model.onnx").verified
    assert run_file(tmp_path / "model.onnx", x=torch.randn(2, 2, 3))[0].isfinite().all()
