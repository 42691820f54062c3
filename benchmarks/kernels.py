"""Forward plus backward of ``qatkit.fake_quantize``: on 2M floats against PyTorch's built-in ops, then by size, type
and layout against those, the compiled reference and the copy limit."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import qatkit
from benchmarks import devices, report, yardsticks

SHAPE = (512, 4096)
QMIN, QMAX = -128, 127
SIZES = {"1k": (2, 8, 8, 8), "1M": (4, 64, 64, 64), "4M": (16, 64, 64, 64), "16M": (64, 64, 64, 64)}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
SWEPT = ("per tensor", "per channel", "per tensor, learned")
BUILTINS: list[tuple[str, bool, Callable[..., Tensor], Callable[..., Tensor]]] = [
    ("per tensor", False, torch.fake_quantize_per_tensor_affine, torch._fake_quantize_learnable_per_tensor_affine),
    ("per channel", True, torch.fake_quantize_per_channel_affine, torch._fake_quantize_learnable_per_channel_affine),
]


class Case(NamedTuple):
    name: str
    builtin: Callable[[], Tensor]
    ours: partial[Tensor]
    leaves: tuple[Tensor, ...]


def cases(x: Tensor, channel_axis: int = 0) -> Iterator[Case]:
    # About 1% of a standard normal falls outside these grids, so both branches of the gradient are taken.
    for name, per_channel, fixed_op, learned_op in BUILTINS:
        axis = channel_axis if per_channel else None
        scale = torch.tensor([0.02]) if axis is None else torch.linspace(0.018, 0.022, x.shape[axis])
        scale = scale.to(x.device)
        zero = torch.zeros_like(scale, dtype=torch.int32)
        learned = scale.clone().requires_grad_(), torch.zeros_like(scale, requires_grad=True)
        grid = (QMIN, QMAX) if axis is None else (axis, QMIN, QMAX)
        ours = partial(qatkit.fake_quantize, x, qmin=QMIN, qmax=QMAX, axis=axis)
        yield Case(name, partial(fixed_op, x, scale, zero, *grid), partial(ours, scale, zero), (x,))
        yield Case(f"{name}, learned", partial(learned_op, x, *learned, *grid), partial(ours, *learned), (x, *learned))


def step(forward: Callable[[], Tensor], leaves: tuple[Tensor, ...], upstream: Tensor) -> tuple[Tensor, ...]:
    y = forward()
    return y, *torch.autograd.grad(y, leaves, upstream)


def copy_and_multiply(x: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    """A yardstick for the machine's memory: one pass for a forward, and one for a backward."""
    return x.detach().clone(), upstream * x.detach()


def check_same_work(theirs: tuple[Tensor, ...], ours: tuple[Tensor, ...]) -> None:
    """PyTorch multiplies by the scale's reciprocal where qatkit divides, so a few near-ties round the other way."""
    for expected, found in zip(theirs, ours, strict=True):
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        if not error < 0.01:
            raise SystemExit(f"the rivals compute different things: their results are {error:.1%} apart")


def show_speedups(device: torch.device, rounds: int) -> None:
    x, upstream = torch.randn(SHAPE, device=device, requires_grad=True), torch.randn(SHAPE, device=device)
    for case in cases(x):
        builtin, ours = (partial(step, forward, case.leaves, upstream) for forward in (case.builtin, case.ours))
        check_same_work(builtin(), ours())
        rivals = {"torch": builtin, "qatkit": ours, "copy and multiply": partial(copy_and_multiply, x, upstream)}
        seconds = devices.seconds_per_call(rivals, device, rounds=rounds, calls=5)
        times = ", ".join(f"{name} {time * 1e3:.2f} ms" for name, time in seconds.items())
        report.show(case.name, f"{seconds['torch'] / seconds['qatkit']:.1f}x ({times})")


def time_case(case: Case, upstream: Tensor, *, rounds: int, compiled: bool) -> dict[str, float]:
    """Return the seconds of each rival. The built-in op is left out where it refuses the type."""
    x = case.leaves[0]
    rivals = {
        "copy limit": partial(step, partial(yardsticks.CopyLimit.apply, x), (x,), upstream),
        "qatkit": partial(step, case.ours, case.leaves, upstream),
        "built-in": partial(step, case.builtin, case.leaves, upstream),
    }
    # A step's gradient is a sum that nearly cancels, so only the values and x's gradient are compared.
    ours = rivals["qatkit"]()[:2]
    try:
        check_same_work(rivals["built-in"]()[:2], ours)
    except RuntimeError:
        if x.dtype == torch.float32:
            raise
        del rivals["built-in"]
    if compiled:
        forward = partial(yardsticks.compiled_reference(), *case.ours.args, **case.ours.keywords)
        rivals["compiled"] = partial(step, forward, case.leaves, upstream)
        check_same_work(rivals["compiled"]()[:2], ours)
    del ours
    calls = max(1, min(100, (1 << 23) // x.numel()))
    return devices.seconds_per_call(rivals, x.device, rounds=rounds, calls=calls)


def show_sweep(device: torch.device, sizes: list[str], *, rounds: int, compile_at: str | None) -> None:
    others = ("copy limit", "built-in", "compiled")
    bandwidth = yardsticks.copy_bandwidth(device) if device.type == "cuda" else None
    titles = ["elements", "type", "layout", "grid", "qatkit", *others, *(f"qatkit / {name}" for name in others)]
    if bandwidth:
        titles.append(f"share of copy bandwidth ({bandwidth / 1e9:.0f} GB/s)")
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * 4}{'--:|' * (len(titles) - 4)}")
    for size, dtype, layout in itertools.product(sizes, DTYPES, LAYOUTS):
        x, upstream = (
            torch.randn(SIZES[size]).to(device, DTYPES[dtype], memory_format=LAYOUTS[layout]) for _ in range(2)
        )
        compiled = (size, dtype, layout) == (compile_at, "float32", "contiguous")
        for case in cases(x.requires_grad_(), channel_axis=1):
            if case.name not in SWEPT:
                continue
            seconds = time_case(case, upstream, rounds=rounds, compiled=compiled)
            cells = [size, dtype, layout, case.name]
            cells += [f"{seconds[name] * 1e6:,.0f} µs" if name in seconds else "–" for name in ("qatkit", *others)]
            cells += [f"{seconds['qatkit'] / seconds[name]:.2f}" if name in seconds else "–" for name in others]
            if bandwidth:
                # Each direction reads one tensor and writes one, and a learned step's gradient reads x again.
                moved = x.nbytes * (5 if len(case.leaves) > 1 else 4)
                cells.append(f"{moved / seconds['qatkit'] / bandwidth:.0%}")
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of the 2M rows; the table takes a quarter as many")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile of the reference")
    devices.add_argument(parser)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    report.show_setup("numba")
    if args.device.type == "cuda":
        report.show("device", devices.describe(args.device))
    torch.manual_seed(0)
    show_speedups(args.device, args.rounds)
    # Each variant takes many seconds to compile, so only one size's contiguous float32 rows are.
    compile_at = None if args.no_compile else "4M" if "4M" in args.sizes else args.sizes[-1]
    show_sweep(args.device, args.sizes, rounds=max(1, args.rounds // 4), compile_at=compile_at)


if __name__ == "__main__":
    main()
