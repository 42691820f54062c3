import pytest
import torch
from torch.testing import assert_close

from qatkit import QuantizationError, fake_quantize


def by_the_formula(x, scale, zero, qmin, qmax):
    v = x / scale
    r = v + (torch.round(v) - v).detach() + zero
    return (torch.where((r.round() >= qmin) & (r.round() <= qmax), r, r.detach().clamp(qmin, qmax)) - zero) * scale


def test_ties_round_to_even_before_the_zero_point_is_added(backend):
    assert fake_quantize(torch.tensor([0.5, 1.5, -2.5, 99.0]), 1.0, 1, -8, 7).tolist() == [0.0, 2.0, -2.0, 6.0]


def test_hand_worked_gradients(backend):
    x = torch.tensor([-3.0, 0.3, 1.7, 1.8], requires_grad=True)
    scale, zero = torch.tensor([0.5], requires_grad=True), torch.tensor([1.0], requires_grad=True)
    fake_quantize(x, scale, zero, -4, 4).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]
    assert_close(scale.grad, torch.tensor([-5 + 0.4 - 0.4 + 3]))
    assert zero.grad.tolist() == [-1.0]


@pytest.mark.parametrize(
    ("axis", "block"), [(None, None), (0, None), (1, None), (-1, None), (2, 4), (0, 2), (1, 4), (-1, 100)]
)
def test_every_granularity_follows_the_formula(backend, axis, block):
    x = torch.randn(4, 6, 8, requires_grad=True)
    shape = [] if axis is None else [x.shape[axis]]
    if block:
        shape = list(x.shape)
        shape[axis] = -(-shape[axis] // block)
    scale, zero = (torch.rand(shape) * 0.2 + 0.1).requires_grad_(), torch.randint(-2, 3, shape).float().requires_grad_()

    def spread(values):
        if block:
            return values.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
        return values if axis is None else values.reshape(-1, *[1] * (2 - axis % 3))

    found = fake_quantize(x, scale, zero, -8, 7, axis=axis, block_size=block)
    expected = by_the_formula(x, spread(scale), spread(zero), -8, 7)
    g = torch.randn_like(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, (x, scale, zero), g) for y in (found, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_type_and_memory_format_are_kept(dtype):
    x = torch.randn(2, 3, 4, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)
    y = fake_quantize(x, torch.full((3,), 0.25), 0, -128, 127, axis=1)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert torch.equal(y, torch.round(x * 4) / 4)


def test_empty_and_meta_tensors():
    assert fake_quantize(torch.empty(0, 3), torch.ones(3), 0, -8, 7, axis=1).shape == (0, 3)
    assert fake_quantize(torch.empty(2, 3, device="meta"), 0.1, 0, -8, 7).is_meta


def test_second_derivatives_pass_through():
    x = torch.tensor([0.26, 9.0], requires_grad=True)
    (slope,) = torch.autograd.grad(fake_quantize(x, 0.25, 0, -8, 7).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [2.0, 0.0]


def test_compile_and_export_see_one_operator():
    class Quantize(torch.nn.Module):
        def forward(self, x, scale):
            return fake_quantize(x, scale, 0, -8, 7, axis=1)

    x, scale = torch.randn(4, 3, requires_grad=True), torch.full((3,), 0.2, requires_grad=True)
    eager, compiled = Quantize()(x, scale), torch.compile(Quantize(), fullgraph=True, backend="aot_eager")(x, scale)
    assert torch.equal(eager, compiled)
    assert_close(*(torch.autograd.grad(y.sum(), (x, scale)) for y in (eager, compiled)))
    assert "qatkit.fake_quantize" in str(torch.export.export(Quantize(), (x, scale)).graph)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 3, dtype=torch.int32)}, "floating-point"),
        ({"scale": 0.0}, "positive"),
        ({"scale": torch.tensor(float("nan"))}, "positive"),
        ({"scale": torch.ones(3)}, "scale must have shape"),
        ({"scale": torch.ones(2), "axis": 1}, "scale must have shape"),
        ({"zero_point": torch.zeros(2)}, "zero_point must have shape"),
        ({"axis": 2}, "axis"),
        ({"block_size": 2}, "needs the axis"),
        ({"axis": 1, "block_size": 0}, "block_size"),
        ({"qmin": 7}, "qmin < qmax"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(QuantizationError, match=message):
        fake_quantize(**{"x": torch.ones(2, 3), "scale": 1.0, "zero_point": 0, "qmin": -8, "qmax": 7} | changes)
