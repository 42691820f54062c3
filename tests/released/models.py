"""The models of the stored fixtures. Pickles name these classes, so they keep their names and their forwards."""

import dataclasses
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, Recipe, Rule, passes
from qatkit.targets import TARGETS


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.norm, self.relu, self.head = nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Linear(4, 3)

    def forward(self, x):
        x = self.relu(self.stem(x))
        y = self.norm(self.conv(x))
        y += x
        return self.head(F.adaptive_avg_pool2d(self.relu(y), 1).flatten(1))


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish())
        self.gate = nn.Sequential(nn.Conv2d(8, 2, 1), nn.ReLU(), nn.Conv2d(2, 8, 1), nn.Sigmoid())
        self.project = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.project(x * self.gate(x.mean((2, 3), keepdim=True)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.norm, self.heads = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.norm(x + self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)))
        return x + self.heads(x, x, x, need_weights=False)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(12, 64), nn.Linear(64, 64), nn.Linear(64, 12, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)).tanh())


class Blocks(nn.Module):
    """A layer for each way to store scales. The first three share NVFP4's tensor scale."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(256, 2, bias=False) for name in _BLOCKS})

    def forward(self, x):
        return torch.cat([layer(x) for layer in self.layers.values()], -1)


class Pact(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return x.clamp(-self.alpha, self.alpha)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def gated():
    return nn.Sequential(
        SqueezeExcite(),
        nn.SiLU(),
        nn.Conv2d(4, 4, 1),
        nn.LeakyReLU(),
        nn.Conv2d(4, 4, 1),
        nn.Flatten(),
        nn.Linear(64, 3),
    )


def hand_placed():
    first = qatkit.nn.QuantizedLinear(nn.Linear(8, 16), activation_quantize_type="moving_average_abs_max")
    return nn.Sequential(
        first, qatkit.nn.FakeQuantActLSQPlus(6), nn.Linear(16, 4), qatkit.nn.MovingAverageAbsMaxScale()
    )


def images():
    return torch.randn(2, 3, 6, 6)


def tokens():
    return torch.randn(2, 3, 8)


_LEARNED = Format(bits=4, range="learned")
_TYPES = "mxfp4 q8_0 q6_k q5_1 q5_0 q5_k q4_1 q4_0 q4_k iq4_nl iq4_xs q3_k q2_k"
_BLOCKS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), Format(type="nvfp4")),
    **{name: Format(type=name) for name in _TYPES.split()},
    "searched": Format(bits=4, block_size=32, range="searched"),
    "signed": Format(bits=4, block_size=32, range="searched_signed"),
    "rows": Format(range="searched"),
}
_BY_BLOCKS = Recipe(activation=None, rules=[Rule(f"layers.{name}", weight=format) for name, format in _BLOCKS.items()])
PREPARED = {
    "residual": (Residual, images, Recipe(weight=_LEARNED, activation=Format(range="learned"))),
    "squeeze-excite": (SqueezeExcite, images, "int8"),
    "attention": (Attention, tokens, "int8"),
    "lstm": (Recurrent, tokens, "int8"),
    "per-token": (mlp, tokens, Recipe(activation=Format(granularity="token"))),
    "fp8": (mlp, tokens, "fp8"),
    "tied-w4": (Tied, lambda: torch.randint(12, (2, 3)), "w4"),
    "blocks": (Blocks, lambda: torch.randn(2, 256), _BY_BLOCKS),
}
"""For each: what builds the float model, what makes an input, and the recipe."""

_TRAINED = {"weight_quantize_type": "channel_wise_abs_max", "activation_quantize_type": "moving_average_abs_max"}


def _through(graph, *steps):
    for step in steps:
        step.apply(graph)
    return graph


def _trained(model, make):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        optimizer.zero_grad()
        model(make()).square().mean().backward()
        optimizer.step()
    return model.eval()


def prepared(name):
    build, make, recipe = PREPARED[name]
    if name != "blocks":
        return _trained(qatkit.prepare(build(), make(), recipe), make)
    # The runtimes that have such scales take only whole language models, and none takes all types.
    anything = {"layer_formats": lambda root: lambda node, format, _: format, "refusal": lambda *_: None}
    types = {format.type for format in _BLOCKS.values()}
    target = dataclasses.replace(TARGETS["vllm"], types=types, signed=False, **anything)
    with mock.patch.dict(TARGETS, vllm=target):
        return _trained(qatkit.prepare(build(), make(), recipe, target="vllm"), make)


def _paddle(transform, *finishers):
    graph = _through(qatkit.capture(Residual(), images()), transform, passes.AddQuantDequantPass())
    _trained(passes.OutScaleForTrainingPass().apply(graph).module(), images)
    return _through(graph, *finishers).module()


def _replaced():
    graph = qatkit.capture(_trained(hand_placed(), tokens), tokens())
    with warnings.catch_warnings(action="ignore"):
        return _through(graph, passes.ReplaceFakeQuantDequantPass(), passes.QuantWeightPass()).module()


OTHERS = {
    "converted": (lambda: qatkit.convert(prepared("residual"), images()), images),
    "converted-tied": (lambda: qatkit.convert(prepared("tied-w4"), PREPARED["tied-w4"][1]()), PREPARED["tied-w4"][1]),
    "converted-gated": (lambda: qatkit.convert(_trained(qatkit.prepare(gated(), images()), images), images()), images),
    "hand-placed": (lambda: _trained(hand_placed(), tokens), tokens),
    "replaced": (_replaced, tokens),
    "paddle": (lambda: _paddle(passes.QuantizationTransformPassV2(**_TRAINED, act_preprocess_func=Pact)), images),
    "paddle-frozen": (
        lambda: _paddle(
            passes.QuantizationTransformPass(**_TRAINED), passes.QuantizationFreezePass(), passes.ConvertToInt8Pass()
        ),
        images,
    ),
}
"""Models that ``save`` does not take: what builds each, and what makes an input."""
