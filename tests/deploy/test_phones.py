"""Files for ExecuTorch, LiteRT and QNN, each in its own runtime. ``make test-phones`` installs them."""

import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit.deploy.freeze import freezing
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.targets import TARGETS
from tests.mobile import Attending, Detector, Gated, block, pictures
from tests.support import ConvNet, Net, calibrated, output, snr

pytestmark = [pytest.mark.phones, pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")]

PACKAGES = {"executorch": "executorch.runtime", "litert": "litert_torch", "qnn": "onnxruntime_qnn"}
each_target = pytest.mark.parametrize("target", PACKAGES)


def shipped(model, target, folder, recipe="int8", *, skip=(), **options):
    pytest.importorskip(PACKAGES[target])
    qatkit.prepare(model.eval(), x := pictures(), recipe, target=target, skip=skip)
    qatkit.calibrate(model, [x, pictures(16)])
    result = qatkit.export(model, options.pop("example", x), folder / f"model{TARGETS[target].suffix}", **options)
    assert result.verified and [path.name for path in folder.iterdir()] == [result.path.name]
    return result


def run(result, x):
    session = runtime_of(TARGETS[result.target]).load_for_scoring(result.path)
    return next(iter(session({next(iter(result.inputs)): x}).values()))


@each_target
def test_a_mobile_network_is_what_was_trained(target, tmp_path):
    result = shipped(model := Gated(), target, tmp_path)
    assert len(result.integer_layers) == len(result.compared_layers) == 6
    assert ("hardswish" in result.float_ops) if target == "executorch" else result.float_ops == {}
    assert snr(output(model, x := pictures()), run(result, x)) > 35
    if target == "litert":
        pytest.importorskip("ethosu.vela")
        command = [sys.executable, "-m", "ethosu.vela", result.path, "--output-dir", tmp_path]
        assert "CPU operators = 0 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("target", "recipe"), [("executorch", "w8a8"), ("litert", "int8"), ("qnn", "int8")])
def test_attention_is_what_was_trained(target, recipe, tmp_path):
    result = shipped(model := Attending(), target, tmp_path, recipe)
    assert len(result.integer_layers) == 3
    assert not {"BATCH_MATMUL", "SOFTMAX", "GELU", "MatMul", "Softmax", "linear"} & result.float_ops.keys()
    assert snr(output(model, x := pictures()), run(result, x)) > 25


@pytest.mark.parametrize("recipe", ["w8a16", "w4a8"])
def test_qnn_takes_wide_activations_and_narrow_weights(recipe, tmp_path):
    result = shipped(ConvNet(), "qnn", tmp_path, recipe)
    types = {tensor.data_type for tensor in onnx.load(result.path).graph.initializer}
    assert result.float_ops == {} and (onnx.TensorProto.UINT16 if recipe == "w8a16" else onnx.TensorProto.INT4) in types


def test_a_file_for_qnn_is_scored_right_on_a_cpu_without_vnni(tmp_path):
    model = nn.Conv2d(3, 4, 3)
    nn.init.uniform_(model.weight, 0.9, 1)
    result, x = shipped(model, "qnn", tmp_path), pictures()
    assert snr(output(model, x), run(result, x)) > 45


def test_executorch_takes_a_dynamic_batch_and_a_residual_network_whole(tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    result = shipped(model := ConvNet(), "executorch", tmp_path, dynamic_shapes=shapes)
    assert result.float_ops == {} and result.inputs == {"x": ("batch", 3, 16, 16)}
    x = pictures(5)
    assert snr(output(model, x), run(result, x)) > 35
    with pytest.raises(qatkit.QuantizationError, match="axis 0 of x no upper bound"):
        qatkit.export(model, x, result.path, dynamic_shapes=({0: "batch"},))


class Normalizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))
        self.colour, self.grey, self.last = nn.Conv2d(3, 4, 3), nn.Conv2d(1, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, photo, scan, plain):
        return self.last(self.colour((photo - self.mean) * 2).relu() + self.grey(scan) + self.colour(plain))


def exported(model, example, target, folder):
    pytest.importorskip(PACKAGES[target])
    return qatkit.export(
        calibrated(model.eval(), example, target=target), example, folder / f"m{TARGETS[target].suffix}"
    )


def in_executorch(result, *inputs):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(result.path)
    return [y.clone() for y in program.load_method("forward").execute(list(inputs))]


