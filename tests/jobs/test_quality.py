"""A file that equals a ruined model is kept, but is no success."""

import re
from pathlib import Path

import pytest
import torch

import qatkit
from qatkit.jobs.scoring import quality
from qatkit.jobs.tasks import measures
from qatkit.targets import TARGETS
from tests.language_models import build

OUTLIER = """
import zlib, torch
from torch import nn

def build():  # Every other row has a huge value, which the model subtracts again.
    model = nn.Sequential(nn.Linear(16, 8, bias=False))
    model[0].weight.data[:, 1] = -model[0].weight.data[:, 0].fill_(0.25)

    def row(text):
        x = torch.randn(16, generator=torch.Generator().manual_seed(zlib.crc32(text.encode())))
        x[:2] = 1000 * x[0]
        return x

    return model, lambda texts: torch.stack([row(text) for text in texts])
"""


def test_a_ruined_model_is_kept_and_exits_with_3_and_the_advice_mends_it(command):
    Path("net.py").write_text(OUTLIER)
    Path("rows.txt").write_text("\n".join(f"row {n}" for n in range(500)))
    run = "quantize", "net.py:build", "--data", "rows.txt", "-o", "out.onnx", "--steps", 0, "--json"
    status, result, err = command(*run, "--recipe", "w8a8")
    assert (status, result["verified"], Path("out.onnx").exists()) == (3, True, True)
    assert err.splitlines()[-1] == f"error: {result['ruined']}"
    assert "of its predictions agree" in result["ruined"]
    status, result, _ = command(*run, *re.search(r"--recipe \w+", result["ruined"])[0].split())
    assert (status, result["ruined"]) == (0, None)


@pytest.mark.parametrize(
    ("ours", "floats", "samples", "said"),
    [
        ({"agreement": 0.0}, {"agreement": 1.0}, 12, "0% of its predictions"),
        ({"agreement": 0.55}, {"agreement": 1.0}, 800, "55% of its predictions"),
        ({"agreement": 0.55}, {"agreement": 1.0}, 11, None),
        ({"agreement": 0.88, "accuracy": 0.78}, {"agreement": 1.0, "accuracy": 0.81}, 500, None),
        ({"agreement": 0.9, "f1": 0.2}, {"agreement": 1.0, "f1": 0.9}, 500, "F1 is 20%"),
        ({"agreement": 0.8, "wer": 0.4}, {"agreement": 1.0, "wer": 0.05}, 50, "word error rate"),
        ({"cosine": 0.87}, {"cosine": 1.0}, 50, "cosine"),
        ({"cosine": None}, {"cosine": 1.0}, 50, "cosine"),
        ({"correlation": 0.3}, {"correlation": 1.0}, 50, "correlation"),
        ({"snr": 2.0}, {"snr": None}, 50, "2.0 dB"),
        ({"perplexity": 300.0, "agreement": 0.9}, {"perplexity": 30.0}, 50, "perplexity"),
        ({"perplexity": None}, {"perplexity": 30.0}, 50, "perplexity"),
        ({"perplexity": 400.0, "divergence": 1.5}, {"perplexity": 380.0}, 50, "KL divergence"),
        ({"perplexity": 36.0, "divergence": 0.17, "agreement": 0.4}, {"perplexity": 30.0}, 50, None),
    ],
)
def test_each_kind_of_score_has_a_floor(ours, floats, samples, said):
    found = quality.ruin(ours, floats, samples)
    assert found is None if said is None else said in found


def test_a_model_that_always_gives_the_most_common_class_is_ruined():
    floats = ["O"] * 900 + ["B-PER"] * 100
    scores = measures._agreement(["O"] * 1000, floats)
    assert scores["agreement"] == 0.9
    assert "most common class" in quality.ruin(scores, measures._agreement(floats, floats), 100)


@pytest.mark.parametrize("target", TARGETS)
def test_the_advice_names_only_recipes_that_the_target_takes(target):
    advice = quality.advice("mine.toml", TARGETS[target], trained=True, has_report=False)
    recipes = re.findall(r"--recipe (\w+)", advice)
    assert recipes
    for recipe in recipes:
        is_language_model = TARGETS[target].is_for_language_models
        model = build()[0] if is_language_model else torch.nn.Linear(4, 4)
        example = torch.arange(8).view(1, 8) if is_language_model else torch.ones(1, 4)
        assert qatkit.quantizers(qatkit.prepare(model, example, recipe, target=target))
