import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.formats.ranges import RANGE_RULES, SEARCHED
from qatkit.quantizers.histogram import Histogram
from tests.support import ConvNet, images, scales, snr

INPUT = ":linear#0.input"


def linear(width=2, **activation):
    return qatkit.prepare(nn.Linear(width, 2), torch.zeros(1, width), Recipe(activation=Format(**activation)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"range": "abs_max"}, [4, 8, 2, 1]),
        ({"range": "window_abs_max", "window": 2}, [4, 8, 8, 2]),
        ({"range": "moving_abs_max", "decay": 0.5}, [4, 10 / 1.5, 7 / 1.75, 4.5 / 1.875]),
    ],
)
def test_abs_max_rules_by_hand(settings, expected):
    model, found = linear(**settings), []
    for peak in (4.0, -8.0, 2.0, 1.0):
        model(torch.tensor([[0.5, peak]])).sum().backward()
        found.append(scales(model)[INPUT].item() * 127)
    assert found == pytest.approx(expected, rel=1e-5)


def test_arq_is_the_operator_of_that_name():
    model = qatkit.prepare(nn.Linear(64, 4), torch.zeros(1, 64), Recipe(weight=Format(range="arq")))
    low, high = model.weight.detach().aminmax(dim=1, keepdim=True)
    expected = qatkit.ops.WtsARQ(8, False)(model.weight, low, high)
    assert_close(qatkit.quantizers(model)["weight"](model.weight), expected)


def test_ulq_starts_as_the_operator_of_that_name_with_its_gradients():
    model, x = linear(range="ulq"), torch.randn(500) * 2
    qatkit.calibrate(model, [torch.tensor([[-1.0, 3.0]])])
    quantizer, clamps = qatkit.quantizers(model)[INPUT], torch.tensor([[-1.0], [3.0]], requires_grad=True)
    found, expected = quantizer(x), qatkit.ops.ActsULQ()(x, *clamps)[0]
    assert_close(found, expected)
    (found.sum() + expected.sum()).backward()
    assert_close(next(quantizer.parameters()).grad / 4, clamps.grad.flatten(), rtol=0.01, atol=0)


@pytest.mark.parametrize("calibrates", [False, True])
def test_ifmr_clips_where_that_lowers_the_error_and_then_holds(calibrates):
    x, searched, plain = torch.randn(100, 64), linear(64, range="ifmr", bits=4), linear(64, bits=4)
    for model in (searched, plain):
        qatkit.calibrate(model, [x], method="minmax") if calibrates else model(x).sum().backward()
    ours, theirs = (snr(x, qatkit.quantizers(model)[INPUT](x)) for model in (searched, plain))
    assert ours > theirs + 0.5
    before = scales(searched)
    searched(x * 10).sum().backward()
    assert_close(scales(searched), before)
    with pytest.raises(QuantizationError, match="activations only"):
        Recipe(weight=Format(range="ifmr"))


def test_a_histogram_does_not_depend_on_the_order_of_its_data():
    parts = [torch.randint(-99, 99, (1000,)) * 2.0**exponent for exponent in (-20, -3, 0, 4)]
    rising, falling = Histogram(), Histogram()
    for small, large in zip(parts, reversed(parts), strict=True):
        rising.add(small)
        falling.add(large)
    assert rising.counts.sum() == 4000
    assert (
        rising.quantile(0.9)
        == falling.quantile(0.9)
        == pytest.approx(torch.cat(parts).kthvalue(3600).values.item(), abs=0.5)
    )


@pytest.mark.parametrize("rule", ["learned", "learned_offset", "ulq"])
def test_learned_grids_stay_usable_under_a_wild_optimizer(rule):
    model = linear(range=rule)
    quantizer, x = qatkit.quantizers(model)[INPUT], torch.randn(8, 2)
    optimizer = torch.optim.SGD(quantizer.parameters(), 1e9, weight_decay=10)
    for _ in range(6):
        model(x).sum().backward()
        optimizer.step()
        assert 0 < quantizer.scale < float("inf") and 0 <= quantizer.zero_point <= 255


@pytest.mark.parametrize("rule", [name for name in RANGE_RULES if name not in (*SEARCHED, "paired")])
@pytest.mark.slow
def test_every_rule_trains_resumes_and_exports(rule, tmp_path):
    weight = Format(range=rule if rule in ("learned", "arq", "abs_max") else None)
    recipe = Recipe(weight=weight, activation=Format(range=rule))
    model, resumed = (qatkit.prepare(ConvNet(), images(), recipe) for _ in range(2))
    model.stem[1].weight.data[::2] *= -1
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        model(images()).square().mean().backward()
        optimizer.step()
    resumed.load_state_dict(model.state_dict())
    x = images()
    assert torch.equal(resumed.eval()(x), model.eval()(x))
    assert qatkit.export(model, x, tmp_path / "model.onnx").snr > 40


def test_quant_delay_trains_in_float_first_but_eval_always_quantizes():
    model, x = qatkit.prepare(nn.Linear(8, 8), torch.zeros(1, 8), Recipe(quant_delay=2)), torch.randn(4, 8)
    with qatkit.disabled(model):
        exact = model(x)
    floats = []
    for _ in range(4):
        y = model.train()(x)
        y.sum().backward()
        floats.append(torch.equal(y, exact))
        assert not torch.equal(model.eval()(x), exact)
    assert floats == [True, True, False, False]


def test_freeze_bn_stops_the_statistics_and_uses_them():
    model, moved = qatkit.prepare(ConvNet(), images(), Recipe(freeze_bn=2)), []
    for _ in range(4):
        before = model.stem[1].running_mean.clone()
        model(images()).sum().backward()
        moved.append(not torch.equal(model.stem[1].running_mean, before))
    assert moved == [True, True, False, False]
    x = images()
    assert torch.equal(model(x), model.eval()(x))
