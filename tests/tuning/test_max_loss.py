"""``choose_bits`` with ``max_loss``, and the search along a ladder."""

import copy
import math

import pytest
import torch
from torch import nn

import qatkit
from qatkit import QuantizationError, QuantizationWarning, Rule
from qatkit.tuning.allocation.ladder import Loss, Rung, first_within
from tests import language_models
from tests.support import assert_same_state, calibrated, snapshot
from tests.tuning.test_allocation import stack, widths

LADDER = [Rung([index], 1000 + 2 * index, 0.99**index) for index in range(500)]


def closeness(model, x):
    """Return an ``evaluate`` that gives 100 less the relative error of each sample, in per cent."""
    with torch.no_grad():
        expected = model(x)
    return lambda candidate: 100 - 100 * (candidate(x).detach() - expected).norm(dim=-1) / expected.norm(dim=-1)


def mean_of(evaluate):
    return lambda model: float(evaluate(model).mean())


def activations(model):
    return {name: q.format for name, q in qatkit.quantizers(model).items() if q.role == "activation"}


@pytest.mark.parametrize("power", [0.5, 1, 3])
@pytest.mark.parametrize("least", [0, 40, 300, 499])
def test_the_search_finds_the_first_rung_that_holds_or_with_few_trials_one_near_it(least, power):
    def share_of(allocation):
        tried.append(allocation)
        return (LADDER[allocation[0]].damage / LADDER[least].damage) ** power

    tried = []
    assert first_within(LADDER, share_of, 5) == [least] and len(tried) <= 13
    tried = []
    (found,) = first_within(LADDER, share_of, 5, is_costly=True)
    assert least <= found and len(tried) <= 4
    assert power > 1 or LADDER[found].size <= 1.1 * LADDER[least].size


@pytest.mark.parametrize("share", [1.01, math.inf])
def test_a_ladder_on_which_nothing_holds_is_given_up_at_its_last_rung(share):
    tried = []
    assert first_within(LADDER, lambda allocation: tried.append(allocation) or share, 0, is_costly=True) is None
    assert tried[-1] == [499] and len(tried) <= 4


def test_two_standard_errors_are_kept_free_but_at_most_a_third():
    shares = [loss.share_of(3) for loss in (Loss(3), Loss(2.5, 0.25), Loss(2, 100), Loss(-1, 1), Loss(math.nan))]
    assert shares == [1, 1, 1, 0, math.inf]
    assert (Loss(0).share_of(0), Loss(1e-9).share_of(0)) == (0, math.inf)


@pytest.mark.parametrize(
    ("max_loss", "expected"), [(99, [4, 4, 4]), (25, [4, 8, 4]), (8, [8, 8, 8]), (3, [8, None, 8])]
)
def test_the_rules_give_the_smallest_model_within_the_loss(max_loss, expected):
    model, x = stack(broken=1), torch.randn(32, 64)
    evaluate = mean_of(closeness(model, x))
    calibrated(model, x, rules=qatkit.choose_bits(model, [x], evaluate=evaluate, max_loss=max_loss))
    assert [widths(model).get(f"{index}.weight") for index in range(3)] == expected
    assert evaluate(model) >= 100 - max_loss


@pytest.mark.parametrize(("target", "wider"), [("onnxruntime", (8, "token")), ("qnn", (16, "tensor"))])
def test_activations_get_wider_before_a_layer_goes_to_float_and_the_users_rules_stay(target, wider):
    model, x = nn.Sequential(*stack(), nn.Linear(64, 64)), torch.randn(64, 64)
    x[0] *= 300  # One static scale then leaves nothing of the other samples.
    rules, evaluate = [Rule("3", weight=None, activation=None)], mean_of(closeness(model, x))
    prepared = qatkit.prepare(copy.deepcopy(model), x, "int8", target=target, rules=rules)
    rules = qatkit.choose_bits(prepared, [x], evaluate=evaluate, max_loss=5)
    calibrated(model, x, "int8", target=target, rules=rules)
    assert widths(model) == {f"{index}.weight": 8 for index in range(3)}
    assert {(format.bits, format.granularity) for format in activations(model).values()} == {wider}
    assert evaluate(model) >= 95


