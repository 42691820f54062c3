import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from qatkit import QuantizationError, ops
from qatkit.compat.paddle.layers.folded import Conv2dBnFoldQuant


def pair(bias=True, **options):
    conv, bn = nn.Conv2d(2, 4, 3, padding=1, bias=bias), nn.BatchNorm2d(4, **options)
    with torch.no_grad():
        bn.running_mean.normal_()
        bn.running_var.uniform_(0.5, 2)
        if bn.affine:
            bn.weight.copy_(torch.tensor([1.5, 0, -0.7, 0.2]))
            bn.bias.normal_()
    return conv, bn


def results(model, x):
    y = model(x)
    leaves = [x, *model.parameters()]
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


def batch(dtype=torch.float32):
    return torch.randn(3, 2, 5, 5, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "eps": 0.1}])
def test_without_quantization_it_is_conv_and_batch_norm(bias, options):
    plain = nn.Sequential(*pair(bias, **options)).double()
    layer = Conv2dBnFoldQuant(*copy.deepcopy(plain), freeze_bn=2, enabled=False)
    for step in range(4):
        plain.train(step < 2)
        layer.train(step < 3)
        x = batch(torch.float64)
        assert_close(results(layer, x), results(plain, x))
        assert_close(layer.bn.state_dict(), plain[1].state_dict())


@pytest.mark.parametrize("per_channel", [False, True])
def test_it_is_the_chain_of_operators(backend, per_channel):
    conv, bn = pair(bias=False)
    layer = Conv2dBnFoldQuant(*copy.deepcopy((conv, bn)), per_channel=per_channel, quant_delay=1, freeze_bn=2)
    kind, axis = ("PerChannel", {"channel_axis": 0}) if per_channel else ("PerLayer", {})
    update = getattr(ops, f"MinMaxUpdate{kind}")(**axis)
    quantize = getattr(ops, f"FakeQuant{kind}")(quant_delay=1, **axis)
    for step in torch.arange(4, dtype=torch.int32).split(1):
        x = batch()
        mean, std, old_mean, old_std = ops.BatchNormFold(freeze_bn=2)(conv(x), bn.running_mean, bn.running_var, step)
        weight = ops.CorrectionMul()(conv.weight, bn.weight, old_std)
        weight = quantize(weight, *update(weight, layer.weight_min, layer.weight_max))
        y = F.conv2d(x, weight, padding=1)
        assert_close(layer(x), ops.BatchNormFold2(2)(y, bn.bias, bn.weight, std, mean, old_std, old_mean, step))


def test_eval_is_one_convolution_and_changes_nothing():
    layer, x = Conv2dBnFoldQuant(*pair(), num_bits=3), batch()
    layer(x)
    before = copy.deepcopy(layer.eval().state_dict())
    weight, bias = layer.folded()
    assert weight.unique().numel() <= 8
    assert torch.equal(layer(x), F.conv2d(x, weight, bias, padding=1))
    program = torch.export.export(layer, (x,), strict=False)
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.aten.conv2d.default) == targets.count(torch.ops.qatkit.fake_quantize.default) == 1
    assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_a_loaded_layer_resumes_its_schedule():
    first, second = (Conv2dBnFoldQuant(*pair(), quant_delay=2, freeze_bn=3) for _ in range(2))
    first(batch())
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        x = batch()
        assert torch.equal(first(x), second(x))


def test_one_compiled_graph_follows_the_schedule():
    eager = Conv2dBnFoldQuant(*pair(), quant_delay=1, freeze_bn=2).double()
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        x = batch(torch.float64)
        assert_close(results(compiled, x), results(eager, x))


@pytest.mark.parametrize("target", ["meta", torch.bfloat16])
def test_other_devices_and_types(target):
    x = batch().to(target)
    y = results(Conv2dBnFoldQuant(*pair()).to(target), x)[0]
    assert (y.shape, y.dtype, y.device) == ((3, 4, 5, 5), x.dtype, x.device)


@pytest.mark.parametrize("bn", [nn.BatchNorm2d(3), nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU()])
def test_a_batch_norm_that_cannot_fold_is_refused(bn):
    with pytest.raises(QuantizationError, match="Conv2dBnFoldQuant: bn"):
        Conv2dBnFoldQuant(nn.Conv2d(2, 4, 1), bn)
