import importlib.util

import onnx
import pytest
import torch
import transformers
from onnx import TensorProto
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.deploy.writers.onnx import lowering
from qatkit.formats.types import level_index
from tests.support import ConvNet, calibrated, images, run_file, runtime_ops, snr

OPENVINO = pytest.param(
    "openvino", marks=pytest.mark.skipif(importlib.util.find_spec("openvino") is None, reason="needs the extra")
)
FP8, TOKEN = Format(type="e4m3"), Format(granularity="token")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def chain(x, pairs, **options):
    """Return linear layers with a ReLU after each, and a pair of formats for each."""
    width = x.shape[-1]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in pairs))
    for layer in model:
        nn.init.kaiming_normal_(layer[0].weight)
    rules = [Rule(str(i), weight=weight, activation=activation) for i, (weight, activation) in enumerate(pairs)]
    return calibrated(model, x, rules=rules, **options).eval()


def code_types(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer if ".codes" in tensor.name}


def fp8_convnet(x, **options):
    model = ConvNet()
    model.stem[1].weight.data[:3] = torch.tensor([-8.0, 0.0, 8.0])
    return calibrated(model, x, "fp8", **options).eval()


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", OPENVINO])
@pytest.mark.slow
def test_fp8_exports_with_batch_norm_folded(path, target):
    model = fp8_convnet(x := images(), target=target)
    result = qatkit.export(model, x, path)
    assert result.verified
    assert not result.integer_layers
    assert code_types(path) == {TensorProto.FLOAT8E4M3FN}
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    if target == "onnxruntime":
        loud = 3 * images(2)
        assert snr(model(loud), run_file(path, x=loud)[0]) > 60


def test_fp8_converts():
    model = fp8_convnet(x := images())
    converted = qatkit.convert(model, x)
    assert {v.dtype for k, v in converted.state_dict().items() if k.endswith(".codes")} == {torch.float8_e4m3fn}
    assert snr(model(x), converted(x)) > 60


def test_neighbouring_fp8_values_are_one_step_apart():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert level_index(torch.cat([-values.flip(0), values[1:]]), "e4m3").tolist() == list(range(-126, 127))


def test_verification_finds_a_relu_that_the_runtime_drops_before_fp8(path, monkeypatch):
    monkeypatch.setattr(lowering, "add_barriers", lambda writer: None)
    x = torch.randn(8, 16)
    # Some releases fuse the FP8 codes into an integer op, and then refuse their own graph.
    with pytest.raises(QuantizationError, match=r"0\.1:relu#0 differs|could not load .* 'tensor\(float8e4m3fn\)'"):
        qatkit.export(chain(x, [(FP8, FP8)] * 2), x, path)


@pytest.mark.parametrize("target", ["onnxruntime", OPENVINO])
@pytest.mark.slow
def test_tokens_export_and_convert_with_every_kind_of_weight(path, target):
    offset = Format(granularity="token", symmetric=False)
    pairs = [
        (Format(), TOKEN),
        (Format(), offset),
        (Format(bits=4, symmetric=False), offset),
        (FP8, Format(type="e4m3", granularity="token")),
        (FP8, Format(type="e4m3", range="abs_max")),
        (Format(bits=4, block_size=16), TOKEN),
    ]
    x, other = torch.randn(2, 5, 33), torch.randn(3, 11, 33) * torch.logspace(-2, 2, 11)[:, None]
    other[0, 0] = 0
    model = chain(x, pairs, target=target)
    assert qatkit.export(model, x, path).verified
    if target == "onnxruntime":
        ops = runtime_ops(path)
        assert (ops["MatMulInteger"], ops["MatMulNBits"]) == (3, 1)
        assert snr(model(other), run_file(path, input=other)[0]) > 35  # MatMulNBits rounds its input again.
        assert snr(model(other), qatkit.convert(model, x)(other)) > 60


def test_the_integer_product_of_tokens_does_not_saturate(path):
    layer, x = nn.Linear(64, 4), 1 + torch.rand(3, 64) / 10
    layer.weight.data.uniform_(0.9, 1)
    qatkit.prepare(layer, x, Recipe(activation=TOKEN)).eval()
    assert qatkit.export(layer, x, path).integer_layers
    assert snr(layer(x), run_file(path, input=x)[0]) > 100


def test_every_width_exports_from_matrix_products(path):
    pairs = [(Format(bits=10 - bits), Format(bits=bits, symmetric=bits % 2 == 1)) for bits in range(8, 1, -1)]
    pairs = [(Format(), Format(bits=16)), (Format(), Format(bits=4, granularity="token")), *pairs]
    x = torch.randn(4, 3, 24)
    result = qatkit.export(chain(x, pairs), x, path)
    assert result.snr > 60
    assert list(result.float_layers) == ["0.0:linear#0"]


def test_w4a4_exports_from_convolutions_with_other_formats_among_them(path):
    rules = [
        Rule("blocks.0.conv2", weight=Format(bits=2), activation=Format(bits=3)),
        Rule("blocks.1.conv2", weight=FP8, activation=FP8),
    ]
    result = qatkit.export(calibrated(ConvNet(), x := images(), "w4a4", rules=rules), x, path)
    assert result.snr > 60
    assert list(result.float_layers) == ["blocks.1.conv2:conv#0"]


@pytest.mark.slow
def test_w4_runs_gpt2_on_packed_weights_of_any_width(path):
    config = transformers.GPT2Config(vocab_size=101, n_embd=40, n_layer=1, n_head=2, n_positions=16, use_cache=False)
    model, x = transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(101, (2, 7))}
    rules = [
        Rule("*", weight=Format(bits=4, block_size=32, symmetric=False)),
        Rule("*.mlp", weight=Format(bits=4, block_size=32, symmetric=True)),
    ]
    result = qatkit.export(qatkit.prepare(model, x, "w4", rules=rules), x, path)
    assert not result.float_layers
    assert runtime_ops(path)["MatMulNBits"] == 5
    assert code_types(path) == {TensorProto.INT4, TensorProto.UINT4}
    assert sum(sorted(tensor.dims) == [40, 101] for tensor in onnx.load(path).graph.initializer) == 1
