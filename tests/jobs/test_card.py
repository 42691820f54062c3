"""The model card of the command's output, and the same in a GGUF file's metadata."""

import json
import os
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import qatkit
from qatkit.deploy.writers.gguf import metadata
from qatkit.deploy.writers.writer import Description, job_description
from qatkit.models.provenance import Provenance, last_name, provenance
from qatkit.support import folders
from qatkit.targets.matching import find_language_model
from tests.jobs import samples
from tests.language_models import batches, build

gguf = pytest.importorskip("gguf")
COMMIT = "a" * 40
LICENSE = "---\nlicense: other\nlicense_name: tiny-1.0\nlicense_link: LICENSE.txt\n---\n# Tiny"
QUICKLY = ("--steps", 0, "--eval-samples", 2, "--effort", "quick")


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """The hub's cache holds "someone/tiny", and the network is off."""
    cache = tmp_path / "cache" / "models--someone--tiny"
    model, tokenizer = build()
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(snapshot := cache / "snapshots" / COMMIT)
    (snapshot / "README.md").write_text(LICENSE)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshot


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith(("general.", "qatkit."))}


def texts(folder, name="my texts.txt"):
    (path := folder / name).write_text("\n".join(f"It is {n} now, and {n + 1} later." for n in range(200)))
    return path


@pytest.mark.slow
def test_a_gguf_file_has_its_card_beside_it_and_in_it(command, on_hub, tmp_path):
    given = "--data", texts(tmp_path), "--eval", texts(tmp_path, "$(held).txt"), "--recipe", "q4_k_s", *QUICKLY
    status, result, err = command("quantize", "someone/tiny", "-o", tmp_path / "a b.gguf", *given, "--json")
    assert status == 0, err
    card, keys = ModelCard.load("a b.gguf.md"), keys_of("a b.gguf")
    link = f"https://huggingface.co/someone/tiny/blob/{COMMIT}/LICENSE.txt"
    assert card.data.to_dict() == {
        "base_model": ["someone/tiny"],
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "tiny-1.0",
        "license_link": link,
        "tags": ["gguf", "quantized", "qatkit"],
    }
    divergence = f"{result['scores']['tuned']['divergence']:.4f}"
    shown = "# someone/tiny, Q4_K_S", COMMIT, f"| tuned | {divergence} |", "llama-cli -m 'a b.gguf'", "| Q5_0 |"
    assert all(words in card.text for words in (*shown, r"tokens from \$(held).txt")), card.text
    assert str(tmp_path) not in card.content + json.dumps(keys) and "--json" not in card.text
    assert [keys[f"general.license{end}"] for end in ("", ".name", ".link")] == ["other", "tiny-1.0", link]
    assert [keys[f"general.base_model.0.{key}"] for key in ("organization", "version")] == ["someone", COMMIT]
    assert json.loads(keys["qatkit.scores"])["tuned"]["KL divergence"] == divergence
    assert command(*shlex.split(keys["qatkit.command"])[1:])[0] == 0
    assert Path("model.gguf").read_bytes() == Path("a b.gguf").read_bytes()


@pytest.mark.slow
def test_a_card_that_the_user_wrote_or_edited_is_kept(command, on_hub):
    run = "quantize", "someone/tiny", "-o", "tiny.gguf", "--recipe"
    assert command(*run, "f16")[0] == command(*run, "bf16")[0] == 0
    text = Path("tiny.gguf.md").read_text(encoding="utf-8")
    assert "BF16" in text
    Path("tiny.gguf.md").write_text(edited := f"{text}Mine.", encoding="utf-8")
    status, _, err = command(*run, "f16")
    assert status == 0 and "tiny.gguf.md is not as qatkit wrote it" in err
    assert Path("tiny.gguf.md").read_text(encoding="utf-8") == edited


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "usage"), [("vllm", "vllm serve ."), ("mlx", "mlx_lm.generate"), ("onnxruntime-genai", "genai.Model")]
)
def test_a_folder_has_a_readme_that_is_not_lost_once_edited(command, on_hub, tmp_path, target, usage):
    pytest.importorskip({"vllm": "compressed_tensors", "mlx": "mlx_lm"}.get(target, "onnxruntime_genai"))
    shutil.copytree(on_hub, local := tmp_path / "<b>[x](y)", ignore=shutil.ignore_patterns("README.md"))
    run = "quantize", local, "-o", "out", "--target", target, "--data", texts(tmp_path), *QUICKLY
    assert command(*run)[0] == 0
    card = ModelCard.load("out/README.md")
    assert list(card.data.to_dict()) == ["tags"] and "licence is not known" in card.text and usage in card.text
    assert r"# \<b\>\[x\](y), w4" in card.text and "quantize '<b>[x](y)' -o quantized/" in card.text
    folders.destination("out")
    Path("out/README.md").write_text(f"{card.content}Mine.", encoding="utf-8")
    status, _, err = command(*run)
    assert status == 1 and "has been edited" in err


