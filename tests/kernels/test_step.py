"""The kernels of the fast path against the reference. test_gpu_interpreter.py runs the GPU's."""

import copy
import math
import os

import pytest
import torch
from torch.testing import assert_close

from qatkit import Format
from qatkit.formats.format import resolve
from qatkit.formats.groups import Pairs
from qatkit.formats.types import cover
from qatkit.kernels import Grid, dispatch, reference
from qatkit.kernels.layout import find_layout
from qatkit.kernels.rows import RowTable
from qatkit.quantizers import bank as banks
from qatkit.quantizers.bank import Bank, advance
from qatkit.quantizers.quantizer import Quantizer

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)
SPECIAL = torch.tensor([math.inf, -math.inf, math.nan, 3e38, 0.0, -0.0])


@pytest.fixture(params=["triton", "fallback"] if INTERPRETED else ["cpu", CUDA])
def place(request, monkeypatch):
    """Return a backend, and the device of its tensors."""
    if request.param == "cpu":
        yield dispatch._load("cpu"), "cpu"
        return
    from qatkit.kernels.gpu import backend, fallback

    monkeypatch.setattr(fallback, "_failed", request.param == "fallback")
    yield backend, "cpu" if INTERPRETED else "cuda"
    assert fallback._failed == (request.param == "fallback")


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def hostile(*shape):
    x = torch.randn(shape)
    return torch.where(torch.rand(shape) < 0.03, SPECIAL[torch.randint(len(SPECIAL), shape)], x)


@pytest.mark.parametrize("clip", [None, (0.0, 1.5)])
@pytest.mark.parametrize(("shape", "zero"), [((7,), None), ((2, 5, 31, 67), 3.0)])
def test_one_scale_for_a_whole_tensor(place, shape, zero, clip):
    backend, device = place
    x, g, grid = (
        hostile(*shape),
        torch.randn(shape),
        Grid(torch.tensor(0.11), zero and torch.tensor(zero), -8, 7, clip=clip),
    )
    x, g = (t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in (x, g))
    seen, there = torch.tensor([-0.5, 0.25, 2.0]), grid.map(lambda field: field.to(device))
    found, loops = seen.to(device, copy=True), backend.per_tensor_loops(find_layout(x.shape, x.stride(), ()), x, grid)
    y, bits, codes, _ = loops.quantize(x.to(device), there, False, found, True, True, False)
    expected = reference.quantize(x, grid, mask=True, codes=True, seen=seen)
    assert_equal((y, codes, found), (expected.values, expected.codes, seen))
    assert_equal(loops.masked(g.to(device), bits, False), g * expected.mask)
    assert_equal(loops.dequantize(codes, there, x.dtype), reference.dequantize(expected.codes, grid, x.dtype))

    x = x.nan_to_num(0.0)
    _, bits, _, residuals = loops.quantize(x.to(device), there, False, None, True, False, True)
    (dx, total), expected = (
        loops.from_residuals(g.to(device), bits, residuals, there, False),
        reference.gradients(g, x, grid),
    )
    assert_equal(dx, expected.input)
    assert_close(total.cpu(), expected.residual, rtol=1e-5, atol=2e-5 * math.sqrt(x.numel()))


def test_the_scales_of_paired_rows_cover_the_sums_of_their_pairs(place):
    backend, device = place
    weights = [hostile(3, 1100), hostile(4, 8, 3, 3), hostile(2, 4, 5), hostile(2, 12, 7, 3), hostile(3, 4)]
    weights += [hostile(3, 33), hostile(4, 1, 3, 3), hostile(2, 1), hostile(2, 18, 1, 1)]
    weights += [hostile(40, 3, 2, 2), hostile(40, 3, 5, 5), hostile(9, 2, 19)]
    weights.append(weights[-2].contiguous(memory_format=torch.channels_last))
    weights.append(weights[1].contiguous(memory_format=torch.channels_last))
    weights += [torch.randn_like(weight) for weight in weights]
    rows = RowTable([weight.to(device) for weight in weights], [(-127, 127)] * len(weights), [True] * len(weights))
    for weight, scale in zip(weights, backend.quantize_rows(rows, None)[1].split(rows.counts), strict=True):
        assert_equal((scale,), (cover(*Pairs(0).min_max(weight), -127, 127, True)[0],))


