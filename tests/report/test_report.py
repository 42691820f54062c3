import copy
import dataclasses
import html
import json
import math

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.deploy.metrics import kl_divergence
from qatkit.tuning.sensitivity import Probe
from tests import language_models
from tests.families import FAMILIES
from tests.support import ConvNet, TextNet, assert_same_state, calibrated, images, snapshot, snr, text

CONVOLUTIONS = ["stem.0", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv2"]


@pytest.mark.parametrize("side", ["weight", "activation"])
@pytest.mark.parametrize("broken", [*CONVOLUTIONS, "head"])
@pytest.mark.slow
def test_a_broken_layer_ranks_first_and_its_rule_mends_it(broken, side):
    original, x, rules = ConvNet().eval(), images(16), [Rule(broken, **{side: Format(bits=2)})]
    found = qatkit.report(calibrated(copy.deepcopy(original), x, rules=rules), [x])
    assert found.layers[0].name.startswith(f"{broken}:")
    assert found.rules[0] == Rule(broken, **{side: Format(bits=8)})
    mended = calibrated(copy.deepcopy(original), x, rules=[*rules, *found.rules])
    assert snr(original(x), mended(x)) > found.snr + 5


def with_an_outlier():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    model[0].bias.data[0], model[2].weight.data[:, 0] = 300, 0
    return model.eval()


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt", "litert", "executorch", "qnn"])
def test_the_rules_fit_the_target_and_win_what_they_promise(target):
    original, x = with_an_outlier(), torch.randn(64, 16)
    found = qatkit.report(calibrated(copy.deepcopy(original), x, target=target), [x])
    mended = snr(original(x), calibrated(copy.deepcopy(original), x, target=target, rules=found.rules)(x))
    assert mended > found.snr + 15 and f"measure {mended:.1f} dB in place of {found.snr:.1f} dB" in found.advice[-1]


@pytest.mark.parametrize(
    ("target", "recipe"), [("llama.cpp", "q4_0"), ("vllm", "w4"), ("vllm", "mxfp4"), ("onnxruntime-genai", "w4")]
)
@pytest.mark.slow
def test_a_language_models_rules_fit_its_runtime(target, recipe):
    original, batch = language_models.build(num_hidden_layers=1)[0], language_models.batches(1)[0]
    original.model.layers[0].self_attn.v_proj.weight.data[:, ::32] *= 20
    found = qatkit.report(calibrated(copy.deepcopy(original), batch, recipe, target=target), [batch])
    mended = calibrated(copy.deepcopy(original), batch, recipe, target=target, rules=found.rules)
    assert snr(original(**batch).logits, mended(**batch).logits) > found.snr + 1


def test_a_tuned_model_is_measured_against_the_float_one():
    original, x, rules = with_an_outlier(), torch.randn(64, 16), [Rule("4", weight=Format(bits=2))]
    model = qatkit.prepare(copy.deepcopy(original), x, Recipe(activation=None), rules=rules)
    qatkit.refine(model, [x])
    before, found = snapshot(model), qatkit.report(model, [x])
    assert_same_state(model, before)
    assert found.snr == pytest.approx(snr(original(x), model(x)), abs=0.01)
    assert found.rules == (Rule("4", weight=Format(bits=8)),) and "before tuning" in found.advice[0]


def test_a_range_from_other_data_shows_as_clipping():
    x = torch.randn(4096, 8)
    model = calibrated(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).eval(), x / 4)
    found = qatkit.report(model, [x])
    layer = next(layer for layer in found.layers if layer.name == "0:linear#0")
    inputs, weight = layer.tensors
    quantizer = qatkit.quantizers(model)[inputs.name]
    low, high = (float((code - quantizer.zero_point) * quantizer.scale) for code in (0, 255))
    assert inputs.range == pytest.approx((low, high))
    assert inputs.clipped == pytest.approx(((x < low) | (x > high)).float().mean().item(), abs=0.005)
    assert inputs.snr == pytest.approx(snr(x, quantizer(x)), abs=0.01)
    assert inputs.counts == pytest.approx(torch.histc(x, 64).tolist(), rel=0.05, abs=3)
    assert (weight.role, weight.bits, weight.unit, weight.clipped, sum(weight.counts)) == ("weight", 8, "step", 0, 64)
    assert "calibrate" in found.advice[0]
    with qatkit.disabled(model):
        expected = model(x)
    assert found.snr == pytest.approx(snr(expected, model(x)), abs=0.01)


@pytest.mark.parametrize(
    "recipe", ["int8", "w4a4", "w4", "fp8", Recipe(activation=Format(granularity="token", symmetric=False))], ids=str
)
def test_every_format_gives_plain_data_and_leaves_the_model_alone(recipe, tmp_path):
    batch = text(8)
    model = calibrated(TextNet(), batch, recipe, skip="k")
    qatkit.quantizers(model)["v.weight"].enabled = False
    before, state = snapshot(model), torch.get_rng_state()
    found = qatkit.report(model, [batch], tmp_path / "report.html")
    assert_same_state(model, before)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    assert [name for name, quantizer in qatkit.quantizers(model).items() if not quantizer.enabled] == ["v.weight"]
    assert found.float_layers.keys() == {"k:linear#0", "v:linear#0"}
    assert math.fsum(layer.share for layer in found.layers) == pytest.approx(1)
    assert all(tensor.snr > 10 and tensor.clipped < 0.1 for layer in found.layers for tensor in layer.tensors)
    assert json.dumps([dataclasses.asdict(layer) for layer in found.layers])
    assert found.path.read_text(encoding="utf-8").startswith("<!doctype html>")
    qatkit.prepare(TextNet(), batch, recipe, rules=found.rules)


