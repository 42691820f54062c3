"""Forward plus backward of ``FakeQuantPerChannel`` on 2M floats, against PyTorch's built-in op."""

import argparse
from functools import partial

import torch

from benchmarks import report
from benchmarks.kernels import QMAX, QMIN, SHAPE, check_same_work, step
from qatkit import ops
from qatkit.jobs.scoring.sessions import median_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    report.show_setup("numba")
    torch.manual_seed(0)
    x, upstream = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    for axis in range(x.dim()):
        scale = torch.linspace(0.018, 0.022, x.shape[axis])
        zero = torch.zeros_like(scale, dtype=torch.int32)
        forwards = {
            "torch": partial(torch.fake_quantize_per_channel_affine, x, scale, zero, axis, QMIN, QMAX),
            "qatkit": partial(ops.FakeQuantPerChannel(channel_axis=axis), x, QMIN * scale, QMAX * scale),
        }
        # PyTorch passes a gradient for half a step beyond the grid's ends, so the comparison leaves that strip out.
        codes = x.detach() / scale.unsqueeze(1 - axis)
        agreed = upstream * ((codes - codes.clamp(QMIN, QMAX)).abs() - 0.25).abs().ge(0.25)
        check_same_work(*(step(forward, (x,), agreed) for forward in forwards.values()))
        rivals = {name: partial(step, forward, (x,), upstream) for name, forward in forwards.items()}
        seconds = median_seconds(rivals, rounds=args.rounds, calls=5)
        times = ", ".join(f"{name} {time * 1e3:.2f} ms" for name, time in seconds.items())
        report.show(f"FakeQuantPerChannel, axis {axis}", f"{seconds['torch'] / seconds['qatkit']:.1f}x ({times})")


if __name__ == "__main__":
    main()
