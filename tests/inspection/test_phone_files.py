"""``.tflite`` files are built from LiteRT's schema, or by Google's quantizer. ``.pte`` files are ExecuTorch's own."""

import functools
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import qatkit

CODES = np.random.default_rng(0).integers(-127, 128, (8, 32)).astype(np.int8)
WEIGHTS = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
phones = pytest.mark.phones


@pytest.fixture
def run(run):
    return functools.partial(run, columns=200)


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="model.bin"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return saved


@pytest.fixture
def examine(run, saved):
    def examine(content):
        assert run(saved(content))[::2] == (0, "")
        return json.loads(run(saved(content), "--json")[1], parse_constant=pytest.fail)

    return examine


def risks(found):
    return {risk["kind"]: risk["layers"] for risk in found["risks"]}


def formats(layer):
    weight, given = layer["weight"], layer["input"]
    return (
        weight["type"],
        weight["granularity"],
        weight["block_size"],
        given["type"],
        given["scaling"],
        layer["integer"],
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.tflite", b"", "is not a .tflite file"),
        ("MODEL.PTE", b"<html>Not found</html>", "is not a .pte file"),
        ("model.TfLite", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.ptd", b"\0\0\0\0FT01", "name its .pte file"),
        ("model.onnx", b"\x1c\0\0\0TFL3", "pip install 'qatkit[litert]'"),
        ("model.tflite", b"\n\0\0\0ET12", "pip install 'qatkit[executorch]'"),
    ],
)
def test_a_mistake_or_a_missing_extra_gets_one_line(run, saved, monkeypatch, name, content, message):
    for module in ("ai_edge_litert.schema_py_generated", "executorch.exir"):
        monkeypatch.setitem(sys.modules, module, None)
    status, out, err = run(saved(content, name))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


class Tflite:
    """Builds a file op by op. Tensors and ops go into the last subgraph."""

    def __init__(self):
        self.schema = schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.subgraph("main")

    def subgraph(self, name):
        self.graph = self.schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name)
        self.model.subgraphs.append(self.graph)

    def tensor(self, name, shape, type="float32", scale=None, zero=0, buffer=0):
        grid = None if scale is None else self.schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
        code = getattr(self.schema.TensorType, type.upper())
        self.graph.tensors.append(self.schema.TensorT(list(shape), code, buffer, name, grid))
        return len(self.graph.tensors) - 1

    def constant(self, name, values, scale=None):
        self.model.buffers.append(self.schema.BufferT(values.reshape(-1).view(np.uint8)))
        return self.tensor(name, values.shape, values.dtype.name, scale, buffer=len(self.model.buffers) - 1)

    def op(self, name, inputs, output, options=None, custom=None):
        code = getattr(self.schema.BuiltinOperator, name)
        self.model.operatorCodes.append(self.schema.OperatorCodeT(min(code, 127), custom, 1, code))
        kind = getattr(self.schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.graph.operators.append(
            self.schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, [output], kind, options)
        )
        self.graph.inputs, self.graph.outputs = self.graph.inputs or [0], [output]
        return output

    def linear(self, x, name, values):
        y = self.tensor(f"{name}.result", (1, len(values)))
        return self.op("FULLY_CONNECTED", [x, self.constant(name, values), -1], y, self.schema.FullyConnectedOptionsT())

    def content(self):
        builder = pytest.importorskip("flatbuffers").Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def static_linear(codes=CODES, bias=0, input_scale=0.5, weight_scale=0.25, bias_scale=0.125):
    file = Tflite()
    x, weight = file.tensor("x", (1, 32), "int8", input_scale, -3), file.constant("fc.weight", codes, weight_scale)
    bias = file.constant("fc.bias", np.full(8, bias, np.int32), bias_scale)
    file.op("FULLY_CONNECTED", [x, weight, bias], file.tensor("y", (1, 8), "int8", 2.0, 5))
    return file


@phones
def test_a_tflite_file_is_described_in_full(examine, run, saved):
    file = static_linear()
    file.graph.tensors[0].shapeSignature = [-1, 32]
    found, activation = examine(file.content()), {"type": "int8", "bits": 8, "scaling": "static"}
    weight = {"type": "int8", "stored": "int8", "bits": 8, "granularity": "tensor", "block_size": None, "zero_point": 0}
    layer = {"name": "fc.weight", "op": "FULLY_CONNECTED", "parameters": 256, "shape": [8, 32], "size": 256}
    formats = {"weight": weight, "input": activation, "output": activation, "kernel": "builtin", "integer": True}
    assert found["layers"] == [layer | formats]
    assert {type: total["size"] for type, total in found["types"].items()} == {"int8": 256, "int32": 32}
    assert (found["format"], found["float_ops"], found["risks"]) == ("tflite", {}, [])
    (given,) = found["methods"][0]["inputs"]
    assert given == {"name": "x", "type": "int8", "shape": [None, 32], "scale": 0.5, "zero_point": -3, "form": None}
    assert "x [?, 32] int8, scale 0.5, zero point -3" in run(saved(file.content()))[1]


