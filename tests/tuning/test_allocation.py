import copy
import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.run.engine import engine_of
from qatkit.tuning import sensitivity
from qatkit.tuning.allocation import knapsack
from tests import language_models
from tests.families import FAMILIES
from tests.mobile import Detector, pictures
from tests.support import assert_same_state, calibrated, snapshot


def stack(broken=None, width=64):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    if broken is not None:
        # The outliers meet an input that is always zero, so they only coarsen the grid.
        with torch.no_grad():
            model[broken - 1].weight[0], model[broken - 1].bias[0], model[broken].weight[:, 0] = 0, 0, 4
    return model


def widths(model):
    return {name: q.format.bits for name, q in qatkit.quantizers(model).items() if q.role == "weight"}


@torch.no_grad()
def error_of(model, x):
    with qatkit.disabled(model.eval()):
        expected = model(x)
    return float((model(x) - expected).norm() / expected.norm())


def damages(model, x):
    return {layer.name: layer.damage for layer in qatkit.report(model, [x]).layers}


@pytest.mark.slow
def test_a_size_budget_holds_for_the_file_and_goes_to_the_broken_layer(tmp_path):
    model, x = stack(broken=1, width=128), torch.randn(16, 128)
    rules = qatkit.choose_bits(model, [x], size=0.235)
    result = qatkit.export(calibrated(model, x, rules=rules), x, tmp_path / "model.onnx")
    assert widths(model) == {"0.weight": 4, "1.weight": 8, "2.weight": 4}
    assert result.size <= 0.235 * result.float_size


def test_an_impossible_size_names_one_that_is_reachable_with_tied_weights_stored_once(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)), torch.randint(500, (2, 8))
    model[1].weight = model[0].weight
    prepared = qatkit.prepare(copy.deepcopy(model), ids, "w4")
    with pytest.raises(QuantizationError, match="smallest reachable") as refusal:
        qatkit.choose_bits(prepared, [ids], size=1000)
    least = int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    rules = qatkit.choose_bits(prepared, [ids], size=least)
    size = qatkit.export(calibrated(model, ids, "w4", rules=rules), ids, tmp_path / "model.onnx").size
    assert 0.95 * least <= size <= least < 500 * 64


@pytest.mark.parametrize(
    ("error", "expected"), [(0.25, [4, 8, 4]), (0.08, [8, 8, 8]), (0.03, [8, None, 8]), (5, [4, 4, 4])]
)
def test_a_tolerated_error_holds_with_the_smallest_widths(error, expected):
    model, x = stack(broken=1), torch.randn(32, 64)
    calibrated(model, x, rules=qatkit.choose_bits(model, [(x, torch.zeros(32))], error=error))
    assert [widths(model).get(f"{index}.weight") for index in range(3)] == expected
    assert error_of(model, x) <= error


def test_the_combination_is_checked_by_a_run_when_errors_add_up():
    model, x = stack(), torch.randn(32, 64)
    with torch.no_grad():  # Equal layers near the identity make equal errors, which add in full.
        model[0].weight.copy_(torch.eye(64) + 0.01 * torch.randn(64, 64))
        for layer in model[1:]:
            layer.weight.copy_(model[0].weight)
    recipe = Recipe(weight=Format(bits=4), activation=None)
    narrow = calibrated(copy.deepcopy(model), x, recipe)
    error = 0.8 * error_of(narrow, x)
    assert sum(d**2 for d in damages(narrow, x).values()) < error**2
    assert error_of(calibrated(model, x, recipe, rules=qatkit.choose_bits(narrow, [x], error=error)), x) <= error


