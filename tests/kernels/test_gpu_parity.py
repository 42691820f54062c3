"""The Triton kernels against the reference: on a GPU, or in the interpreter when test_gpu_interpreter.py starts it."""

import itertools
import math
import os

import pytest
import torch
from torch.testing import assert_close

from qatkit.kernels import Grid, reference
from qatkit.support.errors import QuantizationWarning

pytest.importorskip("triton")

from qatkit.kernels.gpu import backend as gpu
from qatkit.kernels.gpu import fallback, launch, programs

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
if not INTERPRETED:
    pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL = [math.inf, -math.inf, math.nan, 3e38, -3e38, 1e-42, 0.0, -0.0]
LAYOUTS = {
    "scalar": ((), (), None),
    "tensor": ((3, 1501), (), None),
    "short tensor": ((5, 7), (1, 1), None),
    "tensor, channels last": ((2, 5, 6, 7), (), "channels_last"),
    "weight channels": ((5, 300), (5, 1), None),
    "3x3 kernels": ((150, 1, 3, 3), (150, 1, 1, 1), None),
    "activation channels": ((3, 5, 7, 7), (5, 1, 1), None),
    "channels last": ((2, 70, 5, 5), (70, 1, 1), "channels_last"),
    "blocks": ((25, 3, 32), (25, 3, 1), None),
    "leading blocks": ((3, 32, 9), (3, 1, 9), None),
    "all four sizes": ((2, 3, 5, 11), (2, 1, 5, 1), None),
    "alternating": ((2, 3, 2, 3, 2), (2, 1, 2, 1, 2), None),
    "permuted scales": ((2, 3, 4, 5), (2, 3, 4, 1), "channels_last"),
    "gaps": ((6, 17), (6, 1), "gaps"),
}


@pytest.fixture(autouse=True)
def _no_silent_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "_failed", False)
    yield
    assert not fallback._failed


