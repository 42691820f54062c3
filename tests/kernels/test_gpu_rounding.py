"""GPTQ's Triton kernel against the CPU's loop: on a GPU, or interpreted when test_gpu_interpreter.py starts it."""

import os
import sys

import pytest
import torch

from qatkit.formats.blocks import Blocks
from qatkit.formats.types import NUMBER_TYPES
from qatkit.quantizers.gptq import Cholesky, Damping, FixedGrid, factorize, gptq
from qatkit.quantizers.scale_search import round_blocks
from qatkit.support.errors import QuantizationWarning

pytest.importorskip("triton")

from qatkit.kernels.gpu import fallback, rounding, rounding_programs

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
if not INTERPRETED:
    pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DRIVER = sys.modules[gptq.__module__]


def shrunk(type, small, **changes):
    """The interpreter is slow, so there a type gets small blocks."""
    number = NUMBER_TYPES[type]
    blocks = number.blocks._replace(size=small, group=min(number.blocks.group, 2)) if INTERPRETED else number.blocks
    return number._replace(blocks=blocks._replace(**changes))


@pytest.fixture(autouse=True)
def _no_silent_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "_failed", False)
    if INTERPRETED:
        monkeypatch.setattr(DRIVER, "_TILE_HEIGHT", 2)
        monkeypatch.setattr(DRIVER, "_TILE_WIDTH", 16)
        monkeypatch.setattr(rounding, "_PROGRAMS", 2)
    yield
    assert not fallback._failed


def factor(count, size, block=1):
    rows = torch.randn(count, 2 * size, size) + torch.randn(count, 2 * size, 1)
    return factorize(rows.mT @ rows, Damping(0.1, 0.01), block)


def on_device(value):
    if isinstance(value, Cholesky | FixedGrid):
        return type(value)(*map(on_device, value))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def by_both(monkeypatch, function, *args):
    """Return what the CPU's loop gives, and what the kernel gives."""
    expected = function(*args)
    if INTERPRETED:
        monkeypatch.setattr(DRIVER, "rounding_loop", lambda x: rounding.round_tiles)
    return expected, function(*map(on_device, args))


def loss(errors, inputs, outputs):
    if outputs is not None:
        in_order = errors.unflatten(0, outputs.order.shape).take_along_dim(outputs.order[..., None], 1)
        errors = (outputs.spread.mT @ in_order * outputs.costs[..., None].sqrt()).flatten(0, 1)
    return errors.square().sum() if inputs is None else inputs.cost(errors.unflatten(0, (len(inputs.order), -1))).sum()


def assert_same(weight, expected, found, inputs, outputs):
    """In a large matrix a near tie flips sooner or later, and then all that depends on it differs."""
    if INTERPRETED or (inputs is None and outputs is None):
        assert (found == expected).float().mean() > 0.99
    ours, theirs = (loss(weight - values, inputs, outputs) for values in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)


SEARCHES = {  # The number type, the count of input Hessians, of output Hessians, and whether weights are pruned.
    "both sides": (shrunk("q4_0", 8), 1, 1, False),
    "plain": (shrunk("q8_0", 4), 0, 0, False),
    "shifts": (shrunk("q4_1", 4), 1, 0, True),
    "super-scales": (shrunk("q6_k", 4), 1, 0, False),
    "super-scales of shifts": (shrunk("q4_k", 4), 1, 2, False),
    "table": (shrunk("iq4_xs", 4), 0, 1, False),
    "powers of two": (shrunk("mxfp4", 4), 2, 2, False),
    "short mantissa": (shrunk("nvfp4", 4), 2, 0, False),
    "odd blocks": (shrunk("q4_0", 6, size=6, signs=False), 1, 0, False),
    "whole rows": (shrunk("q4_0", 8)._replace(blocks=Blocks(24, 14, whole_rows=True)), 1, 0, False),
}


@pytest.mark.parametrize("case", SEARCHES)
def test_a_search_finds_what_the_cpu_finds(case, monkeypatch):
    number, groups, items, prunes = SEARCHES[case]
    side, width = (3, 24) if INTERPRETED else (300, 768)
    weight = torch.randn(side * max(groups, items, 1), width)
    inputs = factor(groups, width, number.blocks.size) if groups else None
    outputs, pruned = factor(items, side) if items else None, weight.abs() < 0.3 if prunes else None
    expected, found = by_both(monkeypatch, round_blocks, weight, number, inputs, outputs, pruned)
    assert_same(weight, expected.values(), found.values().cpu(), inputs, outputs)


@pytest.mark.parametrize(("type", "groups", "items"), [("int", 1, 1), ("int", 2, 0), ("e4m3", 0, 1), ("int", 0, 0)])
def test_a_fixed_grid_gets_the_codes_of_the_cpu(type, groups, items, monkeypatch):
    side, width = (3, 19) if INTERPRETED else (300, 555)
    weight = torch.randn(side * max(groups, 1), width)
    grid = FixedGrid(0.2 + torch.rand_like(weight), -3 - torch.randint_like(weight[:, :1], 3), torch.tensor(4.0))
    inputs, outputs = factor(groups, width) if groups else None, factor(items, side) if items else None
    pruned = weight.abs() < 0.3
    (expected, _), (found, _) = by_both(monkeypatch, gptq, weight, NUMBER_TYPES[type], grid, inputs, outputs, pruned)
    assert not found.cpu()[pruned].any()
    assert_same(weight, expected * grid.step, found.cpu() * grid.step, inputs, outputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_weights_get_finite_scales_that_are_not_zero(monkeypatch):
    number = shrunk("q4_k", 4)
    weight = torch.randn(3, number.blocks.span) * torch.tensor([0, 1e-30, 1e30])[:, None]
    _, found = by_both(monkeypatch, round_blocks, weight, number, factor(1, weight.shape[1], number.blocks.size))
    assert found.values().isfinite().all() and found.scales.per_block()[0].all()


def test_the_cpu_takes_over_from_a_kernel_that_fails(monkeypatch):
    weight, inputs, outputs = torch.randn(6, 64), factor(1, 64, 32), factor(2, 3)
    monkeypatch.setattr(rounding_programs, "round_tiles", None)
    with pytest.warns(QuantizationWarning, match="gpu kernels are unavailable") as notices:
        expected, found = by_both(monkeypatch, round_blocks, weight, NUMBER_TYPES["q4_0"], inputs, outputs)
    fallback._failed = False
    assert len(notices) == 1 and torch.equal(found.values().cpu(), expected.values())


if not INTERPRETED:

    @pytest.mark.parametrize("type", ["q4_0", "q4_k"])
    def test_rounding_never_waits_for_the_device_and_is_repeatable(type):
        given = torch.randn(600, 1024), NUMBER_TYPES[type], factor(1, 1024, 32), factor(2, 300)
        given = list(map(on_device, given))
        first = round_blocks(*given)
        try:
            torch.cuda.set_sync_debug_mode("error")
            second = round_blocks(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first.values(), second.values())
