"""Checkpoints that the command refuses, and how early."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from qatkit import QuantizationError
from qatkit.jobs.loading import function, hub
from qatkit.jobs.options import Options
from tests.jobs import samples


def without(folder, *words):
    weights = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    kept = {key: tensor for key, tensor in weights.items() if not any(word in key for word in words)}
    assert len(kept) < len(weights)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return hub.Repository(str(folder))


@pytest.mark.parametrize("word", ["output.dense.weight", "pooler", "classifier", "."])
def test_missing_weights_are_refused(tmp_path, word):
    samples.text_classifier(tmp_path)
    with pytest.raises(QuantizationError, match=f"lacks .*{word}"):
        without(tmp_path, word).load()


@pytest.mark.parametrize(("save", "word"), [(samples.sentence_encoder, "pooler"), (samples.wav2vec2, "masked_spec")])
def test_weights_that_are_never_read_may_be_missing(tmp_path, save, word):
    save(tmp_path)
    assert without(tmp_path, word).load().model is not None


@pytest.mark.parametrize(
    ("settings", "output", "said"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "out.gguf", "quantized already, with gptq"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "out.onnx", "quantized already, with awq"),
        ({"quantization": {"bits": 4}}, "folder", "quantized already"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "out.gguf", "OPTForCausalLM"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "folder", "OPTForCausalLM"),
        ({"model_type": "arcee", "architectures": ["ArceeForCausalLM"]}, "folder", "--target vllm"),
    ],
)
def test_a_config_alone_is_enough_to_refuse(command, settings, output, said):
    Path("model").mkdir()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | settings
    Path("model/config.json").write_text(json.dumps(config))
    status, result, _ = command("quantize", "model", "-o", output, "--json")
    assert status == 1 and said in result["error"]


@pytest.mark.parametrize(
    ("kind", "said"),
    [(errors.GatedRepoError, "it is gated.*hf auth login"), (errors.RevisionNotFoundError, "--revision v9")],
)
def test_the_hubs_refusals_are_named(monkeypatch, kind, said):
    def refuse(*_, **__):
        raise OSError("transformers' own words") from kind("refused", response=mock.MagicMock())

    monkeypatch.setattr(transformers.utils, "cached_file", refuse)
    with pytest.raises(QuantizationError, match=said):
        hub.Repository("someone/model", revision="v9").load()


def test_every_file_comes_from_the_revision(tmp_path, monkeypatch):
    """The hub's cache holds two commits of one model, and the network is off."""
    cache, commits = tmp_path / "models--someone--model", {"main": "a" * 40, "v1": "b" * 40}
    model = samples.text_classifier(cache / "snapshots" / commits["v1"])
    shutil.copytree(cache / "snapshots" / commits["v1"], main := cache / "snapshots" / commits["main"])
    for file in main.iterdir():
        file.write_text("damaged")
    (cache / "refs").mkdir()
    for name, commit in commits.items():
        (cache / "refs" / name).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    loaded = hub.Repository("someone/model", revision="v1").load()
    assert loaded.model.classifier.weight.equal(model.classifier.weight)
    assert loaded.preprocessor.tokenize("good film") == ["good", "film"]


def through_a_function(folder, then="", auto="ForSequenceClassification"):
    lines = "import copy, peft, transformers", "def build():"
    body = f"model = transformers.AutoModel{auto}.from_pretrained({str(folder)!r})", then, "return model"
    (path := folder / "net.py").write_text("\n".join([*lines, *(f"    {line}" for line in body)]))
    return function.load(path, "build", Options(model="", output=""))


@pytest.mark.parametrize("word", ["output.dense.weight", "word_embeddings", "classifier", "."])
def test_weights_that_a_function_leaves_random_are_refused_until_it_loads_them(tmp_path, word):
    samples.text_classifier(tmp_path)
    without(tmp_path, word)
    with pytest.raises(QuantizationError, match=f"net.py:build: its checkpoint lacks .*{word}.*load_state_dict"):
        through_a_function(tmp_path, "model.half()")
    assert through_a_function(tmp_path, "model.load_state_dict(copy.deepcopy(model.state_dict()))").model


@pytest.mark.parametrize(
    "then",
    [
        "model = copy.deepcopy(model); model.load_state_dict(copy.deepcopy(model.state_dict()))",
        "model.resize_token_embeddings(999, mean_resizing=False)",
        "model = peft.get_peft_model(model, peft.LoraConfig(target_modules=['query']))",
    ],
)
def test_a_function_may_change_a_whole_model(tmp_path, then):
    samples.text_classifier(tmp_path)
    assert through_a_function(tmp_path, then).task.name == "text classifier"


def test_a_function_may_lack_an_unread_pooler_but_not_return_a_quantized_model(tmp_path):
    samples.text_classifier(tmp_path)
    without(tmp_path, "pooler")
    assert through_a_function(tmp_path, auto="").task.name == "sentence encoder"
    with pytest.raises(QuantizationError, match="quantized already, with gptq"):
        through_a_function(tmp_path, "model.config.quantization_config = {'quant_method': 'gptq'}", auto="")


def test_a_weight_of_another_shape_than_the_configs_is_named(tmp_path):
    samples.text_classifier(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"vocab_size": 999}))
    with pytest.raises(QuantizationError, match=r"lacks .*word_embeddings.weight of shape \[999"):
        hub.Repository(str(tmp_path)).load()


def test_a_timm_folder_that_lacks_a_weight_names_it(tmp_path):
    timm = hub.import_quietly("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    with pytest.raises(QuantizationError, match=r"Missing key.*fc\.weight"):
        without(tmp_path, "fc.").load()


def test_a_functions_tokenizer_splits_the_data_as_the_file_will(tmp_path):
    """GPT2Tokenizer drops the rule for digits that its tokenizer.json has."""
    samples.language_model(tmp_path)
    split, backend = (
        tokenizers.pre_tokenizers,
        tokenizers.Tokenizer(tokenizers.models.BPE({"1": 0, "11": 1}, [("1", "1")])),
    )
    backend.pre_tokenizer = split.Sequence(
        [split.Digits(individual_digits=True), split.ByteLevel(add_prefix_space=False)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    then = "return model, transformers.AutoTokenizer.from_pretrained(model.name_or_path)"
    assert through_a_function(tmp_path, then, "ForCausalLM").preprocessor.tokenize("11") == ["1", "1"]


def test_a_timm_folder_does_not_lose_its_head_to_a_wrong_config(tmp_path):
    timm = hub.import_quietly("timm")
    timm.models.save_for_hf(model := timm.create_model("test_resnet", num_classes=3), tmp_path, safe_serialization=True)
    config = json.loads((path := tmp_path / "config.json").read_text()) | {"model_args": {"num_classes": 3}}
    path.write_text(json.dumps(config | {"num_classes": 5}))
    with pytest.raises(QuantizationError, match="head would be random"):
        hub.Repository(str(tmp_path)).load()
    path.write_text(json.dumps(config))
    assert hub.Repository(str(tmp_path)).load().model.fc.weight.equal(model.fc.weight)


def test_layers_that_the_config_leaves_out_are_named(tmp_path):
    samples.with_tokenizer(
        transformers.BertModel(transformers.BertConfig(**samples.BERT | {"num_hidden_layers": 2})), tmp_path
    )
    transformers.BertConfig(**samples.BERT, architectures=["BertModel"]).save_pretrained(tmp_path)
    with pytest.warns(UserWarning) as said:
        hub.Repository(str(tmp_path)).load()
    assert any("fewer layers than its checkpoint, so encoder.layer.1" in str(each.message) for each in said)