@phones
def test_inputs_and_outputs_are_listed_by_their_places_and_not_by_their_names(examine):
    file = Tflite()
    ids, mask, logits, boxes = (file.tensor(name, (1, 4)) for name in "abcd")
    file.op("ADD", [ids, mask], logits)
    file.op("MUL", [ids, mask], boxes)
    file.graph.inputs, file.graph.outputs = [ids, mask], [logits, boxes]
    entry = file.schema.TensorMapT
    inputs = [entry("attention_mask", mask), entry("input_ids", ids)]
    outputs = [entry("boxes", boxes), entry("logits", logits)]
    file.model.signatureDefs = [file.schema.SignatureDefT(inputs, outputs, "serve")]
    (method,) = examine(file.content())["methods"]
    names = [x["name"] for x in (*method["inputs"], *method["outputs"])]
    assert names == ["input_ids", "attention_mask", "logits", "boxes"]


@phones
@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"bias": 2**31 - 1}, "bias_limit"),
        ({"bias_scale": 0.25}, "bias_scale"),
        ({"weight_scale": 0.0}, "bad_scale"),
        ({"input_scale": float("nan")}, "bad_scale"),
        ({"codes": CODES // np.array([[1]] * 4 + [[60]] * 4, np.int8)}, "collapsed_channels"),
    ],
)
def test_the_risks_of_any_file_apply(examine, changes, kind):
    found = risks(examine(static_linear(**changes).content()))
    assert (list(found), list(found[kind])) == ([kind], ["fc.weight"])


@phones
def test_an_island_has_integers_on_both_sides(examine):
    file = static_linear()
    x = file.graph.outputs[0]
    for name, scale in (("DEQUANTIZE", None), ("SIN", None), ("QUANTIZE", 0.0), ("DEQUANTIZE", None), ("EXP", None)):
        x = file.op(name, [x], file.tensor(name, (1, 8), "float32" if scale is None else "int8", scale))
    found = examine(file.content())
    assert found["float_ops"] == {"SIN": 1, "EXP": 1}
    assert risks(found) == {"bad_scale": {"the scale of QUANTIZE, op 4": "is zero"}, "float_islands": {"SIN": "1 op"}}


@phones
@pytest.mark.parametrize("shared", [False, True])
def test_a_weight_is_stored_twice_unless_its_buffer_is_shared(examine, shared):
    file = Tflite()
    file.linear(file.linear(file.tensor("x", (1, 64)), "first", WEIGHTS), "second", WEIGHTS)
    file.graph.tensors[4].buffer = 1 if shared else 2
    found = examine(file.content())
    assert (found["quantized"], found["types"]["float32"]["size"]) == (False, WEIGHTS.nbytes * (1 if shared else 2))
    assert risks(found) == ({} if shared else {"stored_twice": {"second": "16.4 kB, as in first"}})


@phones
def test_a_loop_gets_its_weight_from_outside_and_a_custom_op_is_named(examine):
    file = Tflite()
    x, weight = file.tensor("x", (1, 32)), file.constant("loop.weight", CODES, 0.25)
    y = file.op("WHILE", [x, weight], file.tensor("y", (1, 32)), file.schema.WhileOptionsT(1, 1))
    file.op("CUSTOM", [y, file.constant("commands", np.zeros(99, np.uint8))], file.tensor("z", (1,)), custom="ethos-u")
    file.subgraph("body")
    x, weight = file.tensor("x", (1, 32)), file.tensor("weight", CODES.shape, "int8", 0.25)
    y = file.op("FULLY_CONNECTED", [x, weight], file.tensor("y", (1, 8)))
    file.graph.inputs, file.graph.outputs = [x, weight], [y, weight]
    found = examine(file.content())
    (layer,) = found["layers"]
    assert (layer["name"], formats(layer)) == ("loop.weight", ("int8", "tensor", None, "int8", "per token", True))
    assert (found["float_ops"], found["unread"]) == ({}, {"ethos-u": {"count": 1, "size": 99}})