def test_recurrent_and_attention_layers_are_measured():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.attention = nn.LSTM(8, 8), nn.MultiheadAttention(8, 2)

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.attention(x, x, x)[0]

    x = torch.randn(5, 4, 8)
    found = qatkit.report(calibrated(Both(), x, rules=[Rule("lstm", weight=Format(bits=2))]), [x])
    assert [tensor.bits for tensor in found.layers[0].tensors] == [2, 2]
    assert found.rules == (Rule("lstm", weight=Format(bits=8)),)
    assert len(found.layers) > 2


def test_names_are_not_obeyed_by_a_terminal():
    model, x = nn.Sequential(), torch.randn(4, 8)
    model.add_module("\x1b[2J\n", nn.Linear(8, 8))
    printed = str(qatkit.report(calibrated(model, x), [x]))
    assert "\x1b" not in printed
    assert "\\x1b[2J\\n:linear#0" in printed


def test_mistakes_are_named_and_keep_an_older_page(tmp_path):
    page, x = tmp_path / "report.html", images()
    page.write_text("old")
    for model, batches, path, message in (
        (ConvNet(), [x], page, "not prepared"),
        (qatkit.prepare(ConvNet(), x), [x], page, "calibrate"),
        (calibrated(ConvNet(), x), [], page, "needs batches"),
        (calibrated(ConvNet(), x), [x], tmp_path / "no" / "report.html", "does not exist"),
    ):
        with pytest.raises(QuantizationError, match=message):
            qatkit.report(model, batches, path)
    assert page.read_text() == "old"


def test_the_pages_recipe_file_keeps_the_blocks_that_the_name_got_on_its_target(tmp_path):
    model, data = language_models.build(num_hidden_layers=1)[0], language_models.batches(1)
    found = qatkit.report(qatkit.prepare(model, data[0], "W4", target="vllm"), data, tmp_path / "page.html")
    text = found.path.read_text(encoding="utf-8").split('<pre id="toml">')[1].split("</pre>")[0]
    (tmp_path / "recipe.toml").write_text(html.unescape(text))
    recipe = qatkit.Recipe.load(tmp_path / "recipe.toml")
    assert recipe.weight == qatkit.Format(bits=4, block_size=64) and recipe.rules == found.rules


def test_the_page_of_a_language_model_with_rules_names_its_types_and_no_recipe(tmp_path):
    model, data = language_models.build(num_hidden_layers=1)[0], language_models.batches(1)
    qatkit.prepare(model, data[0], "q8_0", rules=[qatkit.Rule("*", weight=qatkit.Format(type="q4_0"))])
    found = qatkit.report(model, data, tmp_path / "page.html")
    page = found.path.read_text(encoding="utf-8")
    assert found.rules and "types Q4_0-4.50bpw" in page and "KL divergence from float" in page
    assert "recipe q8_0" not in page and 'id="toml"' not in page


@pytest.mark.parametrize(
    ("target", "recipe"),
    [
        ("onnxruntime-genai", "w4"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("llama.cpp", "q4_1"), ("vllm", "w8a8"))),
    ],
)
@pytest.mark.slow
def test_a_tuned_language_models_damage_is_estimated_without_a_run_for_each_layer(target, recipe, monkeypatch):
    model, data = language_models.build(tie_word_embeddings=True)[0].bfloat16(), language_models.batches(2)
    model.model.layers[1].mlp.down_proj.weight.data[:, ::32] *= 30
    qatkit.refine(qatkit.prepare(model, data[0], recipe, target=target), data)
    before, runs, error = snapshot(model), [], Probe.error
    monkeypatch.setattr(Probe, "error", lambda *args: runs.append(args) or error(*args))
    found = qatkit.report(model, data)
    assert_same_state(model, before)
    assert found.is_estimated and len(runs) < len(found.layers) == (14 if target == "vllm" else 15)
    assert "model.layers.1.mlp.down_proj:linear#0" in [layer.name for layer in found.layers[:2]]
    assert math.fsum(layer.share for layer in found.layers) == pytest.approx(1)
    floats = language_models.build(tie_word_embeddings=True)[0].bfloat16()
    floats.model.layers[1].mlp.down_proj.weight.data[:, ::32] *= 30
    with torch.no_grad():
        logits = [torch.cat([each.float()(**batch).logits.flatten(0, 1) for batch in data]) for each in (floats, model)]
    assert found.divergence == pytest.approx(float(kl_divergence(*logits).mean()), rel=0.05)
    assert all(words in str(found) for words in ("KL divergence", "--size", "--effort thorough", "tuned model's"))
    # Blocks may have a shift, or a negative scale.
    assert all(tensor.clipped < 0.05 for layer in found.layers for tensor in layer.tensors)


@pytest.mark.slow
def test_a_weight_outside_the_blocks_is_measured_by_a_run(tmp_path):
    model, data = FAMILIES["gemma4_text"](tmp_path), language_models.batches(1, 1, 16)
    found = qatkit.report(qatkit.prepare(model, data[0], "q4_0"), data)
    table = next(layer for layer in found.layers if "embed_tokens_per_layer" in layer.name)
    assert found.is_estimated and 0 < table.damage < found.error
