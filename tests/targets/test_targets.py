import dataclasses
import importlib.util
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, VerificationError
from qatkit.deploy.runtimes import ort
from qatkit.deploy.writers.onnx import tensorrt_rules, writer
from qatkit.deploy.writers.onnx.writer import OPENVINO, TENSORRT
from qatkit.targets import TARGETS
from tests.support import ConvNet, calibrated, images, run_file, runtime_ops, snr

needs_openvino = pytest.mark.skipif(importlib.util.find_spec("openvino") is None, reason="needs the openvino extra")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(512, 128), nn.Linear(128, 128), nn.Linear(128, 512, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)).relu())


def tokens(*shape):
    return torch.randint(512, shape or (2, 9))


def blocks(size, **options):
    return Recipe(weight=Format(bits=4, block_size=size, **options), activation=None)


def weights(path):
    return [tensor for tensor in onnx.load(path).graph.initializer if ".codes" in tensor.name]


def types(path):
    return {tensor.data_type for tensor in weights(path)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("target", ["onnxruntime-7bit", pytest.param("openvino", marks=needs_openvino)])
@pytest.mark.slow
def test_seven_bit_weights_are_stored_signed_and_run_on_integer_kernels(path, target):
    model = calibrated(ConvNet(), images(16), target=target)
    result = qatkit.export(model, images(), path)
    assert (result.verified, result.float_layers, len(result.integer_layers)) == (True, {}, 6)
    assert result.target == target and target in str(result)
    assert qatkit.quantizers(model)["head.weight"].format.bits == 7
    assert types(path) == {TensorProto.INT8}
    assert max(abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in weights(path)) <= 64


@pytest.mark.slow
def test_vnni_stores_all_eight_bits_signed_in_a_file_that_takes_the_exact_kernels_too(path):
    model = calibrated(ConvNet(), images(16), target="onnxruntime-vnni")
    result = qatkit.export(model, images(), path)
    assert (result.verified, result.float_layers, len(result.integer_layers), result.float_ops) == (True, {}, 6, {})
    assert types(path) == {TensorProto.INT8}
    assert max(numpy_helper.to_array(tensor).max() for tensor in weights(path)) == 127
    options, x = onnxruntime.SessionOptions(), images()
    options.add_session_config_entry("session.x64quantprecision", "1")
    assert snr(model.eval()(x), onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})[0]) > 45


def test_vnni_verifies_on_a_cpu_that_saturates_with_shared_and_external_weights(path, monkeypatch):
    monkeypatch.setattr(ort, "saturates", lambda: True)
    monkeypatch.setattr(writer, "EXTERNAL_DATA_FROM", 1000)
    layer, x = nn.Linear(64, 64), 1 + torch.rand(3, 64) / 10
    layer.weight.data.uniform_(0.9, 1)
    result = qatkit.export(calibrated(nn.Sequential(layer, layer), x, target="onnxruntime-vnni"), x, path)
    assert result.snr > 60 and not result.float_layers


def saturating(writer):
    return dataclasses.replace(writer, dialect=writer.dialect._replace(saturates=True))


@needs_openvino
@pytest.mark.slow
def test_openvino_names_the_layers_that_it_runs_in_float(path, monkeypatch):
    # It has no integer kernel for the uint8 weights that suit ONNX Runtime.
    unsigned = dataclasses.replace(TARGETS["openvino"], writer=saturating(OPENVINO), seven_bit_weights=False)
    monkeypatch.setitem(TARGETS, "openvino", unsigned)
    result = qatkit.export(calibrated(ConvNet(), images(), target="openvino"), images(), path)
    assert "OpenVINO has no integer kernel" in result.float_layers["blocks.0.conv1:conv#0"]


@needs_openvino
def test_openvino_names_the_ops_that_it_runs_in_float_between_integer_layers(path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)
    result = qatkit.export(calibrated(model, x, target="openvino"), x, path)
    assert result.runtime.startswith("OpenVINO 20") and not result.uncompared_layers
    assert result.float_ops and "MVN" not in result.float_ops


