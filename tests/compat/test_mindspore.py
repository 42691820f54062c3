"""Edge cases, state and refusals of the MindSpore operators."""

import math
import pickle

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from qatkit import QuantizationError, ops

X, ONE, THREE = torch.ones(2, 3), torch.ones(1), torch.ones(3)
STEP = torch.zeros(1, dtype=torch.int32)


def test_attributes_are_positional_and_kept():
    op = pickle.loads(pickle.dumps(ops.FakeQuantPerChannel(4, True, 0.5, 2, True, False, False, 0)))
    assert (op.num_bits, op.ema_decay, op.quant_delay, op.training, op.channel_axis) == (4, 0.5, 2, False, 0)


def test_only_training_calls_wait_and_count():
    x, op = tensor([0.4]), ops.FakeQuantPerLayer(quant_delay=2)
    found = []
    for op.training in (True, False, True, True):
        found.append(op(x, 0 * ONE, 255 * ONE))
    assert_close(torch.cat(found), tensor([0.4, 0, 0.4, 0]))


def test_ranges_without_width(backend):
    x, g, ends = tensor([[-1.0, -1], [0, 0], [3, 3]]), torch.ones(3, 2), tensor([0.0, 2])
    assert not ops.FakeQuantWithMinMaxVarsPerChannel()(x, ends, ends).any()
    dx, dmin, dmax = ops.FakeQuantWithMinMaxVarsPerChannelGradient()(g, x, ends, ends)
    assert (dx.tolist(), dmin.tolist(), dmax.tolist()) == ([[1, 0], [1, 1], [1, 0]], [0, 1], [0, 1])
    assert ops.FakeQuantPerChannelGrad()(g, x, ends, ends).tolist() == [[0, 0], [1, 1], [0, 0]]


def test_values_that_are_not_finite_stay_out_of_a_range(backend):
    x = tensor([[math.nan, -1.0], [math.inf, math.inf]], requires_grad=True)
    low, high = ops.MinMaxUpdatePerChannel()(x, tensor([-6.0, -6]), tensor([6.0, 6]))
    assert (low.tolist(), high.tolist(), low.requires_grad) == ([-6, -1], [6, 0], False)


@pytest.mark.parametrize("neg_trunc", [False, True])
@pytest.mark.parametrize("top", [7.0, 7.5])
def test_learned_scale_with_tiny_and_negative_bounds(backend, neg_trunc, top):
    x, g, alpha = torch.randn(40, 3), torch.randn(40, 3), tensor([0.8, -0.8, 0.0])
    x[:2] = torch.stack([alpha, -alpha])
    bound, least = tensor([0.8, -0.8, 1e-6]), 0 if neg_trunc else -1
    u = x / bound
    q = torch.floor(u.clamp(least, 1) * top + 0.5) / top
    e = g * torch.where(u > 1, 1, torch.where(u < least, -1, q - u))
    inputs = x, alpha, tensor([top])
    assert_close(ops.FakeLearnedScaleQuantPerChannel(neg_trunc=neg_trunc)(*inputs), q * bound)
    assert_close(ops.FakeLearnedScaleQuantPerChannelGradD(neg_trunc)(g, *inputs), (g * (u == u.clamp(least, 1)), e))


def test_one_value_per_channel_adds_no_variance():
    mean, variance = torch.zeros(3), torch.ones(3)
    ops.BatchNormFold(0.5, freeze_bn=2**40)(X[:1], mean, variance, STEP)
    assert mean.tolist() == variance.tolist() == [0.5] * 3


def test_the_weight_correction_gradient_can_be_summed_later():
    inputs = torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(3), torch.rand(3) + 1
    terms = ops.CorrectionMulGrad(1, reduce=False)(*inputs)[1]
    assert_close(ops.CorrectionMulGradReduce(1)(terms), ops.CorrectionMulGrad(1)(*inputs)[1])


@pytest.mark.parametrize(("with_offset", "offset"), [(True, -128), (False, 0)])
def test_ifmr_on_zeros(backend, with_offset, offset):
    found = ops.IFMR(search_range=[1.0, 1.0], with_offset=with_offset)(0 * X, 0 * ONE, 0 * ONE, STEP + 6)
    assert [value.item() for value in found] == [1, offset]


