import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import qatkit
from qatkit import QuantizationError
from qatkit.tuning.calibration import METHODS
from tests.support import ConvNet, TextNet, assert_same_state, calibrated, images, scales, snapshot, text


def test_ranges_start_afresh_and_nothing_else_changes():
    model = calibrated(ConvNet(), images() * 100)
    before = {key: value for key, value in snapshot(model).items() if not key.startswith("qatkit")}
    qatkit.calibrate(model, [torch.full((1, 3, 12, 12), -1.0), torch.full((2, 3, 12, 12), 3.0)], method="minmax")
    first = qatkit.quantizers(model)["stem.0:conv#0.input"]
    assert (first.scale.item(), first.zero_point.item()) == (pytest.approx(4 / 255), 64)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in before.items())
    assert model.training


def test_a_loader_with_labels_and_a_generator_work_as_they_are():
    x = images(8)
    model = calibrated(ConvNet(), x)
    expected = scales(model)
    for batches in (DataLoader(TensorDataset(x, torch.arange(8)), 8), iter([x]), [{"x": x, "label": 1}]):
        qatkit.calibrate(model, batches)
        assert_close(scales(model), expected)


def test_batches_need_neither_the_examples_constants_nor_only_its_keys():
    batch = text()
    model = calibrated(TextNet(), batch | {"double": True})
    expected = scales(model)
    qatkit.calibrate(model, [batch | {"labels": torch.zeros(3)}])
    assert_close(scales(model), expected)


def test_values_that_are_not_finite_are_counted_and_left_out():
    model = qatkit.prepare(nn.Linear(4, 2), torch.zeros(1, 4))
    qatkit.calibrate(model, [torch.tensor([[math.nan, math.inf, 0.0, 255.0]])], method="minmax")
    quantizer = qatkit.quantizers(model)[":linear#0.input"]
    assert (quantizer.scale.item(), quantizer.nonfinite) == (1.0, 2)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "there were none"),
        ([torch.empty(0, 3, 12, 12)], {}, "no finite value"),
        (torch.ones(2, 3, 12, 12), {}, "iterable of batches"),
        ([torch.ones(2, 3, 12, 12), torch.ones(2, 5)], {}, "rejected batch 1"),
        ([{"image": torch.ones(2, 3, 12, 12)}], {}, "batch"),
        ([torch.ones(2, 3, 12, 12)], {"method": "guess"}, "unknown method"),
    ],
)
def test_bad_data_leaves_the_ranges_as_they_were(batches, options, message):
    model = calibrated(ConvNet(), images())
    before = snapshot(model)
    with pytest.raises(QuantizationError, match=message):
        qatkit.calibrate(model, batches, **options)
    assert_same_state(model, before)
    assert model.training


def test_a_float_model_is_refused():
    with pytest.raises(QuantizationError, match="not prepared"):
        qatkit.calibrate(ConvNet(), [images()])


def calibrated_input(batches, method, **format):
    model = qatkit.prepare(nn.Linear(64, 2), batches[0], qatkit.Recipe(activation=qatkit.Format(**format)))
    qatkit.calibrate(model, batches, method=method)
    return qatkit.quantizers(model)[":linear#0.input"]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_mse_has_the_least_error_of_all_methods(bits, symmetric):
    x = torch.distributions.Laplace(0.5, 1).sample((1024, 64))
    errors = {
        method: (calibrated_input(x.split(256), method, bits=bits, symmetric=symmetric)(x) - x).square().mean()
        for method in METHODS
    }
    assert errors["mse"] < 1.02 * min(errors.values())


def test_percentile_drops_one_value_in_ten_thousand_and_kl_keeps_half_the_range():
    x = torch.rand(1024, 64)
    x[0, 0] = 8
    assert 255 * calibrated_input([x], "percentile").scale == pytest.approx(1, abs=0.01)
    assert 255 * calibrated_input([x * x], "kl", bits=8).scale < 64
    assert 2.4 < 255 * calibrated_input([torch.randn(1024, 64).clamp(0, 5)], "kl").scale <= 5


@pytest.mark.parametrize("method", METHODS)
def test_no_method_depends_on_how_the_data_is_batched(method):
    x = (torch.randn(64, 64) * torch.logspace(-2, 2, 64)[:, None]).relu()
    assert calibrated_input([x], method).scale == calibrated_input(x.split(8), method).scale


def test_learned_steps_start_from_the_least_error_and_not_from_the_extremes():
    x, errors = torch.randn(256, 64), {}
    for rule in ("minmax", "learned"):
        torch.manual_seed(0)
        layer, format = nn.Linear(64, 8), qatkit.Format(bits=3, range=rule)
        nn.init.normal_(layer.weight)
        qatkit.prepare(layer, x, qatkit.Recipe(weight=format, activation=format))(x).sum().backward()
        quantizers = qatkit.quantizers(layer)
        tensors = {":linear#0.input": x, "weight": layer.weight}
        errors[rule] = torch.stack([(quantizers[name](t) - t).square().mean() for name, t in tensors.items()])
    assert (errors["learned"] < 0.8 * errors["minmax"]).all()


def test_an_export_straight_after_calibration_leaves_learned_weights_their_steps(tmp_path):
    x = torch.randn(8, 16)
    model = calibrated(nn.Linear(16, 4).eval(), x, "w4a8")
    twin = copy.deepcopy(model)
    qatkit.export(model, x, tmp_path / "model.onnx")
    assert torch.equal(model(x), twin(x))
