import math

import pytest
import torch

from qatkit import QuantizationError
from qatkit.ops import paddle as ops

X = torch.linspace(-2, 3, 12).reshape(3, 4)
ONE = torch.ones(1)
QUANTIZERS = [name for name in ops.__all__ if name.startswith("fake") and "_quantize_" in name]


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_and_meta_tensors(name, dtype):
    op, x = getattr(ops, name), X.to(dtype)
    y, scale = op(x)
    expected, expected_scale = op(x.float())
    assert y.dtype == dtype
    torch.testing.assert_close(y.float(), expected.to(dtype).float())
    torch.testing.assert_close(scale.float(), expected_scale)
    for found, real in zip(op(x.to("meta")), (y, scale), strict=True):
        assert (found.is_meta, found.shape, found.dtype) == (True, real.shape, real.dtype)


@pytest.mark.parametrize("axis", [-1, 1])
def test_linear_pair_passes_every_gradient(axis, backend):
    x, scale = X.clone().requires_grad_(), torch.full((1 if axis < 0 else 4,), 0.5, requires_grad=True)
    y = ops.dequantize_linear(ops.quantize_linear(x, scale, quant_axis=axis), scale, quant_axis=axis)
    y.backward(X)
    assert torch.equal(x.grad, X) and scale.grad is None
    assert torch.equal(ops.straight_through_estimator_grad(X), x.grad)


def test_fused_ops_equal_their_pairs(backend):
    codes, scale = ops.fake_quantize_abs_max(X)
    expected = ops.fake_dequantize_max_abs(codes.to(torch.int8), scale, max_range=127)
    torch.testing.assert_close(ops.fake_quantize_dequantize_abs_max(X)[0], expected)
    codes, scale = ops.fake_channel_wise_quantize_abs_max(X, quant_axis=1)
    expected = ops.fake_channel_wise_dequantize_max_abs(codes, scale, quant_axis=1)
    torch.testing.assert_close(ops.fake_channel_wise_quantize_dequantize_abs_max(X, quant_axis=1)[0], expected)


def test_stored_zero_threshold_leaves_only_the_code_zero(backend):
    codes, _ = ops.fake_channel_wise_quantize_abs_max(X, torch.tensor([0.0, 1, 1]), is_test=True)
    assert not codes[0].any() and codes[2].eq(127).all()


def test_quantize_linear_follows_bit_length_unless_qmax_is_given():
    assert ops.quantize_linear(X, ONE, quant_axis=-1, bit_length=4).aminmax() == (-8, 7)
    assert ops.quantize_linear(X, ONE, quant_axis=-1, bit_length=4, qmax=127).aminmax() == (-128, 127)


def test_quantize_linear_trains_its_scale_also_as_an_observer():
    scale, accum, state, channels = ONE.clone(), ONE.clone(), ONE.clone(), torch.ones(3)
    options = {"is_test": False, "only_observer": True}
    assert ops.quantize_linear(X, scale, None, accum, state, quant_axis=-1, moving_rate=0.5, **options) is X
    assert (scale.item(), accum.item(), state.item()) == pytest.approx((3.5 / 1.5, 3.5, 1.5))
    ops.quantize_linear(X, channels, **options)
    assert torch.equal(channels, X.abs().amax(1))
    assert ops.dequantize_linear(X, channels, **options) is X


def test_state_takes_finite_values_only():
    scale, accum, state = torch.zeros(3, 1)
    for values in ([2.0, math.inf, math.nan], [math.nan], []):
        ops.moving_average_abs_max_scale(torch.tensor(values), scale, accum, state)
        assert (scale, accum, state) == (2, 2, 1)
    ring, counter = torch.zeros(2), torch.tensor([0])
    ops.fake_quantize_range_abs_max(torch.tensor([math.inf]), scale, ring, counter, window_size=2)
    assert scale == 2 and counter == 0 and not ring.any()


@pytest.mark.parametrize(
    ("name", "args", "attrs", "argument"),
    [
        ("fake_quantize_abs_max", (X,), {"bit_length": 1}, "bit_length"),
        ("fake_quantize_abs_max", (X,), {"round_type": 2}, "round_type"),
        ("fake_quantize_abs_max", (X.long(),), {}, "x"),
        ("fake_channel_wise_quantize_abs_max", (X,), {"quant_axis": 2}, "quant_axis"),
        ("fake_quantize_moving_average_abs_max", (X,), {"moving_rate": 1.5}, "moving_rate"),
        ("fake_quantize_moving_average_abs_max", (X, -ONE), {"is_test": True}, "scale"),
        ("fake_quantize_range_abs_max", (X, ONE, torch.zeros(3)), {"window_size": 2}, "ring"),
        ("fake_dequantize_max_abs", (X, ONE), {"max_range": 0}, "max_range"),
        ("fake_channel_wise_dequantize_max_abs", (X, torch.ones(4)), {}, "scale"),
        ("fake_channel_wise_dequantize_max_abs", (X, torch.ones(4), ONE), {}, "quant_bits"),
        ("quantize_linear", (X, ONE), {}, "scale"),
        ("dequantize_linear", (X, ONE), {"quant_axis": -2}, "quant_axis"),
    ],
)
def test_bad_arguments_are_named(name, args, attrs, argument):
    with pytest.raises(QuantizationError, match=rf"{name}: .*\b{argument}\b"):
        getattr(ops, name)(*args, **attrs)
