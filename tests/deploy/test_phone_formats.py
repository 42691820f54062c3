"""Tables, scales per token, 4-bit weights and 16-bit activations in LiteRT and ExecuTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, Recipe, Rule
from qatkit.deploy.freeze import freezing
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.targets import TARGETS
from tests.support import Net, output, snr

pytestmark = pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")

PACKAGES = {"executorch": "executorch.runtime", "litert": "litert_torch", "litert-micro": "tflite_micro"}
ROWS, WIDTH = 4000, 64


def prepared(model, example, target, *recipe, **options):
    qatkit.calibrate(qatkit.prepare(model.eval(), example, *recipe, target=target, **options), [example])
    return model


def shipped(model, example, target, folder, *recipe, **options):
    pytest.importorskip(PACKAGES[target])
    prepared(model, example, target, *recipe, **options)
    result = qatkit.export(model, example, folder / f"model{TARGETS[target].suffix}")
    assert result.verified and not result.uncompared_layers and not result.float_layers
    return result


def run(result, x):
    session = runtime_of(TARGETS[result.target]).load(result.path)
    return next(iter(session({next(iter(result.inputs)): x}).values()))


def types_in(result, *ops):
    """Return the types of the inputs of each such op in a ``.tflite`` file."""
    from qatkit.deploy.runtimes.tflite_file import TfliteFile

    file = TfliteFile(result.path.read_bytes())
    return [tuple(file.type(i) for i in op.inputs if i >= 0) for op in file.graph.operators if file.name(op) in ops]


class Tied(nn.Module):
    """Reads its table twice, and has it as its head. The rows of ``down`` are no whole blocks."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(ROWS, WIDTH), nn.Embedding(8, WIDTH)
        self.up, self.down, self.head = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH), nn.Linear(WIDTH, ROWS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids) + self.table(ids.flip(1)) / 2 + self.places(torch.arange(ids.shape[1]))
        return self.head(self.down(self.up(x).relu()))


def tokens(dtype=torch.int64):
    return torch.randint(ROWS, (2, 6), dtype=dtype)


@pytest.mark.parametrize("target", ["litert", "executorch"])
def test_w4_trains_on_what_xnnpack_computes(target):
    model = prepared(Tied(), ids := tokens(), target, "w4")
    model(ids)
    found = qatkit.quantizers(model)
    assert found["down.weight"].format.granularity == "channel" and found["up.weight"].format.block_size == 32
    assert all(q.format.granularity == "token" for q in found.values() if q.role == "activation")
    scale = found["up.weight"].scale
    assert scale.equal(scale.bfloat16().float()) and scale.equal(scale.half().float())
    peaks = model.up.weight.detach().view(40, 2, 32).abs().amax(2)
    torch.testing.assert_close(scale, peaks / 7, rtol=2**-8, atol=0)


def test_short_scales_are_learned_and_never_zero():
    weight = Format(bits=4, block_size=32, range="learned", short_scales=True)
    model, x = nn.Linear(64, 4), torch.randn(8, 64)
    model.weight.data[0], model.weight.data[1] = 0, model.weight.data[1] * 1e-4
    prepared(model, x, "onnxruntime", Recipe(weight=weight, activation=None))(x).square().sum().backward()
    (quantizer,) = qatkit.quantizers(model).values()
    scale = quantizer.scale
    assert (scale > 0).all() and scale.equal(scale.bfloat16().half().float()) and quantizer.learned.grad[2:].all()


def test_16_bits_have_litert_s_fixed_ranges_and_no_zero_points():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Softmax(-1))
    found = qatkit.quantizers(prepared(model, torch.rand(8, 4), "litert", "w8a16")).values()
    assert not any(quantizer.zero_point.any() for quantizer in found)
    assert [float(q.scale) for q in found if q.format.range in ("sigmoid", "tanh")] == [2**-15] * 3


@pytest.mark.phones
@pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    [
        ("litert", "w8a8", torch.int64),
        ("litert", "w4", torch.int32),
        ("litert-micro", "int8", torch.int32),
        ("executorch", "w8a8", torch.int32),
        ("executorch", "w4", torch.int64),
    ],
)
def test_a_table_is_stored_once_and_in_integers(target, recipe, dtype, tmp_path):
    result = shipped(model := Tied(), tokens(dtype), target, tmp_path, recipe)
    assert len(result.integer_layers) == 6
    # A second copy would double it. Scales, zero points and the other layers take up to a half of a table.
    assert 1 < result.path.stat().st_size / (ROWS * WIDTH / (2 if recipe == "w4" else 1)) < 1.6
    assert snr(output(model, ids := tokens(dtype)), run(result, ids)) > 25


