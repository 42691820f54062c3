"""A PEFT adapter as the command's MODEL."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from qatkit import QuantizationError
from qatkit.jobs.loading import hub
from qatkit.models.pretrained import edited
from tests.families import FAMILIES
from tests.jobs import samples

IDS = torch.arange(3, 11)[None]
ATTENTION = ["q_proj", "v_proj"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(family="qwen2", **options):
    FAMILIES[family]("base", **options)
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def trained(model, folder="adapter", config=peft.LoraConfig, **settings):
    """Save an adapter with all that it trains moved, and return PEFT's unmerged model."""
    wrapped = peft.get_peft_model(model, config(**settings)).eval()
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    wrapped.save_pretrained(folder)
    return wrapped


def load(name="adapter"):
    return hub.Repository(name).load(dtype="auto")


def assert_same(loaded, wrapped, ids=IDS):
    assert not any("peft" in type(module).__module__ for module in loaded.model.modules())
    assert all(parameter.requires_grad for parameter in loaded.model.parameters())
    assert_close(loaded.model.eval()(input_ids=ids).logits, wrapped(input_ids=ids).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": "all-linear", "use_dora": True, "task_type": "CAUSAL_LM"}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]}, False),
        ({"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ATTENTION, "trainable_token_indices": [4, 5]}, True),
        ({"config": peft.IA3Config}, True),
    ],
)
def test_the_merged_model_computes_what_peft_does(settings, stays_tied):
    wrapped = trained(base(), **settings)
    assert_same(loaded := load(), wrapped)
    model = loaded.model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings == stays_tied


def test_bfloat16_is_rounded_once():
    model = base("qwen3_moe", dtype=torch.bfloat16).float()
    wrapped = trained(model, target_modules=ATTENTION, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    expected = wrapped.merge_and_unload().bfloat16().state_dict()
    assert_close(load().model.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "saved"), [("llama", ["embed_tokens", "lm_head"]), ("qwen2", None)])
def test_its_tokens_and_its_template_are_used(family, saved):
    model, tokenizer = base(family), transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{{ messages[0].content }}<tool>"
    model.resize_token_embeddings(rows := model.config.vocab_size + 8, mean_resizing=False)
    wrapped = trained(model, target_modules=ATTENTION, modules_to_save=saved)
    tokenizer.save_pretrained("adapter")
    assert_same(loaded := load(), wrapped, torch.tensor([[5, rows - 1, 6]]))
    assert loaded.model.config.vocab_size == rows and loaded.preprocessor.tokenize("<tool>") == ["<tool>"]
    assert loaded.as_text([{"role": "user", "content": "Hi"}]) == "Hi<tool>"


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])  # The first is trained without its vision tower.
def test_the_base_keeps_its_vision_tower(family):
    wrapped = trained(base(family), target_modules=ATTENTION, modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    assert_same(loaded := load(), wrapped)
    assert type(loaded.model).__name__.endswith("ForConditionalGeneration")


@pytest.mark.parametrize(("labels", "kind"), [(5, "text classifier"), (1, "reranker")])
def test_a_classifier_gets_its_head_from_the_adapter(labels, kind):
    samples.with_tokenizer(transformers.BertModel(transformers.BertConfig(**samples.BERT)), Path("base"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=labels)
    wrapped = trained(model, task_type="SEQ_CLS")
    assert_same(loaded := load(), wrapped, IDS % 5)
    assert loaded.task.name == kind


def test_a_relative_base_is_found_from_elsewhere(monkeypatch):
    wrapped = trained(base(), "runs/last", target_modules=ATTENTION)
    monkeypatch.chdir("runs")
    assert_same(load("last"), wrapped)


def test_an_adapter_in_its_bases_folder_is_merged_once():
    wrapped = trained(base(), "base", target_modules=ATTENTION)
    assert_same(load("base"), wrapped)


@pytest.mark.parametrize(("name", "revision"), [("unsloth/base", "v1"), ("unsloth/base-unsloth-bnb-4bit", "unsloth")])
def test_the_base_comes_from_the_hub_at_the_adapters_revision(monkeypatch, name, revision):
    """The hub's cache holds one commit of each, and the network is off."""
    wrapped = trained(base(), target_modules=ATTENTION)
    with edited(Path("adapter/adapter_config.json")) as config:
        config |= {"base_model_name_or_path": name, "revision": revision}
    for folder, branch in (("adapter", "v2"), ("base", "v1" if revision == "v1" else "main")):
        shutil.copytree(folder, f"cache/models--unsloth--{folder}/snapshots/{'a' * 40}")
        (refs := Path(f"cache/models--unsloth--{folder}/refs")).mkdir()
        (refs / branch).write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same(loaded := hub.Repository("unsloth/adapter", revision="v2").load(), wrapped)
    assert loaded.model.config.name_or_path == "unsloth/base" and "v1" not in loaded.model.config.to_json_string()


@pytest.mark.parametrize(
    ("adapter", "settings", "said"),
    [
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, {}, "PROMPT_TUNING adapter, which can't be merged"),
        ({"alora_invocation_tokens": [1]}, {}, "with alora_invocation_tokens"),
        ({"base_model_name_or_path": None}, {}, "names no base"),
        ({"base_model_name_or_path": "/content/gone"}, {}, "the folder /content/gone"),
        ({}, {"quantization_config": {"quant_method": "bitsandbytes"}}, "base_model_name_or_path"),
        ({}, {"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "OPTForCausalLM"),
    ],
)
def test_the_configs_are_enough_to_refuse(command, adapter, settings, said):
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "base"} | adapter
    for path, content in (("adapter/adapter_config", adapter), ("base/config", {"model_type": "llama"} | settings)):
        Path(path).parent.mkdir()
        Path(f"{path}.json").write_text(json.dumps(content))
    status, _, err = command("quantize", "adapter", "-o", "out.gguf")
    assert status == 1 and said in err


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"num_hidden_layers": 3}, "it lacks model.layers.2"),
        ({"num_key_value_heads": 4}, "does not fit its base"),
    ],
)
def test_another_base_is_refused(changes, said):
    trained(base(), target_modules=ATTENTION)
    FAMILIES["qwen2"]("base", **changes)
    with pytest.raises(QuantizationError, match=said):
        load()
