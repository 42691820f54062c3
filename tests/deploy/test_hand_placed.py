import onnx
import pytest
import torch
from torch import nn

import qatkit
from qatkit.nn import Conv2dBnFoldQuant, QuantizedConv2D, QuantizedLinear
from tests.support import assert_same_state, run_file, snapshot, snr


def check_export(model, path, integer_weights):
    for _ in range(30):
        model(torch.randn(4, 3, 8, 8))
    before, x = snapshot(model), torch.randn(6, 3, 8, 8)
    result = qatkit.export(model, torch.randn(2, 3, 8, 8), path)
    assert_same_state(model, before)
    assert "forward" not in vars(model)
    graph = onnx.load(path).graph
    matrices = [tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1 and max(tensor.dims[1:]) > 1]
    assert sum(kind in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8) for kind in matrices) == integer_weights
    assert snr(model.eval()(x), run_file(path, **{next(iter(result.inputs)): x})[0]) > 45
    return result, [node.op_type for node in graph.node]


@pytest.mark.parametrize(
    ("weight", "activation"),
    [
        ("abs_max", "abs_max"),
        ("channel_wise_abs_max", "moving_average_abs_max"),
        ("channel_wise_lsq_weight", "lsq_act"),
    ],
)
@pytest.mark.slow
def test_paddles_layers_export_with_integer_weights(tmp_path, weight, activation):
    types = {"weight_quantize_type": weight, "activation_quantize_type": activation}
    conv, linear = QuantizedConv2D(nn.Conv2d(3, 4, 3), **types), QuantizedLinear(nn.Linear(144, 8), **types)
    model = nn.Sequential(conv, nn.ReLU(), nn.Flatten(), linear, nn.Linear(8, 3))
    result, ops = check_export(model, tmp_path / "model.onnx", integer_weights=2)
    assert ops.count("QuantizeLinear") >= 2
    assert result.float_layers["4:linear"] == "it has no quantizer"


def test_the_folded_layer_exports_without_its_batch_norm(tmp_path):
    model = Conv2dBnFoldQuant(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    _, ops = check_export(model, tmp_path / "model.onnx", integer_weights=1)
    assert ops.count("Conv") == 1 and "BatchNormalization" not in ops


def test_operators_and_the_primitive_export(tmp_path):
    class Research(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 3, 3, 3))
            self.register_buffer("ends", torch.tensor([[-1.3], [2.9]]))
            self.inputs, self.offset = qatkit.ops.FakeQuantPerLayer(), qatkit.nn.FakeQuantActLSQPlus(6)

        def forward(self, x):
            weight = qatkit.fake_quantize(self.weight, torch.full((4,), 0.03), 0, -127, 127, axis=0)
            y = self.offset(nn.functional.conv2d(self.inputs(x, *self.ends), weight))
            return qatkit.fake_quantize(y, torch.tensor([0.11, 0.23, 0.31, 0.47]), 3, 0, 255, axis=1)

    check_export(Research(), tmp_path / "model.onnx", integer_weights=1)