@pytest.mark.phones
@pytest.mark.parametrize(
    ("target", "name", "dtype"), [("litert", "MPNet", "int32"), ("executorch", "Roberta", "int64")]
)
def test_an_encoder_is_integer_by_default(target, name, dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(vocab_size=300, **sizes))
    mask = (torch.arange(12) < 8).unsqueeze(0).to(getattr(torch, dtype))
    example = {"input_ids": torch.randint_like(mask, 3, 300) * mask + 1 - mask, "attention_mask": mask}
    result = shipped(model, example, target, tmp_path)
    assert len(result.integer_layers) == 10 and set(result.input_types.values()) == {dtype}


@pytest.mark.phones
def test_litert_stores_4_bits_under_static_scales(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv2d(6, 6, 3, groups=6), nn.Flatten(), nn.Linear(96, 5))
    result = shipped(model, torch.rand(1, 3, 8, 8), "litert", tmp_path, Recipe(weight=Format(bits=4, range="learned")))
    assert types_in(result, "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") == [("int8", "int4", "int32")] * 3


@pytest.mark.phones
def test_executorch_stores_a_matrix_in_4_bits_under_static_scales(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(256, 1000))
    recipe = Recipe(weight=Format(bits=4, range="learned"))
    result = shipped(model, torch.rand(1, 3, 8, 8), "executorch", tmp_path, recipe)
    assert result.float_ops == {} and result.path.stat().st_size < 0.7 * 256 * 1000


def listening():
    """Has the ops whose 16-bit form the converter does not know, on inputs that are large enough to saturate them."""

    def forward(net, x):
        x = F.max_pool2d(F.hardswish(net.first(x) * 4), 3, 2, 1) + net.offset
        x = net.narrow(torch.cat([x.sigmoid(), x.tanh(), x.clamp(-1.5, 2.5)], 1))
        x = F.hardtanh(net.last(x), -0.25, 0.5).flatten(1) * 4
        return net.head((x @ x.T).softmax(-1) @ x * 5).softmax(-1)

    layers = {"first": nn.Conv2d(1, 4, 3), "narrow": nn.Conv2d(12, 4, 1), "last": nn.Conv2d(4, 4, 1)}
    model = Net(forward, head=nn.Linear(4 * 25, 12), **layers)
    model.offset = nn.Parameter(torch.randn(4, 1, 1) - 2)
    return model, torch.randn(4, 1, 12, 12) * 2


@pytest.mark.phones
@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_16_bit_activations_are_integer_throughout(target, tmp_path):
    model, x = listening()
    rules = [Rule("last", activation=Format())] * (target == "litert")  # Its neighbours have 16 bits.
    result = shipped(model, x, target, tmp_path, Recipe(activation=Format(bits=16), rules=rules))
    assert result.float_ops == {} and set(result.input_types.values()) == {"int16"}
    wide, narrow = ("int16", "int8", "int64"), ("int8", "int8", "int32")
    layers = [types for types in types_in(result, "CONV_2D", "FULLY_CONNECTED") if len(types) == 3]
    assert layers[-3:] == [wide, narrow if rules else wide, wide]
    assert snr(output(model, x), run(result, x)) > (25 if rules else 45)


@pytest.mark.phones
@pytest.mark.parametrize(
    ("recipe", "wrong", "factor"),
    [("w8a8", "0:embedding#0", 1.05), ("w4", "1:linear#0", 1.05), ("w8a16", "1:linear#0", 1.01)],
)
def test_a_file_with_wrong_scales_is_not_written(recipe, wrong, factor, tmp_path, monkeypatch):
    def spoiled(*args):
        layer = freeze_layer(*args)
        return layer._replace(weight=layer.weight._replace(scale=layer.weight.scale * factor ** (layer.name == wrong)))

    freeze_layer = freezing.freeze_layer
    monkeypatch.setattr(freezing, "freeze_layer", spoiled)
    with pytest.raises(qatkit.VerificationError, match=wrong):
        shipped(nn.Sequential(nn.Embedding(ROWS, 32), nn.Linear(32, 8)), tokens(), "litert", tmp_path, recipe)
    assert not list(tmp_path.iterdir())
