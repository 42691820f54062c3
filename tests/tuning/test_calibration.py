import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import qatkit
from qatkit import QuantizationError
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
