"""Autograd through each forward operator gives, bit for bit, what its gradient operator gives."""

import pytest
import torch

from qatkit import ops

SHAPE = (4, 3, 5)
pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])


def leaves(dtype, *values):
    return [torch.as_tensor(value).to(dtype).requires_grad_() for value in values]


def check(outputs, upstream, inputs, expected):
    """Inputs past the end of ``expected`` must get zeros."""
    expected = [*expected, *map(torch.zeros_like, inputs[len(expected) :])]
    for found, wanted in zip(torch.autograd.grad(outputs, inputs, upstream), expected, strict=True):
        assert torch.equal(found, wanted.to(found.dtype))


@pytest.mark.parametrize(("kind", "size"), [("PerLayer", 1), ("PerChannel", 3)])
@pytest.mark.parametrize("attrs", [{}, {"symmetric": True}, {"narrow_range": True, "num_bits": 4}, {"quant_delay": 1}])
def test_min_max(dtype, kind, size, attrs):
    inputs = leaves(dtype, torch.randn(SHAPE), -torch.rand(size), torch.rand(size))
    g = torch.randn(SHAPE, dtype=dtype)
    forward, backward = (getattr(ops, f"FakeQuant{kind}{end}")(**attrs) for end in ("", "Grad"))
    for y in [forward(*inputs) for _ in range(2)]:
        check(y, g, inputs, [backward(g, *inputs)])


@pytest.mark.parametrize(("kind", "size"), [("", 1), ("", 60), ("PerChannel", 5)])
def test_min_max_vars(dtype, kind, size):
    inputs = leaves(dtype, torch.randn(SHAPE), -torch.rand(size), torch.rand(size))
    g = torch.randn(SHAPE, dtype=dtype)
    forward, backward = (getattr(ops, f"FakeQuantWithMinMaxVars{kind}{end}")(5) for end in ("", "Gradient"))
    check(forward(*inputs), g, inputs, backward(g, *inputs))


@pytest.mark.parametrize(("kind", "size"), [("PerLayer", 1), ("PerChannel", 3)])
@pytest.mark.parametrize("attrs", [{}, {"neg_trunc": True}, {"quant_delay": 1}])
def test_learned_scale(dtype, kind, size, attrs):
    inputs = leaves(dtype, torch.randn(SHAPE), torch.rand(size) + 0.5, [7.0])
    g = torch.randn(SHAPE, dtype=dtype)
    forward, backward = (getattr(ops, f"FakeLearnedScaleQuant{kind}{end}")(**attrs) for end in ("", "Grad"))
    for y in [forward(*inputs) for _ in range(2)]:
        check(y, g, inputs, backward(g, *inputs))


@pytest.mark.parametrize("attrs", [{}, {"freeze_bn": 1}, {"freeze_bn": 1, "is_training": False}])
def test_statistics(dtype, attrs):
    inputs = leaves(dtype, torch.randn(SHAPE), torch.randn(3), torch.rand(3))
    upstream, step = list(torch.randn(2, 3, dtype=dtype)), torch.zeros(1, dtype=torch.int32)
    batch = ops.BatchNormFold(**attrs)(*inputs, step)[:2]
    expected = ops.BatchNormFoldGrad(**attrs)(*upstream, inputs[0], *batch, step)
    step += 1  # The caller may advance the step before backward.
    check(batch, upstream, inputs, [expected])


def test_statistics_from_sums(dtype):
    x = torch.randn(SHAPE)
    inputs = leaves(dtype, x, x.sum((0, 2)), x.square().sum((0, 2)), torch.randn(3), torch.rand(3))
    upstream = list(torch.randn(2, 3, dtype=dtype))
    batch = ops.BatchNormFoldD()(*inputs)[1:3]
    check(batch, upstream, inputs, [ops.BatchNormFoldGradD()(*upstream, inputs[0], *batch)])


def test_weight_correction(dtype):
    inputs = leaves(dtype, torch.randn(SHAPE), torch.randn(5), torch.rand(5) + 0.5)
    g = torch.randn(SHAPE, dtype=dtype)
    check(ops.CorrectionMul(2)(*inputs), g, inputs, ops.CorrectionMulGrad(2)(g, *inputs))


@pytest.mark.parametrize("freeze_bn", [0, 1])
def test_output_correction(dtype, freeze_bn):
    inputs = leaves(dtype, torch.randn(SHAPE), *(torch.rand(3) + 0.5 for _ in range(6)))
    g, step = torch.randn(SHAPE, dtype=dtype), torch.zeros(1, dtype=torch.int32)
    dstd, dmean, dbeta, dgamma, dx = ops.BatchNormFold2Grad(freeze_bn)(g, inputs[0], *inputs[2:], step)
    check(ops.BatchNormFold2(freeze_bn)(*inputs, step), g, inputs, [dx, dbeta, dgamma, dstd, dmean])
    if freeze_bn:
        check(ops.BatchNormFold2D()(*inputs[:6]), g, inputs[:6], [dx, dbeta, dgamma, dstd, dmean])


@pytest.mark.parametrize("fixed_min", [False, True])
def test_ulq(dtype, fixed_min):
    inputs = leaves(dtype, torch.randn(SHAPE), [[[-0.7]]], [[[0.9]]])
    g = torch.randn(SHAPE, dtype=dtype)
    y, min_mask, max_mask, loss = ops.ActsULQ(fixed_min)(*inputs)
    dx = ops.ActsULQInputGrad()(g, min_mask.to(dtype), max_mask)
    dmin, dmax = ops.ActULQClampMinGrad()(g, min_mask, loss), ops.ActULQClampMaxGrad()(g, max_mask.int(), loss)
    check(y, g, inputs, [dx, dmin, dmax])


def test_arq_passes_the_gradient_of_clipped_weights(dtype):
    inputs = leaves(dtype, torch.randn(SHAPE), -torch.rand(4, 1, 1), torch.rand(4, 1, 1))
    g = torch.randn(SHAPE, dtype=dtype)
    check(ops.WtsARQ(8, True)(*inputs), g, inputs, [g])