@phones
def test_weights_after_the_flatbuffer_are_read_and_those_in_another_file_are_not(examine, run, saved):
    file = static_linear()
    file.model.buffers[1] = file.schema.BufferT(offset=4096, size=CODES.size)
    content = file.content().ljust(4096, b"\0") + (CODES // 2).tobytes()
    assert examine(content)["layers"][0]["weight"]["bits"] == 7
    assert "cut short" in run(saved(content[:4096]))[2]
    file.model.buffers[1], file.graph.tensors[1].externalBuffer = file.schema.BufferT(), 1
    found = examine(file.content())
    assert (found["external_size"], found["layers"][0]["integer"]) == (256, True)


@phones
@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("dynamic_wi8_afp32", ("int8", "channel", None, "int8", "per token", True)),
        ("dynamic_wi2c_afp32", ("int2", "channel", None, "int8", "per token", True)),
        ("dynamic_wi4b32_afp32", ("int4", "block", 32, "int8", "per token", True)),
        ("weight_only_wi4_afp32", ("int4", "channel", None, "float", None, False)),
        ("static_wi8_ai8", ("int8", "channel", None, "int8", "static", True)),
        ("static_wi8_ai16", ("int8", "channel", None, "int16", "static", True)),
    ],
)
def test_files_from_googles_quantizer(examine, saved, recipe, expected):
    recipes = pytest.importorskip("ai_edge_quantizer.recipe")
    file = Tflite()
    y = file.linear(file.tensor("x", (1, 64)), "fc.weight", WEIGHTS)
    ends = [file.schema.TensorMapT("x", 0)], [file.schema.TensorMapT("y", y)]
    file.model.signatureDefs = [file.schema.SignatureDefT(*ends, "serve")]
    quantizer = pytest.importorskip("ai_edge_quantizer.quantizer").Quantizer(str(saved(file.content(), "float.tflite")))
    quantizer.load_quantization_recipe(getattr(recipes, recipe)())
    ranges = quantizer.calibrate({"serve": [{"x": WEIGHTS[:1]}]}) if quantizer.need_calibration else None
    found = examine(bytes(quantizer.quantize(ranges).quantized_model))
    (layer,), bits = found["layers"], int(expected[0][3:])
    assert (formats(layer), layer["weight"]["bits"], layer["size"]) == (expected, bits, WEIGHTS.size * bits // 8)
    assert (found["methods"][0]["name"], list(risks(found))) == ("serve", ["runs_in_float"] * (not layer["integer"]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.first, self.head = nn.Embedding(20, 64), nn.Linear(64, 64), nn.Linear(64, 20, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.first(self.table(ids)).flatten().erf().reshape(4, 64))


IDS = torch.tensor([[1, 2, 3, 19]])


def lowered(model, *, delegate=True, others=None, **options):
    exir = pytest.importorskip("executorch.exir")
    xnnpack = pytest.importorskip("executorch.backends.xnnpack")
    edge = exir.to_edge_transform_and_lower(
        {"forward": torch.export.export(model, (IDS,)), **(others or {})},
        partitioner=[xnnpack.XnnpackPartitioner()] * delegate,
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    return edge.to_executorch(exir.ExecutorchBackendConfig(**options)).buffer


def quantized_by_executorch(model, **options):
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    pytest.importorskip("executorch.kernels.quantized")
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))
    prepared = pt2e.prepare_pt2e(torch.export.export(model, (IDS,)).module(), quantizer)
    prepared(IDS)
    return pt2e.convert_pt2e(prepared)


@pytest.fixture(scope="module")
def static_pte():
    model = Tied()
    model.first.weight.data *= 0.01  # Its bias's scale is then below the six decimals that flatc prints.
    return lowered(quantized_by_executorch(model, is_per_channel=False))


@phones
def test_a_static_file_from_executorch(examine, static_pte):
    found = examine(static_pte)
    table, *linears = map(formats, found["layers"])
    assert table == ("float32", None, None, "indices", None, False)
    assert linears == [("int8", "tensor", None, "int8", "static", True)] * 2
    assert [layer["kernel"] for layer in found["layers"]] == ["portable", "XNNPACK", "XNNPACK"]
    assert (found["float_ops"], found["unread"]) == ({"embedding": 1, "erf": 1}, {})
    assert risks(found) == {
        "float_islands": {"erf": "1 op"},
        "not_delegated": {"embedding": "1 op", "erf": "1 op"},
        "float_weights": {"embedding 1 [20, 64]": "5.1 kB"},
    }


@phones
def test_another_backend_is_named_with_its_size(examine, static_pte):
    found = examine(static_pte.replace(b"XnnpackBackend", b"AnotherBackend"))
    assert (len(found["layers"]), found["quantized"], found["unread"]["AnotherBackend"]["count"]) == (1, None, 2)
    assert 0 < found["unread"]["AnotherBackend"]["size"] < len(static_pte)
    assert found["unread"]["named data"]["size"] == 64 * 64 + 4 * 64 + 20 * 64  # Two weights and a bias.


@phones
def test_quantized_layers_outside_a_delegate_run_in_float(examine):
    found = examine(lowered(quantized_by_executorch(Tied(), is_per_channel=True), delegate=False))
    assert list(map(formats, found["layers"][1:])) == [("int8", "channel", None, "int8", "static", False)] * 2
    assert list(risks(found)["runs_in_float"]) == ["addmm 2 [64, 64]", "mm 3 [20, 64]"]


@phones
def test_blocks_of_4_bits_from_torchao(examine):
    ao, model = pytest.importorskip("torchao.quantization"), Tied()
    pytest.importorskip("executorch.kernels.quantized")
    model.head.weight, blocks = nn.Parameter(model.head.weight.clone()), ao.PerGroup(32)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, blocks), lambda module, name: name == "table")
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, blocks))
    found = examine(lowered(model, do_quant_fusion_and_const_prop=True))
    table, *linears = map(formats, found["layers"])
    assert table == ("int4", "block", 32, "indices", None, True)
    assert linears == [("int4", "block", 32, "int8", "per token", True)] * 2
    assert [layer["size"] for layer in found["layers"]] == [640, 2048, 640]
    assert list(risks(found)) == ["not_delegated"]


