"""PEFT's adapters train as they do in float, and the quantized model is the merged one."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import Format, Recipe
from tests.families import FAMILIES
from tests.language_models import batches, build
from tests.support import snr

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning", "ignore:.*original_module")
orders = pytest.mark.parametrize("first", ["peft", "prepare"])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.mix = nn.Embedding(12, 16), nn.Conv1d(16, 16, 3, padding=1), nn.Linear(16, 16)
        self.attention, self.head = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 4)

    def forward(self, ids):
        x = self.conv(self.embed(ids).mT).mT
        x = x + self.mix(x).tanh()
        return self.head(self.attention(x, x, x, need_weights=False)[0])


def adapted(first, recipe, ids, config):
    """Return a prepared model with trained adapters, and the same in float."""

    def adapt(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, copy.deepcopy(config))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "qatkit" not in name:
                parameter.data.normal_(0, 0.3)
        return model

    plain = Tagger()
    model = copy.deepcopy(plain)
    model = qatkit.prepare(adapt(model), ids, recipe) if first == "peft" else adapt(qatkit.prepare(model, ids, recipe))
    return model, adapt(plain)


DROPOUTS = {
    "lora": peft.LoraConfig(r=2, target_modules=["embed", "conv", "mix"], lora_dropout=0.5),
    "adalora": peft.AdaLoraConfig(init_r=2, target_r=2, target_modules=["mix"], lora_dropout=0.5, total_step=9),
}


@orders
@pytest.mark.parametrize("kind", DROPOUTS)
def test_dropout_is_that_of_float_training(first, kind):
    ids = torch.randint(12, (8, 6))
    found = []
    for model in adapted(first, Recipe(weight=Format(bits=16), activation=None), ids, DROPOUTS[kind]):
        for _ in range(3):
            torch.manual_seed(2), model.zero_grad()
            (y := model.train()(ids)).square().sum().backward()
        found.append([y.detach(), *(p.grad for p in model.parameters() if p.grad is not None)])
        assert not torch.equal(model(ids), y)
    assert min(snr(theirs, ours) for ours, theirs in zip(*found, strict=True)) > 40


OPTIONS = {
    "tokens": {"target_modules": ["mix"], "trainable_token_indices": {"embed": [2, 3]}},
    "attention": {"target_modules": ["attention"]},
    "parameters": {"target_modules": [], "target_parameters": ["mix.weight"]},
    "saved": {"target_modules": ["mix"], "modules_to_save": ["head"]},
}


@orders
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.slow
def test_the_quantized_model_is_the_merged_one(first, option, tmp_path):
    ids, recipe = torch.randint(12, (8, 6)), Recipe(weight=Format(bits=4))
    model, plain = adapted(first, recipe, ids, peft.LoraConfig(r=2, **OPTIONS[option]))
    merged = qatkit.prepare(plain.merge_and_unload(), ids, recipe)
    for each in (model, merged):
        qatkit.calibrate(each.eval(), [ids])
    assert_close(model(ids), merged(ids))
    model(ids).sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    if option in ("tokens", "saved"):
        assert qatkit.export(model, ids, tmp_path / "model.onnx").verified


def test_an_adapter_that_comes_later_is_merged_too():
    ids, recipe = torch.randint(12, (8, 6)), Recipe(weight=Format(bits=4), activation=None)
    pair = adapted("prepare", recipe, ids, peft.LoraConfig(r=2, target_modules=["mix"]))
    for model in pair:
        model(ids), torch.manual_seed(2)
        model.add_adapter("more", peft.LoraConfig(r=2, target_modules=["mix", "head"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "more"])
    assert_close(pair[0](ids), qatkit.prepare(pair[1].merge_and_unload(), ids, recipe)(ids))


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_what_has_no_plain_merged_weight_is_refused_and_the_advice_works(option):
    model, ids = (
        peft.get_peft_model(Tagger(), peft.LoraConfig(target_modules=["mix"], **{option: True})),
        torch.eye(4).long(),
    )
    with pytest.raises(qatkit.QuantizationError, match="merge_and_unload"):
        qatkit.prepare(model, ids)
    assert "mix.weight" in qatkit.quantizers(qatkit.prepare(model.merge_and_unload(), ids))


def test_what_merging_a_prepared_model_returns_is_prepared(tmp_path):
    ids = torch.randint(12, (8, 6))
    model = adapted("peft", "w4a8", ids, peft.LoraConfig(r=2, target_modules=["mix"]))[0].eval()
    qatkit.calibrate(model, [ids])
    wanted, merged = model(ids), model.merge_and_unload()
    assert_close(merged(ids), wanted)
    assert qatkit.finetune(merged, [ids], steps=2) is merged
    assert qatkit.quantizers(merged) == qatkit.quantizers(model)
    with pytest.raises(qatkit.QuantizationError, match="before merge_and_unload"):
        qatkit.save(merged, tmp_path / "model.safetensors")


@orders
def test_a_language_model_exports_with_or_without_pefts_wrapper(first, tmp_path):
    (model, tokenizer), example = build(), batches(1)[0]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    if first == "peft":
        model = qatkit.prepare(peft.get_peft_model(model, config), example, "q8_0").merge_and_unload()
    else:
        model = peft.get_peft_model(qatkit.prepare(model, example, "q8_0"), config)
    assert qatkit.export(model, example, tmp_path / "model.gguf", tokenizer=tokenizer).verified


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name", "skip"),
    [("llama.cpp", "model.gguf", ()), ("vllm", "folder", "*experts"), ("onnxruntime-genai", "folder", ())],
)
def test_adapters_on_experts_and_their_router_are_exported(target, name, skip, tmp_path):
    model, example = FAMILIES["mixtral"](tmp_path / "base", num_hidden_layers=1), batches(1)[0]
    model.config.name_or_path = str(tmp_path / "base")
    adapted = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    recipe = "q4_0" if target == "llama.cpp" else "w4"
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=[], target_parameters=adapted, init_lora_weights=False)
    model = qatkit.prepare(peft.get_peft_model(model, config), example, recipe, target=target, skip=skip)
    warnings.filterwarnings("ignore", "load this folder only with vLLM")
    assert qatkit.export(model, example, tmp_path / name).verified
