import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qatkit import QuantizationError, kernels
from qatkit import nn as qnn
from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer
from qatkit.ops import paddle as ops

TYPES = [("channel_wise_abs_max", "moving_average_abs_max"), ("channel_wise_lsq_weight", "lsq_act")]


@pytest.fixture(params=TYPES, ids=["abs_max", "lsq"])
def layer(request):
    return qnn.QuantizedLinear(nn.Linear(4, 3), 8, 8, 0.9, *request.param)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_state_once(layer, reentrant):
    twin = copy.deepcopy(layer)
    for _ in range(2):
        x = torch.randn(5, 4, requires_grad=True)
        layer(x).sum().backward()
        checkpoint(twin, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in layer.parameters()])


def test_state_keeps_its_precision(layer):
    x = torch.randn(5, 4)
    (layer(x) + layer(2 * x)).sum().backward()
    before = copy.deepcopy(layer.input_quantizer.state_dict())
    layer = pickle.loads(pickle.dumps(layer)).to(torch.bfloat16).eval()
    assert layer(x.bfloat16()).dtype == torch.bfloat16
    torch.testing.assert_close(layer.input_quantizer.state_dict(), before, atol=0, rtol=0)


def test_meta_tensors(layer):
    assert layer.to("meta")(torch.empty(5, 4, device="meta")).shape == (5, 3)


def test_tracers_see_the_kernel_and_export_writes_no_state(layer):
    x, twin = torch.randn(5, 4), copy.deepcopy(layer)
    torch.testing.assert_close(torch.compile(twin, backend="aot_eager", fullgraph=True)(x), layer(x))
    torch.testing.assert_close(twin.state_dict(), layer.state_dict())
    program = torch.export.export(layer.eval(), (x,))
    targets = [str(node.target) for node in program.graph.nodes]
    assert targets.count("qatkit.fake_quantize.default") == 2 and "aten.copy_.default" not in targets
    torch.testing.assert_close(program.module()(x), layer(x))


def test_nonfinite_input_spares_the_state(layer):
    x = torch.randn(5, 4)
    x[0, 0] = math.inf
    assert layer(x).isfinite().all()
    layer(torch.full((5, 4), math.nan))
    assert all(value.isfinite().all() for value in layer.state_dict().values())


def test_abs_max_records_again_after_zeros():
    quantizer = qnn.FakeQuantAbsMax(quant_on_weight=True)
    for peak in (0.0, 2.0):
        quantizer(torch.tensor([peak]))
        assert quantizer.scale == peak


def test_windowed_module_equals_the_op_and_tells_its_grid():
    module = AbsMaxQuantizer("range_abs_max", window=2, round_type=0)
    state = torch.tensor([0.001]), torch.zeros(2), torch.tensor([0])
    for size in (5, 1, 2, 1, 1):
        x = size * torch.randn(6)
        y = module(x)
        codes, scale = ops.fake_quantize_range_abs_max(x, *state, window_size=2, round_type=0)
        assert module.threshold(x) == scale
        assert torch.equal(kernels.fake_quantize(x, module.grid(x)), y)
        assert torch.equal(kernels.fake_quantize(x, module.grid(x, codes=True)), codes)


def test_lsq_blends_step_and_offset():
    quantizer = qnn.FakeQuantActLSQPlus(4, batch_init=2)
    for x in ([-1.0, 14.0], [0.0, 30.0], [0.0, 99.0]):
        quantizer(torch.tensor(x))
    assert quantizer.s.item() == pytest.approx(0.9 * 1 + 0.1 * 2)
    assert quantizer.beta.item() == pytest.approx(0.9 * 7 + 0.1 * 8 * 1.1)


def test_lsq_blends_each_channel_along_axis_one():
    quantizer, weight = qnn.FakeQuantWeightLSQPlus(8, False, True, 20, 3, quant_linear=True), torch.randn(7, 3)
    quantizer(weight)
    quantizer(2 * weight)
    torch.testing.assert_close(quantizer.s.detach(), 1.1 * (weight.mean(0).abs() + 3 * weight.std(0)) / 255)