def test_a_prepared_model_keeps_its_state_formats_and_skips():
    model, x = stack(), torch.randn(8, 64)
    recipe = Recipe(weight=Format(block_size=16, symmetric=False), activation=None)
    prepared = calibrated(copy.deepcopy(model), x, recipe, skip="2", rules=[Rule("1", weight=Format())])
    before, seed, outputs = snapshot(prepared), torch.get_rng_state(), prepared(x)
    with pytest.raises(QuantizationError, match=r"least reachable is 0\.00"):
        qatkit.choose_bits(prepared, [x], error=1e-6)
    rules = qatkit.choose_bits(prepared, iter([x]), error=0.9)
    assert_same_state(prepared, before)
    assert prepared.training
    assert torch.equal(torch.get_rng_state(), seed)
    assert torch.equal(prepared(x), outputs)
    found = qatkit.quantizers(qatkit.prepare(model, x, recipe, rules=rules))
    assert {name: (q.format.bits, q.format.block_size) for name, q in found.items()} == {
        "0.weight": (4, 16),
        "1.weight": (4, None),
    }


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Parameter(torch.randn(16, 16) / 4)
        self.attention = nn.MultiheadAttention(16, 2)
        self.parts = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("a[0]", "a0", "a*", "tied")})
        self.parts["tied"].weight = self.parts["a0"].weight

    def forward(self, x):
        x = F.linear(x, self.own)
        x = self.attention(x, x, x)[0]
        for name in ("a[0]", "a0", "a*", "a*", "tied"):
            x = self.parts[name](x)
        return x


TANGLE = ["own", "attention.in_proj_weight", "attention.out_proj.weight"]
TANGLE += [f"parts.{name}.weight" for name in ("a[0]", "a*", "a0")]  # In the order of their last use.


@pytest.mark.parametrize("chosen", range(len(TANGLE)), ids=TANGLE)
def test_rules_hit_exactly_the_intended_layer(chosen, monkeypatch):
    def only_one_in_float(costs, error):
        return [2 if index == chosen else 0 for index in range(len(costs.space.groups))]

    monkeypatch.setattr("qatkit.tuning.allocation.search._within_error", only_one_in_float)
    model, x = Tangle(), torch.randn(5, 2, 16)
    qatkit.prepare(model, x, rules=qatkit.choose_bits(model, [x], error=0.1))
    assert widths(model) == {name: 4 for name in TANGLE if name != TANGLE[chosen]}
    layers = [site for site in engine_of(model).plan.sites() if site.kind == "linear"]
    assert all(bool(site.inputs) == any(site.weights) for site in layers)


def test_a_skipped_child_of_a_layer_stays_skipped():
    model, x = Tangle(), torch.randn(5, 2, 16)
    prepared = qatkit.prepare(copy.deepcopy(model), x, skip="attention.out_proj")
    qatkit.prepare(model, x, rules=qatkit.choose_bits(prepared, [x], error=10))
    assert widths(model) == {name: 4 for name in TANGLE if "out_proj" not in name}


def test_widths_that_the_target_refuses_or_stores_no_smaller_are_not_chosen():
    x = torch.randn(4, 64)
    for recipe, bits in (("int8", 8), (Recipe(weight=Format(bits=4, block_size=64), activation=None), 4)):
        rules = qatkit.choose_bits(qatkit.prepare(stack(), x, recipe, target="tensorrt"), [x], error=10)
        assert [rule.weight.bits for rule in rules] == [bits] * 3


def test_padding_that_the_float_fast_path_drops_is_no_error():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
    batch = {"src": torch.randn(2, 4, 16), "src_key_padding_mask": torch.arange(4) >= torch.tensor([[2], [4]])}
    assert [rule.weight.bits for rule in qatkit.choose_bits(model, [batch], error=0.2)] == [4] * 4


def test_an_endless_stream_of_labelled_mappings_is_cut_short():
    stream = ({"input": torch.randn(2, 64), "target": index} for index in itertools.count())
    assert len(qatkit.choose_bits(stack(), stream, error=10)) == 3
    assert next(stream)["target"] == 8