@each_target
def test_a_file_takes_its_example_as_that_lies_in_memory(target, tmp_path):
    photo, scan = (torch.rand(1, 12, 10, channels).permute(0, 3, 1, 2) for channels in (3, 1))
    model, example = Normalizing().to(memory_format=torch.channels_last), (photo, scan, torch.rand(1, 3, 12, 10))
    result = exported(model, example, target, tmp_path)
    assert result.verified and result.snr > 30 and len(result.integer_layers) == 4
    assert set(result.input_types.values()) == {"int8" if target == "litert" else "float32"}
    if target == "executorch":
        assert snr(output(model, *example), in_executorch(result, *example)[0]) > 30
        assert list(result.input_forms.values()) == ["channels last in memory", "contiguous", "contiguous"]


def test_executorch_returns_a_state_as_it_takes_it(tmp_path):
    def forward(net, x):
        net.last = net.conv(x + net.last)
        return net.last * 2

    model, x = Net(forward, conv=nn.Conv2d(3, 3, 1)), pictures()
    model.register_buffer("last", start := pictures().to(memory_format=torch.channels_last))
    result, state = exported(model, x, "executorch", tmp_path), start
    for _ in range(2):
        y, state = in_executorch(result, x, state)
        assert snr(output(model, x), y) > 30


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Conv1d(3, 4, 3), torch.rand(2, 9, 3).transpose(1, 2)),
        (nn.Conv2d(3, 4, 3), torch.rand(1, 9, 9, 3).permute(0, 3, 1, 2)[..., :6]),
    ],
    ids=["transposed", "cropped"],
)
def test_strides_that_executorch_refuses_are_named(layer, x, tmp_path):
    with pytest.warns(qatkit.QuantizationWarning, match=r"pass the file input\.contiguous\(\)"):
        result = exported(layer, x, "executorch", tmp_path)
    assert snr(output(layer, x), in_executorch(result, x.contiguous())[0]) > 30


@each_target
@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_token_ids_keep_their_type(target, dtype, tmp_path):
    model, ids = (
        nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4)),
        torch.randint(50, (1, 6)).to(getattr(torch, dtype)),
    )
    result = exported(model, ids, target, tmp_path)
    assert result.input_types == {"input": dtype} and f"input [1, 6] {dtype}" in str(result)
    assert snr(output(model, ids), run(result, ids)) > 30


def test_litert_keeps_a_transposed_convolution_integer(tmp_path):
    model = nn.Sequential(
        nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(4, 2, (4, 3), (2, 3), (1, 0), (0, 2))
    )
    assert shipped(model, "litert", tmp_path).float_ops == {}


@each_target
def test_what_training_left_in_float_is_not_quantized_by_the_converter(target, tmp_path):
    def forward(net, x):
        return net.detector(net.middle(net.first(F.interpolate(x.exp(), scale_factor=0.75, mode="bilinear"))))

    model = Net(forward, first=block(3, 4, nn.ReLU()), middle=nn.Conv2d(4, 3, 1), detector=Detector())
    result = shipped(model, target, tmp_path, skip="middle")
    assert list(result.float_layers) == ["middle:conv#0"]
    assert (output(model, x := pictures()) - run(result, x))[:, 4:].abs().max() < 0.01


@each_target
def test_a_detector_ends_before_it_picks_boxes(target, tmp_path):
    with pytest.raises(qatkit.QuantizationError, match=r"by their values.*pass outputs=\['head'\]"):
        shipped(Detector(picks=True), target, tmp_path)
    result = shipped(model := Detector(picks=True), target, tmp_path, outputs=["head"])
    assert (result.outputs, result.float_ops) == (("boxes", "scores"), {})
    model.picks = False
    assert snr((output(model, x := pictures())[:, :4] / 320).log(), run(result, x)) > 30


@each_target
def test_a_wrong_file_is_not_written(target, tmp_path, monkeypatch):
    def spoiled(*args):
        layer = freeze_layer(*args)
        return layer._replace(bias=layer.bias + 2000) if layer.name.startswith("1") else layer

    freeze_layer = freezing.freeze_layer
    monkeypatch.setattr(freezing, "freeze_layer", spoiled)
    with pytest.raises(qatkit.VerificationError, match="1:conv#0 differs"):
        shipped(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), target, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_converted_model_goes_whole_to_a_backend():
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime

    model, x = qatkit.prepare(ConvNet().eval(), pictures(), target="executorch"), pictures()
    qatkit.calibrate(model, [x])
    edge = exir.to_edge_transform_and_lower(
        torch.export.export(qatkit.convert(model, x), (x,)), partitioner=[XnnpackPartitioner()]
    )
    assert "convolution" not in str(edge.exported_program().graph)
    program = Runtime.get().load_program(buffer := edge.to_executorch().buffer)
    assert snr(output(model, x), program.load_method("forward").execute([x])[0]) > 35 and buffer
