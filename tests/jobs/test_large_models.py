"""The command on a language model: its estimate, its limits, what --resume repeats, and what ranks divide."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from qatkit import QuantizationError
from qatkit.jobs import estimate, output
from qatkit.support import scratch
from qatkit.support.sizes import as_bytes
from qatkit.tuning import generation
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.rounding import language
from qatkit.tuning.training.costs import TuningCosts
from qatkit.tuning.training.scoring import TextScorer
from tests.families import FAMILIES
from tests.language_models import build
from tests.support import torchrun

QUANTIZE = ("quantize", "tiny", "-o", "tiny.gguf", "--recipe", "q4_0", "--effort", "quick", "--max-length", 32)


@pytest.fixture(autouse=True)
def _tiny(tmp_path):
    model, tokenizer = build(num_hidden_layers=3)
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "tiny")


def test_a_dry_run_says_the_costs_and_does_no_work(command, monkeypatch):
    monkeypatch.setattr(generation, "generated", None)
    monkeypatch.setattr(language, "round_blocks", None)
    found = []
    for effort in ("quick", "Thorough"):
        status, result, err = command(*QUANTIZE, "--effort", effort, "--dry-run", "--json")
        assert status == 0 and "of memory" in err and os.listdir() == ["tiny"], err
        found.append(result["estimate"])
    assert 0 < found[0]["disk"] < found[1]["disk"] and found[0]["seconds"] > 0 and found[0]["memory"] > 1e8


def test_what_cannot_fit_is_refused_before_any_work(command, monkeypatch):
    monkeypatch.setattr(generation, "generated", None)
    status, _, err = command(*QUANTIZE, "--max-memory", "50MB")
    assert status == 1 and "needs at least" in err and "--max-memory is 50MB" in err
    with monkeypatch.context() as short:
        short.setattr(estimate, "_free_memory", lambda: 1000)
        assert "is free" in command(*QUANTIZE)[2]
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=300_000))
    status, _, err = command(*QUANTIZE)
    assert status == 1 and "of disk beside tiny.gguf" in err and os.listdir() == ["tiny"]


def test_short_of_memory_it_takes_smaller_hessians(command, monkeypatch):
    monkeypatch.setattr(TuningCosts, "memory", lambda self, work: (work.side * 10**9, 0))
    status, result, err = command(*QUANTIZE, "--max-memory", "1TB", "--dry-run", "--json")
    assert status == 0 and "smaller Hessians" in err and result["estimate"]["memory"] < 1e12


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("-o", "x.gguf", "--effort", "fast"), "none of quick, standard, thorough"),
        (("-o", "x.gguf", "--max-memory", "lots"), "such as 500MB"),
        (("-o", "x.onnx", "--dry-run"), "for a language model's"),
    ],
)
def test_wrong_options_are_named(command, arguments, said):
    status, _, err = command("quantize", "tiny", *arguments)
    assert status == 1 and said in err


def test_sizes():
    sizes = [as_bytes("size", text) for text in ("3GB", "4.5 gb", "4GiB", "92M", "1000")]
    assert sizes == [3 * 10**9, 45 * 10**8, 4 << 30, 92 * 10**6, 1000]
    for text in ("", "0GB", "-1GB", "1,5GB", "nan", "9" * 400):
        with pytest.raises(QuantizationError, match="is no size"):
            as_bytes("size", text)


@pytest.mark.slow
def test_resume_repeats_nothing_and_the_weights_stay_in_files(command, monkeypatch):
    calls, stops = Counter(), []

    def counting(owner, name):
        def call(*given, function=getattr(owner, name), **options):  # noqa: B008
            calls[name] += 1
            if (name, calls[name]) in stops:
                os.kill(os.getpid(), signal.SIGINT)
            return function(*given, **options)

        monkeypatch.setattr(owner, name, call)

    for owner, name in (
        *((LanguageHessians, name) for name in ("of_next_block", "_start")),
        *((TextScorer, name) for name in ("_hidden", "_sums")),
        (generation, "generated"),
        (language, "round_blocks"),
    ):
        counting(owner, name)
    export, mapped = output.Output.export, []

    def noting(self, loaded, *given):
        mapped.append(scratch.is_mapped(loaded.model.lm_head.weight))
        return export(self, loaded, *given)

    monkeypatch.setattr(output.Output, "export", noting)
    assert command(*QUANTIZE)[0] == 0 and mapped == [True]
    whole, once = Path("tiny.gguf").read_bytes(), calls.copy()
    Path("tiny.gguf").unlink()
    calls.clear()
    stops += [("of_next_block", 1), ("of_next_block", 3)]
    assert [command(*QUANTIZE, *["--resume"] * resumes)[0] for resumes in (0, 1, 1)] == [130, 130, 0]
    assert calls == once and Path("tiny.gguf").read_bytes() == whole
    assert sorted(os.listdir()) == ["tiny", "tiny.gguf", "tiny.gguf.Modelfile", "tiny.gguf.md"]


@pytest.mark.slow
def test_an_early_error_leaves_no_checkpoint_and_old_work_is_never_used(command, monkeypatch):
    def failing(*_):
        shutil.copytree("tiny.checkpoint.qatkit", "left")
        raise QuantizationError("it failed")

    with monkeypatch.context() as patch:
        patch.setattr(LanguageHessians, "of_next_block", failing)
        assert command(*QUANTIZE)[0] == 1 and sorted(os.listdir()) == ["left", "tiny"]
    Path("left").rename("tiny.checkpoint.qatkit")
    status, result, err = command(*QUANTIZE, "--max-length", 16, "--json")
    assert status == 0 and "Writing text" in err and result["effort"] == "quick"


WATCHED = """
import os, sys
from qatkit.cli import main
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.rounding import language

def counting(weight, *given, real=language.round_blocks):
    os.write(2, f"\\nrounds {os.environ.get('RANK')} {weight.numel()}\\n".encode())
    return real(weight, *given)

def killed(self, layers, real=LanguageHessians.of_next_block):
    return os._exit(9) if os.environ.get("KILL") and "layers.1." in min(layers) else real(self, layers)

language.round_blocks, LanguageHessians.of_next_block = counting, killed
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_killed_run_goes_on(command):
    assert command(*QUANTIZE)[0] == 0
    whole = Path("tiny.gguf").read_bytes()
    program = [sys.executable, "-c", WATCHED, *map(str, QUANTIZE)]
    assert subprocess.run(program, env=os.environ | {"KILL": "1"}, capture_output=True).returncode == 9
    status, _, err = command(*QUANTIZE, "--resume")
    assert status == 0 and "Writing text" not in err and "Running the float" not in err
    assert Path("tiny.gguf").read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granite_moe"])
def test_no_rank_rounds_what_another_does(family, tmp_path):
    model = FAMILIES[family](tmp_path / family)
    (tmp_path / "watched.py").write_text(WATCHED)
    given = "quantize", tmp_path / family, "-o", tmp_path / "out.gguf", *QUANTIZE[4:], "--json"
    done = torchrun(2, tmp_path / "watched.py", *given)
    assert done.returncode == 0, done.stderr
    shares = Counter()
    for _, rank, count in (line.split() for line in done.stderr.splitlines() if line.startswith("rounds")):
        shares[rank] += int(count)
    matrices = sum(p.numel() for name, p in model.named_parameters() if p.dim() > 1 and "router" not in name)
    assert shares.total() == 2 * matrices and min(shares.values()) > 0.7 * matrices  # Plainly, and then by GPTQ.
    scores = json.loads(done.stdout)["scores"]
    assert scores["tuned"]["divergence"] < scores["rounded"]["divergence"]