@pytest.mark.parametrize(
    ("batches", "budget", "message"),
    [
        ([torch.ones(1, 64)], {}, "exactly one"),
        ([torch.ones(1, 64)], {"size": 0.2, "error": 0.1}, "exactly one"),
        ([torch.ones(1, 64)], {"size": 0}, "size must be a positive"),
        ([torch.ones(1, 64)], {"error": float("nan")}, "error must be a positive"),
        ([torch.ones(1, 64)], {"size": "large"}, "size: 'large' is no size"),
        ([torch.ones(1, 64)], {"size": "1kB"}, "size='1kB' allows 1,000 bytes"),
        ([], {"error": 0.1}, "there were none"),
        (torch.ones(1, 64), {"error": 0.1}, "iterable of batches"),
        ([(torch.ones(1, 3), 0)], {"error": 0.1}, "rejected the first batch.*shapes"),
    ],
)
def test_mistakes_are_named(batches, budget, message):
    with pytest.raises(QuantizationError, match=message):
        qatkit.choose_bits(stack(), batches, **budget)


def test_damage_is_that_of_one_layer_alone_and_ranks_the_broken_one_first(monkeypatch):
    model, x = stack(broken=2), torch.randn(256, 64)
    alone = calibrated(copy.deepcopy(model), x, skip=["0", "1"])
    damage = damages(calibrated(model, x), x)
    assert next(iter(damage.items())) == ("2:linear#0", pytest.approx(error_of(alone, x), rel=1e-4))
    monkeypatch.setattr(sensitivity, "SAMPLE", 4096)
    assert damages(model, x) == pytest.approx(damage, rel=0.1)


def test_the_frontier_is_that_of_an_exhaustive_search(monkeypatch):
    rng = random.Random(0)
    items = [[(rng.randrange(100), rng.random()) for _ in range(3)] for _ in range(6)]

    def total(choice):
        return tuple(map(sum, zip(*(item[index] for item, index in zip(items, choice, strict=True)), strict=True)))

    best = []
    for size, cost in sorted(map(total, itertools.product(range(3), repeat=6))):
        if not best or cost < best[-1][1]:
            best.append((size, cost))
    assert [total(choice) for choice in knapsack.frontier(items)] == best
    monkeypatch.setattr(knapsack, "POINTS", 3)
    thinned = [total(choice) for choice in knapsack.frontier(items)]
    assert len(thinned) <= 4 < len(best)
    assert (thinned[0], thinned[-1]) == (best[0], best[-1])


@pytest.mark.slow
def test_a_detector_is_sized_without_its_post_processing():
    assert qatkit.choose_bits(Detector(picks=True), [pictures(2)], size=10**6)


@pytest.mark.parametrize(
    ("target", "recipe"),
    [("onnxruntime-genai", "w4"), ("vllm", "w4"), pytest.param("vllm", "mxfp4", marks=pytest.mark.slow)],
)
def test_a_language_models_size_holds_for_its_folder_and_goes_to_the_broken_layer(target, recipe, tmp_path):
    (model, tokenizer), data = language_models.build(width=256, num_hidden_layers=1), language_models.batches(2)
    model.model.layers[0].self_attn.v_proj.weight.data[:, ::32] *= 20
    prepared = qatkit.prepare(copy.deepcopy(model), data[0], recipe, target=target)
    with pytest.raises(QuantizationError, match="smallest reachable") as refusal:
        qatkit.choose_bits(prepared, data, size=1000)
    size = int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", "")) + 75_000
    qatkit.prepare(model, data[0], recipe, target=target, rules=qatkit.choose_bits(prepared, data, size=size))
    result = qatkit.export(model, data[0], tmp_path / "model", tokenizer=tokenizer, verify=False)
    bits = {name.split(".")[-2]: bits for name, bits in widths(model).items()}
    assert size - 60_000 < result.size <= size
    assert bits["v_proj"] == 8 and 4 in bits.values()
    assert target != "vllm" or bits["q_proj"] == bits["k_proj"] == 8


@pytest.mark.slow
def test_a_table_without_a_hessian_is_not_starved(tmp_path):
    model, data = FAMILIES["gemma4_text"](tmp_path), language_models.batches(3)
    qatkit.prepare(model, data[0], "q8_0")
    size = sum(p.numel() for name, p in model.named_parameters() if "qatkit" not in name) * 7 // 8
    types = {rule.pattern: rule.weight.type for rule in qatkit.choose_bits(model, data, size=f"{size}B")}
    assert types["model.embed_tokens_per_layer"] not in ("q2_k", "q3_k") and len({*types.values()}) > 1
