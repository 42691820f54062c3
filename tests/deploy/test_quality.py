"""The second claim of an export: how far the quantized model is from the float one."""

import copy

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, Recipe
from qatkit.deploy.freeze.freezing import freeze
from qatkit.deploy.quality import LEAST_SNR, QualityWarning, measure
from tests import language_models
from tests.support import Net, calibrated, output, snr

pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))


def test_a_ruined_model_is_verified_and_called_ruined(tmp_path):
    original, x = network(), torch.randn(64, 16)
    original[0].bias.data[0], original[2].weight.data[:, 0] = 3000, 0
    original[2].bias.data.fill_(-7)  # As a classifier that was trained with a sigmoid has, which flatters the SNR.
    model = calibrated(copy.deepcopy(original), x)
    with pytest.warns(QualityWarning, match="is ruined"):
        result = qatkit.export(model, x, tmp_path / "model.onnx")
    assert result.verified and result.agreement == 1 and result.quality.agreement < 0.3
    assert result.quality.snr == pytest.approx(snr(output(original, x), output(model, x)))
    for words in ("the file against the quantized model: ", "quantized model against float, on the example", "RUINED"):
        assert words in str(result)
    assert qatkit.export(model, torch.zeros(4, 16), tmp_path / "model.onnx").quality.ruin is None
    mended = calibrated(original, x, rules=qatkit.report(model, [x]).rules)
    assert qatkit.export(mended, x, tmp_path / "model.onnx").quality.ruin is None


def test_after_the_users_own_training_distance_alone_ruins_nothing(tmp_path):
    model, x = network(), torch.randn(64, 16)
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0
    calibrated(model, x).train()(x).sum().backward()
    quality = qatkit.export(model, x, tmp_path / "model.onnx").quality
    assert quality.snr < LEAST_SNR and quality.ruin is None
    assert "against its trained weights without rounding" in str(quality)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_float_model_is_the_one_from_before_tuning(tmp_path, dtype):
    original, x = network().to(dtype), torch.randn(64, 16).to(dtype)
    model = qatkit.prepare(copy.deepcopy(original), x, recipe := Recipe(weight=Format(bits=4), activation=None))
    qatkit.refine(model, [x])
    quality = qatkit.export(model, x, tmp_path / "model.onnx").quality
    assert quality.snr == pytest.approx(snr(output(original, x), output(model, x)), abs=0.1) and not quality.ruin
    restored = qatkit.prepare(network().to(dtype), x, recipe)
    restored.load_state_dict(model.state_dict())
    assert "not measured against float" in str(qatkit.export(restored, x, tmp_path / "model.onnx"))


def test_a_language_model_gets_its_divergence_from_float_without_the_padding(tmp_path):
    pytest.importorskip("gguf")
    (original, tokenizer), ids = language_models.build(num_hidden_layers=1), torch.randint(3, 600, (1, 12))
    example = {"input_ids": ids, "attention_mask": (torch.arange(12) < 9).long()[None]}
    model = qatkit.prepare(copy.deepcopy(original), example, "q4_0")
    result = qatkit.export(model, example, tmp_path / "model.gguf", tokenizer=tokenizer)
    wanted, found = (output(each, ids[:, :9]).logits.log_softmax(-1) for each in (original, model))
    assert result.quality.divergence == pytest.approx(float((wanted.exp() * (wanted - found)).sum(-1).mean()), rel=0.01)
    assert result.quality.predictions == 9 and "on the example: KL divergence" in str(result)


@pytest.mark.parametrize("erratic", [1, 4])
def test_an_erratic_first_token_does_not_ruin_a_short_example(erratic):
    model, ids = language_models.build(num_hidden_layers=1)[0], torch.arange(3, 7)[None]
    with freeze(qatkit.prepare(model, ids, "w8", target="mlx"), ids) as frozen:
        frozen.outputs["logits"][:, :erratic, 5] += 50
        quality = measure(frozen)
    assert quality.divergence > 1 and (quality.ruin is None) == (erratic == 1)
    assert "so few tokens can mislead" in str(quality)


def test_one_score_is_no_prediction_and_a_label_is_one(tmp_path):
    x, path = torch.randn(32, 16), tmp_path / "model.onnx"
    result = qatkit.export(calibrated(nn.Linear(16, 1), x), x, path)
    assert result.agreement is result.quality.agreement is None
    quality = qatkit.export(calibrated(Net(lambda net, x: net.fc(x).argmax(1), fc=network()), x), x, path).quality
    assert (quality.snr, quality.predictions) == (None, 32) and quality.agreement > 0.9
