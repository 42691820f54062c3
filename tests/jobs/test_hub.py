"""Checkpoints that the command refuses, and how early."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from qatkit import QuantizationError
from qatkit.jobs.loading import hub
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
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "out.onnx", "quantized already, with fp8"),
        ({"quantization": {"bits": 4}}, "folder", "quantized already"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "out.gguf", "OPTForCausalLM"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "folder", "OPTForCausalLM"),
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
