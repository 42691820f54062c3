"""Inputs in uint8, TFLite Micro and recurrent layers, each in its own runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.targets import TARGETS
from tests.support import Net, output, snr

pytestmark = pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")

PACKAGES = {
    "executorch": "executorch.runtime",
    "litert": "litert_torch",
    "litert-micro": "tflite_micro",
    "qnn": "onnxruntime_qnn",
}
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photos(count=1):
    return torch.randint(256, (count, 12, 12, 3), dtype=torch.uint8)


def channels_first(x):
    return x.permute(0, 3, 1, 2)


def shipped(model, example, batch, target, folder, recipe="int8"):
    pytest.importorskip(PACKAGES[target])
    qatkit.prepare(model.eval(), example, recipe, target=target)
    qatkit.calibrate(model, [batch])
    result = qatkit.export(model, example, folder / f"model{TARGETS[target].suffix}")
    assert result.verified
    return result


def run(result, *inputs):
    session = runtime_of(TARGETS[result.target]).load_for_scoring(result.path)
    return list(session(dict(zip(result.inputs, inputs, strict=True))).values())


def ops_in(result):
    from qatkit.deploy.runtimes.tflite_file import TfliteFile

    file = TfliteFile(result.path.read_bytes())
    return [file.name(op) for op in file.graph.operators]


class Cameras(nn.Module):
    """Each input has another spelling of its normalization."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(MEAN))
        self.register_buffer("std", torch.tensor(STD))
        self.convs = nn.ModuleList(nn.Conv2d(3, 4, 3, padding=1) for _ in range(3))

    def forward(self, usual, centered, strided):
        images = (
            channels_first((usual[:, 2:, :, [2, 1, 0]] / 255 - self.mean) / self.std),
            channels_first(centered).float() / 127.5 - 1,
            strided.to(torch.float32).flip(1).div_(255).sub_(self.mean.view(3, 1, 1)),
        )
        return [conv(image) for conv, image in zip(self.convs, images, strict=True)]


@pytest.mark.slow
def test_a_model_that_takes_bytes_is_tuned_and_exported(tmp_path):
    normalize = pytest.importorskip("torchvision.transforms").Normalize(MEAN, STD)
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))
    model = Net(lambda net, x: net.layers(normalize(channels_first(x) / 255)), layers=layers).eval()
    batches = [photos(8) for _ in range(6)]
    qatkit.prepare(model, x := photos())
    qatkit.calibrate(model, batches)
    qatkit.refine(model, batches)
    qatkit.finetune(model, batches, steps=3)
    result = qatkit.export(model, x, tmp_path / "model.onnx")
    assert result.verified and result.quality.snr > 20
    assert result.inputs_in_words().endswith("[batch, 12, 12, 3] uint8 (scale 1, zero point 0)")


