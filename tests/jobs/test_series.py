"""Several recipes in one run: what they share, their names, and what a stop or a failure leaves."""

import json
import os
import signal
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch

from qatkit import QuantizationError, Recipe
from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.jobs import series
from qatkit.jobs.options import Options
from qatkit.jobs.output import Output
from qatkit.jobs.scoring import quality
from qatkit.tuning import generation
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.training.scoring import TextScorer
from tests.language_models import build
from tests.support import torchrun

QUICK = ("--effort", "quick", "--max-length", 32)
SEVERAL = ("quantize", "tiny", "-o", "{recipe}.gguf", *QUICK, "--recipe")


@pytest.fixture(autouse=True)
def _tiny(tmp_path):
    model, tokenizer = build()
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "tiny")


@pytest.fixture
def calls(monkeypatch):
    found = Counter()
    for owner, name in ((generation, "generated"), (LanguageHessians, "of_next_block"), (TextScorer, "_hidden")):

        def call(*given, name=name, function=getattr(owner, name)):  # noqa: B008
            found["float" if name == "_hidden" and not given[-1] else name] += 1
            return function(*given)

        monkeypatch.setattr(owner, name, call)
    return found


def tensors(path):
    return {tensor.name: tensor.data.tobytes() for tensor in library().GGUFReader(path).tensors}


@pytest.mark.slow
def test_each_file_is_that_of_a_run_alone_and_the_shared_work_is_done_once(command, calls):
    status, result, err = command(*SEVERAL, "f16,Q8_0,q4_0", "--json")
    assert status == 0 and err.count("Expecting") == 1 and "warning" not in err, err
    assert [data["output"] for data in result["outputs"]] == ["q4_0.gguf", "Q8_0.gguf", "f16.gguf"]
    together = calls.copy()
    for data in result["outputs"][:2]:
        calls.clear()
        alone = command("quantize", "tiny", "-o", "alone.gguf", *QUICK, "--recipe", data["recipe"], "--json")[1]
        assert tensors("alone.gguf") == tensors(data["output"])
        assert all(score["divergence"] == data["scores"][s]["divergence"] for s, score in alone["scores"].items())
    assert all(together[name] == calls[name] > 0 for name in ("generated", "of_next_block", "float"))
    assert not [name for name in os.listdir() if "checkpoint" in name or name.startswith(".")]