class ScaledRows(nn.Module):
    """Dequantizes by plain products, which need no quantized kernels."""

    def __init__(self):
        super().__init__()
        self.codes, self.scales = nn.Buffer(torch.from_numpy(CODES)), nn.Buffer(torch.full((8, 1), 0.5))

    def forward(self, ids):
        rows = nn.functional.embedding(ids, self.scales) * nn.functional.embedding(ids, self.codes).float()
        return nn.functional.linear(rows, self.codes.float() * self.scales)


@phones
def test_each_method_has_its_own_inputs_and_layers(examine):
    rows = torch.export.export(ScaledRows(), (IDS[0],), dynamic_shapes=({0: torch.export.Dim("tokens", max=9)},))
    found = examine(lowered(Tied(), others={"rows": rows}))
    inputs = {
        method["name"]: [(x["type"], x["shape"], x["form"]) for x in method["inputs"]] for method in found["methods"]
    }
    assert inputs == {"forward": [("int64", [1, 4], None)], "rows": [("int64", [9], "at most this shape")]}
    table, head = found["layers"][3:]
    assert (table["name"], formats(table)) == (
        "rows: embedding 1 [8, 32]",
        ("int8", "channel", None, "indices", None, True),
    )
    assert formats(head) == ("int8", "channel", None, "float", None, False)
    assert list(risks(found)["stored_twice"]) == ["forward: FullyConnected 3 [20, 64]"]


@phones
@pytest.mark.parametrize(("target", "name"), [("litert", "model.tflite"), ("executorch", "model.pte")])
def test_our_own_file_agrees_with_its_export(examine, tmp_path, target, name):
    pytest.importorskip({"litert": "litert_torch", "executorch": "executorch.runtime"}[target])
    torch.manual_seed(0)
    image = torch.rand(1, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)).eval()
    qatkit.calibrate(qatkit.prepare(model, image, target=target), [image])
    result = qatkit.export(model, image, tmp_path / name)
    found = examine((tmp_path / name).read_bytes())
    assert list(map(formats, found["layers"])) == [("int8", "channel", None, "int8", "static", True)] * 2
    assert [x["type"] for x in found["methods"][0]["inputs"]] == list(result.input_types.values())
    assert found["float_ops"] == result.float_ops == {}


@phones
@pytest.mark.parametrize("format", ["tflite", "pte"])
def test_a_damaged_file_is_read_or_gets_one_line(run, saved, request, format):
    content = static_linear().content() if format == "tflite" else request.getfixturevalue("static_pte")
    for length in (8, 40, len(content) // 2, len(content) - 40):
        status, out, err = run(saved(content[:length]))
        assert (status, out, err.count("\n"), "cut short" in err) == (1, "", 1, True)
    for place in range(8, min(len(content), 3000), len(content) // 100 // 4 * 4):
        status, _, err = run(saved(content[:place] + b"\xff\xff\xff\x7f" + content[place + 4 :]), "--json")
        assert (status, err.count("\n")) in ((0, 0), (1, 1))
