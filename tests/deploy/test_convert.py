import copy
import pickle
import platform

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.deploy.integer import arithmetic as integer_arithmetic
from qatkit.deploy.integer.storage import IntegerWeight, pack, unpack
from qatkit.formats.groups import Groups
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Grid
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from tests.support import Block, ConvNet, TextNet, assert_same_state, calibrated, images, run_file, snapshot, snr, text
from tests.zoo import ZOO

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="other kernels round in another order"
)


@pytest.fixture(autouse=True)
def _one_thread(threads):
    threads(1)  # Float64 convolutions are many small products, between which threads only wait for each other.


def outputs(model, inputs):
    with torch.no_grad():
        return list(tensors_in(as_inputs(inputs).call(model)))


def assert_close_to_simulation(model, converted, inputs):
    """They differ only where a float32 sum lands on the other side of a tie."""
    for expected, found in zip(outputs(model.eval(), inputs), outputs(converted, inputs), strict=True):
        assert snr(expected, found) > 35


def assert_same_outputs(first, second, inputs):
    torch.testing.assert_close(outputs(first, inputs), outputs(second, inputs), rtol=0, atol=0)


def float_matrices(model):
    held = (*model.named_parameters(), *model.named_buffers())
    return [n for n, t in held if t.is_floating_point() and t.dim() > 1 and "qatkit" not in n]


def weights(model):
    return [module for module in model.modules() if isinstance(module, IntegerWeight)]