def test_lsq_warms_up_in_training_only_and_not_after_loading():
    quantizer, loaded = (qnn.FakeQuantActLSQPlus(8, batch_init=1) for _ in range(2))
    quantizer.eval()(torch.randn(9))
    assert quantizer.s == 1 and quantizer.g == 0
    quantizer.train()(torch.randn(4))
    loaded.load_state_dict(quantizer.state_dict())
    loaded(torch.randn(9))
    assert loaded.s == quantizer.s and loaded.g.item() == pytest.approx((4 * 127) ** -0.5)


def test_lsq_step_stays_positive():
    quantizer = qnn.FakeQuantActLSQPlus(8, batch_init=1)
    torch.testing.assert_close(quantizer(torch.ones(4)), torch.ones(4))
    quantizer.s.data.fill_(-1)
    assert quantizer(torch.randn(4)).isfinite().all() and quantizer.s > 0


@pytest.mark.parametrize("wrapper", [qnn.MAOutputScaleLayer, qnn.FakeQuantMAOutputScaleLayer])
def test_containers_pass_through(wrapper):
    for output in ((torch.ones(2),), [torch.ones(2)] * 2, {"y": torch.ones(2)}):
        assert wrapper(nn.Identity())(output) is output


def test_factories_replace_quantizers_and_follow_pre_layers():
    conv, x = nn.Conv2d(2, 3, (2, 3), padding="same", padding_mode="circular"), torch.randn(1, 2, 4, 4)
    layer = qnn.QuantizedConv2D(conv, act_pre_layer=nn.Tanh, act_quant_layer=nn.ReLU, weight_quant_layer=nn.Identity)
    assert torch.equal(layer(x), conv(x.tanh().relu())) and layer.weight is conv.weight
    assert len(list(qnn.QuantizedMatmul(act_pre_layer=nn.PReLU).parameters())) == 2


def linear(**options):
    return qnn.QuantizedLinear(nn.Linear(4, 3), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qnn.FakeQuantAbsMax(quant_bits=1), "FakeQuantAbsMax: quant_bits"),
        (lambda: qnn.FakeQuantAbsMax(dtype="int8"), "FakeQuantAbsMax: .*dtype"),
        (lambda: qnn.FakeQuantAbsMax(reduce_type="sum"), "FakeQuantAbsMax: .*reduce_type"),
        (lambda: qnn.FakeQuantAbsMax()(torch.ones(2).long()), "FakeQuantAbsMax: x"),
        (lambda: qnn.FakeQuantChannelWiseAbsMax(channel_num=2), "quant_on_weight"),
        (lambda: qnn.FakeQuantChannelWiseAbsMax(None, 2, quant_on_weight=True)(torch.ones(3, 2)), "channel_num"),
        (lambda: qnn.FakeQuantWeightLSQPlus(8, per_channel=True), "FakeQuantWeightLSQPlus: channel_num"),
        (lambda: linear(weight_bits=1), "QuantizedLinear: weight_bits"),
        (lambda: linear(weight_quantize_type="range_abs_max"), "weight_quantize_type"),
        (lambda: linear(activation_quantize_type="channel_wise_abs_max"), "activation_quantize_type"),
        (lambda: linear(act_pre_layer=nn.ReLU()), "act_pre_layer"),
        (lambda: linear()(torch.ones(2, 5)), "QuantizedLinear: x"),
        (lambda: qnn.QuantizedConv2D(nn.Linear(2, 2)), "QuantizedConv2D: layer"),
        (lambda: qnn.QuantizedConv2DTranspose(nn.ConvTranspose2d(1, 1, 2))(torch.ones(1, 2, 2), 9), "output_size"),
        (lambda: qnn.QuantizedMatmul()(torch.ones(2, 3), torch.ones(2, 3)), "QuantizedMatmul: x and y"),
        (lambda: qnn.QuantizedRowParallelLinear(nn.Linear(2, 2), act_quant_layer=nn.Identity), "act_quant_layer"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(QuantizationError, match=message):
        call()
