"""The fused kernels against the reference that defines them."""

import math
import multiprocessing
import os
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from qatkit import kernels
from qatkit.kernels import Grid, library, ownership, reference
from qatkit.kernels.cpu import backend as cpu
from qatkit.kernels.cpu import job, loops, memory
from qatkit.kernels.grid import IQ4_LEVELS

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL = [math.inf, -math.inf, math.nan, 3e38, -3e38, 1e-42, 0.0, -0.0]


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=False)


@st.composite
def cases(draw, dtype=torch.float32, special=True):
    """A tensor of any layout, half of it on exact ties, with scales of any broadcastable shape."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 16, 17, 40]), max_size=4).filter(lambda s: math.prod(s) < 70_000))
    groups = [size if draw(st.booleans()) else 1 for size in shape]
    scale = 2.0 ** torch.randint(-4, 1, groups) if draw(st.booleans()) else torch.rand(groups) * 0.2 + 0.01
    x = torch.where(torch.rand(shape) < 0.5, (torch.randint(-20, 20, shape) + 0.5) * scale, torch.randn(shape))
    if special and draw(st.booleans()):
        x = torch.where(torch.rand(shape) < 0.1, torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)], x)
    x = x.to(dtype)
    layout = draw(st.sampled_from(["contiguous", "permuted", "gaps", "expanded", "overlapping"]))
    if layout == "permuted":
        order = draw(st.permutations(range(len(shape))))
        x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])
    elif layout == "gaps":
        x = torch.stack([x, x], -1)[..., 1]
    elif layout == "expanded" and shape:
        x = x[:1].expand(shape)
    elif layout == "overlapping":
        x = x.as_strided(shape, [1] * len(shape))
    zero = torch.randint(-3, 4, groups).float() if draw(st.booleans()) else None
    return x, Grid(scale, zero, -8, 7)


def check_parity(x, grid):
    g = torch.randn(x.shape).to(x.dtype)
    ours, theirs = (backend.quantize(x, grid, mask=True) for backend in (cpu, reference))
    assert_equal(ours.values, theirs.values)
    assert_equal(cpu.masked(g, ours.mask), reference.masked(g, theirs.mask))
    ours, theirs = cpu.gradients(g, x, grid), reference.gradients(g, x, grid)
    assert_equal(ours.input, theirs.input)
    for found, expected in zip(ours[1:], theirs[1:], strict=True):
        assert_close(found, expected, rtol=1e-4, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_forward_and_backward_equal_the_reference(dtype, data):
    check_parity(*data.draw(cases(dtype)))


@pytest.mark.parametrize(("rounding", "inside"), [("up", "bounds"), ("away", "unrounded"), ("even", "all")])
@given(case=cases(special=False))
def test_other_tie_and_gradient_rules_equal_the_reference(rounding, inside, case):
    x, grid = case
    scale = grid.scale
    general = {"shift": scale * 2, "gain": torch.tensor(2.0), "step": scale / 2, "bounds": (-3 * scale, 4 * scale)}
    check_parity(x, grid._replace(rounding=rounding, inside=inside, **general))


@pytest.mark.parametrize(("rounding", "ties"), [("even", [16, -20]), ("up", [18, -18]), ("away", [18, -20])])
def test_e4m3_levels_take_any_tie_rule(rounding, ties):
    x = torch.cat([torch.tensor([17.0, -19.0]), torch.randn(999) * 10.0 ** torch.randint(-4, 4, (999,))])
    grid = Grid(torch.tensor(1.0), None, -448, 448, rounding, levels="e4m3")
    found = cpu.quantize(x, grid).values
    assert found[:2].tolist() == ties
    assert_equal(found[2:], x[2:].clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert_equal(found, reference.quantize(x, grid).values)


def test_e2m1_levels_tie_to_the_even_code():
    x, grid = (
        torch.tensor([0.25, 0.3, 0.75, 1.25, 1.75, 2.5, 2.6, 3.5, 5, 5.1, 99]),
        Grid(torch.tensor(1.0), None, -6, 6, levels="e2m1"),
    )
    check_parity(torch.cat([x, -x, torch.arange(-9, 9, 0.125), torch.tensor(SPECIAL)]), grid)
    assert cpu.quantize(x, grid).values.tolist() == [0, 0.5, 1, 1, 2, 2, 3, 4, 4, 6, 6]


@pytest.mark.parametrize("sign", [1, -1])
def test_iq4_levels_are_the_nearest_of_the_table(sign):
    x, levels = torch.cat([torch.arange(-160, 160, 0.25), torch.tensor(SPECIAL)]), torch.tensor(IQ4_LEVELS).float()
    grid = Grid(torch.tensor(sign / 4), None, -127, 113, levels="iq4")
    check_parity(x * grid.scale, grid)
    found = cpu.quantize(x[:1280] * grid.scale, grid).values / grid.scale
    assert_equal(found, levels[(x[:1280, None] - levels).abs().argmin(1)])


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize(("field", "name"), [("levels", "e5m2"), ("rounding", "down"), ("rounding", "e4m3")])
def test_an_unknown_name_is_refused(backend, field, name):
    x, grid = torch.randn(8), Grid(torch.tensor(0.1), None, -8, 7, **{field: name})
    for run in (lambda: backend.quantize(x, grid), lambda: backend.gradients(x, x, grid)):
        with pytest.raises(ValueError, match=f"{field} must be one of .* not '{name}'"):
            run()


@pytest.mark.parametrize(("rounding", "levels"), [("even", "int"), ("e4m3", "e4m3")])
def test_the_operator_still_takes_calls_without_levels(rounding, levels):
    x, grid = (torch.randn(50) * 30).requires_grad_(), Grid(torch.tensor(0.1), None, -448, 448, levels=levels)
    expected = kernels.fake_quantize(x, grid)
    for fields in (library.flatten(grid), library.flatten(grid._replace(rounding=rounding))[:-1]):
        found = torch.ops.qatkit.fake_quantize(x, *fields)
        assert_equal(found, expected)
        assert_equal(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (found, expected)))


@given(case=cases())
def test_an_absorbed_relu_equals_relu_then_quantize(case):
    x, grid = case
    check_parity(x, grid._replace(clip=(0.0, 0.75)))
    x = x.nan_to_num().clone().requires_grad_()
    fused = kernels.fake_quantize(x, grid._replace(clip=(0.0, 0.75)))
    apart = kernels.fake_quantize(torch.nn.functional.hardtanh(x, 0.0, 0.75), grid)
    assert_equal(fused, apart)
    assert_equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (fused, apart)))


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_statistics_equal_the_reference(dtype, data):
    x, grid = data.draw(cases(dtype))
    assert_equal(cpu.min_max(x, grid.scale.shape), reference.min_max(x, grid.scale.shape))
    expected, alone, fused = (torch.tensor([-0.5, 0.25, 2.0]) for _ in range(3))
    reference.observe(x, expected)
    cpu.observe(x, alone)
    cpu.quantize(x, grid, seen=fused)
    assert_equal(alone, expected)
    assert_equal(fused, expected)


@given(case=cases(special=False))
def test_codes_give_back_the_values(case):
    x, grid = case
    for backend in (cpu, reference):
        result = backend.quantize(x, grid, codes=True)
        assert_equal(backend.dequantize(result.codes, grid, x.dtype), result.values)


@pytest.mark.parametrize("groups", [(), (24, 1, 1), (5, 24, 1, 1)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_do_not_depend_on_the_thread_count(threads, groups, memory_format):
    x, g = (torch.randn(5, 24, 67, 61).contiguous(memory_format=memory_format) for _ in range(2))
    grid = Grid(torch.rand(groups) * 0.1 + 0.1, None, -8, 7)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append((cpu.quantize(x, grid).values, *cpu.gradients(g, x, grid), *cpu.min_max(x, groups)))
    assert_equal(results[1], results[0])
    assert_equal(results[2], results[0])
    assert_equal(results[0][0], reference.quantize(x, grid).values)
    assert_close(results[0][2], reference.gradients(g, x, grid).residual, rtol=1e-4, atol=1e-2)


def test_python_threads_serve_where_openmp_is_missing(threads, monkeypatch):
    threads(3)
    monkeypatch.setattr(job, "_team", lambda: job._python_threads)
    x, grid = torch.randn(300_000), Grid(torch.tensor(0.1), None, -8, 7)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(start(thread)))
    for _ in range(os.cpu_count() + 1):
        assert_equal(cpu.quantize(x, grid).values, reference.quantize(x, grid).values)
    assert len(started) <= os.cpu_count()


def test_one_thread_does_all_the_work_if_no_other_starts(threads, monkeypatch):
    threads(5)
    monkeypatch.setattr(job, "_team", lambda: lambda loop, task, count: loop.ctypes(task))
    x, grid = torch.randn(32, 8192), Grid(torch.rand(8192) + 0.1, None, -8, 7)  # These make only two items.
    assert_equal(cpu.quantize(x, grid).values, reference.quantize(x, grid).values)


def _quantize_in_child(x, grid, expected):
    raise SystemExit(int((cpu.quantize(x, grid).values.numpy() != expected.numpy()).any()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kernels_run_in_a_forked_child(threads):
    threads(2)
    x, grid = torch.randn(300_000), Grid(torch.tensor(0.1), None, -8, 7)
    child = multiprocessing.get_context("fork").Process(
        target=_quantize_in_child, args=(x, grid, cpu.quantize(x, grid).values), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_sizes_that_do_not_fit_never_reach_a_loop():
    x, grid = torch.randn(4, 6), Grid(torch.ones(6), None, -8, 7)
    with pytest.raises(ValueError, match="do not broadcast"):
        cpu.quantize(x, grid._replace(scale=torch.ones(5)))
    with pytest.raises(ValueError, match="does not fit"):
        cpu.gradients(torch.randn(4, 5), x, grid)
    with pytest.raises(ValueError, match="statistics must be"):
        cpu.observe(x, torch.zeros(2))


def test_the_registered_operators_pass_pytorchs_checks():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    grid = Grid(torch.full((3, 1, 1), 0.2, requires_grad=True), torch.ones(3, 1, 1, requires_grad=True), -8, 7)
    for operator, args in (("fake_quantize", (x, *library.flatten(grid))), ("min_max", (x.detach(), [3, 1, 1]))):
        assert set(torch.library.opcheck(getattr(torch.ops.qatkit, operator).default, args).values()) == {"SUCCESS"}


def test_memory_is_used_again_only_once_nothing_can_see_it():
    x, grid = torch.randn(400_000), Grid(torch.tensor(0.1), None, -8, 7)
    expected = reference.quantize(x, grid).values
    keepers = [
        (lambda y: y[1:], lambda kept: kept),
        (lambda y: y.numpy(), lambda kept: torch.from_numpy(kept)[1:]),
        (lambda y: y.untyped_storage(), lambda kept: torch.empty(0).set_(kept)[1:]),
    ]
    for keep, read in keepers:
        kept = keep(cpu.quantize(x, grid).values)
        address = cpu.quantize(-x, grid).values.data_ptr()
        assert_equal(read(kept), expected[1:])
        other = torch.empty_like(x)
        assert cpu.quantize(-x, grid).values.data_ptr() == address != other.data_ptr()


@pytest.mark.parametrize(("size", "scratch"), [(2 << 20, False), (20 << 20, True)])
@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_a_block_is_taken_while_it_is_held_and_free_afterwards(monkeypatch, size, scratch, keep):
    blocks, x = [], torch.empty(size, dtype=torch.uint8)
    monkeypatch.setattr(memory, "_scratch" if scratch else "_pool", blocks)
    kept = keep(memory.empty_like(x, scratch=scratch))
    (block,) = blocks
    assert not block.is_free()
    del kept
    y = memory.empty_like(x, scratch=scratch)
    assert y.data_ptr() == block.address != memory.empty_like(x, scratch=scratch).data_ptr()
    y.share_memory_()
    del y
    assert not block.is_free()


@pytest.mark.parametrize("aliased", [False, True])
def test_a_learned_grid_in_place_equals_one_out_of_place(aliased):
    source, scale = torch.randn(50, requires_grad=True), torch.tensor(0.1, requires_grad=True)
    x, grid = source * 1, Grid(scale, None, -8, 7)
    alias = x.detach() if aliased else x
    expected = kernels.fake_quantize(source, grid)
    assert kernels.fake_quantize(x, grid, inplace=True) is x
    assert_equal(alias, expected)
    assert_equal(*(torch.autograd.grad(y.square().sum(), (source, scale)) for y in (x, expected)))


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("holder", ["nobody", "hook", "view", "numpy", "branch", "caller", "captured"])
def test_a_gradient_is_overwritten_only_if_nothing_else_holds_it(holder, learned):
    x, other = (torch.full((20_000,), 9.0, requires_grad=True) for _ in range(2))
    branch = other * 1
    y, held = kernels.fake_quantize(x * 1, Grid(torch.tensor(0.1, requires_grad=learned), None, -8, 7)), []
    keep = {"hook": lambda g: g, "view": lambda g: g[:], "numpy": torch.Tensor.numpy}.get(holder, torch.Tensor.data_ptr)
    y.register_hook(lambda g: held.append(keep(g)))
    y.grad_fn.next_functions[0][0].register_prehook(lambda gs: held.append(gs[0].data_ptr()))
    if holder == "caller":
        y.backward(kept := torch.full_like(x, 2))
    else:
        dx, dy, dother = torch.autograd.grad(
            ((y + branch if holder == "branch" else y) * 2).sum() + other.sum() * 0,
            (x, y if holder == "captured" else x, other),
        )
        kept = {"branch": dother, "captured": dy}.get(holder, held[0])
        assert not dx.any()
    assert held[0] == held[1] if holder == "nobody" else (torch.as_tensor(kept) == 2).all()


def test_counts_that_were_measured_under_the_compiler_overwrite_no_held_gradient_later():
    check = test_a_gradient_is_overwritten_only_if_nothing_else_holds_it
    ownership._unshared.cache_clear()
    torch._dynamo.run(check)("nobody", False)
    check("hook", False)
    check("nobody", False)


def test_the_counts_of_a_sole_holder_do_not_depend_on_a_mode_that_is_on():
    with FlopCounterMode(display=False), torch.inference_mode():
        under_mode = ownership._unshared.__wrapped__(0)
    assert under_mode == ownership._unshared.__wrapped__(0) is not None


def test_no_two_variants_of_a_loop_share_a_cache_file():
    variants = [loops.masked(dtype, streams) for dtype in ("float32", "bfloat16") for streams in (False, True)]
    assert len({loop._cache._cache_file._index_path for loop in variants}) == len(variants)
