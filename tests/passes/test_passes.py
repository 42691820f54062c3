import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import QuantizationError, QuantizationWarning, passes
from qatkit.compat.paddle.passes import op_types
from qatkit.nn import MovingAverageAbsMaxScale, QuantizedLinear
from tests.support import ConvNet, TextNet, calibrated, images, snr, text

TRAINED = {"weight_quantize_type": "channel_wise_abs_max", "activation_quantize_type": "moving_average_abs_max"}


def apply(graph, *steps):
    for step in steps:
        assert step.apply(graph) is graph
    return graph


def warm(model, make, steps=25):
    with torch.no_grad():
        for _ in range(steps):
            model(make())
    return model.eval()


def node(graph, name):
    return next(node for node in graph.nodes if node.name == name)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.bias = function, nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(self, x)


def test_prepare_is_a_list_of_the_public_passes():
    model, x = ConvNet().eval(), images()
    prepared = calibrated(copy.deepcopy(model), x)
    graph = apply(
        qatkit.capture(model, x),
        passes.QuantizationTransformPassV2(recipe="int8"),
        passes.FoldBatchNormPass(),
        passes.QuantizeConvolutionOutputsPass(),
        passes.AddQuantDequantForResidual(recipe="int8"),
        passes.HoistQuantizersPass(),
    )
    qatkit.calibrate(graph.module(), [x])
    assert torch.equal(model(x), prepared(x))
    assert "stem.0:conv#0 = conv(uint8(input0), int8(stem.0.weight), stem.0.bias) -> float32[4, 8, 12, 12]" in str(
        graph
    )


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.slow
def test_whole_flows_train_convert_and_export(legacy, tmp_path):
    model, x = ConvNet(), images()
    transform = passes.QuantizationTransformPass if legacy else passes.QuantizationTransformPassV2
    inputs = passes.AddQuantDequantPass if legacy else passes.AddQuantDequantPassV2
    residual = passes.AddQuantDequantForResidual(is_test=None)
    graph = apply(qatkit.capture(model, x), transform(**TRAINED), residual, inputs(), passes.OutScaleForTrainingPass())
    graph.module()(x).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for name, parameter in model.named_parameters() if "weight" in name)
    expected = warm(model, images)(x)
    with qatkit.disabled(model):
        assert 15 < snr(model(x), expected) < 70
    assert sorted(node(graph, "blocks.0:add#0").site.inputs) == [0, 1]
    if legacy:
        apply(graph, passes.OutScaleForInferencePass(), passes.QuantizationFreezePass(), passes.ConvertToInt8Pass())
        ranges = graph.output_ranges(tmp_path / "ranges.json")
        assert json.loads((tmp_path / "ranges.json").read_text()) == ranges
        assert ranges["head:linear#0"] == node(graph, "head:linear#0").attributes["out_threshold"] > 0
        listing = str(apply(graph, passes.TransformForMobilePass()))
        assert "conv(dequantize(quantize(input0)), dequantize(stem.0.weight)" in listing
        assert "fake_quantize_dequantize(" in listing
    else:
        assert "observe(" not in str(apply(graph, passes.QuantWeightPass(), passes.AddQuantDequantForInferencePass()))
    frozen = graph.module()
    assert (frozen.head.weight.dtype, model.head.weight.dtype) == (torch.int8, torch.float32)
    assert snr(expected, frozen(x)) > 45
    assert torch.equal(model(x), expected)
    assert qatkit.export(frozen, x, tmp_path / "model.onnx").snr > 40


def test_a_tensor_is_quantized_once_for_the_selected_ops_only():
    graph = qatkit.capture(TextNet(), text())
    passes.QuantizationTransformPass(**TRAINED, skip_pattern="hea").apply(graph).module()(**text())
    found = qatkit.quantizers(graph.module())
    assert list(found) == ["q:linear#0.input", "q.weight", "k.weight", "v.weight"]
    assert found["q:linear#0.input"].rule.state.item() == pytest.approx(1.9)
    threshold = found["q:linear#0.input"].threshold
    passes.QuantizationTransformPass(**TRAINED, is_test=True).apply(graph).module().train()(**text())
    assert qatkit.quantizers(graph.module())["q:linear#0.input"].threshold == threshold


