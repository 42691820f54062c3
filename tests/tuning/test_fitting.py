"""Fitting each block's last layer, the estimate of what tuning leaves, and training for a given time."""

import copy
import itertools
import types

import pytest
import torch

import qatkit
from qatkit import Format, QuantizationError
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.tuning.allocation.damage import TunedDamage
from qatkit.tuning.training import fitting, trainer
from qatkit.tuning.training.effort import EFFORTS, effort_within
from qatkit.tuning.training.trainer import Trainer
from qatkit.tuning.walker import Walker
from tests.families import FAMILIES
from tests.support import assert_same_state, snapshot
from tests.tuning.test_families import batches
from tests.tuning.test_finetuning import TWO_BITS, mlp, rows
from tests.tuning.test_language_models import prepared


def fitted(model):
    """Return the losses by stage, and the layers whose fit was kept."""
    torch.manual_seed(0)
    tuning = Trainer(model, batches(9, rows=8), steps=1)
    tuning.run()
    candidate = tuning.candidate
    stores = candidate.present.rounded
    return candidate.losses, {name for name, store in stores.items() if store is not candidate.rounding.store}


# Gemma has a norm after the last layer, and GPT-2 stores it transposed.
@pytest.mark.parametrize("name", ["llama", "gpt2", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_blocks_last_layer_makes_up_for_the_others(name):
    losses, layers = fitted(model := prepared(name)[0])
    assert losses["fitted"] < 0.9 * losses["rounded"] and len(layers) == model.config.num_hidden_layers
    assert all(".mlp." in layer and ("down" in layer or "c_proj" in layer) for layer in layers)


@pytest.mark.slow
def test_a_factor_on_the_last_layers_output_is_followed(tmp_path):
    losses, layers = fitted(qatkit.prepare(FAMILIES["granite"](tmp_path), batches(1)[0], "q4_0"))
    assert losses["fitted"] < 0.9 * losses["rounded"] and len(layers) == 2


def test_a_fit_that_is_worse_is_dropped(monkeypatch):
    solve = fitting.BlockFitting._least_squares

    def backwards(*arguments):
        hessian, change = solve(*arguments)
        return hessian, -change

    monkeypatch.setattr(fitting.BlockFitting, "_least_squares", backwards)
    losses, layers = fitted(prepared()[0])
    assert not layers and list(losses) == ["start", "rounded", "distilled"]


@torch.no_grad()
def test_a_type_is_judged_by_what_gptq_leaves_of_its_error():
    """GPTQ removes nearly all error from a layer whose inputs have a low rank, and little from any other."""
    names, costs = [f"model.layers.1.mlp.{layer}_proj.weight" for layer in ("up", "down")], []
    formats = {name: [Format(type="q4_0"), Format(type="q5_0")] for name in names}
    for tokens in (3, 600):
        model, data = (
            prepared()[0],
            [Inputs((), {"input_ids": torch.randint(3, 3 + tokens, (8, 32))}) for _ in range(9)],
        )
        costs.append(TunedDamage(Walker(engine_of(model)), formats).measure(data))
    for name in names:
        assert all(2.5 < four / five < 6 for four, five in (own[name] for own in costs))
        assert costs[0][name][0] < 0.6 * costs[1][name][0]


def test_more_time_buys_more_text_and_then_training():
    short, middle, long = (effort_within(seconds, lambda effort: effort.tokens) for seconds in (1, 16_000, 147_456))
    assert short.tokens == EFFORTS["quick"].tokens and not short.coarse_steps
    assert 0.95 * 16_000 < middle.tokens <= 16_000 and not middle.language_steps
    assert 0.95 * 147_456 < long.tokens <= 147_456 and long.language_steps > EFFORTS["thorough"].language_steps


@pytest.fixture
def clock(monkeypatch):
    """Each look at it takes a second, and the trainer looks once after each step that it times."""
    monkeypatch.setattr(trainer, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))


@pytest.mark.usefixtures("clock")
def test_minutes_give_the_steps_that_fit_and_timing_them_leaves_no_trace():
    data = rows(9)
    model = qatkit.prepare(mlp().eval(), data[0], TWO_BITS)
    counted, timed = copy.deepcopy(model), Trainer(model, data, minutes=1)
    timed.run()
    assert timed.steps == 50 and int(timed.state()["steps"]) == 50
    qatkit.finetune(counted, data, steps=50)
    assert_same_state(model, snapshot(counted))


@pytest.mark.usefixtures("clock")
def test_a_language_model_with_time_to_spare_trains_for_one_pass():
    tuning = Trainer(prepared()[0], batches(5), minutes=60)
    tuning.run()
    assert tuning.steps == 4 and list(tuning.candidate.losses)[-1] == "distilled"


@pytest.mark.parametrize(
    "given", [{"minutes": -1}, {"minutes": "5"}, {"minutes": 1, "steps": 5}, {"minutes": 1, "effort": "quick"}]
)
def test_wrong_minutes_are_refused(given):
    with pytest.raises(QuantizationError, match="minutes"):
        qatkit.finetune(qatkit.prepare(mlp(), rows(1)[0]), rows(1), **given)
