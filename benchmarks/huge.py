"""Check the fused kernels on one tensor of more than 2**31 elements. It needs about 14 GB of memory."""

import torch

import qatkit
from benchmarks import report
from qatkit import kernels

ROWS, LENGTH = 2**11 + 1, 2**20


def main() -> None:
    report.show_setup("numba")
    x = torch.randn(LENGTH).bfloat16().repeat(ROWS, 1)
    x[-1, -3:] = torch.tensor([0.3, 50.0, -60.0])
    report.show("elements", f"{x.numel():,}")
    assert [float(end) for end in kernels.min_max(x)] == [-60.0, 50.0]
    for axis, learned in ((None, False), (0, True)):
        scale = torch.full(() if axis is None else (ROWS,), 0.0625, requires_grad=learned)
        tail = x.detach()[-1].clone().requires_grad_()
        with kernels.fused_kernels(False):
            expected = qatkit.fake_quantize(tail, 0.0625, 0, -128, 127)
            expected.backward(expected.detach())
        y = qatkit.fake_quantize(x.requires_grad_(), scale, 0, -128, 127, axis=axis)
        (gradient,) = torch.autograd.grad(y, x, y.detach())
        assert torch.equal(y[-1], expected) and torch.equal(gradient[-1], tail.grad)
        assert torch.equal(y[0], y[-2]) and torch.equal(gradient[0], gradient[-2])
        report.show(
            "per tensor" if axis is None else "per channel, learned", "values and gradients equal the reference"
        )
        del y, gradient


if __name__ == "__main__":
    main()
