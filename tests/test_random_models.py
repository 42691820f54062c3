"""Seeded random models, each run in two ways that have to agree. QATKIT_SWEEP=500 runs that many in place of a few."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import qatkit
from qatkit import kernels
from qatkit.kernels import per_tensor, products
from qatkit.run import simulation
from tests.support import calibrated, needs_integer_kernels, run_file, snr

WIDTH = 8
SEEDS = range(int(os.environ.get("QATKIT_SWEEP", "24")))
ACTIVATIONS = [qatkit.Format(granularity="token"), qatkit.Format(range="learned")]
RECIPES = ["int8", "int8", "w4a8", "w4a4", *(qatkit.Recipe(activation=format) for format in ACTIVATIONS)]


class Step(nn.Module):
    """Computes ``function(x, *parts)``."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def activation(draw):
    return draw.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(inplace=True), nn.SiLU(), nn.Hardswish(), nn.GELU()])


def convolution(draw, inputs=WIDTH):
    size, groups = draw.choice([1, 3]), draw.choice([1, 1, inputs])
    layers = [nn.Conv2d(inputs, WIDTH, size, padding=size // 2, groups=min(groups, WIDTH), bias=draw.random() < 0.5)]
    if draw.random() < 0.7:
        layers.append(nn.BatchNorm2d(WIDTH))
        nn.init.uniform_(layers[-1].weight, 0.5, 1.5)
    return nn.Sequential(*layers, *[activation(draw)] * (draw.random() < 0.7))


def linear(draw, inputs=WIDTH):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH, bias=draw.random() < 0.7), *[activation(draw)] * (draw.random() < 0.6)
    )


def add_in_place(x, layer):
    y = layer(x).clone()
    y += x
    return F.relu(y, inplace=True)


def attend(x, norm, q, k, v):
    x = norm(x)
    return x + F.scaled_dot_product_attention(q(x), k(x), v(x))


def random_step(draw, layer):
    axis = 1 if layer is convolution else -1
    steps = [
        lambda: layer(draw),
        lambda: layer(draw),
        lambda: Step(lambda x, f: F.relu(f(x) + x), layer(draw)),
        lambda: Step(add_in_place, layer(draw)),
        lambda: Step(lambda x, f: f(f(x)), layer(draw)),
        lambda: Step(lambda x, f, g: f(x) * torch.sigmoid(g(x)), layer(draw), layer(draw)),
        lambda: Step(lambda x, f, g: g(torch.cat([f(x), x], axis)), layer(draw), layer(draw, 2 * WIDTH)),
        lambda: nn.Dropout(0.2),
    ]
    if layer is convolution:
        steps += [lambda: nn.MaxPool2d(3, 1, 1), lambda: nn.AvgPool2d(3, 1, 1)]
    else:
        steps += [lambda: Step(attend, nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(3)))]
    return draw.choice(steps)()


class RandomModel(nn.Module):
    """Stages of random steps. ``reentrant`` says how those that were drawn for it are checkpointed, if at all."""

    def __init__(self, draw):
        super().__init__()
        layer, self.reentrant = draw.choice([convolution, convolution, linear]), None
        self.shape = (WIDTH, 6, 6) if layer is convolution else (5, WIDTH)
        self.stem, self.head = layer(draw), layer(draw)
        stages = [[random_step(draw, layer) for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 3))]
        self.stages = nn.ModuleList(nn.Sequential(*steps) for steps in stages)
        self.forms = ["module", *draw.choices(["module", "function", "plain"], k=len(stages) - 1)]
        draw.shuffle(self.forms)

    def forward(self, x):
        x = self.stem(x)
        for stage, form in zip(self.stages, self.forms, strict=True):
            run = (lambda x, stage=stage: F.relu(stage(x) + x)) if form == "function" else stage
            plain = self.reentrant is None or form == "plain"
            x = run(x) if plain else checkpoint(run, x, use_reentrant=self.reentrant)
        return self.head(x)