@needs_openvino
@pytest.mark.slow
def test_openvino_is_imported_without_its_telemetry():
    code = (
        "import sys; from qatkit.deploy.runtimes import openvino as o; o.library().Core(); "
        "assert not [name for name in sys.modules if name.startswith(('openvino_telemetry', 'openvino.tools.ovc'))]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_openvino_export_says_what_to_install(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    x = torch.randn(3, 8)
    model = calibrated(nn.Linear(8, 4), x, target="openvino")
    with pytest.raises(QuantizationError, match=r"pip install openvino"):
        qatkit.export(model, x, path)
    assert not list(path.parent.iterdir())
    assert qatkit.export(model, x, path, verify=False).size == path.stat().st_size


def test_tensorrt_gets_signed_codes_on_the_inputs_of_layers_and_on_skip_branches(path):
    model = calibrated(ConvNet(), images(16), target="tensorrt", skip=["head"])
    result = qatkit.export(model, images(), path)
    assert result.verified and result.integer_layers is None and "not run" in str(result)
    graph = onnx.load(path).graph
    made_by = {node.output[0]: node.op_type for node in graph.node}
    inputs = [(node.op_type, [made_by.get(name) for name in node.input]) for node in graph.node]
    assert [found for op, found in inputs if op == "Conv"] == [["DequantizeLinear", "DequantizeLinear", None]] * 5
    assert [found for op, found in inputs if op == "Add"] == [["Conv", "DequantizeLinear"]] * 2
    assert {found[0] for op, found in inputs if op in ("Relu", "Clip")} == {"Conv", "Add"}
    assert types(path) == {TensorProto.INT8} and "Sum" not in made_by.values()


def test_tensorrt_dequantizes_a_table_before_it_gathers(path):
    model = calibrated(Tied(), tokens(), blocks(64), target="tensorrt")
    assert qatkit.export(model, tokens(), path).verified
    assert types(path) == {TensorProto.INT4}


def test_tensorrt_gets_whole_blocks(path, monkeypatch):
    x = torch.randn(4, 100)
    model = calibrated(nn.Linear(100, 8), x, "w4", target="tensorrt")
    assert qatkit.export(model, x, path).verified and [list(t.dims) for t in weights(path)] == [[128, 8]]
    monkeypatch.setattr(TENSORRT, "dialect", TENSORRT.dialect._replace(blocks="short"))
    with pytest.raises(VerificationError, match="has a block that is not whole"):
        qatkit.export(model, x, path, verify=False)


def test_a_file_that_breaks_tensorrts_rules_is_not_written(path, monkeypatch):
    model = calibrated(ConvNet(), images(), Recipe(activation=Format(bits=6)))
    qatkit.export(model, images(), path, verify=False)
    faults = {fault for _, fault in tensorrt_rules.violations(path)}
    assert faults >= {
        "has codes that are not int8 or float8e4m3fn",
        "has a zero point other than 0",
        "has a quantized bias",
        "applies Clip to integer codes",
    }
    path.unlink()
    monkeypatch.setitem(TARGETS, "tensorrt", dataclasses.replace(TARGETS["tensorrt"], writer=saturating(TENSORRT)))
    x = torch.randn(3, 8)
    with pytest.raises(VerificationError, match=r"breaks a rule of TensorRT.*weight\.values has codes that are not"):
        qatkit.export(calibrated(nn.Linear(8, 4), x, target="tensorrt"), x, path, verify=False)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("target", "recipe", "advice"),
    [
        ("onnxruntime", Recipe(weight=Format(symmetric=False)), "use symmetric=True"),
        ("openvino", Recipe(activation=Format(bits=16)), "use bits=8"),
        ("openvino", Recipe(activation=Format(bits=4)), "use bits=8"),
        ("tensorrt", Recipe(weight=Format(bits=9)), "use bits from 2 to 8"),
        ("tensorrt", Recipe(weight=Format(symmetric=False), activation=None), "use symmetric=True"),
        ("tensorrt", Recipe(activation=Format(bits=4)), "use bits=8"),
        ("tensorrt", Recipe(activation=Format(bits=16)), "use bits=8"),
        ("tensorrt", Recipe(activation=Format(symmetric=False)), "use symmetric=True"),
        ("tensorrt", Recipe(activation=Format(range="abs_max")), "use another range"),
        ("tensorrt", Recipe(weight=Format(block_size=64), activation=None), "use bits from 2 to 4"),
        ("tensorrt", Recipe(weight=Format(bits=4, block_size=64)), "activation=None"),
        ("tensorrt", blocks(32), "use block_size=64 or 128"),
    ],
)
def test_a_format_that_the_target_cannot_run_is_refused_at_prepare(target, recipe, advice):
    model = nn.Sequential(nn.Linear(128, 4))
    with pytest.raises(QuantizationError, match=f"0:linear#0: {target} .*{advice}"):
        qatkit.prepare(model, torch.randn(2, 128), recipe, target=target)
    qatkit.prepare(model, torch.randn(2, 128), target=target)


@pytest.mark.parametrize("target", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
@pytest.mark.slow
def test_four_bit_weights_are_packed_and_keep_their_integer_kernels(path, target):
    model = calibrated(ConvNet(), images(), Recipe(weight=Format(bits=4)), target=target)
    assert qatkit.export(model, images(), path).float_layers == {}
    assert types(path) == {TensorProto.INT4}


@needs_openvino
def test_openvino_runs_blocks_that_do_not_divide_a_row(path):
    result = qatkit.export(calibrated(Tied(), tokens(), blocks(48), target="openvino"), tokens(), path)
    assert result.verified and result.float_layers == {}


def test_a_blocked_product_of_matrices_with_a_bias_becomes_matmulnbits(path):
    x = torch.randn(4, 64)
    qatkit.export(calibrated(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), x, blocks(32)), x, path)
    assert runtime_ops(path)["MatMulNBits"] == 1


def test_blocks_of_512_are_stored_in_halves_that_every_release_of_onnx_runtime_runs(path):
    x = torch.randn(4, 1100)
    assert qatkit.export(calibrated(nn.Linear(1100, 8), x, blocks(512)), x, path).snr > 35
    nodes = ort.optimized_graph(path, path.parent).node
    assert [a.i for n in nodes if n.op_type == "MatMulNBits" for a in n.attribute if a.name == "block_size"] == [256]


def test_tied_weights_are_stored_once(path):
    result = qatkit.export(calibrated(Tied(), tokens()), tokens(), path)
    assert sorted(tuple(tensor.dims) for tensor in weights(path)) == [(128, 128), (512, 128)]
    assert result.float_layers == {} and runtime_ops(path)["QGemm"] == 2


@pytest.mark.parametrize(("symmetric", "dtype"), [(True, TensorProto.INT4), (False, TensorProto.UINT4)])
def test_blocked_weights_become_matmulnbits_and_a_tied_table_is_stored_once(path, symmetric, dtype):
    model, other = calibrated(Tied(), tokens(), blocks(32, symmetric=symmetric)).eval(), tokens(3, 5)
    result = qatkit.export(model, tokens(), path)
    assert result.float_layers == {} and runtime_ops(path)["MatMulNBits"] == 2
    assert len(weights(path)) == 2 and types(path) == {dtype}
    assert snr(model(other), run_file(path, ids=other)[0]) > 35  # MatMulNBits rounds its input to int8.
