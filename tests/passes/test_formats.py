import dataclasses
import json

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.formats.ranges import RANGE_RULES, SEARCHED
from qatkit.passes.recipe import RECIPES
from qatkit.tuning.calibration import METHODS
from tests.support import ConvNet, TextNet, calibrated, images, snr, text

TOKEN = Format(granularity="token")


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def formats(model):
    return {name: quantizer.format for name, quantizer in qatkit.quantizers(model).items()}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "e5m2"}, "unknown type"),
        ({"type": "e4m3", "bits": 4}, "bits=8"),
        ({"type": "e4m3", "symmetric": False}, "no zero point"),
        ({"type": "e4m3", "range": "ulq"}, "use range='learned'"),
        ({"type": "e4m3", "range": "learned_offset"}, "use range='learned'"),
        ({"granularity": "token", "range": "learned"}, "leave range out"),
        ({"granularity": "token"}, "weights can't have a scale per token"),
    ],
)
def test_formats_that_make_no_sense_are_refused(fields, message):
    with pytest.raises(QuantizationError, match=message):
        Recipe(weight=Format(**fields))


def test_fp8_has_no_fixed_range():
    with pytest.raises(QuantizationError, match="fixes a grid of integers"):
        Recipe(activation=Format(type="e4m3", range="sigmoid"))


@pytest.mark.parametrize(
    "rule",
    [
        name
        for name, rule in RANGE_RULES.items()
        if rule.symmetric is not False and not rule.fixed and name not in (*SEARCHED, "paired")
    ],
)
@pytest.mark.slow
def test_fp8_trains_under_each_rule_and_rounds_as_pytorchs_type(rule):
    format, x = Format(type="e4m3", range=rule), torch.randn(32, 16)
    weight = Format(type="e4m3") if RANGE_RULES[rule].search else format
    model = qatkit.prepare(mlp(), x, Recipe(weight=weight, activation=format))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(parameter.grad.any() for parameter in model.parameters())
    quantizer = qatkit.quantizers(model)["0:linear#0.input"]
    found, scale = quantizer(x), quantizer.scale
    assert torch.equal(found, (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize("method", METHODS)
def test_fp8_calibrates_with_each_method(method):
    x = torch.randn(256, 16)
    model = qatkit.prepare(mlp(), x, "fp8").eval()
    qatkit.calibrate(model, [x], method=method)
    with qatkit.disabled(model):
        expected = model(x)
    assert 20 < snr(expected, model(x)) < 40


@pytest.mark.parametrize("symmetric", [True, False])
def test_each_token_gets_its_own_scale_without_calibration(backend, symmetric):
    x = (torch.randn(2, 3, 16) * torch.tensor([[1e-4], [0], [1e4]])).requires_grad_()
    layer = nn.Linear(16, 4, bias=False)
    qatkit.prepare(layer, x, Recipe(weight=None, activation=dataclasses.replace(TOKEN, symmetric=symmetric))).eval()
    y = layer(x)
    y.sum().backward()
    (quantizer,) = qatkit.quantizers(layer).values()
    step = x.abs().amax(-1) / 127 if symmetric else (x.amax(-1) - x.amin(-1)) / 255
    torch.testing.assert_close(quantizer.scale, step[..., None], atol=1e-12, rtol=1e-6)
    assert 35 < snr(x[:, 0] @ layer.weight.T, y[:, 0]) < 60
    assert not y[:, 1].any()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand_as(x))
    torch.testing.assert_close(layer.weight.grad, torch.ones(6, 4).T @ quantizer(x).flatten(0, 1))
    assert layer(x[:0]).shape == (0, 3, 4)


@pytest.mark.slow
def test_tokens_and_fp8_compile_to_one_graph_for_any_length():
    rules = [Rule("2", weight=Format(type="e4m3"), activation=Format(type="e4m3"))]
    model = calibrated(mlp(), torch.randn(2, 5, 16), Recipe(activation=TOKEN), rules=rules).eval()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 9):
            x = torch.randn(2, length, 16, requires_grad=True)
            results = [(y, *torch.autograd.grad(y.sum(), (x, model[0].weight))) for y in (compiled(x), model(x))]
            torch.testing.assert_close(*results)


def test_convolutions_keep_a_static_scale_under_tokens():
    found = formats(qatkit.prepare(ConvNet(), images(), Recipe(activation=TOKEN)))
    assert [name for name, format in found.items() if format.granularity == "token"] == ["head:linear#0.input"]
    assert found["stem.0:conv#0.input"].range == "moving_minmax"


def test_edge_bits_widen_the_first_and_last_layer_and_rules_win():
    found = formats(qatkit.prepare(ConvNet(), images(), "w4a4"))
    assert {name for name in found if "weight" in name and found[name].bits == 8} == {"stem.0.weight", "head.weight"}
    assert found["stem.0:conv#0.input"].bits == 8
    found = formats(qatkit.prepare(TextNet(), text(), "w4a4", rules=[Rule("embed", weight=Format(bits=2))]))
    assert [found[f"{name}.weight"].bits for name in ("embed", "q", "head")] == [2, 4, 8]
    wide = formats(qatkit.prepare(mlp(), torch.randn(1, 16), dataclasses.replace(Recipe.named("fp8"), edge_bits=16)))
    assert {format.bits for format in wide.values()} == {8}


def test_only_a_recipes_name_bends_to_the_target(monkeypatch):
    monkeypatch.setitem(RECIPES, "w4", Recipe(weight=Format(bits=4, block_size=32, symmetric=False), activation=None))
    found = formats(qatkit.prepare(TextNet(), text(), "w4", target="tensorrt"))
    assert {(format.symmetric, format.block_size) for format in found.values()} == {(True, 64)}
    for recipe in (Recipe.named("w4"), "w4a4", Recipe(activation=TOKEN), Recipe(weight=Format(type="e4m3"))):
        with pytest.raises(QuantizationError, match=r"tensorrt (needs|can't)"):
            qatkit.prepare(TextNet(), text(), recipe, target="tensorrt")


def test_a_checkpoint_without_newer_fields_keeps_the_optimizers_parameters():
    x = torch.randn(8, 16)
    state = calibrated(mlp(), x, Recipe.named("w4a8")).state_dict()
    plan = json.loads(bytes(state["0.qatkit.plan"].tolist()))
    del plan["request"]["recipe_content"]
    for spec in plan["quantizers"].values():
        del spec["format"]["type"]
        del spec["format"]["window"]
    state["0.qatkit.plan"] = torch.tensor(list(json.dumps(plan).encode()), dtype=torch.uint8)
    model = qatkit.prepare(mlp(), x, "w4a8")
    before = list(model.parameters())
    model.load_state_dict(state)
    assert len(before) > 4
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_a_checkpoint_outlives_a_change_to_its_named_recipe(monkeypatch):
    x = torch.randn(8, 16)
    old = calibrated(mlp(), x, "w4").eval()
    monkeypatch.setitem(RECIPES, "w4", Recipe(weight=Format(bits=4, block_size=8), activation=None))
    new = qatkit.prepare(mlp(), x, "w4").eval()
    new.load_state_dict(old.state_dict())
    assert torch.equal(new(x), old(x))