def test_each_tensor_trains_its_own_copy_of_a_users_function():
    class Pact(nn.Module):
        def __init__(self):
            super().__init__()
            self.alpha = nn.Parameter(torch.tensor(0.1))

        def forward(self, x):
            return x.clamp(-self.alpha, self.alpha)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2, bias=False)), torch.randn(8, 4)
    transform = passes.QuantizationTransformPass(act_preprocess_func=Pact(), weight_quantize_func=lambda w: w * 0 + 1)
    y = transform.apply(qatkit.capture(model, x)).module()(x)
    y.square().sum().backward()
    alphas = [parameter for name, parameter in model.named_parameters() if name.endswith("alpha")]
    assert len(alphas) == 2 and all(alpha.grad != 0 for alpha in alphas)
    assert torch.equal(y[:, 0], y[:, 1]) and y.abs().max() <= 0.4001


def test_the_op_table_is_whole_and_tells_numbers_from_tensors():
    assert (len(op_types.ACTIVATION_TYPES), len(op_types.ALL_TYPES)) == (89, 92)

    def function(self, x):
        y = F.interpolate((x * 2 + x.tanh() + self.bias)[None, None], scale_factor=2.0)
        return torch.where(y > 0, y, y.exp())

    def quantized(kind, *types):
        graph = kind(quantizable_op_type=types).apply(qatkit.capture(Function(function), torch.randn(3, 4)))
        return list(qatkit.quantizers(graph.module()))

    assert quantized(passes.AddQuantDequantPass, "scale", "nearest_interp") == [":mul#0.input", ":interpolate#0.input"]
    assert quantized(passes.AddQuantDequantPass, "elementwise_add") == [":add#0.input0", ":add#0.input1"]
    assert quantized(passes.AddQuantDequantPassV2, "elementwise_add")[2:] == [":add#1.input0"]
    assert quantized(passes.AddQuantDequantPassV2, "where") == [":where#0.input1", ":where#0.input2"]


def test_masks_enter_no_range_even_with_every_op_selected():
    everything = passes.AddQuantDequantPassV2(quantizable_op_type=list(op_types.ACTIVATION_TYPES))
    residual = passes.AddQuantDequantForResidual(is_test=None)
    model = apply(qatkit.capture(TextNet(), text()), residual, everything, passes.OutScaleForTrainingPass()).module()
    model(**text())
    assert max(quantizer.threshold for quantizer in qatkit.quantizers(model).values()) < 100


