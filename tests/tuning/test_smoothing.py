import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, Recipe
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import engine_of
from qatkit.snapshots import evaluating
from qatkit.tuning import sensitivity
from qatkit.tuning.smoothing import equalization, search, statistics
from tests.support import assert_same_state, calibrated, snapshot, snr

WIDTH = 32
LOUD = torch.ones(WIDTH).index_fill(0, torch.tensor([3, 17]), 60)


@torch.no_grad()
def equalized(model, x, recipe="int8"):
    """Equalize, check that the float function stays, and return the gain in dB and the tensors that changed."""
    expected, before = model.eval()(x), snapshot(model)
    plain = snr(expected, calibrated(model, x, recipe)(x))
    with evaluating(model):
        equalization.equalize(engine_of(model), [as_inputs(part) for part in x.chunk(2)])
    qatkit.calibrate(model, [x])
    with qatkit.disabled(model):
        assert torch.equal(model(x), expected) or snr(expected, model(x)) > 110
    after = model.state_dict()
    return snr(expected, model(x)) - plain, {name for name in before if not torch.equal(before[name], after[name])}


class Net(nn.Module):
    """A norm with two outlier channels, and layers to wire up after it."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.norm = wiring, nn.LayerNorm(WIDTH)
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        with torch.no_grad():
            self.norm.weight.copy_(LOUD)
            self.norm.bias.normal_(0, 0.1)
            for layer in (self.a, self.b):
                layer.weight /= LOUD

    def forward(self, x):
        return self.wiring(self, x)


def two_readers(m, x):
    x = F.dropout(m.norm(x), training=m.training)
    return m.a(x) + m.b(x.transpose(0, 1)).transpose(0, 1)


def hand_written(m, x):
    return m.a(m.norm.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype))


def rms_norm(m, x):
    return m.a(F.rms_norm(x, (WIDTH,), m.norm.weight)[:, 1:])


def addmm(m, x):
    return torch.addmm(m.a.bias, m.norm(x).view(-1, WIDTH), m.a.weight)


pytestmark = pytest.mark.filterwarnings("ignore:these stay in float")


@pytest.mark.parametrize("wiring", [two_readers, hand_written, rms_norm, addmm])
def test_outlier_channels_of_a_norm_move_into_its_readers(wiring):
    model = Net(wiring)
    if wiring is addmm:
        model.a.weight.data = model.a.weight.data.T.contiguous()
    gain, changed = equalized(model, torch.randn(4, 9, WIDTH))
    assert gain > 15
    assert {"norm.weight", "a.weight"} <= changed


@pytest.mark.parametrize("wiring", [lambda m, x: m.a(m.c(x).relu()), lambda m, x: m.a(F.silu(m.b(x)) * m.c(x))])
def test_outlier_channels_of_a_layer_move_through_relu_and_gates(wiring):
    model = Net(wiring)
    model.c.weight.data *= LOUD[:, None]
    gain, changed = equalized(model, torch.randn(64, WIDTH))
    assert gain > 6
    assert changed == {"a.weight", "c.weight", "c.bias"}


UNSAFE = {
    "residual": lambda m, x: m.a(h := m.norm(x)) + h,
    "output": lambda m, x: torch.cat([m.a(h := m.norm(x)), h]),
    "shared weight": lambda m, x: m.a(m.norm(x)) + m.a(x),
    "shared norm": lambda m, x: m.a(m.norm(x)) + m.norm(-x),
    "relu6": lambda m, x: m.a(F.relu6(m.norm(x))),
    "gelu": lambda m, x: m.a(F.gelu(m.norm(x))),
    "square": lambda m, x: m.a((h := m.norm(x)) * h),
    "across channels": lambda m, x: m.a(m.norm(x).view(-1, 2, 16).transpose(1, 2).flatten(1)),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_what_would_not_be_exact_is_no_pair(case, monkeypatch):
    monkeypatch.setattr(equalization._Edits, "keep_harmless", lambda *_: None)
    assert equalized(Net(UNSAFE[case]), torch.randn(16, WIDTH))[1] == set()


def test_a_weight_tied_to_a_layer_that_did_not_run_stays():
    model = Net(lambda m, x: m.a(m.norm(x)))
    model.b.weight = model.a.weight
    assert equalized(model, torch.randn(16, WIDTH))[1] == set()


def test_a_false_pair_is_undone_and_a_true_one_kept():
    # With as many tokens as channels, a recording can't tell that the transpose moves the channels.
    model = Net(lambda m, x: m.a(m.norm(x)) + m.b(m.other(x).transpose(1, 2)))
    model.other = nn.LayerNorm(WIDTH)
    model.b.weight.data *= LOUD**2
    model.other.weight.data /= 60
    x = torch.randn(4, WIDTH, WIDTH)
    model.other.weight.data *= 1 + torch.rand(WIDTH)
    tried, apply = [], equalization._Edits.apply
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(equalization._Edits, "apply", lambda *args: (tried.append(args[1]), apply(*args)))
        assert equalized(model, x)[1] == {"norm.weight", "norm.bias", "a.weight"}
    assert any(pair.sinks[0].tensor is model.b.weight for pair in tried)


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_a_depthwise_block_with_dead_channels_gains(granularity):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 16, 3, padding=1, groups=8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)),
    )
    first, second = torch.logspace(-1, 1, 8), torch.logspace(1, -1, 16)
    with torch.no_grad():
        model[1].weight.copy_(first)[2] = 0
        model[3].weight *= (second / first.repeat_interleave(2)).view(-1, 1, 1, 1)
        model[3].bias *= second
        model[3].weight[7] = 0
        model[7].weight /= second.repeat_interleave(9)
    gain, changed = equalized(model, torch.randn(16, 3, 6, 6), Recipe(weight=Format(granularity=granularity)))
    assert gain > 12
    assert changed == {"1.weight", "3.weight", "3.bias", "7.weight"}
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_weights_alone_gain_and_half_precision_stays_exact():
    model = Net(lambda m, x: m.a(m.norm(x))).bfloat16()
    assert equalized(model, torch.randn(64, WIDTH).bfloat16(), "w4")[0] > 6


def test_a_model_that_no_factor_helps_is_left_as_it_was():
    model, x = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)), torch.randn(64, WIDTH)
    model[1].weight.data = model[1].weight.data.sign()  # On the grid already.
    before = snapshot(calibrated(model, x, Recipe(activation=None)))
    with evaluating(model):
        equalization.equalize(engine_of(model), [as_inputs(x)])
    assert_same_state(model, before)


def test_ranks_with_other_data_get_the_same_weights(monkeypatch):
    # Threads stand in for ranks, which would take ten seconds to start.
    barrier, given = threading.Barrier(2, timeout=30), {}

    def max_over_threads(values):
        given[threading.get_ident()] = values
        barrier.wait()
        result = torch.maximum(*given.values())
        barrier.wait()
        return result

    @torch.no_grad()
    def run(model, batches):
        equalization.equalize(engine_of(model), [as_inputs(x) for x in batches])
        return dict(model.named_parameters())

    for module in (equalization, search, statistics, sensitivity):
        monkeypatch.setattr(module, "max_over_ranks", max_over_threads)
    data = torch.randn(3, 4, 9, WIDTH)
    model = qatkit.prepare(Net(two_readers).eval(), data[0])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, (model, copy.deepcopy(model)), (data[:1], data[1:]))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["norm.weight"], LOUD)
