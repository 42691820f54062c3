import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import qatkit
from qatkit import Format, Rule
from qatkit.inspection.risks import vnni
from tests.support import file_size_limit

F32, U8, I8 = np.float32, np.uint8, np.int8
INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
CODES = np.random.default_rng(0).integers(-60, 61, (32, 8)).astype(I8)
GRIDS = {"xs": F32(0.5), "xz": U8(0), "ws": F32(0.25), "wz": I8(0), "ys": F32(64), "yz": U8(0)}
OPSETS = [helper.make_opsetid(*entry) for entry in (("", 21), ("com.microsoft", 1), ("local", 1))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def examine(run):
    def examine(path):
        status, out, err = run(path, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return examine


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), output.split(), **attributes)


def qdq(source, result, grid):
    return [
        node("QuantizeLinear", f"{source} {grid}s {grid}z", f"{result}.q"),
        node("DequantizeLinear", f"{result}.q {grid}s {grid}z", result),
    ]


def graph(nodes, constants, inputs=(), result="y", dtype=TensorProto.FLOAT):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(nodes, "test", inputs, [helper.make_tensor_value_info(result, dtype, None)], tensors)


def write(path, nodes, constants, shape=(4, 32), given=TensorProto.FLOAT, dtype=TensorProto.FLOAT, functions=()):
    body = graph(nodes, constants, [helper.make_tensor_value_info("x", given, shape)], dtype=dtype)
    onnx.save(helper.make_model(body, opset_imports=OPSETS, ir_version=10, functions=functions), path)
    return path


def linear(path, name="fc.weight", **changes):
    """Write a Gemm in Q/DQ form that has no risks, but for ``changes`` to its constants."""
    constants = GRIDS | {"w": CODES, "b": np.zeros(8, np.int32), "bs": F32(0.125)} | changes
    constants[name] = constants.pop("w")
    nodes = [
        *qdq("x", "a", "x"),
        helper.make_node("DequantizeLinear", [name, "ws", "wz"], ["weight"]),
        node("DequantizeLinear", "b bs", "bias"),
        node("Gemm", "a weight bias", "sum"),
        *qdq("sum", "y", "y"),
    ]
    return write(path, nodes, constants)


def kinds(found):
    return [risk["kind"] for risk in found["risks"]]


def column(found, key):
    return [layer[key] for layer in found["layers"]]


def test_a_layer_is_described_in_full(path, examine):
    found = examine(linear(path))
    activation = {"type": "uint8", "bits": 8, "scaling": "static"}
    weight = {"type": "int8", "stored": "int8", "bits": 7, "granularity": "tensor", "block_size": None, "zero_point": 0}
    assert found["layers"] == [
        {
            "name": "fc.weight",
            "op": "Gemm",
            "parameters": 256,
            "weight": weight,
            "input": activation,
            "output": activation,
            "kernel": "QGemm",
            "integer": True,
        }
    ]
    assert found["risks"] == []