def test_scores_by_sample_keep_a_margin_for_their_noise():
    model, x = stack(), torch.randn(32, 64)
    by_sample = closeness(model, x)

    def noisy(candidate):  # The mean stays, and the float model has no noise.
        scores = by_sample(candidate)
        return (scores + 10 * (100 - scores.mean()) * torch.tensor([1, -1]).repeat(16)).numpy()

    narrow = calibrated(copy.deepcopy(model), x, rules=qatkit.choose_bits(model, [x], error=10))
    budget = 1.1 * (100 - mean_of(by_sample)(narrow))
    sure, unsure = (qatkit.choose_bits(model, [x], evaluate=e, max_loss=budget) for e in (mean_of(by_sample), noisy))
    assert {rule.weight.bits for rule in sure} == {4} and 8 in {rule.weight.bits for rule in unsure}


def test_candidates_are_judged_after_tune_which_leaves_the_model_alone():
    model, x, tuned = stack(), torch.randn(512, 4) @ torch.randn(4, 64), []  # Rounding can make up for much here.
    evaluate, before = mean_of(closeness(model, x)), snapshot(model)

    def tune(candidate):
        tuned.append(candidate)
        qatkit.refine(candidate, [x])

    assert 8 in {rule.weight.bits for rule in qatkit.choose_bits(model, [x], evaluate=evaluate, max_loss=10)}
    rules = qatkit.choose_bits(model, [x], evaluate=evaluate, max_loss=10, tune=tune)
    assert_same_state(model, before)
    tune(qatkit.prepare(model, x, rules=rules))
    assert len(tuned) == 2 and set(widths(model).values()) == {4} and evaluate(model) == evaluate(tuned[0]) >= 90


def test_a_budget_in_per_cent_for_a_score_from_0_to_1_is_named():
    with pytest.warns(QuantizationWarning, match="pass max_loss=0.01, or return per cent"):
        qatkit.choose_bits(stack(), [torch.randn(4, 64)], evaluate=lambda model: 0.9, max_loss=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_loss": 1}, "max_loss needs evaluate"),
        ({"size": 0.5, "evaluate": len}, "only for max_loss"),
        ({"error": 0.5, "tune": len}, "only for max_loss"),
        ({"max_loss": 1, "size": 0.5, "evaluate": len}, "exactly one"),
        ({"max_loss": -1, "evaluate": len}, "max_loss must be a positive"),
        ({"max_loss": 1, "evaluate": 0.9}, "must be a function"),
        ({"max_loss": 1, "evaluate": lambda model: {"accuracy": 90}}, "must return a number.*not dict"),
        ({"max_loss": 1, "evaluate": lambda model: None}, "must return a number"),
        ({"max_loss": 1, "evaluate": lambda model: math.nan}, "a score of nan"),
        ({"max_loss": 1, "evaluate": lambda model: [-5.0] * len([*model.modules()])}, "score the same samples"),
        ({"max_loss": 1, "evaluate": lambda model: -len([*model.modules()]) * 10}, "out of reach"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(QuantizationError, match=message):
        qatkit.choose_bits(stack(), [torch.randn(4, 64)], **given)


@pytest.mark.slow
def test_a_language_model_gets_the_types_for_a_loss():
    (model, _), data = language_models.build(width=256, num_hidden_layers=1), language_models.batches(2)
    with torch.no_grad():
        expected = model.eval()(**data[0]).logits

    def evaluate(candidate):
        return -100 * float((candidate(**data[0]).logits.detach() - expected).norm() / expected.norm())

    prepared = qatkit.prepare(copy.deepcopy(model), data[0], "w4", target="vllm")
    budget = -evaluate(prepared) / 2
    rules = qatkit.choose_bits(prepared, data, evaluate=evaluate, max_loss=budget)
    qatkit.prepare(model, data[0], "w4", target="vllm", rules=rules)
    assert set(widths(model).values()) == {4, 8} and evaluate(model) >= -budget