@pytest.mark.slow
def test_a_folders_card_stays_within_its_bound(command, on_hub):
    Path("texts.jsonl").write_text("\n".join(json.dumps({"t" * 5000: f"It is {n} now."}) for n in range(400)))
    given = "--target", "vllm", "--data", "texts.jsonl", "--text-column", "t" * 5000, *QUICKLY
    assert command("quantize", "someone/tiny", "-o", "out", *given)[0] == 0
    assert Path("out/README.md").stat().st_size <= folders.CARD_BYTES
    assert "| tuned |" in ModelCard.load("out/README.md").text


@pytest.mark.slow
def test_a_folder_for_optimum_has_one_too(command, tmp_path):
    samples.sentence_encoder(tmp_path / "encoder")
    Path("texts.txt").write_text("\n".join(f"good film {'bad ' * n}" for n in range(12)))
    assert command("quantize", "encoder", "-o", "out", "--data", "texts.txt", "--steps", 0)[0] == 0
    text = ModelCard.load("out/README.md").text
    assert "| calibrated |" in text and "SentenceTransformer(" in text and "latency" not in text


def test_an_adapter_names_its_base_and_a_template_keeps_its_own_metadata(command, on_hub):
    model = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny")
    peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")).save_pretrained("adapter")
    Path("adapter/README.md").write_text("---\nlicense: mit\n---\n")
    assert command("quantize", "adapter", "-o", "float.gguf", "--recipe", "bf16")[0] == 0
    card, before = ModelCard.load("float.gguf.md"), keys_of("float.gguf")
    assert (card.data.base_model, card.data.license) == (["someone/tiny"], "other")
    assert "merged into the weights: adapter, a local folder. Licence: mit." in card.text
    assert [before[f"general.base_model.{key}"] for key in ("count", "0.name", "1.name")] == [2, "adapter", "tiny"]
    (on_hub / "README.md").write_text("---\nlicense: mit\n---\n")
    assert command("quantize", "someone/tiny", "-o", "new.gguf", "--recipe", "f16", "--template", "float.gguf")[0] == 0
    changed = {key for key, value in keys_of("new.gguf").items() if value != before[key]}
    assert changed == {"general.file_type", "qatkit.label", "qatkit.command", "qatkit.types"}


def test_export_writes_the_base_and_its_licence_but_no_card(on_hub, tmp_path):
    model, example = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny"), batches(1)[0]
    qatkit.export(qatkit.prepare(model, example, "q8_0"), example, tmp_path / "model.gguf", verify=False)
    keys = keys_of(tmp_path / "model.gguf")
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/someone/tiny"
    assert keys["general.license.name"] == "tiny-1.0" and not list(tmp_path.glob("*.md"))


def test_the_metadata_stays_within_its_bound():
    model = find_language_model(build()[0], "llama.cpp")
    texts = {"qatkit.command": "é" * folders.CARD_BYTES, "qatkit.label": "Q4_0"}
    token = job_description.set(Description([Provenance("a\udc80", None, {})], texts))
    try:
        keys = metadata.card_keys(model)
    finally:
        job_description.reset(token)
    assert keys == {"general.base_model.count": 1, "general.base_model.0.name": r"a\udc80", "qatkit.label": "Q4_0"}


@pytest.mark.parametrize(
    ("card", "config", "license"),
    [
        ("---\nlicense: [mit]\n---\n", {}, {"license": "mit"}),
        ("No front matter.", {"license": "apache-2.0"}, {"license": "apache-2.0"}),
        ("---\nlicense: {a: 1}\n---\n", {}, {}),
        ("---\nlicense: [\n---\n", {}, {}),
        (f"---\nlicense: {'x' * 999}\n---\n", {}, {}),
    ],
    ids=["list", "config", "table", "broken", "long"],
)
def test_a_licence_is_never_guessed(tmp_path, card, config, license):
    (tmp_path / "README.md").write_text(card)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert provenance(str(tmp_path)) == (tmp_path.name, None, license)


def test_no_name_gives_the_user_away(tmp_path, monkeypatch):
    (home := tmp_path / "alice").mkdir()
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(home))
    monkeypatch.chdir(home)
    assert [last_name(path) for path in (".", home, home / "model")] == ["home", "home", "model"]