@pytest.mark.slow
def test_a_recipe_that_trains_shares_the_hessians_of_one_that_does_not(command, calls):
    pytest.importorskip("mlx_lm")
    given = "-o", "{recipe}", "--target", "mlx", "--recipe", "w8,w3", "--max-length", 32, "--json"
    status, result, err = command("quantize", "tiny", *given)
    assert status == 0 and [data["steps"] for data in result["outputs"]] == [16, 0], err
    assert calls["of_next_block"] == 2 and Path("w8/config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [KeyboardInterrupt(), QuantizationError("it failed")])
def test_finished_outputs_outlast_a_stop_and_are_skipped(command, calls, monkeypatch, stop):
    def failing(self, *given, real=Output.export):
        if self.path.name == "q8_0.gguf":
            raise stop
        return real(self, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "export", failing)
        status, result, err = command(*SEVERAL, "q4_0,q8_0", "--json")
    assert status in (1, 130) and "--resume" in err and (status == 130 or len(result["outputs"]) == 1)
    written = Path("q4_0.gguf").stat().st_mtime_ns
    assert "pass --resume" in command(*SEVERAL, "q4_0,q8_0")[2]
    assert "another list of outputs" in command(*SEVERAL, "q4_0,q5_0", "--resume")[2]
    calls.clear()
    status, out, err = command(*SEVERAL, "q4_0,q8_0", "--resume")
    assert status == 0 and not calls and Path("q4_0.gguf").stat().st_mtime_ns == written, err
    assert "q4_0.gguf was written before" in out and "Wrote q8_0.gguf" in out
    assert not [name for name in os.listdir() if "checkpoint" in name]


@pytest.mark.slow
def test_other_models_run_in_turn_and_a_ruined_one_stops_no_other(command, colours, monkeypatch):
    def stopping(self, *given, real=Output.export):
        if self.path.name == "w8.onnx" and not Path("stopped").exists():
            Path("stopped").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return real(self, *given)

    monkeypatch.setattr(Output, "export", stopping)
    monkeypatch.setattr(quality, "verdict", lambda *given: "int8 is ruined" if given[-1] == "int8" else None)
    given = "quantize", "net.py:build", "--data", "photos", "-o", "{recipe}.onnx", "--recipe", "int8,w8", "--steps", 0
    assert command(*given)[0] == 130
    status, out, err = command(*given, "--resume")
    assert status == 3 and "error: int8 is ruined" in err and "Wrote w8.onnx" in out and Path("int8.onnx").exists()


@pytest.mark.slow
def test_one_model_is_alive_at_a_time(command, monkeypatch):
    """Its tuned weights and its scales take disk and memory."""
    models, alive = [], []

    def noting(self, loaded, *given, real=Output.export):
        alive.append(sum(model() is not None for model in models))
        models.append(weakref.ref(loaded.model.lm_head.weight))
        return real(self, loaded, *given)

    monkeypatch.setattr(Output, "export", noting)
    assert command(*SEVERAL, "q4_0,q8_0")[0] == 0 and alive == [0, 0]


@pytest.mark.slow
def test_a_missing_folder_is_made_and_stays_only_with_a_file(command):
    given = "quantize", "tiny", "-o", "out/{recipe}.gguf", "--recipe"
    assert command(*given, "f16,nothing")[0] == 1 and not Path("out").exists()
    assert command(*given, "f16,bf16")[0] == 0 and len([*Path("out").glob("*.gguf")]) == 2


def test_a_dry_run_covers_all(command):
    one, three = (command(*SEVERAL, names, "--dry-run", "--json")[1]["estimate"] for names in ("q4_0", "q4_0,q8_0,f16"))
    assert three["disk"] > one["disk"] + 300_000 and os.listdir() == ["tiny"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-o x.gguf --recipe q4_0,q8_0", "put {recipe} into x.gguf"),
        ("-o x.gguf --size 1GB,2GB", "put {size} into x.gguf"),
        ("-o {recipe}.gguf --recipe q4_0,q8_0 --report r.html", "put {recipe} into r.html"),
        ("-o {size}.gguf --recipe q4_0", "{size} needs --size"),
        ("-o {recipe}.gguf", "{recipe} needs --recipe or --size"),
        ("-o {recipe}.gguf --recipe q4_0,Q4_0", "two of the outputs would be"),
        ("-o {recipe}.gguf --recipe q4_0,", "a comma too many"),
        ("-o {recipe}.gguf --recipe q4_0,q9", "'q9' is no file"),
        ("-o {recipe}.gguf --recipe q4_0,int8", "int8 is not for llama.cpp"),
        ("-o far/out/{recipe}.gguf --recipe q4_0,q8_0", "the folder far/out does not exist"),
        ("-o {recipe} --recipe w4,w3", "give --target"),
        ("-o {recipe} --recipe w4,w8 --size 1GB", "one --recipe at most"),
        ("-o {size}.gguf --size 1GB,1kB", "--size 1kB is too small"),
    ],
)
def test_all_outputs_are_checked_before_any_work(command, arguments, said):
    status, _, err = command("quantize", "tiny", *arguments.split())
    assert status == 1 and said in err and "Writing text" not in err and os.listdir() == ["tiny"]


def test_a_recipes_file_may_have_a_comma_in_its_name(tmp_path):
    Recipe.named("q4_0").save(file := tmp_path / "a,b.toml")
    for recipe, names in ((f"{file}", ["a,b"]), (f"q8_0, {file},q5_0", ["a,b", "q5_0", "q8_0"])):
        options = Options(model="tiny", output=tmp_path / "{recipe}.gguf", recipe=recipe)
        assert [settings.output.stem for settings in series.Series(options, print).outputs] == names


@pytest.mark.slow
def test_ranks_agree_on_the_types_and_meet_again_for_each_output(tmp_path):
    given = tmp_path / "tiny", "-o", tmp_path / "{size}.gguf", "--size", "135kB,160kB", *QUICK, "--json"
    done = torchrun(2, "-m", "qatkit", "quantize", *given)
    assert done.returncode == 0, done.stderr
    for data in json.loads(done.stdout)["outputs"]:
        assert data["ranks"] == 2 and Path(data["output"]).stat().st_size <= data["size"]
        assert data["scores"]["tuned"]["divergence"] < data["scores"]["rounded"]["divergence"]
