"""Parts of a prepared model, and models in 16 bits."""

import pytest
import torch
from torch import nn

import qatkit
from tests.support import ConvNet, calibrated, images, run_file, snr


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_part_exports_with_its_own_ranges_and_sizes(path, dtype):
    model, x = calibrated(ConvNet(), images(), skip=["head", "blocks.1.conv2"]).to(dtype), torch.rand(2, 8, 6, 6)
    part = model.blocks[1]
    result = qatkit.export(part, x.to(dtype), path)
    assert (result.integer_layers, list(result.float_layers)) == (("blocks.1.conv1:conv#0",), ["blocks.1.conv2:conv#0"])
    assert result.float_size == 4 * 2 * (8 * 8 * 9 + 4 * 8) and model.training and part.training
    assert snr(model.float().eval().blocks[1](x), run_file(path, x=x)[0]) > 45


def test_the_layer_that_hosts_the_engine_exports_without_the_batch_norm_after_it(path):
    model, x = nn.Sequential(*ConvNet().stem, nn.Conv2d(8, 8, 1)), images()
    result = qatkit.export(calibrated(model, x, skip="4").eval()[0], x, path)
    assert result.float_size == 4 * (8 * 27 + 8) and "4:conv#0" not in result.float_layers
    assert snr(model[0](x), run_file(path, input=x)[0]) > 60


def test_a_part_that_has_ranges_for_several_calls_says_which_its_file_has(path):
    shared, x = nn.Linear(8, 8), torch.randn(4, 8)
    model = calibrated(nn.Sequential(nn.Sequential(shared, shared), nn.Linear(8, 2)), x).eval()
    with pytest.warns(qatkit.QuantizationWarning, match="calls 0.0 several times"):
        qatkit.export(shared, x, path)
    qatkit.export(model[0], x, path)
    assert snr(model[0](x), run_file(path, input=x)[0]) > 60


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False))


def weight_norm(model):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model[0]).weight_g.data.uniform_(1, 2)
    return model


@pytest.mark.parametrize("computed", [lora, weight_norm])
def test_a_weight_computed_in_bfloat16_keeps_its_codes(path, computed):
    model = computed(nn.Sequential(nn.Linear(64, 64, bias=False)).bfloat16())
    x = torch.eye(64, dtype=torch.bfloat16)  # The output is then the quantized weight.
    calibrated(model, x, "w4").train()(x).sum().backward()
    name = next(iter(qatkit.export(model, x, path).inputs))
    torch.testing.assert_close(run_file(path, **{name: x.float()})[0], model.eval()(x).float(), rtol=0.01, atol=1e-6)
