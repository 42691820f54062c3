"""``--size`` and ``--minutes``."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.jobs import estimate, job, training
from qatkit.jobs.planning import sizing
from qatkit.jobs.scoring.blockwise import NextTokenScorer
from qatkit.tuning import generation
from qatkit.tuning.allocation.damage import TunedDamage
from qatkit.tuning.training.effort import EFFORTS
from qatkit.tuning.training.trainer import Trainer
from qatkit.tuning.walker import token_ids
from tests.deploy.test_gguf_embedders import list_modules, saved
from tests.families import FAMILIES
from tests.jobs.test_checkpoints import compressed, shipped
from tests.jobs.test_kept_codes import MXFP4, mxfp4, small_fp8
from tests.language_models import build

QUICK = ("--effort", "quick", "--max-length", 32, "--json")


@pytest.fixture(autouse=True)
def _tiny(tmp_path):
    model, tokenizer = build(width=128)
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "tiny")


def bytes_in(path):
    return sum(file.stat().st_size for file in (Path(path), *Path(path).rglob("*")) if file.is_file())


def least_size(command, *arguments):
    status, _, err = command("quantize", *arguments, "--size", "1kB")
    assert status == 1 and "Writing text" not in err, err
    return int(re.search(r"at least \S+ \(([\d,]+) bytes", err)[1].replace(",", ""))


def noting(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append((given, more)) or real(*given, **more))
    return calls


@pytest.mark.slow
def test_sizes_share_one_measurement_and_the_names_tell_the_types(command, monkeypatch):
    least = least_size(command, "tiny", "-o", "x.gguf")
    assert os.listdir() == ["tiny"]
    measured, sizes = noting(monkeypatch, TunedDamage, "measure"), (least, least + 100_000, 10**9, 2 * 10**9)
    given = "-o", "{recipe}.gguf", "--size", ",".join(map(str, sizes))
    status, result, err = command("quantize", "tiny", *given, *QUICK)
    assert status == 0 and len(measured) == 1, err
    smallest, middle, largest, again = outputs = result["outputs"]
    assert all(bytes_in(data["output"]) <= size for data, size in zip(outputs, sizes, strict=True))
    assert bytes_in(middle["output"]) - bytes_in(smallest["output"]) > 95_000
    assert bytes_in(smallest["output"]) > least - 16_000
    divergences = [data["scores"]["tuned"]["divergence"] for data in outputs[:3]]
    assert divergences == sorted(divergences, reverse=True)
    assert (largest["output"], again["output"]) == ("Q8_0-8.50bpw.gguf", "Q8_0-8.50bpw-2000000000.gguf")
    matrices = [t for t in library().GGUFReader(middle["output"]).tensors if len(t.shape) == 2]
    count = sum(t.n_elements for t in matrices)
    assert middle["mix"]["bits_per_weight"] == pytest.approx(8 * sum(t.n_bytes for t in matrices) / count)
    assert {*middle["mix"]["types"]} == {t.tensor_type.name for t in matrices} and len(middle["mix"]["types"]) > 1
    assert not [name for name in os.listdir() if "checkpoint" in name or name.startswith(".")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "family", "runtime"),
    [("vllm", "qwen3_moe", "compressed_tensors"), ("mlx", "granite_moe", "mlx_lm"), ("mlx", "llama", "mlx_lm")],
)
def test_a_whole_folder_fits(command, tmp_path, target, family, runtime):
    pytest.importorskip(runtime)
    FAMILIES[family](tmp_path / "model")
    given = "model", "-o", "out", "--target", target
    size = least_size(command, *given) + 600_000
    status, result, err = command("quantize", *given, "--size", size, *QUICK)
    assert status == 0 and result["verified"] and len(result["mix"]["types"]) > 1, err
    assert 0.95 * size < bytes_in("out") <= size


@pytest.mark.slow
def test_a_template_data_and_a_report(command, monkeypatch):
    assert command("quantize", "tiny", "-o", "float.gguf", "--recipe", "bf16")[0] == 0
    Path("text.txt").write_text("\n".join(f"the cat {n} sat on a mat, and {n * n} dogs ran." for n in range(60)))
    measured, scored = (
        noting(monkeypatch, TunedDamage, "measure"),
        noting(monkeypatch, NextTokenScorer, "before_tuning"),
    )
    given = "-o", "x-{size}.gguf", "--report", "{recipe}.html", "--template", "float.gguf", "--data", "text.txt"
    status, result, err = command("quantize", "tiny", *given, "--size", "380 kB", *QUICK)
    assert status == 0 and 360_000 < bytes_in("x-380kB.gguf") <= 380_000, err
    assert result["report"] == f"{result['recipe']}.html" and Path(result["report"]).exists()
    rows = {tuple(row) for batch in measured[0][0][1] for row in token_ids(batch).tolist()}
    assert rows and rows.isdisjoint(tuple(sample.tokens) for sample in scored[0][0][1].samples)


@pytest.mark.slow
def test_an_embedder_needs_data(command):
    saved(Path("bert"), "Bert")
    list_modules(Path("bert"), pooling_mode="lasttoken", dense=True)
    Path("text.txt").write_text("\n".join(f"the cat {n} sat on a mat, and {n * n} dogs ran." for n in range(40)))
    given = "bert", "-o", "out", "--target", "vllm"
    assert "--size needs --data" in command("quantize", *given, "--size", "1GB")[2]
    size = least_size(command, *given, "--data", "text.txt") + 100_000
    status, result, err = command("quantize", *given, "--data", "text.txt", "--size", size, *QUICK)
    assert status == 0 and bytes_in("out") <= size and {"int4", "int8"} <= {*result["mix"]["types"]}, err


@pytest.mark.slow
def test_a_checkpoints_own_codes_stay_if_they_fit(command):
    shipped(Path("model"), "gpt_oss", mxfp4, MXFP4)
    least = least_size(command, "model", "-o", "x.gguf")
    status, result, err = command("quantize", "model", "-o", "{size}.gguf", "--size", f"{least + 200_000},1GB", *QUICK)
    small, large = result["outputs"]
    assert status in (0, 3) and len(small["kept_layers"]) < len(large["kept_layers"]) == 4, err


@pytest.mark.slow
@pytest.mark.parametrize("target", ["vllm", "mlx"])
def test_a_widened_checkpoint_counts_in_the_type_that_is_written(command, target):
    pytest.importorskip({"vllm": "compressed_tensors", "mlx": "mlx_lm"}[target])
    shipped(Path("model"), "qwen2", small_fp8((1, 0), "_scale"), compressed("float-quantized"))
    least = least_size(command, *(given := ("model", "-o", "out", "--target", target)))
    status, _, err = command("quantize", *given, "--size", least, *QUICK)
    assert status in (0, 3) and least - 60_000 < bytes_in("out") <= least, err


@pytest.mark.slow
def test_a_stopped_run_keeps_its_types(command, monkeypatch):
    given = "quantize", "tiny", "-o", "x.gguf", *QUICK[:-1], "--size"
    status, out, err = command(*given, "380kB")
    assert status == 0 and re.search(r"take \d\.\d\d bits each: [\d.]+% \w+, ", out), err
    whole, measured = Path("x.gguf").read_bytes(), noting(monkeypatch, TunedDamage, "measure")
    with monkeypatch.context() as patch:
        patch.setattr(training, "train", lambda *_: os.kill(os.getpid(), signal.SIGINT))
        assert command(*given, "380kB")[0] == 130
    assert "made with --size 380000, not 390000" in command(*given, "390kB", "--resume")[2]
    assert command(*given, "380kB", "--resume")[0] == 0
    assert len(measured) == 1 and Path("x.gguf").read_bytes() == whole


@pytest.mark.slow
def test_a_file_over_the_size_is_not_published(command, monkeypatch):
    monkeypatch.setattr(sizing.EstimatedCosts, "overhead", lambda *_: 0)
    status, _, err = command("quantize", "tiny", "-o", "x.gguf", "--size", "380kB", *QUICK)
    assert status == 1 and "over --size 380kB" in err and not Path("x.gguf").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-o x.gguf --size big", "is no size"),
        ("-o x.gguf --size 1GB --recipe q4_0", "leave out --recipe or --size"),
        ("-o x --size 1GB --recipe fp8", "has only one"),
        ("-o x.gguf --minutes 0", "must be above 0"),
        ("-o x.gguf --minutes nan", "must be above 0"),
        ("-o x.gguf --minutes 5 --steps 0", "--minutes and --steps"),
        ("-o x.gguf --minutes 5 --effort quick", "--minutes and --effort quick"),
    ],
)
def test_wrong_options_are_named(command, arguments, said):
    status, _, err = command("quantize", "tiny", *arguments.split())
    assert status == 1 and said in err and os.listdir() == ["tiny"]


def test_more_minutes_buy_more_text(command, monkeypatch):
    monkeypatch.setattr(generation, "estimate", lambda model, tokens, *_: generation.Cost(tokens / 5, 0, 0))
    monkeypatch.setattr(estimate.RunCosts, "_seconds", lambda *_: (0, 0))
    for minutes in (100, 1000):
        status, result, err = command("quantize", "tiny", "-o", "x.gguf", "--minutes", minutes, "--dry-run", "--json")
        assert status == 0 and 0.8 < result["estimate"]["seconds"] / 60 / minutes < 1.01 and "warning" not in err


@pytest.mark.slow
def test_too_few_minutes_give_the_least_and_a_stopped_run_keeps_its_effort(command, monkeypatch):
    given = "quantize", "tiny", "-o", "x.gguf", "--minutes", 0.001, "--max-length", 32, "--json"
    trainers = noting(monkeypatch, job, "Trainer")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", lambda *_, **__: os.kill(os.getpid(), signal.SIGINT))
        status, _, err = command(*given)
    assert status == 130 and err.index("longer than --minutes") < err.index("Writing text")
    monkeypatch.setattr(estimate, "effort_within", None)
    status, result, err = command(*given, "--resume")
    assert status == 0 and (result["steps"], result["effort"], result["minutes"]) == (0, "thorough", 0.001), err
    assert [more["effort"].tokens for _, more in trainers] == [EFFORTS["quick"].tokens] * 2


@pytest.mark.slow
def test_the_clock_sets_the_steps_of_any_model(command, colours, monkeypatch):
    monkeypatch.setattr(Trainer, "_steps_until", lambda *_: 3)
    trainers = noting(monkeypatch, job, "Trainer")
    status, result, err = command(
        "quantize", "net.py:build", "--data", "photos", "-o", "x.onnx", "--minutes", 600, "--json"
    )
    assert status == 0 and result["steps"] == 3 and 500 < trainers[0][1]["minutes"] < 600, err