def test_the_shortcut_is_the_operand_used_first_or_with_fewer_layers():
    class Projected(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.project = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            y = self.project(x) + self.b(self.a(x))
            return self.a(y) + y

    graph = passes.AddQuantDequantForResidual().apply(qatkit.capture(Projected(), torch.randn(2, 4)))
    assert list(qatkit.quantizers(graph.module())) == [":add#0.input0", ":add#1.input1"]


def test_given_scales_seed_the_average_and_pairs_can_be_real():
    model, x = Function(lambda self, x: x.tanh().split(2, 1)[1].abs()), torch.full((1, 4), 0.3)
    graph = passes.OutScaleForTrainingPass(scale_dict={":tanh#0": 5.0}).apply(qatkit.capture(model, x))
    assert torch.equal(graph.module()(x), x.tanh()[:, 2:])
    ranges = passes.OutScaleForInferencePass().apply(graph).output_ranges()
    peak = x.tanh().max().item()
    assert (ranges[":tanh#0"], ranges[":split#0.1"]) == pytest.approx(((4.5 + peak) / 1.9, (0.9 + peak) / 1.9))
    passes.AddQuantDequantForInferencePass(quant_bits=2, only_observer=False).apply(graph)
    assert graph.module()(x).tolist() == [[0, 0]]


def test_calibrate_sets_the_thresholds_of_passes():
    model, x = nn.Linear(4, 2), torch.tensor([[1.0, -7.0, 0.0, 2.0]])
    qatkit.calibrate(passes.QuantizationTransformPassV2(**TRAINED).apply(qatkit.capture(model, x)).module(), [x])
    assert qatkit.quantizers(model)[":linear#0.input"].threshold == 7


def test_pairs_can_be_inserted_by_hand():
    graph = qatkit.capture(Function(lambda self, x: (x.abs(), x.neg())), torch.zeros(3))
    builder = passes.InsertQuantizeLinear(quant_bits=3, scale_dict={"input0": 3.0})
    graph.rewire(node(graph, ":abs#0"), builder.insert_dequant_op(graph, *builder.insert_quant_op(graph, "input0")))
    quantized, untouched = graph.module()(torch.tensor([-9.0, 0.5, 1.5]))
    assert (quantized.tolist(), untouched.tolist()) == ([4, 0, 2], [9, -0.5, -1.5])


def test_hand_placed_layers_become_pairs_with_integer_weights():
    model = nn.Sequential(
        MovingAverageAbsMaxScale(), QuantizedLinear(nn.Linear(8, 8), **TRAINED), MovingAverageAbsMaxScale()
    )
    x = torch.randn(16, 8) / 2
    expected = warm(model, lambda: torch.randn(16, 8))(x)
    graph = qatkit.capture(model, x)
    with pytest.warns(QuantizationWarning, match="2 of them were observers; 1 that followed an observer"):
        passes.ReplaceFakeQuantDequantPass().apply(graph)
    frozen = passes.QuantWeightPass().apply(graph).module()
    assert frozen[1].weight.dtype == torch.int8 and 25 < snr(expected, frozen(x)) < 60
    codes = frozen(x) / frozen[2].scale * 127
    assert_close(codes, codes.round(), atol=1e-3, rtol=0)
    assert torch.equal(model(x), expected)


def test_replacing_leaves_a_frozen_weight_alone():
    graph = qatkit.capture(nn.Sequential(QuantizedLinear(nn.Linear(8, 8))), x := torch.randn(4, 8))
    expected = passes.QuantizationFreezePass().apply(graph).module()(x)
    with pytest.warns(QuantizationWarning, match="^1 quantizers"):
        assert_close(passes.ReplaceFakeQuantDequantPass().apply(graph).module()(x), expected)


def test_the_output_range_of_a_tensor_with_a_scale_per_token_is_the_widest():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 4)
    steps = passes.QuantizationTransformPassV2(recipe="w8a8"), passes.OutScaleForTrainingPass()
    graph = apply(qatkit.capture(model, x), *steps)
    peak = model[:2](x).abs().max().item()
    graph.module()(x)
    assert passes.OutScaleForInferencePass().apply(graph).output_ranges()["1:tanh#0"] == pytest.approx(peak, rel=0.05)


def test_a_pair_takes_one_threshold_for_each_channel():
    graph = qatkit.capture(nn.Linear(4, 3), torch.ones(1, 4))

    def thresholds(given):
        builder = passes.InsertQuantizeLinear(channel_wise=True, quant_axis=0, scale_dict={"weight": given})
        return builder.insert_quant_op(graph, "weight")[1].threshold.tolist()

    assert (thresholds([1, 2, 3]), thresholds(2)) == ([1, 2, 3], [2, 2, 2])
    with pytest.raises(QuantizationError, match="3 channels, but was given 2"):
        thresholds([1, 2])


