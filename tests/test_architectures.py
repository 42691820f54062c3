"""Unedited architectures prepare, train and export."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import QuantizationError
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from tests.support import calibrated, run_file, snr
from tests.zoo import ZOO, xlnet

NO_INTEGER_KERNEL = ("conv_transpose", "lstm", "gru")
PATCHED = ("vit_base_patch16_224", "swin_tiny_patch4_window7_224")  # By default their patches are made in float.


def outputs(model, inputs):
    return list(tensors_in(as_inputs(inputs).call(model)))


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning", "ignore:this is a language model")
@pytest.mark.parametrize(("name", "recipe"), [*((name, None) for name in ZOO), *((name, "int8") for name in PATCHED)])
@pytest.mark.slow
def test_prepares_trains_and_exports(name, recipe, tmp_path):
    model, make = ZOO[name](full=False)
    qatkit.prepare(model, make(1, 6), recipe)
    qatkit.calibrate(model, [make(4, 8)])
    outputs(model.train(), make(3, 7))[0].square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    result = qatkit.export(model, make(1, 6), tmp_path / "model.onnx")
    in_float = [layer for layer in result.float_layers if not any(kind in layer for kind in NO_INTEGER_KERNEL)]
    assert in_float == (["patch_embed.proj:conv#0"] if name in PATCHED and recipe is None else [])
    assert all("stored as integers" in reason for reason in result.float_layers.values())
    other = make(3, 9)
    with torch.no_grad():
        expected = outputs(model.eval(), other)
    found = run_file(result.path, **dict(zip(result.inputs, as_inputs(other).tensors(), strict=True)))
    assert min(snr(want, got) for want, got in zip(expected, found, strict=True)) > 35


@pytest.mark.slow
def test_products_that_have_no_integer_form_are_reported(tmp_path):
    model, make = xlnet()
    with pytest.warns(qatkit.QuantizationWarning, match="no integer form of this einsum"):
        calibrated(model, make(2, 6))
    result = qatkit.export(model, make(2, 6), tmp_path / "model.onnx")
    assert len(result.integer_layers) == 3 and "layer.0.rel_attn:einsum#0" in result.float_layers


def test_a_transformer_encoder_is_quantized_on_its_fast_path_too():
    model, make = ZOO["transformer_encoder"](full=False)
    batch = make(3, 7)
    with torch.no_grad():
        exact = model.eval()(**batch)
    expected = calibrated(model, batch)(**batch)
    with torch.no_grad():
        assert torch.allclose(model(**batch), expected, atol=1e-5)
        with qatkit.disabled(model):
            assert torch.equal(model(**batch), exact)
    assert len(qatkit.quantizers(model)) == 16


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning", "ignore:this is a language model")
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
def test_generate_gives_the_same_tokens_with_and_without_a_cache(name):
    model, make = ZOO[name](full=False)
    calibrated(model, make(4, 8)).eval()
    prompt = next(iter(make(2, 5).values()))
    cached, plain = (model.generate(prompt, max_new_tokens=4, use_cache=cache) for cache in (True, False))
    assert torch.equal(cached, plain) and cached.shape[1] >= 4


def test_a_branch_on_data_trains_but_is_not_frozen_into_a_file(tmp_path):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return self.fc(x) if x.sum() > 0 else -self.fc(-x)

    model, x = qatkit.prepare(Gate(), torch.ones(2, 4)), torch.rand(2, 4)
    (model(x).sum() + model(-2 * x).sum()).backward()
    assert model.fc.weight.grad.abs().min() > 0
    with pytest.raises(QuantizationError, match="branches on the values of a tensor"):
        qatkit.export(model, x, tmp_path / "model.onnx")


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min, -1e4])
def test_attention_masks_enter_no_range(hidden):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.out = nn.Conv1d(4, 1, 1), nn.Linear(4, 2)

        def forward(self, x, mask):
            return self.out((F.softmax(self.score(x) + mask, -1) * x).sum(-1))

    x, mask = torch.randn(2, 4, 6), torch.tensor([0, 0, 0, 0, hidden, hidden]).expand(2, 1, 6)
    model = calibrated(Attention(), (x, mask))
    model(x, mask).sum().backward()
    assert all(quantizer.scale.max() < 0.1 for quantizer in qatkit.quantizers(model).values())


def test_concatenated_outputs_keep_their_own_ranges(tmp_path):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.boxes, self.scores = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 2, 1)
            self.boxes.weight.data *= 1000

        def forward(self, x):
            return torch.cat([self.boxes(x), self.scores(x)], 1)

    model, x = Detector(), torch.randn(2, 3, 8, 8)
    expected = model(x)
    result = qatkit.export(calibrated(model, x), x, tmp_path / "model.onnx")
    assert snr(expected[:, 4:], run_file(result.path, x=x)[0][:, 4:]) > 30


def test_a_large_bias_beside_tiny_weights_does_not_overflow(tmp_path):
    model, x = nn.Linear(8, 3), torch.randn(4, 8)
    model.weight.data[0] *= 1e-9
    model.bias.data[0] = 50.0
    result = qatkit.export(calibrated(model, x), x, tmp_path / "model.onnx")
    assert result.integer_layers and run_file(result.path, input=x)[0][:, 0].tolist() == pytest.approx([50.0] * 4)
