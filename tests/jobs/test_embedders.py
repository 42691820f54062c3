"""``qatkit quantize`` with embedders and rerankers, for llama.cpp and vLLM."""

import json
import os
from pathlib import Path

import pytest
import torch

from qatkit.deploy.verify.tokens import PROSE
from qatkit.tuning.training.on_disk import OnDisk
from tests.deploy.test_gguf_embedders import list_modules, saved
from tests.families import FAMILIES
from tests.language_models import needs_llama_cpp

pytestmark = needs_llama_cpp


def pairs():
    words = PROSE.split()
    rows = ({"query": " ".join(words[n : n + 3]), "passage": " ".join(words[n % 7 :: 2 + n % 3])} for n in range(36))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "pairs.jsonl"


def test_without_data_an_embedder_is_rounded_and_scored_on_built_in_text(command):
    FAMILIES["bert"]("tiny", dtype=torch.bfloat16, num_hidden_layers=1)
    status, out, err = command("quantize", "tiny", "-o", "tiny.gguf", "--recipe", "q8_0")
    assert status == 0 and "rounded to the nearest levels" in err, err
    assert all(words in out for words in ("verified in llama.cpp", "24 samples of built-in text", "Cosine", "rounded"))
    assert not any(word in out for word in ("Perplexity", "tuned", "Tokens/s"))
    assert sorted(os.listdir()) == ["tiny", "tiny.gguf", "tiny.gguf.Modelfile", "tiny.gguf.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "output"), [("Bert", ["x.gguf"]), ("Qwen3", ["x.gguf"]), ("Bert", ["x", "--target", "vllm"])]
)
def test_with_data_an_embedder_is_tuned(family, output, command):
    saved(Path("tiny"), family)
    list_modules(Path("tiny"), pooling_mode="lasttoken", dense="vllm" in output)
    given = "--data", pairs(), "--text-column", "passage", "--text-column", "query", "--steps", 2, "--batch-size", 4
    status, result, err = command("quantize", "tiny", "-o", *output, *given, "--json")
    assert status == 0 and result["verified"] and result["steps"] == 2, err
    assert result["scores"]["tuned"]["cosine"] > result["scores"]["rounded"]["cosine"]
    assert Path("x/2_Dense/model.safetensors").exists() == ("vllm" in output)


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [False, True])
def test_a_reranker_is_scored_without_the_token_types_that_llama_cpp_drops(has_data, command):
    saved(Path("tiny"), "Bert", "ForSequenceClassification", num_labels=1)
    given = ("--data", pairs(), "--steps", 1) if has_data else ()
    status, result, err = command("quantize", "tiny", "-o", "x.gguf", "--recipe", "q8_0", *given, "--json")
    assert status in (0, 3) and result["verified"] and "first token type" in err, err
    scores = result["scores"]
    assert (status == 3) == (scores["untyped"]["correlation"] < 0.7) == ("No recipe helps" in err)
    assert [*scores] == ["float", "untyped", "rounded", *["tuned"] * has_data]
    assert scores["rounded"]["snr"] == pytest.approx(scores["untyped"]["snr"], abs=1)


@pytest.mark.slow
def test_static_ranges_for_vllm_come_from_the_built_in_text(command):
    FAMILIES["bert"]("tiny", num_hidden_layers=1)
    status, result, err = command("quantize", "tiny", "-o", "x", "--target", "vllm", "--recipe", "fp8", "--json")
    assert status == 0 and result["verified"] and result["scores"]["rounded"]["cosine"] > 0.99, err


@pytest.mark.slow
def test_a_search_scores_the_state_that_an_embedder_would_get(command, monkeypatch):
    saved(Path("tiny"), "Bert", num_hidden_layers=1)
    written, write, loss = [], OnDisk._write, OnDisk.held_back_loss
    monkeypatch.setattr(OnDisk, "held_back_loss", lambda self, stage: loss(self, stage) + (stage != "rounded"))
    monkeypatch.setattr(OnDisk, "_write", lambda self, state: written.append(state) or write(self, state))
    given = "--data", pairs(), "--text-column", "passage", "--steps", 1, "--batch-size", 4, "--max-loss", 50
    status, _, err = command("quantize", "tiny", "-o", "x.gguf", *given)
    assert status == 0, err
    assert len(written) > 1 and not any(state.offsets for state in written)