def test_freezing_handles_shared_computed_and_grouped_weights():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.table = nn.ConvTranspose1d(4, 6, 2, groups=2), nn.Parameter(torch.randn(5, 6))

        def forward(self, x):
            return self.up(x) @ self.table.t() + self.table.sum()

    model, x = Odd().eval(), torch.randn(2, 4, 5)
    settings = {"weight_bits": 12, "weight_quantize_type": "channel_wise_abs_max"}
    transform = passes.QuantizationTransformPass(**settings, quantizable_op_type=["conv2d_transpose", "matmul"])
    graph = transform.apply(qatkit.capture(model, x))
    expected = graph.module()(x)
    frozen = apply(graph, passes.QuantizationFreezePass(), passes.ConvertToInt8Pass()).module()
    assert (frozen.up.weight.dtype, frozen.table.dtype) == (torch.int16, torch.float32)
    assert_close(frozen(x), expected, atol=1e-4, rtol=0)


def test_bias_correction_and_given_codes():
    model, x = nn.Linear(64, 4), torch.randn(2, 64)
    model.weight.data[0] = 0.05
    settings = {"weight_bits": 4, "weight_quantize_type": "channel_wise_abs_max"}
    graph = passes.QuantizationTransformPass(**settings).apply(qatkit.capture(copy.deepcopy(model), x))
    codes = passes.QuantizationFreezePass(bias_correction=True).apply(graph).module().weight
    assert torch.equal(codes, codes.round()) and codes.abs().max() == 7 and (codes[0] == 7).all()
    expected = graph.module()(x)
    graph = passes.QuantizationTransformPass(**settings).apply(qatkit.capture(model, x))
    with pytest.raises(QuantizationError, match="hold codes already"):
        passes.QuantizationFreezePass(round_type="adaround").apply(graph)
    graph.module().weight.data.copy_(codes)
    assert torch.equal(passes.QuantizationFreezePass(round_type="adaround").apply(graph).module()(x), expected)
    assert graph.module() is not model


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda g: passes.QuantizationTransformPass(quantizable_op_type=["relu"]), "does not support 'relu'"),
        (lambda g: passes.AddQuantDequantPass(quantizable_op_type=["conv2d"]), "does not support 'conv2d'"),
        (lambda g: passes.QuantizationTransformPassV2(activation_quantize_type="channel_wise_abs_max"), "activation_q"),
        (lambda g: passes.QuantizationTransformPassV2(recipe="int8", weight_bits=4), "a recipe decides"),
        (lambda g: passes.QuantizationTransformPass(weight_bits=1), "weight_bits"),
        (lambda g: passes.OutScaleForTrainingPass(scale_dict={"inptu0": 1}).apply(g), "closest is 'input0'"),
        (lambda g: passes.OutScaleForTrainingPass(scale_dict={"input0": [1, 2]}), "input0 has one threshold"),
        (lambda g: passes.AddQuantDequantPassV2(scale_dict={"input0": [1, 2]}), "input0 has one threshold"),
        (lambda g: passes.OutScaleForInferencePass().apply(g), "has no range"),
        (lambda g: passes.QuantizationFreezePass().apply(g), "apply QuantizationTransformPass first"),
        (lambda g: passes.ConvertToInt8Pass().apply(g), "apply QuantizationFreezePass first"),
        (lambda g: passes.QuantWeightPass().apply(g.module()), "qatkit.capture"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(QuantizationError, match=message):
        act(qatkit.capture(nn.Linear(2, 2), torch.ones(1, 2)))


def test_the_plans_of_passes_are_data_that_save_and_load_take(tmp_path):
    model, x = ConvNet(), images()
    steps = passes.QuantizationTransformPass(**TRAINED), passes.AddQuantDequantPass(), passes.OutScaleForTrainingPass()
    expected = warm(apply(qatkit.capture(model, x), *steps).module(), images)(x)
    qatkit.save(model, tmp_path / "model.safetensors")
    assert torch.equal(qatkit.load(ConvNet(), tmp_path / "model.safetensors").eval()(x), expected)
    own = passes.QuantizationTransformPass(act_preprocess_func=torch.tanh).apply(qatkit.capture(ConvNet(), x))
    with pytest.raises(QuantizationError, match="holds code"):
        qatkit.save(own.module(), tmp_path / "model.safetensors")