class Branches(nn.Module):
    """A sum, a concatenation, both kinds of average, and a linear layer that feeds a quantizer."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(3, 8, 1)
        self.mix, self.depthwise = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, x):
        left = self.left(x)
        mixed = self.mix(torch.cat([left, left + self.right(x)], 1))
        wide = self.depthwise(F.avg_pool2d(mixed, 2))
        return self.head(F.adaptive_avg_pool2d(wide, 1)), wide


@on_x86
def test_sums_give_the_bits_of_qlinear_add_for_every_pair_of_codes(tmp_path):
    names = ("a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "c_scale", "c_zero")
    declared = ", ".join(f"{'float' if 'scale' in n else 'uint8'}{'' if '_' in n else '[n]'} {n}" for n in names)
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    source = f"{header} add ({declared}) => (uint8[n] c) {{ c = com.microsoft.QLinearAdd({', '.join(names)}) }}"
    onnx.save(onnx.parser.parse_model(source), tmp_path / "add.onnx")
    a, b = torch.cartesian_prod(torch.arange(256), torch.arange(256)).t().contiguous().byte()
    for _ in range(40):
        scales, zeros = torch.rand(3) + 0.2, torch.randint(256, (3,)).byte()
        feeds = (a, scales[0], zeros[0], b, scales[1], zeros[1], scales[2], zeros[2])
        (expected,) = run_file(tmp_path / "add.onnx", **dict(zip(names, feeds, strict=True)))
        grids = [Grid(scale, zero.float(), 0, 255) for scale, zero in zip(scales, zeros, strict=True)]
        requantize = integer_arithmetic.of_sum(a.double() - zeros[0], grids[0], b.double() - zeros[1], grids[1])
        assert torch.equal((requantize(grids[2]) + zeros[2]).clamp(0, 255).byte(), expected)


@on_x86
@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        (ConvNet, "int8"),
        (Branches, "int8"),
        (Branches, Recipe(weight=Format(bits=4), activation=Format(symmetric=True))),
    ],
)
@pytest.mark.slow
def test_gives_the_bits_of_onnx_runtime(build, recipe, tmp_path):
    model = calibrated(build(), images(16), recipe)
    qatkit.export(model, images(), tmp_path / "model.onnx", verify=False)
    x = images(512)
    found = outputs(qatkit.convert(model, images()), x)
    torch.testing.assert_close(found, run_file(tmp_path / "model.onnx", x=x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ZOO)
def test_architectures_at_other_sizes(name):
    model, make = ZOO[name](False)
    example = make(2, 8)
    converted = qatkit.convert(calibrated(model, example), example)
    assert type(converted) is type(model)
    assert_close_to_simulation(model, converted, make(3, 11))
    tables = ("pos_embed", "cls_token", "bias_table", "embed_positions", "attn_mask")  # Added, so no layers.
    assert [name for name in float_matrices(converted) if not any(table in name for table in tables)] == []
    if name in ("lstm", "parametrized", "transformer_encoder"):
        assert_same_outputs(converted, pickle.loads(pickle.dumps(converted)), example)
    if name in ("gpt2", "llama", "t5"):
        options = {"input_ids": example["input_ids"], "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        assert torch.equal(converted.generate(**options), model.generate(**options))


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(activation=None),
        Recipe(weight=Format(bits=4, block_size=16), activation=None),
        Recipe(weight=Format(bits=3, symmetric=False), activation=None),
        Recipe(weight=Format(bits=4, block_size=16)),
        Recipe(weight=Format(bits=6, granularity="tensor", symmetric=False)),
        Recipe(weight=Format(bits=16), activation=Format(bits=16)),
        Recipe(weight=Format(bits=12, symmetric=False), activation=None),
        Recipe(activation=Format(range="abs_max")),
        Recipe(weight=None),
    ],
)
@pytest.mark.parametrize(("build", "make"), [(ConvNet, images), (TextNet, text)])
def test_formats(build, make, recipe):
    model = calibrated(build(), make(), recipe)
    assert_close_to_simulation(model, qatkit.convert(model, make()), make(5))


def test_sums_are_exact_where_float32_rounds():
    layer = nn.Linear(8192, 2, bias=False)
    half = torch.randint(100, 128, (2, 4096))
    half[:, 0] = 127
    codes = torch.cat([half, -half], 1)
    layer.weight.data = codes.float()
    x = torch.randint(200, 256, (4, 8192))
    x[0, 0] = 255
    converted = qatkit.convert(calibrated(layer, x.float(), target="onnxruntime-vnni"), x.float())
    assert torch.equal(converted(x.float()).long(), x @ codes.t())


@pytest.mark.parametrize("bits", range(2, 8))
def test_packing(bits):
    half = 2 ** (bits - 1)
    for signed in (True, False):
        codes = (torch.randint(2**bits, (5, 27)) - half * signed).to(torch.int8 if signed else torch.uint8)
        assert pack(codes, bits).shape == (5, -(-27 * bits // 8))
        assert torch.equal(unpack(pack(codes, bits), bits, 27, signed), codes.int())
    flipped = torch.tensor([[half, 1 - half], [-half, half - 1]], dtype=torch.int8)
    stored = IntegerWeight(QuantizedTensor("w", flipped, torch.ones(2), None, Groups(0), bits))
    assert torch.equal(stored.unpacked().centered(), flipped.int())


def test_the_original_stays_trainable_and_the_copy_has_no_floats():
    model = calibrated(ConvNet(), images())
    model(images()).sum().backward()
    before = snapshot(model)
    converted = qatkit.convert(model, images())
    assert_same_state(model, before)
    assert model.training
    assert not any(module.training for module in converted.modules())
    assert all(key.startswith("qatkit.") for key in converted.state_dict())
    assert [weight.codes.dtype for weight in weights(converted)] == [torch.int8] * 6
    assert converted.stem[0].weight.untyped_storage().nbytes() == 4
    model(images()).sum().backward()


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 16), nn.Linear(16, 16)
        self.matrix, self.offset = nn.Parameter(torch.randn(16, 16)), nn.Parameter(torch.randn(1, 16))
        self.attention, self.cell = nn.MultiheadAttention(16, 2), nn.GRUCell(16, 16)

    def forward(self, ids):
        x = torch.addmm(self.offset, self.table(ids), self.matrix, beta=2, alpha=0.5)
        x = self.cell(self.attention(x, x + 1, x + 2)[0])
        return (self.norm(x) / self.norm.weight.norm()) @ self.table.weight.T


def test_tied_weights_are_stored_once_and_a_weight_that_float_code_reads_stays():
    ids = torch.arange(20)
    model = calibrated(Products(), ids)
    converted = qatkit.convert(model, ids)
    assert_close_to_simulation(model, converted, ids[:7])
    assert [weight.unpacked().codes.shape for weight in weights(converted)].count((20, 16)) == 1
    assert float_matrices(converted) == ["offset", "norm.weight"]


def test_skipped_and_disabled_layers_stay_in_float():
    model = calibrated(ConvNet(), images(), skip="blocks.1")
    qatkit.quantizers(model)["stem.0.weight"].enabled = False
    converted = qatkit.convert(model, images())
    assert float_matrices(converted) == ["stem.0.weight", "blocks.1.conv1.weight", "blocks.1.conv2.weight"]
    assert_close_to_simulation(model, converted, images(7))


def test_copies_and_checkpoints():
    recipe, x = Recipe(weight=Format(bits=4)), images(6)
    prepared = calibrated(ConvNet(), images(), recipe)
    converted = qatkit.convert(prepared, images())
    other = qatkit.convert(calibrated(ConvNet(), images(), recipe), images())
    other.load_state_dict(dict(converted.state_dict()))
    for twin in (other, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same_outputs(converted, twin, x)
        assert float_matrices(twin) == []
    with torch.inference_mode():
        found = qatkit.convert(prepared, x)(x)
    assert torch.equal(found, converted(x))
    with pytest.raises(QuantizationError, match="convert that"):
        other.load_state_dict(prepared.state_dict())
    with pytest.raises(QuantizationError, match="converted"):
        prepared.load_state_dict(converted.state_dict())


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, path="layer"):
        return self.layer(x) if path == "layer" else F.linear(x, self.layer.weight) if path == "direct" else x


def test_refusals(tmp_path):
    x = torch.randn(3, 4)
    with pytest.raises(QuantizationError, match=r"qatkit\.prepare"):
        qatkit.convert(Switch(), x)
    model = qatkit.prepare(Switch(), x)
    with pytest.raises(QuantizationError, match=r"qatkit\.calibrate"):
        qatkit.convert(model, x)
    qatkit.calibrate(model, [x])
    with pytest.raises(QuantizationError, match="rejected example_inputs"):
        qatkit.convert(model, x.t())
    with pytest.raises(QuantizationError, match="never reach layer:linear"):
        qatkit.convert(model, (x, "none"))
    converted = qatkit.convert(model, x)
    for misuse in (
        lambda: qatkit.convert(converted, x),
        lambda: qatkit.calibrate(converted, [x]),
        lambda: qatkit.export(converted, x, tmp_path / "model.onnx"),
        lambda: copy.deepcopy(converted).train()(x),
    ):
        with pytest.raises(QuantizationError, match="prepared model"):
            misuse()
    with pytest.raises(QuantizationError, match="float weights are gone"):
        converted(x, "direct")


@pytest.mark.parametrize(
    ("recipe", "op"),
    [("int8", "per_tensor"), ("w4a4", "per_tensor"), ("w8a8", "per_token"), ("w4", "per_channel_group")],
)
@pytest.mark.slow
def test_torch_export_gives_standard_ops_and_follows_a_checkpoint(recipe, op):
    def converted():
        layers = Block(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
        return qatkit.convert(calibrated(nn.Sequential(*layers), x, recipe), x)

    x = torch.randn(4, 8, 4, 4)
    model, other = converted(), converted()
    model.load_state_dict(other.state_dict())
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    names = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert f"quantized_decomposed.dequantize_{op}.default" in names and not any("qatkit" in name for name in names)
    x = torch.randn(9, 8, 4, 4)
    assert snr(other(x), program.module()(x.clone())) > 35
