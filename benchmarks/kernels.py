"""Forward plus backward of ``qatkit.fake_quantize`` on 2M floats, against PyTorch's built-in ops."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import qatkit
from benchmarks import report
from qatkit.cli.timing import median_seconds

SHAPE = (512, 4096)
QMIN, QMAX = -128, 127
BUILTINS: list[tuple[str, int | None, Callable[..., Tensor], Callable[..., Tensor]]] = [
    ("per tensor", None, torch.fake_quantize_per_tensor_affine, torch._fake_quantize_learnable_per_tensor_affine),
    ("per channel", 0, torch.fake_quantize_per_channel_affine, torch._fake_quantize_learnable_per_channel_affine),
]


class Case(NamedTuple):
    name: str
    builtin: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    leaves: tuple[Tensor, ...]


def cases(x: Tensor) -> Iterator[Case]:
    # About 1% of a standard normal falls outside these grids, so both branches of the gradient are taken.
    for name, axis, fixed_op, learned_op in BUILTINS:
        scale = torch.tensor([0.02]) if axis is None else torch.linspace(0.018, 0.022, x.shape[axis])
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
        error = (found - expected).norm() / expected.norm()
        if not error < 0.01:
            raise SystemExit(f"the rivals compute different things: their results are {error:.1%} apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    report.show_setup("numba")
    torch.manual_seed(0)
    x, upstream = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    for case in cases(x):
        builtin, ours = (partial(step, forward, case.leaves, upstream) for forward in (case.builtin, case.ours))
        check_same_work(builtin(), ours())
        rivals = {"torch": builtin, "qatkit": ours, "copy and multiply": partial(copy_and_multiply, x, upstream)}
        seconds = median_seconds(rivals, rounds=args.rounds, calls=5)
        times = ", ".join(f"{name} {time * 1e3:.2f} ms" for name, time in seconds.items())
        report.show(case.name, f"{seconds['torch'] / seconds['qatkit']:.1f}x ({times})")


if __name__ == "__main__":
    main()
