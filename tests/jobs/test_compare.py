"""``qatkit compare`` and ``qatkit.compare``."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify.tokens import PROSE
from qatkit.jobs.comparing import figures, reference, run, texts
from qatkit.jobs.comparing.results import Comparison, ScoredFile, ScoredText
from qatkit.run.engine import find_engine
from tests import language_models
from tests.language_models import build, needs_llama_cpp, transformers

EXAMPLE = {"input_ids": torch.zeros(1, 8, dtype=torch.int64)}
IDS = torch.randint(0, 600, (3, 33), generator=torch.Generator().manual_seed(0))
IDS[:, 20] = 3  # A special token, which no text gives in llama-perplexity.


def exported(path, recipe, name="llama", **options):
    model, tokenizer = build(name)
    qatkit.prepare(model, EXAMPLE, recipe, **options)
    qatkit.export(model, EXAMPLE, path, tokenizer=tokenizer, verify=False)
    return model


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    for part in build():
        part.save_pretrained(folder / "tiny")
    for recipe in ("f16", "q4_0"):
        exported(folder / f"{recipe}.gguf", recipe)
    return folder


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(run, "Reference", lambda *_: pytest.fail("the float model ran"))


@torch.no_grad()
def by_hand(quantized, ids=IDS):
    """Return the divergence, and the two perplexities."""
    half = ids.shape[1] // 2
    p, q = (model(ids).logits[:, half:-1].log_softmax(-1) for model in (build()[0], quantized))
    perplexities = (float((-y.gather(2, ids[:, half + 1 :, None])).mean().exp()) for y in (p, q))
    return float((p.exp() * (p - q)).sum(-1).mean()), *perplexities


def llama(program, *arguments):
    subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True)


@needs_llama_cpp
@pytest.mark.slow
def test_gguf_files_get_the_exact_ids_and_nothing_is_touched(shelf):
    (model, tokenizer), before = build(), sorted(shelf.rglob("*"))
    found = qatkit.compare(model.train(), [shelf / "q4_0.gguf", shelf / "f16.gguf"], [IDS], tokenizer=tokenizer)
    assert model.training and find_engine(model) is None and sorted(shelf.rglob("*")) == before
    divergence, floats, quantized = by_hand(qatkit.prepare(build()[0], EXAMPLE, "q4_0"))
    (small,), (exact,) = (file.scores for file in found.files)
    assert found.texts[0][:4] == ("batches", 3, 33, 48) and found.texts[0].perplexity.value == pytest.approx(
        floats, 1e-4
    )
    assert small.divergence.value == pytest.approx(divergence, rel=0.05)  # llama.cpp rounds the activations too.
    assert small.perplexity.value == pytest.approx(quantized, rel=0.02)
    assert exact.divergence.value < 1e-5 and exact.agreement.value > 0.95 and exact.ratio.value < 1e-2
    assert found.files[0].size == (shelf / "q4_0.gguf").stat().st_size and found.files[0].tokens_per_second.value > 0


@needs_llama_cpp
@pytest.mark.slow
def test_other_tools_files_split_or_whole_score_as_in_llama_perplexity(shelf, tmp_path):
    if not llama_cpp.installed("gguf-split"):
        pytest.skip("llama-gguf-split is not on PATH")
    llama("quantize", shelf / "f16.gguf", theirs := tmp_path / "theirs.gguf", "q4_1", 1)
    llama("gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", theirs, tmp_path / "split")
    parts, saved = sorted(tmp_path.glob("split-*")), tmp_path / "saved"
    (tmp_path / "text").write_text(PROSE * 4)
    options = "-c", 64, "-b", 64, "-t", 1, "--kl-divergence-base", saved
    llama("perplexity", "-m", shelf / "f16.gguf", "-f", tmp_path / "text", "--chunks", 2, *options)
    for _ in range(10):  # It may exit before it has printed its last lines.
        printed = llama_cpp._run("perplexity", "-m", theirs, *options, "--kl-divergence").stdout
        if last := re.search(r"^ +2 +(\S+) ± +\S+ +\S+ ± +\S+ +(\d\.\d{5}) ±", printed, re.MULTILINE):
            break
    ids = torch.from_numpy(np.fromfile(saved, np.int32, 128, offset=20)).view(2, 64).long()
    ids[:, 0] = 1
    whole, split = qatkit.compare(shelf / "tiny", [theirs, *reversed(parts)], [{"input_ids": ids}]).files
    assert whole.scores == split.scores and split.size == sum(part.stat().st_size for part in parts)
    assert whole.scores[0].perplexity.value == pytest.approx(float(last[1]), rel=1e-3)
    assert whole.scores[0].divergence.value == pytest.approx(float(last[2]), rel=0.02)
    parts[-1].unlink()
    with pytest.raises(QuantizationError, match=f"its part {parts[-1].name} is missing"):
        qatkit.compare(shelf / "tiny", parts[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "module"),
    [("vllm", "compressed_tensors"), ("mlx", "mlx_lm"), ("onnxruntime-genai", "onnxruntime_genai")],
)
def test_folders_run_in_their_runtimes_against_the_model_before_tuning(target, module, tmp_path):
    pytest.importorskip(module)
    model, tokenizer = build()
    qatkit.refine(qatkit.prepare(model, EXAMPLE, "w4", target=target), language_models.batches(2))
    result = qatkit.export(model, EXAMPLE, tmp_path / "out", tokenizer=tokenizer, verify=False)
    found = qatkit.compare(model, tmp_path / "out", [IDS], tokenizer=tokenizer)
    file = found.files[0]
    assert file.scores[0].divergence.value == pytest.approx(by_hand(model)[0], rel=0.05)
    assert (file.target, file.size, file.stand_in) == (target, result.size, target == "vllm")
    assert ("in place of vllm, which was not run" in str(found)) == file.stand_in
    with pytest.raises(QuantizationError, match="out: it has hidden_size 64, and the model 32"):
        qatkit.compare(build(width=32)[0], tmp_path / "out", [IDS])
    with pytest.raises(QuantizationError, match="out: it has another vocabulary"):
        qatkit.compare(model, tmp_path / "out", [IDS], tokenizer=language_models.tokenizer("pieces"))


@needs_llama_cpp
@pytest.mark.slow
def test_the_command_scores_each_text_at_each_length(command, shelf):
    Path("book.txt").write_text("\n".join(f"{n}. {PROSE}" for n in range(30)))
    chats = [[{"role": "user", "content": f"Is it {n}?"}, {"role": "assistant", "content": "No."}] for n in range(99)]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    given = "compare", shelf / "tiny", shelf / "q4_0.gguf", "--eval-samples", 2
    data = "--data", "book.txt", "--data", "chats.jsonl", "--max-length", 64, "--max-length", 2048
    status, found, err = command(*given, *data, "--json", "--plot", "plot.svg")
    assert status == 0 and "the model takes 512 tokens" in err, err
    shapes = [(text["name"], text["rows"], text["length"]) for text in found["texts"]]
    assert shapes == [(name, 2, length) for length in (64, 512) for name in ("book.txt", "chats.jsonl")]
    assert len({scores["divergence"]["value"] for scores in found["files"][0]["scores"]}) == 4
    assert sorted(os.listdir()) == ["book.txt", "chats.jsonl", "plot.svg"]
    status, out, err = command(*given)
    assert status == 0 and "Python's manual: 2 rows of 512 tokens, 510 scored" in out and "| q4_0.gguf |" in out, err


@needs_llama_cpp
@pytest.mark.slow
def test_a_bad_file_is_named_before_the_long_work(command, shelf, no_long_work):
    good = (shelf / "q4_0.gguf").read_bytes()
    Path("cut.gguf").write_bytes(good[:-99])
    Path("text.gguf").write_text("no model")
    Path("odd.gguf").write_bytes(good.replace(b"blk.1.ffn_up", b"blk.1.ffn_on"))
    exported("pieces.gguf", "q8_0", "mistral")
    other, tokenizer = build()
    other.get_input_embeddings().weight.data.normal_()
    qatkit.export(qatkit.prepare(other, EXAMPLE, "f16"), EXAMPLE, "other.gguf", tokenizer=tokenizer, verify=False)
    shutil.copytree(shelf / "tiny", "floats")
    for name, said in {
        "none.gguf": "there is no file or folder",
        "cut.gguf": "cut short",
        "text.gguf": "is no GGUF file",
        "odd.gguf": "does not run",
        "pieces.gguf": "another vocabulary",
        "other.gguf": "nothing in common",
        "floats": "no quantized folder",
    }.items():
        status, found, _ = command("compare", shelf / "tiny", shelf / "f16.gguf", name, "--eval-samples", 1, "--json")
        assert status == 1 and name in found["error"] and said in found["error"], found


def test_what_is_missing_is_said_first(command, shelf, no_long_work, monkeypatch):
    given = "compare", "no-such-model/", shelf / "f16.gguf"
    assert ".png or .svg" in command(*given, "--plot", "plot.pdf")[2]
    assert "no file of data" in command(*given, "--data", "none.txt")[2]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "qatkit[plot]" in command(*given, "--plot", "plot.png")[2]
    monkeypatch.setenv("PATH", "")
    assert "there is no llama-perplexity on PATH" in command(*given)[2]


def test_the_float_model_gives_the_same_block_by_block_and_whole(monkeypatch):
    model = build("gemma3", num_hidden_layers=2)[0]
    with torch.no_grad():
        exact = model(IDS[:1]).logits[0, 16:-1]
    for reason in (None, "it has no repeated blocks"):
        monkeypatch.setattr(reference, "why_not_blockwise", lambda _, reason=reason: reason)
        kept = reference.Reference(reference.walkable(model), [IDS[0]], None)
        with kept.running():
            divergence, agreement, loss, own_loss = kept.measure(0, exact, None)
            floor = exact.amax(1, keepdim=True) - 2
            cut = kept.measure(0, exact.maximum(floor) - exact.logsumexp(1, keepdim=True), 2)
        assert divergence.max() < 1e-9 and agreement.all() and loss == pytest.approx(own_loss, abs=1e-4)
        assert cut[0].max() < 1e-9 and cut[2] == pytest.approx(own_loss, abs=1e-4)


def test_an_architecture_with_no_row_in_16_bits_is_run_in_float32():
    config = transformers.BloomConfig(vocab_size=600, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.5)
    model = transformers.BloomForCausalLM(config).eval().bfloat16()
    kept = reference.Reference(reference.walkable(model), [IDS[0]], None)
    with kept.running():
        assert kept.measure(0, copy.deepcopy(model).float()(IDS[:1]).logits[0, 16:-1], None)[0].max() < 1e-9


def test_batches_lose_their_padding_and_short_rows_are_joined():
    (model, tokenizer), ids = build(), torch.arange(10, 50).view(4, 10)
    mask = torch.tensor([[1] * 10, [0] * 4 + [1] * 6, [1] * 7 + [0] * 3, [1] * 6 + [0] * 4])
    rows = texts.from_batches([{"input_ids": ids, "attention_mask": mask}], None, model, tokenizer).rows
    assert rows.tolist() == [[*range(10, 20)], [*range(24, 34)], [1, 34, 35, 36, *range(40, 46)]]
    for batches, said in (
        ([], "at least 8 tokens"),
        ([ids.float()], "matrix of token ids"),
        ([ids + 600], "ids go from 0 to 639"),
        ([ids.repeat(1, 52)], "the model takes 512"),
    ):
        with pytest.raises(QuantizationError, match=said):
            texts.from_batches(batches, None, model, None)


def test_too_little_text_makes_one_shorter_row(tmp_path):
    (model, tokenizer), path = build(), tmp_path / "short.txt"
    path.write_text(text := " ".join(PROSE.split()[:20]))
    with pytest.warns(QuantizationWarning, match="text for only 1 row"):
        (found,) = texts.from_data([path], (), None, model, tokenizer, run.Options(model="", output=""))
    assert found.rows.tolist() == [tokenizer(text).input_ids]


def test_errors_follow_from_rows_and_a_ratio_from_pairs():
    values = np.arange(1.0, 9)[:, None].repeat(100, 1)  # The tokens of a row are all alike.
    found = figures.scores(2 * values, values > 4, np.log(values), values)
    assert found.divergence == pytest.approx((9, 2 * np.sqrt(6 / 8))) and found.ratio == (2, 0)
    assert found.agreement == pytest.approx((0.5, np.sqrt(1 / 28)))
    assert found.divergence_99.value == 16 and 0.5 < found.divergence_99.error < 3
    assert found.perplexity.value == pytest.approx(40320 ** (1 / 8))
    assert figures.mean(values.reshape(1, -1)) == figures.mean(values)


def test_names_stay_text_and_a_broken_file_leaves_the_json_valid(tmp_path):
    pytest.importorskip("matplotlib")
    good, broken = (figures.scores(*[np.full((2, 4), value)] * 4) for value in (0.5, np.nan))
    names = {"a|$\\b$\x1b.gguf": good, "one/x.gguf": good, "two/x.gguf": broken}
    files = [ScoredFile(Path(name), 10, "llama.cpp", "llama.cpp", False, None, [s]) for name, s in names.items()]
    found = Comparison("$\\model$", 40, [ScoredText("text", 2, 10, 8, good.perplexity)], files)
    assert "a\\|$\\b$\\x1b.gguf" in str(found) and str(Path("two/x.gguf")) in str(found)
    assert json.loads(json.dumps(found.as_data(), allow_nan=False))["files"][2]["scores"][0]["ratio"]["value"] is None
    found.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