def test_the_rows_of_many_weights(place):
    backend, device = place
    weights = [hostile(5, 1, 3, 3), hostile(3, 1100), hostile(4, 6, 2, 2).contiguous(memory_format=torch.channels_last)]
    weights[0][1], weights[0][2], limits = 0, math.nan, [(-127, 127), (-8, 7), (-2, 1)]
    rows = RowTable([weight.to(device) for weight in weights], limits)
    flat, scales = backend.quantize_rows(rows, None)
    for weight, ends, values, scale in zip(weights, limits, rows.split(flat), scales.split(rows.counts), strict=True):
        expected = cover(*reference.min_max(weight, (len(weight), *[1] * (weight.dim() - 1))), *ends, True)[0]
        assert_equal(
            (scale, values), (expected.flatten(), reference.quantize(weight, Grid(expected, None, *ends)).values)
        )

    weights = [weight.nan_to_num(0, 0, 0).clamp(-9, 9) for weight in weights]
    rows = RowTable([weight.to(device) for weight in weights], limits)
    scales, g = torch.rand(len(rows.table)) * 0.3 + 0.01, torch.randn(rows.size)
    flat, masked = backend.quantize_rows(rows, scales.to(device))[0], g.to(device, copy=True)
    sums = backend.row_gradients(rows, masked, scales.to(device))
    parts = weights, limits, *(t.split(rows.counts) for t in (scales, sums)), *map(rows.split, (flat, g, masked))
    for weight, ends, scale, total, values, given, found in zip(*parts, strict=True):
        grid = Grid(scale.view(-1, *[1] * (weight.dim() - 1)), None, *ends)
        expected = reference.gradients(given, weight, grid)
        assert_equal((values, found), (reference.quantize(weight, grid).values, expected.input))
        assert_close(total.cpu(), expected.residual.flatten(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "format", [Format(), Format(symmetric=True, decay=0.3), Format(bits=4, range="learned")], ids=range(3)
)
@pytest.mark.parametrize("frozen", [False, True])
def test_many_ranges_move_as_with_operators(place, format, frozen, monkeypatch):
    backend, device = place
    theirs = [Quantizer(name=str(i), format=resolve(format, "activation"), role="activation") for i in range(9)]
    for quantizer in theirs:
        quantizer.frozen = frozen
    for row in range(2, 9):  # Chosen ranges, which the data keeps to, outgrows or falls short of.
        for clipped in (1.0, 0.5) if row != 5 else ():
            theirs[row].set_range(*torch.tensor([-2.0 * (row % 2), 3.0]) * clipped * 10.0 ** (row // 2 - 2))
    ours, theirs = Bank([quantizer.to(device) for quantizer in copy.deepcopy(theirs)]), Bank(theirs)
    for _ in range(4):
        for row in range(1, 9):
            reference.observe(
                hostile(20) * 10.0 ** (row - 4) + row % 3 if torch.rand(()) < 0.8 else SPECIAL[:3], theirs.seen[row]
            )
        ours.seen.copy_(theirs.seen)
        for bank, chosen in ((ours, backend), (theirs, reference)):
            monkeypatch.setattr(banks, "backend_for", lambda seen, chosen=chosen: chosen)
            advance([bank])
        assert_equal((*ours.kept, ours.seen), (*theirs.kept, theirs.seen))


if INTERPRETED:

    @pytest.mark.parametrize("name", ["six_convolutions", "small_bert"])
    def test_a_step_launches_at_most_half_as_many_kernels_again_as_in_float(name):
        from benchmarks import launches, workloads

        workload = workloads.build(name, batch=8, size=16, tokens=32, device=torch.device("cpu"))
        workload = workload._replace(inputs=workload.inputs[:2], labels=workload.labels[:2])
        floats, ours, variants = launches.measure(workload, "int8", runs=name == "six_convolutions")
        assert floats.total() < ours.total() <= 1.5 * floats.total()
        assert (ours["advance"], variants <= 10) == (1, True)
