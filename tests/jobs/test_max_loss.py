"""``--max-loss``, and ``--size`` for ordinary models."""

import json
import math
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from qatkit.jobs.planning import candidates
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.scoring import loss
from qatkit.jobs.scoring.metrics import METRICS
from qatkit.jobs.tasks import TASKS
from qatkit.tuning.allocation.ladder import Loss
from qatkit.tuning.training.in_model import InModel
from qatkit.tuning.training.trainer import Trainer
from tests.jobs import samples
from tests.jobs.samples import COLOURS
from tests.jobs.test_sizes import bytes_in, least_size, noting
from tests.language_models import build
from tests.support import torchrun


def judging(monkeypatch, points):
    """Have each candidate lose what ``points`` gives for its bits a weight. Return a list that gets those bits."""
    seen, real = [], candidates.expected_loss

    def expected_loss(scorer, batches, **more):
        assert math.isfinite(real(scorer, batches, **more).points)
        seen.append(candidates.mix_of(scorer.loaded.model)["bits_per_weight"])
        return Loss(points(seen[-1]))

    monkeypatch.setattr(candidates, "expected_loss", expected_loss)
    return seen


def sentences():
    words = samples.WORDS
    Path("text.txt").write_text("\n".join(" ".join(words[n // 8**i % 8] for i in range(3)) for n in range(100)))
    return "--data", "text.txt"


def test_a_worse_score_loses():
    worse = {"wer": (0.11, 0.1), "perplexity": (20.2, 20), "bleu": (29, 30)}
    for name in (name for name, metric in METRICS.items() if metric.unit):
        assert METRICS[name].lost(*worse.get(name, (0.79, 0.8))) == pytest.approx(1)


def test_the_standard_error_is_that_of_the_paired_differences():
    labels, floats, ours = [0] * 40, [0] * 20 + [1] * 20, [0] * 12 + [1] * 26 + [0] * 2
    predictions = {name: list(torch.tensor(tops)) for name, tops in (("float", floats), ("ours", ours))}
    loaded = SimpleNamespace(task=TASKS["image classifier"], outputs={"0": 0})
    batches = SimpleNamespace(samples=[Sample((), str(label), "") for label in labels], loaded=loaded)
    found = loss._jackknife("accuracy", SimpleNamespace(predictions=predictions, last_stage="ours"), batches)
    assert found == pytest.approx(float(100 * (torch.tensor(ours) - torch.tensor(floats)).float().std() / 40**0.5))


@pytest.mark.parametrize("sureness", [0.2, 5])
def test_the_expected_loss_on_few_samples_is_near_the_true_one_however_sure_the_model_is(sureness):
    truth = 3 * torch.randn(200_000, 10, dtype=torch.float64)
    labels, noisy = truth.softmax(1).multinomial(1)[:, 0], truth + 0.4 * torch.randn_like(truth)
    lost = 100 * float(((truth.argmax(1) == labels).double() - (noisy.argmax(1) == labels).double()).mean())
    ours, floats = sureness * noisy[:1000], sureness * truth[:1000]
    expected = loss._expected_mistakes(ours, floats, loss._chances_of_classes(floats, labels[:1000], True))
    assert (
        0.6 * lost < expected < 1.7 * lost
    )  # The accuracy on these samples has a standard error as large as the loss.
    without_labels = loss._chances_of_classes(floats, torch.full((1000,), -1), False)
    assert loss._expected_mistakes(ours, floats, without_labels) > 4 * lost


@pytest.mark.slow
def test_the_search_has_its_own_samples_and_the_winner_is_tuned_once(command, colours, monkeypatch):
    searches, corrections = noting(monkeypatch, candidates.Candidates, "choose"), noting(monkeypatch, InModel, "_round")
    scored = noting(monkeypatch, loss.FileScorer, "scores")
    status, result, err = command(*COLOURS, "--max-loss", 1, "--steps", 2, "--report", "page.html", "--json")
    assert status == 0 and result["missed"] is None and Path("page.html").exists(), err
    assert result["loss"] == {
        "score": "accuracy",
        "points": 0,
        "standard_error": pytest.approx(100 / result["samples"]),
    }
    assert result["mix"]["bits_per_weight"] < 5 and result["mix"]["activations"] == ["int8"] and len(corrections) == 1
    search = searches[0][0][0]
    parts = [
        {sample.identity for sample in some.samples} for some in (search.training, search.searched, scored[0][0][2])
    ]
    assert all(parts) and len(set().union(*parts)) == sum(map(len, parts))
    assert samples.left_behind() == {"out.onnx", "page.html"}


@pytest.mark.slow
def test_a_stopped_search_keeps_its_candidates_and_layers_go_to_float_last(command, colours, monkeypatch):
    tried, given = judging(monkeypatch, lambda bits: 0.5 if bits > 8 else 1000), (*COLOURS, "--steps", 2, "--max-loss")
    status, out, err = command(*given, 1)
    assert status == 0 and "is within --max-loss 1" in out and "% float" in out, err
    first_float = next(place for place, bits in enumerate(tried) if bits > 8)
    assert min(tried) < 5 and tried[first_float - 1] == 8
    whole, count, run = Path("out.onnx").read_bytes(), err.count("Candidate"), Trainer.run
    runs = []

    def stopping(*arguments, **more):
        runs.append(None)
        return os.kill(os.getpid(), signal.SIGINT) if len(runs) == 2 else run(*arguments, **more)

    monkeypatch.setattr(Trainer, "run", stopping)
    assert command(*given, 1)[0] == 130
    assert "made with --max-loss 1.0, not 2.0" in command(*given, 2, "--resume")[2]
    status, _, err = command(*given, 1, "--resume")
    assert status == 0 and "Resuming from out.checkpoint" in err
    assert Path("out.onnx").read_bytes() == whole
    assert len(runs) == count + 2  # Beside the candidates: the one that was stopped, and taking up the winner.


@pytest.mark.slow
def test_a_file_that_misses_is_written_and_the_status_is_3(command, monkeypatch):
    samples.sentence_encoder(Path("model"))
    judging(monkeypatch, lambda bits: 0)
    given = "model", *sentences(), "-o", "x.onnx", "--steps", 0, "--max-loss", 0, "--json"
    status, result, err = command("quantize", *given)
    assert status == 3 and result["verified"] and Path("x.onnx").exists() and result["missed"] in err
    floats, ours = (score["cosine"] for score in result["scores"].values())
    assert result["loss"]["points"] == pytest.approx(100 * (floats - ours))
    assert 0 < result["loss"]["standard_error"] < result["loss"]["points"]


@pytest.mark.slow
def test_a_language_models_candidates_share_their_rounding(command, monkeypatch):
    for part in build(width=128):
        part.save_pretrained("tiny")
    tried = judging(monkeypatch, lambda bits: 0 if bits > 7 else 1e6)
    given = "tiny", "-o", "x.gguf", "--max-loss", 50, "--effort", "quick", "--max-length", 32, "--json"
    status, result, err = command("quantize", *given)
    assert status == 0 and result["mix"]["bits_per_weight"] == min(bits for bits in tried if bits > 7), err
    assert "Rounding blocks" not in err.rpartition("Candidate")[2] and len(tried) > 1
    floats, tuned = (result["scores"][stage]["perplexity"] for stage in ("float", "tuned"))
    assert (
        result["loss"]["points"] == pytest.approx(100 * (tuned / floats - 1)) and result["loss"]["standard_error"] > 0
    )
    assert "--max-loss 50 " in (card := Path("x.gguf.md").read_text()) and "--recipe" not in card


@pytest.mark.slow
def test_under_torchrun_the_ranks_choose_together(colours, tmp_path):
    paths = f"{tmp_path}/net.py:build", "--data", tmp_path / "photos", "-o", tmp_path / "out.onnx", "--device", "cpu"
    done = torchrun(2, "-m", "qatkit", "quantize", *paths, "--steps", 2, "--batch-size", 4, "--max-loss", 1, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["ranks"] == 2 and result["mix"]["bits_per_weight"] < 5


@pytest.mark.slow
def test_an_ordinary_models_files_fit_their_sizes(command, colours):
    given = "net.py:build", "--data", "photos", "--steps", 2, "-o"
    sizes = [least_size(command, *given, "out.onnx") + more for more in (0, 100_000)]
    status, result, err = command("quantize", *given, "{size}.onnx", "--size", ",".join(map(str, sizes)), "--json")
    assert status == 0 and all(bytes_in(f"{size}.onnx") <= size for size in sizes), err
    small, large = (data["mix"]["bits_per_weight"] for data in result["outputs"])
    assert 4 <= small < 7 < large == 8


@pytest.mark.phones
@pytest.mark.parametrize(
    ("suffix", "package", "budget"), [("tflite", "litert_torch", "--max-loss 1"), ("pte", "executorch", "--size 100kB")]
)
def test_a_phones_file_is_chosen_for_a_budget(command, colours, suffix, package, budget):
    pytest.importorskip(package)
    given = "net.py:build", "--data", "photos", "-o", f"out.{suffix}", "--steps", 0, "--json"
    status, result, err = command("quantize", *given, *budget.split())
    assert status == 0 and result["verified"], err
    assert (result["mix"]["bits_per_weight"] < 8) == ("loss" in budget)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--max-loss -1", "must be 0 or more"),
        ("--max-loss nan", "must be 0 or more"),
        ("--max-loss 1 --size 1MB", "leave one out"),
        ("--max-loss 1 --minutes 5", "not --minutes"),
        ("--max-loss 1 --recipe int8,w4", "one --recipe at most"),
    ],
)
def test_wrong_options_are_named(command, colours, arguments, said):
    status, _, err = command(*COLOURS, *arguments.split())
    assert status == 1 and said in err and not samples.left_behind()
