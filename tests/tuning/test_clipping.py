import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, Recipe
from qatkit.tuning.rounding import corrections
from tests.support import ConvNet, assert_same_state, calibrated, images, snapshot, snr

LAYER = "layer:linear#0.input"


class Spiked(nn.Module):
    """As in a transformer, the first token has a huge value in one channel. ``reads`` is how much that one counts."""

    def __init__(self, reads):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.layer.weight.data[:, 0] = reads
        self.register_buffer("counts", torch.tensor([float(reads > 1)] + [1.0] * 15)[:, None])

    def forward(self, x):
        return {"logits": (self.layer(x) * self.counts).sum(1)}


def spiked(count=32):
    x = torch.randn(count, 16, 16)
    x[:, 0, 0] = -100
    return x


def refined(model, recipe="int8", **options):
    """Return the gain in dB on unseen data, and the input's step over the calibrated one."""
    batches, unseen = [spiked() for _ in range(4)], spiked(256)
    expected = model.eval()(unseen)["logits"]
    quantizer = qatkit.quantizers(calibrated(model, batches[0], recipe))[LAYER]
    before, step = snr(expected, model(unseen)["logits"]), quantizer.scale
    qatkit.refine(model, batches, **options)
    return snr(expected, model(unseen)["logits"]) - before, float(quantizer.scale / step)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_values_that_the_outputs_ignore_are_clipped(symmetric, trainable):
    model = Spiked(0.2).requires_grad_(trainable)
    gain, step = refined(model, Recipe(activation=Format(symmetric=symmetric)), methods="clipping")
    assert gain > 15
    assert step < 0.15
    assert all(parameter.grad is None for parameter in model.parameters())


def test_values_that_the_outputs_need_are_kept():
    gain, step = refined(Spiked(2.0), methods="clipping")
    assert gain >= 0
    assert step > 0.95


def test_the_bias_does_not_make_up_for_clipped_tokens():
    assert refined(Spiked(0.2))[0] > 15


def test_a_frozen_range_stays():
    model = calibrated(Spiked(0.2), spiked())
    qatkit.quantizers(model)[LAYER].frozen = True
    before = snapshot(model)
    qatkit.refine(model, [spiked()], methods="clipping")
    assert_same_state(model, before)


def test_a_model_without_gradients_keeps_its_ranges():
    class Detached(Spiked):
        def forward(self, x):
            return super().forward(x)["logits"].detach()

    model = calibrated(Detached(0.2), spiked())
    before = snapshot(model)
    qatkit.refine(model, [spiked()], methods="clipping")
    assert_same_state(model, before)


def test_corrections_that_clearly_hurt_are_undone(monkeypatch):
    monkeypatch.setattr(corrections, "correct", lambda engine, layer, *_, **__: layer.weight.neg_())
    model = calibrated(ConvNet(), images())
    before = snapshot(model)
    qatkit.refine(model, [images()], methods="gptq")
    assert_same_state(model, before)