def drawn(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model = RandomModel(draw)
    x = torch.randn(4, *model.shape)
    return calibrated(model, x, draw.choice(RECIPES)), x


def train(model, x):
    """Return the gradients of two steps, between which the ranges move, and the scales after them."""
    torch.manual_seed(0)
    for batch in (x, 1.5 * x.flip(0)):
        model.train()(batch).square().mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return gradients, {name: q.scale for name, q in qatkit.quantizers(model).items() if q.keeps_range}


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@pytest.mark.parametrize("seed", SEEDS)
def test_checkpointing_changes_no_gradient_and_no_range(seed, reentrant):
    plain, x = drawn(seed)
    recomputing = copy.deepcopy(plain)
    recomputing.reentrant = reentrant
    for norm in (module for module in (*plain.modules(), *recomputing.modules()) if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 0.0  # In PyTorch itself, a recomputation moves the statistics a second time.
    torch.testing.assert_close(train(recomputing, x), train(plain, x))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_fused_kernels_train_as_the_reference_does(seed):
    model, x = drawn(seed)
    with kernels.fused_kernels(False):
        expected = train(copy.deepcopy(model), x)
    torch.testing.assert_close(train(model, x), expected)


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_fast_path_trains_as_the_plain_path_does(seed, monkeypatch):
    def steps(model):
        torch.manual_seed(0)
        for step, batch in enumerate((x, 2 * x, x.flip(0), x[:3], x.flip(1), x)):
            model.train(step not in (3, 4))(batch).square().mean().backward()
            for name, parameter in model.named_parameters():  # Learned steps stay, so that no tie hangs on a last bit.
                parameter.data.mul_(1 + 0.05 * ("qatkit" not in name))
        return {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())

    torch.manual_seed(seed)
    draw = random.Random(seed)
    model = RandomModel(draw)
    x, target = torch.randn(4, *model.shape), draw.choice(["onnxruntime", "litert"])
    plain = copy.deepcopy(
        calibrated(
            model, x, draw.choice(RECIPES if target == "onnxruntime" else [*RECIPES[1:3], RECIPES[-1]]), target=target
        )
    )
    if seed % 2:  # As in a large model, backward rounds the weights again and reads a mask of bits.
        monkeypatch.setattr("qatkit.run.fast_path.weights._FEW_WEIGHTS", 0)
        monkeypatch.setattr(per_tensor, "_TINY", 0)
        monkeypatch.setattr(per_tensor, "_kernels", {})
    found = steps(model)
    monkeypatch.setattr(simulation, "_start_fast_step", lambda run: None)
    torch.testing.assert_close(found, steps(plain))


@needs_integer_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_codes_train_as_floats_do(seed, on_codes, monkeypatch):
    def checked(y, x, weight, bias, geometry):
        """Go on with the float result, so that no later tie hangs on a last bit."""
        with torch.no_grad():
            floats = F.conv2d(x, weight, bias, *geometry) if geometry else F.linear(x, weight, bias)
        torch.testing.assert_close(y, floats)
        return with_gradients(floats, x, weight, bias, geometry)

    model, x = drawn(seed)
    expected, with_gradients = train(copy.deepcopy(model), x), products.with_gradients
    monkeypatch.setattr(products, "with_gradients", checked)
    results = on_codes()
    torch.testing.assert_close(train(model, x), expected)
    weights = [q.format for q in qatkit.quantizers(model).values() if q.role == "weight"]
    assert any(y is not None for y in results) or all((f.bits, f.range) == (8, "learned") for f in weights)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
@pytest.mark.slow
def test_the_file_computes_what_was_trained_on_other_inputs(seed, tmp_path):
    model, x = drawn(seed)
    train(model, x)
    result, other = qatkit.export(model, x, tmp_path / "model.onnx"), torch.randn(16, *model.shape)
    assert result.verified
    # Where a sum lands between two levels, the two may round apart, so most rows are alike and not all.
    rows = sorted(map(snr, model.eval()(other), run_file(result.path, x=other)[0]))
    assert rows[len(rows) // 2] > 40