def test_the_carrier_keeps_its_arguments():
    op = ops.FakeQuantParam.linear_quant_param(ops.QuantDtype.UINT8, 0.5, [1, 2], note="kept")
    assert (op.quant_dtype, op.quant_algo_name, op.note) == (107, "linear_quant_algo", "kept")
    assert (op.linear_quant_scale, op.linear_quant_zero_point) == ([0.5], [1, 2])
    assert op(X) is X


def test_operators_compile_into_one_graph():
    fixed, learned = ops.FakeQuantPerChannel(), ops.FakeLearnedScaleQuantPerLayer()
    ranged, clamped = ops.FakeQuantWithMinMaxVars(), ops.ActsULQ()

    def chain(x, bound):
        y = ranged(learned(fixed(x, -THREE, THREE), bound, 7 * ONE), -bound / 2, bound)
        return clamped(y, -bound[None], bound[None] / 2)[0]

    inputs = torch.randn(8, 3, requires_grad=True), tensor([0.8], requires_grad=True)
    results = [function(*inputs) for function in (chain, torch.compile(chain, fullgraph=True, backend="aot_eager"))]
    assert_close(*[(y, *torch.autograd.grad(y.sum(), inputs)) for y in results])


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("FakeQuantPerLayer", {"num_bits": 5}),
        ("FakeQuantPerLayer", {"quant_delay": -1}),
        ("FakeQuantPerLayer", {"symmetric": 1}),
        ("FakeQuantPerChannelGrad", {"channel_axis": -1}),
        ("MinMaxUpdatePerLayer", {"ema_decay": 1.5}),
        ("MinMaxUpdatePerLayer", {"ema_decay": 0.0, "ema": True}),
        ("FakeQuantWithMinMaxVarsPerChannel", {"num_bits": 17}),
        ("BatchNormFold", {"epsilon": 0.0}),
        ("BatchNormFold2", {"freeze_bn": 1.0}),
        ("WtsARQ", {"num_bits": 4, "offset_flag": True}),
        ("IFMR", {"search_range": (1.3, 0.7)}),
        ("IFMR", {"search_step": 0.0}),
        ("FakeQuantParam", {"quant_dtype": 7, "quant_algo_name": "a", "is_per_channel": False}),
    ],
)
def test_wrong_attributes_are_named(name, attrs):
    with pytest.raises(QuantizationError, match=f"^{name}: .*{next(iter(attrs))}"):
        getattr(ops, name)(**attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "argument"),
    [
        (ops.FakeQuantPerLayer(), (X.int(), -ONE, ONE), "x"),
        (ops.FakeQuantPerLayer(), (X, -1.0, ONE), "min"),
        (ops.FakeQuantPerLayer(), (X, ONE, -ONE), "min"),
        (ops.FakeQuantPerLayer(), (X, -ONE, ONE.to("meta")), "max"),
        (ops.FakeQuantPerChannel(), (X, -THREE, ONE), "max"),
        (ops.FakeQuantPerChannel(channel_axis=2), (X, -THREE, THREE), "channel_axis"),
        (ops.FakeQuantPerLayerGrad(), (THREE, X, -ONE, ONE), "g"),
        (ops.FakeQuantWithMinMaxVars(), (X, -THREE, THREE), "min"),
        (ops.FakeLearnedScaleQuantPerLayer(), (X, ONE, THREE), "quant_max"),
        (ops.FakeLearnedScaleQuantPerLayer(), (X, ONE, 0 * ONE), "quant_max"),
        (ops.BatchNormFold(), (THREE, THREE, THREE, STEP), "x"),
        (ops.BatchNormFold(), (X, THREE, THREE, ONE), "global_step"),
        (ops.ActsULQ(), (X, -ONE, ONE), "clamp_min"),
        (ops.WtsARQ(8, False), (X, -THREE, THREE), "w_min"),
        (ops.IFMR(), (X, -ONE, ONE, THREE), "cumsum"),
    ],
)
def test_wrong_inputs_are_named(op, inputs, argument):
    with pytest.raises(QuantizationError, match=rf"^{type(op).__name__}: {argument}\b"):
        op(*inputs)