@pytest.mark.phones
@pytest.mark.parametrize(("target", "recipe"), [("litert", "int8"), ("executorch", "int8"), ("qnn", "w8a16")])
def test_a_file_takes_a_cameras_bytes_without_a_float_op(target, recipe, tmp_path):
    def batch(count):
        return photos(count), photos(count), channels_first(photos(count))

    usual, centered, strided = batch(8)
    # With the range of exactly -1 to 1, every centered pixel is a tie.
    result = shipped(model := Cameras(), batch(1), (usual, centered // 128 * 255, strided), target, tmp_path, recipe)
    assert result.float_ops == result.float_reasons == {} and len(result.integer_layers) == 3
    assert set(result.input_types.values()) == {"uint8"} and set(result.input_scales.values()) == {(1, 0)}
    usual, centered, strided = batch(1)
    stored = strided if target == "executorch" else strided.permute(0, 2, 3, 1)
    assert result.inputs["strided"] == stored.shape
    for found, expected in zip(
        run(result, usual, centered, stored), output(model, usual, centered, strided), strict=True
    ):
        assert snr(expected, found) > 30
    if target == "litert":
        assert ops_in(result).count("TRANSPOSE") == 3  # Those of the outputs.


def keyword_spotter():
    def block(*arguments, **options):
        return nn.Sequential(nn.Conv2d(*arguments, **options), nn.BatchNorm2d(arguments[1]), nn.ReLU())

    body = block(1, 8, (10, 4), 2, (5, 1)), block(8, 8, 3, padding=1, groups=8), block(8, 8, 1)
    return nn.Sequential(*body, nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(8, 12), nn.Softmax(1))


class Sensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.spotter, self.padded, self.resized = keyword_spotter(), nn.Conv2d(3, 4, 3, 2), nn.Conv2d(3, 4, 3)
        self.motion = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Hardtanh(), nn.MaxPool1d(2), nn.Conv1d(4, 4, 3, dilation=2))

    def forward(self, sound, motion, photo, frame):
        small = F.interpolate(channels_first(frame).float(), size=5, mode="bilinear") / 255
        padded = F.pad(channels_first(photo) / 255, (0, 1, 0, 1))
        return self.spotter(sound), self.motion(motion), self.padded(padded), self.resized(small)


@pytest.mark.phones
def test_tflite_micro_runs_the_file_in_the_arena_that_is_reported(tmp_path):
    def batch(count):
        return torch.randn(count, 1, 49, 10), torch.randn(count, 3, 20), photos(count), photos(count)

    result = shipped(Sensors(), batch(1), batch(8), "litert-micro", tmp_path)
    assert "TFLite Micro" in result.runtime and f"arena     {result.arena_size} bytes" in str(result)
    assert "RESIZE_BILINEAR" in result.float_ops and "CAST" not in result.float_ops
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(result.path, arena_size=result.arena_size)
    interpreter.invoke()
    assert [tuple(interpreter.get_input_details(place)["shape"]) for place in range(4)] == [*result.inputs.values()]
    assert result.arena_size < 20_000  # Its activations take under 4 kB.


@pytest.mark.phones
def test_an_op_that_tflite_micro_lacks_is_named(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)), torch.randn(8, 4)
    with pytest.raises(qatkit.VerificationError, match=r"can't run the op GELU.*Use a ReLU"):
        shipped(model, x, x, "litert-micro", tmp_path)
    assert not list(tmp_path.iterdir())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(40, 96, bidirectional=True, batch_first=True, proj_size=32)
        self.gru, self.head = nn.GRU(64, 32, 2, bias=False), nn.Linear(32, 4)

    def forward(self, x, state):
        y, (_, memory) = self.lstm(x)
        z = self.gru(y.transpose(0, 1), state)[0]
        return z, memory, self.head(z[-1])


@pytest.mark.phones
@pytest.mark.parametrize("target", ["litert-micro", "executorch"])
def test_recurrent_layers_are_smaller_than_float(target, tmp_path):
    def batch(count):
        return torch.randn(count, 100, 40), 2 * torch.randn(2, count, 32)

    result = shipped(model := Layers(), batch(2), batch(16), target, tmp_path)
    assert result.size < 0.6 * result.float_size and not result.uncompared_layers
    assert result.float_layers.keys() == {"lstm:lstm#0", "gru:gru#0"}
    x = batch(2)
    for found, expected in zip(run(result, *x)[:2], output(model, *x), strict=False):
        assert snr(expected, found) > 50


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.backward = nn.LSTMCell(40, 64), nn.GRUCell(64, 32), nn.RNNCell(40, 32)

    def forward(self, x):
        first, second, third, results = None, None, None, []
        for time in range(x.shape[1]):
            first = self.lstm(x[:, time], first)
            results.append(second := self.gru(first[0], second))
        for frame in reversed(x.unbind(1)):
            third = self.backward(frame, third)
        for _ in range(2):  # These steps take their own results.
            second = self.gru(torch.cat([second, third], 1), second)
        return torch.stack(results, 1), first[1], second


@pytest.mark.phones
def test_cells_in_a_python_loop_become_one_loop_each(tmp_path):
    result = shipped(model := Cells(), torch.randn(1, 6, 40), torch.randn(8, 6, 40), "litert", tmp_path)
    assert ops_in(result).count("WHILE") == 5 and "SLICE" not in ops_in(result)[:3]
    assert result.size < 0.6 * result.float_size
    x = torch.randn(1, 6, 40)
    for found, expected in zip(run(result, x), output(model, x), strict=True):
        assert snr(expected, found) > 50


@pytest.mark.phones
def test_qnn_stores_recurrent_weights_as_codes(tmp_path):
    model = Net(lambda net, x: net.head(net.gru(x)[0][-1]), gru=nn.GRU(40, 64), head=nn.Linear(64, 4))
    result = shipped(model, torch.randn(8, 1, 40), torch.randn(8, 64, 40), "qnn", tmp_path)
    assert result.size < 0.5 * result.float_size and list(result.float_layers) == ["gru:gru#0"]