@pytest.fixture(autouse=True)
def _faithful_bfloat16(monkeypatch):
    """The interpreter truncates to bfloat16 and garbles its subnormals. A GPU converts as PyTorch does."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    def convert(values, source, target, rounding):
        values = torch.tensor(values.copy())
        assert source.is_bf16() or target.is_bf16()
        return (
            values.view(torch.bfloat16).float() if source.is_bf16() else values.bfloat16().view(torch.uint16)
        ).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def moved(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).copy_(x)


def make_case(name, dtype=torch.float32, special=True):
    """A tensor with half of its elements on ties, which are exact where the scale is a power of two."""
    shape, groups, memory = LAYOUTS[name]
    scale = torch.where(torch.rand(groups) < 0.5, 2.0 ** torch.randint(-4, 1, groups), torch.rand(groups) * 0.2 + 0.01)
    x = torch.where(torch.rand(shape) < 0.5, (torch.randint(-12, 12, shape) + 0.5) * scale, torch.randn(shape))
    if special:
        x = torch.where(torch.rand(shape) < 0.05, torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)], x)
    x = x.to(dtype)
    if memory == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif memory == "gaps":
        x = torch.stack([x, x], -1)[..., 1]
    return x, Grid(scale, torch.randint(-3, 4, groups).float(), -8, 7)


def check_forward(x, grid, inplace=False):
    g, seen = torch.randn(x.shape).to(x.dtype), torch.tensor([-0.5, 0.25, 2.0])
    g.view(-1)[::7] = math.inf
    source, there, found, codes = moved(x), grid.map(moved), moved(seen), grid.levels == "int"
    version = source._version
    ours = gpu.quantize(source, there, inplace=inplace, mask=True, codes=codes, seen=found)
    theirs = reference.quantize(x, grid, mask=True, codes=codes, seen=seen)
    assert_equal(ours.values, theirs.values)
    assert_equal(source, theirs.values if inplace else x)
    assert (source._version > version) == inplace
    assert_equal(found, seen)
    assert_equal(gpu.masked(moved(g), ours.mask), reference.masked(g, theirs.mask))
    if codes:
        assert_equal(ours.codes, theirs.codes)
        assert_equal(gpu.dequantize(ours.codes, there, x.dtype), reference.dequantize(theirs.codes, grid, x.dtype))


def check_backward(x, grid):
    g = torch.randn(x.shape).to(x.dtype)
    ours, theirs = gpu.gradients(moved(g), moved(x), grid.map(moved)), reference.gradients(g, x, grid)
    assert_equal(ours.input, theirs.input)
    assert_close(ours[1:], theirs[1:], rtol=1e-4, atol=2e-3, equal_nan=True, check_device=False)


def check_statistics(x, shape):
    assert_equal(gpu.min_max(moved(x), shape), reference.min_max(x, shape))
    seen = torch.tensor([-0.5, 0.25, 2.0])
    found = moved(seen)
    gpu.observe(moved(x), found)
    reference.observe(x, seen)
    assert_equal(found, seen)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_equals_the_reference(name, dtype):
    x, grid = make_case(name, dtype)
    check_forward(x, grid)
    check_statistics(x, grid.scale.shape)
    check_backward(*make_case(name, dtype, special=False))


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("inside", ["code", "unrounded", "bounds", "all"])
@pytest.mark.parametrize(
    ("levels", "rounding"),
    [("int", "even"), ("int", "up"), ("int", "away"), ("e4m3", "even"), ("iq4", "even"), ("e2m1", "even")],
)
def test_every_rule_equals_the_reference(levels, rounding, inside, general):
    x, grid = make_case("leading blocks" if inside in ("code", "all") else "all four sizes")
    grid, scale = grid._replace(levels=levels, rounding=rounding, inside=inside), grid.scale
    if general:
        grid = grid._replace(shift=scale * 2, gain=torch.tensor(2.0), step=scale / 3, bounds=(-3 * scale, 4 * scale))
    check_forward(x, grid)
    check_backward(x, grid)
    check_backward(x.nan_to_num().clamp(-9, 9), grid)


@pytest.mark.parametrize("field", ["levels", "rounding"])
def test_an_unknown_name_is_refused(field):
    x, grid = moved(torch.randn(8)), Grid(moved(torch.tensor(0.1)), None, -8, 7, **{field: "e5m2"})
    for run in (lambda: gpu.quantize(x, grid), lambda: gpu.gradients(x, x, grid)):
        with pytest.raises(ValueError, match=f"{field} must be one of .* not 'e5m2'"):
            run()


@pytest.mark.parametrize("levels", ["int", "e4m3"])
@pytest.mark.parametrize("rounding", ["even", "up", "away"])
def test_ties_and_their_neighbours_round_as_in_the_reference(levels, rounding):
    ties = torch.cat([torch.arange(16, 33) * 2.0**power for power in (-13, -10, -6, -5, -1, 4, 18, 19)])
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    for x_signed, scale in itertools.product((x, -x), (1.0, 0.1)):
        grid = Grid(torch.tensor(scale), None, -(2.0**25), 2.0**25, rounding, levels=levels)
        found = gpu.quantize(moved(x_signed * scale), grid.map(moved)).values
        assert_equal(found, reference.quantize(x_signed * scale, grid).values)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "clip"), [("gaps", (0.0, math.inf)), ("tensor, channels last", (0.0, 0.7))])
def test_an_absorbed_relu_in_place_equals_the_reference(name, clip, dtype):
    x, grid = make_case(name, dtype)
    grid = grid._replace(clip=clip, zero_point=None)
    check_forward(x, grid, inplace=True)
    check_backward(x, grid)


def test_fields_of_one_element_and_limits_that_are_tensors():
    x, grid = make_case("channels last")
    check_forward(x, grid._replace(zero_point=torch.tensor([2], dtype=torch.int32)))
    check_forward(x, grid._replace(zero_point=None, qmin=torch.tensor(-4.0), qmax=torch.full_like(grid.scale, 3.0)))


def test_a_group_without_a_finite_value_has_an_empty_range():
    check_statistics(torch.tensor([[math.nan, math.inf], [1.0, -math.inf]]), (2, 1))


def test_more_partial_statistics_than_one_block_holds():
    partial, seen = torch.randn(3, 5000), moved(torch.tensor([math.inf, -math.inf, 1.0]))
    partial[0, -1], partial[1, 2500], partial[2] = -9.0, 9.0, 2.0
    gpu._accumulate(moved(partial), seen)
    assert seen.tolist() == [-9.0, 9.0, 10001.0]


def test_tiles_beyond_the_limit_of_one_launch_take_another(monkeypatch):
    monkeypatch.setattr(launch, "_MOST_PROGRAMS", 3)
    x, grid = make_case("channels last", special=False)
    check_forward(x, grid)
    check_backward(x, grid)
    check_statistics(x, grid.scale.shape)


def test_sizes_that_do_not_fit_never_reach_a_kernel():
    x, grid = moved(torch.randn(4, 6)), Grid(torch.ones(6), None, -8, 7).map(moved)
    with pytest.raises(ValueError, match="do not broadcast"):
        gpu.quantize(x, grid._replace(scale=grid.scale[:5]))
    with pytest.raises(ValueError, match="does not fit"):
        gpu.gradients(x[:, :5], x, grid)
    with pytest.raises(ValueError, match="statistics must be"):
        gpu.observe(x, x.new_zeros(2))
    mask = gpu.quantize(x, grid, mask=True).mask
    with pytest.raises(ValueError, match="mask was changed"):
        gpu.masked(x, mask._replace(bits=mask.bits[1:]))


class Broken:
    def __init__(self, error):
        self.error = error

    def __getitem__(self, grid):
        raise self.error


@pytest.mark.parametrize("kernel", ["quantize", "accumulate", "masked", "dequantize", "gradients", "statistics"])
def test_after_a_kernel_fails_the_reference_takes_over_with_one_notice(kernel, monkeypatch):
    monkeypatch.setattr(programs, kernel, Broken(RuntimeError("ptxas failed")))
    for name in LAYOUTS:
        x, grid = make_case(name)
        with pytest.warns(QuantizationWarning, match="ptxas failed") as notices:
            check_forward(x, grid, inplace=True)
            check_forward(x, grid)
            check_backward(*make_case(name, special=False))
            assert_equal(gpu.min_max(moved(x), ()), reference.min_max(x, ()))
        assert sum(notice.category is QuantizationWarning for notice in notices) == 1
        fallback._failed = False


def test_running_out_of_memory_is_no_reason_to_fall_back(monkeypatch):
    monkeypatch.setattr(programs, "quantize", Broken(RuntimeError("Triton Error [CUDA]: out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        check_forward(*make_case("tensor"))