class Mixed(nn.Module):
    """A layer for each of qatkit's formats, with a tied table and a module that is called twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(4, 4, 3, padding=1), nn.ConvTranspose1d(4, 4, 1)
        self.table, self.head = nn.Embedding(20, 32), nn.Linear(32, 20, bias=False)
        self.head.weight = self.table.weight
        self.chain = nn.ModuleDict(
            {name: nn.Linear(32, 32) for name in ("w4a4", "w4", "fp8", "token", "offset", "a16")}
        )

    def forward(self, ids):
        x = self.up(self.conv(self.conv(self.table(ids)).relu()).relu())
        for layer in self.chain.values():
            x = layer(x).tanh()
        return self.head(x)


@pytest.mark.slow
def test_our_own_file_agrees_with_its_export(path, examine):
    fp8 = Format(type="e4m3")
    rules = [
        Rule("chain.w4a4", weight=Format(bits=4), activation=Format(bits=4)),
        Rule("chain.w4", weight=Format(bits=4, block_size=16), activation=None),
        Rule("chain.fp8", weight=fp8, activation=fp8),
        Rule("chain.token", activation=Format(granularity="token")),
        Rule("chain.offset", activation=Format(bits=6, granularity="token", symmetric=False)),
        Rule("chain.a16", activation=Format(bits=16)),
    ]
    ids = torch.randint(20, (2, 4))
    model = qatkit.prepare(Mixed().eval(), ids, rules=rules)
    qatkit.calibrate(model, [ids])
    result, found = qatkit.export(model, ids, path), examine(path)
    layers = {layer["name"].replace(".weight", ""): layer for layer in found["layers"]}
    layers["head"] = layers.pop("table (use 2)")
    layers["conv@1"] = layers.pop("conv (use 2)")
    assert {name for name in layers if layers[name]["integer"]} == {s.split(":")[0] for s in result.integer_layers}
    assert {name for name in layers if not layers[name]["integer"]} == {s.split(":")[0] for s in result.float_layers}
    assert set(kinds(found)) == {"runs_in_float"}

    def formats(name):
        weight, given = layers[f"chain.{name}"]["weight"], layers[f"chain.{name}"]["input"]
        return weight["stored"], weight["granularity"], given["bits"], given["scaling"]

    assert formats("w4a4") == ("int4", "channel", 4, "static")
    assert formats("w4") == ("int4", "block", None, None)
    assert formats("fp8") == ("fp8 e4m3", "channel", 8, "static")
    assert formats("token") == ("int8", "channel", 8, "per token")
    assert formats("offset") == ("int8", "channel", 6, "per token")
    assert formats("a16")[2:] == (16, "static")


@pytest.fixture
def float_file(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"conv.weight": (2, 4, 1, 1), "onnx::MatMul_7": (32, 8), "fc.bias": (8,)}
    nodes = [
        node("Conv", "x conv.weight", "a"),
        node("MatMul", "a onnx::MatMul_7", "b", name="MatMul_3"),
        node("Add", "b fc.bias", "y"),
    ]
    constants = {name: random.normal(size=shape).astype(F32) for name, shape in shapes.items()}
    return write(tmp_path / "float.onnx", nodes, constants, (1, 4, 2, 32))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_static_files_from_onnx_runtime(path, float_file, examine, form, weights):
    batches = iter([{"x": np.random.default_rng(0).normal(size=(1, 4, 2, 32)).astype(F32)}])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)})()
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType[weights]}
    quantization.quantize_static(float_file, path, reader, quantization.QuantFormat[form], **types)
    found = examine(path)
    assert column(found, "name") == ["conv.weight", "fc"]
    assert column(found, "kernel") == ["QLinearConv", "QLinearMatMul"]
    assert kinds(found) == ["saturation"] * (weights == "QInt8")


def test_a_dynamic_file_from_onnx_runtime(path, float_file, examine):
    weights = quantization.QuantType.QUInt8  # ONNX Runtime 1.23 has no ConvInteger for int8.
    quantization.quantize_dynamic(float_file, path, per_channel=True, reduce_range=True, weight_type=weights)
    found = examine(path)
    assert column(found, "kernel") == ["ConvInteger", "DynamicQuantizeMatMul"]
    assert [given["scaling"] for given in column(found, "input")] == ["dynamic"] * 2
    assert found["layers"][1]["weight"]["granularity"] == "channel"
    assert kinds(found) == []


@pytest.mark.parametrize("op", ["LSTM", "Attention"])
def test_fused_ops_from_onnx_runtime(path, examine, op):
    weights = np.random.default_rng(0).uniform(-1, 1, (1, 32, 96)).astype(F32)
    if op == "LSTM":
        nodes = [node("LSTM", "x ih hh", "y", hidden_size=8)]
        constants = {"ih": weights[..., :32], "hh": weights[..., :8]}
    else:
        nodes = [node("Attention", "x qkv b", "y", num_heads=2, domain="com.microsoft")]
        constants = {"qkv": weights[0], "b": np.zeros(96, F32)}
    quantization.quantize_dynamic(write(path, nodes, constants, (3, 1, 32)), path)
    found = examine(path)
    assert set(column(found, "kernel")) == {"DynamicQuantizeLSTM" if op == "LSTM" else "QAttention"}
    assert all(column(found, "integer"))
    assert {given["scaling"] for given in column(found, "input")} == {"dynamic"}
    assert kinds(found) == ["saturation"]


def test_a_table_of_codes_takes_its_grid_from_the_readers_of_its_rows(path, examine):
    nodes = [
        node("Gather", "table x", "rows"),
        node("QLinearAdd", "rows ws wz rows ws wz ws wz", "sum", domain="com.microsoft"),
        node("DequantizeLinear", "sum ws wz", "y"),
    ]
    constants = {"table": CODES, "ws": F32(1), "wz": I8(3)}
    (layer,) = examine(write(path, nodes, constants, given=TensorProto.INT64))["layers"]
    assert (layer["weight"]["zero_point"], layer["output"]["type"], layer["integer"]) == (3, "int8", True)


def test_a_float_file_is_said_to_be_so(float_file, run, examine):
    assert "not quantized" in run(float_file)[1]
    found = examine(float_file)
    assert (found["quantized"], column(found, "integer")) == (False, [False, False])


@pytest.mark.parametrize("level", [0, 4])
def test_packed_weights_are_integer_only_at_accuracy_level_4(path, examine, level):
    options = {"K": 32, "N": 8, "bits": 4, "block_size": 32, "accuracy_level": level, "domain": "com.microsoft"}
    constants = {"w": np.full((8, 1, 16), 0xF0, U8), "s": np.full(8, -1, F32), "z": np.full(8, 0x87, U8)}
    found = examine(write(path, [node("MatMulNBits", "x w s z", "y", **options)], constants))
    (weight,) = column(found, "weight")
    assert (weight["type"], weight["bits"], weight["block_size"], weight["zero_point"]) == ("uint4", 4, 32, 7)
    assert kinds(found) == ["runs_in_float"] * (level != 4)


def test_transposed_blocks_are_named_as_the_cause(path, examine):
    nodes = [
        node("DequantizeLinear", "w s", "rows", axis=1, block_size=16),
        node("Transpose", "rows", "columns"),
        node("MatMul", "x columns", "y"),
    ]
    found = examine(write(path, nodes, {"w": (CODES.T // 8).astype(INT4), "s": np.ones((8, 2), F32)}))
    assert column(found, "integer") == [False]
    assert "transposed" in found["risks"][0]["summary"]


@pytest.mark.parametrize("remedy", [None, "int32 bias", "Q/DQ"])
def test_the_advice_on_a_float_bias_works(path, examine, remedy):
    nodes = [
        *qdq("x", "a", "x"),
        node("DequantizeLinear", "w ws wz", "rows"),
        node("Transpose", "rows", "columns", perm=[1, 0]),
        node("MatMul", "a columns", "c"),
        *(qdq("c", "d", "y") if remedy == "Q/DQ" else [node("Identity", "c", "d")]),
        node("DequantizeLinear", "b bs", "bias") if remedy == "int32 bias" else node("Identity", "float", "bias"),
        node("Add", "d bias", "y"),
    ]
    constants = {"w": CODES.T, "b": np.ones(8, np.int32), "bs": F32(0.125), "float": np.ones(8, F32)}
    found = examine(write(path, nodes, GRIDS | constants))
    assert column(found, "integer") == [remedy is not None]
    assert remedy or "float bias" in found["risks"][0]["summary"]


@pytest.mark.parametrize("bias", ["float", "bias"])
def test_a_gemm_needs_an_integer_bias_and_no_quantized_output(path, examine, bias):
    nodes = [
        *qdq("x", "a", "x"),
        node("DequantizeLinear", "w ws wz", "weight"),
        *[node("DequantizeLinear", "b bs", "bias")] * (bias == "bias"),
        node("Gemm", f"a weight {bias}", "y"),
    ]
    constants = {"w": CODES, "b": np.ones(8, np.int32), "bs": F32(0.125), "float": np.ones(8, F32)}
    found = examine(write(path, nodes, GRIDS | constants))
    assert column(found, "integer") == [bias == "bias"]
    assert bias == "bias" or "not int32" in found["risks"][0]["summary"]


def test_float_weights_in_a_constant_node_are_quantized_to_judge_them(path, examine):
    weight = node("Constant", "", "w", value=numpy_helper.from_array(CODES.astype(F32) / 2))
    nodes = [weight, *qdq("x", "a", "x"), *qdq("w", "b", "w"), node("MatMul", "a b", "c"), *qdq("c", "y", "y")]
    found = examine(write(path, nodes, GRIDS))
    assert (column(found, "weight")[0]["stored"], column(found, "integer")) == ("float32", [True])
    assert kinds(found) == ["saturation", "float_storage"]


def test_a_recurrent_layer_has_a_row_for_each_weight(path, examine):
    nodes = [
        *(node("DequantizeLinear", f"{name} ws wz", f"{name}.values") for name in ("ih", "hh")),
        node("LSTM", "x ih.values hh.values", "y", hidden_size=2),
    ]
    found = examine(write(path, nodes, GRIDS | {"ih": CODES.T[None], "hh": CODES[None, :8, :2]}, (3, 1, 32)))
    assert (column(found, "name"), column(found, "kernel")) == (["ih", "hh"], ["LSTM"] * 2)
    assert "quantize_dynamic" in found["risks"][0]["advice"]


def test_branches_with_the_same_names_are_kept_apart(path, examine):
    product = [node("DequantizeLinear", "w ws wz", "b"), node("MatMul", "a b", "c"), *qdq("c", "out", "y")]
    branches = {
        "then_branch": graph([*qdq("x", "a", "x"), *product], {"w": CODES}, result="out"),
        "else_branch": graph([node("MatMul", "x w", "out")], {"w": CODES.astype(F32)}, result="out"),
    }
    nodes = [
        node("ReduceMax", "x", "top", keepdims=0),
        node("Less", "top xs", "low"),
        node("If", "low", "y", **branches),
    ]
    found = examine(write(path, nodes, GRIDS))
    assert {layer["weight"]["type"]: layer["integer"] for layer in found["layers"]} == {"int8": True, "float32": False}


def test_layers_in_local_functions_are_found(path, examine):
    body = [*qdq("x", "a", "x"), node("DequantizeLinear", "w ws wz", "b"), node("MatMul", "a b", "y")]
    function = helper.make_function("local", "Linear", ["x", "w", "xs", "xz", "ws", "wz"], ["y"], body, OPSETS[:1])
    call = node("Linear", "x fc.weight xs xz ws wz", "y", domain="local")
    found = examine(write(path, [call], GRIDS | {"fc.weight": CODES}, functions=[function]))
    assert (column(found, "name"), column(found, "integer")) == (["fc.weight"], [True])


def test_a_pair_saturates_from_a_sum_of_129(path, examine):
    def risks(first, second):
        codes = CODES.copy()
        codes[2:4, 0] = first, second
        return [(risk["kind"], risk["layers"]) for risk in examine(linear(path, w=codes))["risks"]]

    assert risks(64, 64) == risks(127, -128) == risks(-64, -64) == []
    assert risks(65, 64) == risks(-128, -1) == [("saturation", {"fc.weight": "1 of 128 pairs"})]


@pytest.mark.parametrize("given", [U8, I8])
@pytest.mark.parametrize("stored", [U8, I8])
@pytest.mark.parametrize(
    "form", ["QDQ", "QLinearConv", "depthwise QLinearConv", "ConvInteger", "depthwise ConvInteger", "MatMulInteger"]
)
def test_saturation_is_reported_where_the_runtime_has_it(path, examine, form, given, stored):
    if vnni() != "no":
        pytest.skip("needs x86 without VNNI")
    groups, form = 16 if "depthwise" in form else 1, form.split()[-1]
    shape, options = ((16, 16), {}) if form == "MatMulInteger" else ((16, 16 // groups, 3, 3), {"group": groups})
    terms = np.prod(shape[1:])
    constants = {
        "w": np.full(shape, np.iinfo(stored).max, stored),
        "wz": stored(np.iinfo(stored).max - 127),
        "xz": given(np.iinfo(given).min),
        "yz": given(np.iinfo(given).min),
        **{name: F32(1) for name in ("xs", "ws")},
        "ys": F32(terms * 255 * 127 / 200),
    }
    start, end = node("QuantizeLinear", "x xs xz", "a"), node("DequantizeLinear", "c ys yz", "y")
    if form == "QDQ":
        weight = node("DequantizeLinear", "w ws wz", "b")
        nodes = [*qdq("x", "a", "x"), weight, node("Conv", "a b", "c"), *qdq("c", "y", "y")]
    elif form.endswith("Integer"):
        nodes = [start, node(form, "a w xz wz", "c", **options), node("Cast", "c", "y", to=TensorProto.FLOAT)]
    else:
        nodes = [start, node("QLinearConv", "a xs xz w ws wz ys yz", "c", **options), end]
    x = np.full((1, 16, 4, 16), 255, F32)
    found = examine(write(path, nodes, constants, x.shape))
    if found["runtime_error"] is None:  # It has no kernels for some pairs of types.
        (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
        assert ("saturation" in kinds(found)) == (not np.allclose(y, terms * 255 * 127, rtol=0.02))


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"b": np.full(8, 2**31 - 1, np.int32)}, "bias_limit"),
        ({"b": np.full(8, -(2**31), np.int32)}, "bias_limit"),
        ({"bs": F32(0.25)}, "bias_scale"),
        ({"ws": F32(0)}, "bad_scale"),
        ({"ys": F32(-1)}, "bad_scale"),
        ({"xs": F32("nan")}, "bad_scale"),
        ({"w": CODES // np.array([1] * 4 + [30] * 4, I8)}, "collapsed_channels"),
    ],
)
def test_risks_name_their_layers(path, examine, changes, kind):
    risk = examine(linear(path, **changes))["risks"][0]
    assert risk["kind"] == kind
    assert "fc.weight" in risk["layers"]


def test_formats_are_shown_when_the_runtime_refuses_the_file(path, run, examine):
    model = onnx.load(linear(path))
    model.graph.node[-1].output[0] = "last"
    model.graph.node.append(node("Mystery", "last", "y", domain="local"))
    onnx.save(model, path)
    found = examine(path)
    assert "Mystery" in found["runtime_error"]
    assert "qatkit-inspect" not in found["runtime_error"]
    assert (column(found, "kernel"), column(found, "weight")[0]["type"]) == ([None], "int8")
    assert "can't load" in run(path)[1]


def external(path):
    onnx.save(onnx.load(linear(path)), path, save_as_external_data=True, location="weights.data", size_threshold=100)
    return path.with_name("weights.data")


def test_external_data_is_read_through_links_and_nothing_is_written(path, examine):
    data = external(path)
    data.symlink_to(data.rename(path.with_name("blob")))
    before = sorted(os.listdir(path.parent))
    found = examine(path)
    assert (column(found, "integer"), found["size"]) == ([True], path.stat().st_size + 256)
    assert sorted(os.listdir(path.parent)) == before


def short_tensor(path):
    model = onnx.load(linear(path))
    model.graph.initializer[-1].raw_data = b"123"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "not an ONNX model"),
        (lambda path: torch.save({}, path), "not an ONNX model"),
        (lambda path: path.write_bytes(linear(path).read_bytes()[:400]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: external(path).unlink(), "weights.data, which is missing"),
        (lambda path: external(path).write_bytes(b"123"), "cut short"),
        (short_tensor, "not a valid ONNX model"),
    ],
)
def test_a_mistake_gets_one_line(path, run, spoil, message):
    spoil(path)
    status, out, err = run(path, "--json")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("columns", [80, 400])
def test_names_stay_whole_and_stay_text(path, run, columns):
    name = "[bold]:smile:\x1b[2J" + "long." * 20
    status, out, _ = run(linear(path, name, w=np.full_like(CODES, 127)), columns=columns)
    shown = name.replace("\x1b", r"\x1b")
    assert (status, out.count(shown), "\x1b" in out) == (0, 2, False)
    assert all(len(line) <= columns for line in out.splitlines()[1:] if shown not in line)
    assert ("Layer  " in out) == (columns == 400)


@pytest.mark.parametrize("room", [1000, 10_000], ids=["for the copy", "for the optimized file"])
def test_a_lack_of_room_is_not_blamed_on_the_file(path, run, room):
    nodes = [node("Expand", "v shape", "w"), node("MatMul", "x w", "y")]
    write(path, nodes, {"v": np.ones(500, F32), "shape": np.array([32, 500])})
    with file_size_limit(room):
        status, out, err = run(path)
    assert (status, out) == (1, "")
    assert err.startswith("error: could not write a copy")
    assert "TMPDIR" in err
