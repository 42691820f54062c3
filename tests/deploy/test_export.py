import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule, VerificationError
from qatkit.deploy.freeze import freezing
from qatkit.deploy.writers.onnx import writer
from tests.support import (
    ConvNet,
    Net,
    TextNet,
    assert_same_state,
    calibrated,
    images,
    run_file,
    runtime_ops,
    snapshot,
    snr,
    text,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_a_convolutional_network_runs_on_integer_kernels_at_any_batch_size(path):
    model, x = calibrated(ConvNet(), images(32)), images(7)
    before = snapshot(model)
    result = qatkit.export(model, images(1), path)
    assert_same_state(model, before)
    assert model.training
    assert (result.verified, result.float_layers, len(result.integer_layers)) == (True, {}, 6)
    assert result.size == path.stat().st_size and "6 integer, 0 float" in str(result)
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    assert __file__.encode() not in path.read_bytes()
    assert snr(model.eval()(x), run_file(path, x=x)[0]) > 45
    ops = runtime_ops(path)
    assert [ops[op] for op in ("QLinearConv", "QLinearAdd", "QLinearGlobalAveragePool", "QGemm")] == [5, 2, 1, 1]
    scale = qatkit.quantizers(model)["stem.0:conv#0.input"].scale.item()
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    assert stored["stem.0:conv#0.input.scale"] == scale
    codes = stored["stem.0.weight.codes"]
    assert codes.dtype == np.int8 and abs(codes).max() > 64  # The form that is fast and does not saturate.


def test_a_text_model_keeps_its_names_and_takes_other_lengths(path):
    model, other = calibrated(TextNet(), text(16), "int8").eval(), text(5, 11)
    result = qatkit.export(model, text(1, 4) | {"double": True}, path)
    assert result.inputs["ids"] == ("batch", "sequence")
    assert result.input_types == {"ids": "int64", "mask": "float32"} and "ids [batch, sequence] int64" in str(result)
    assert (list(result.inputs), result.outputs, result.float_layers) == (["ids", "mask"], ("logits", "hidden"), {})
    for expected, found in zip(model(**other, double=True).values(), run_file(path, **other), strict=True):
        assert snr(expected, found) > 60
    assert (runtime_ops(path)["QGemm"], runtime_ops(path)["MatMulIntegerToFloat"]) == (1, 3)


@pytest.mark.slow
def test_dynamic_shapes_are_the_users_to_choose(path):
    model = calibrated(TextNet(), text())
    rows = torch.export.Dim("rows")
    result = qatkit.export(model, text(), path, dynamic_shapes={"ids": {0: rows}, "mask": {0: rows}}, verify=False)
    assert result.inputs == {"ids": ("rows", 7), "mask": ("rows", 7)}
    assert not result.verified and "not run" in str(result)
    with pytest.raises(QuantizationError, match="dynamic_shapes must be"):
        qatkit.export(model, text(), path, dynamic_shapes={"tokens": {0: rows}})
    for shapes, cause in (
        (({0: rows}, {0: "other"}), "ties its size to axis 0 of mask"),
        (({0: rows}, None), "axis 0 of ids dynamic, but a weight or another input decides"),
        (({2: rows}, None), r"axis 2 of a tensor of shape \[3, 7\]"),
    ):
        with pytest.raises(QuantizationError, match=cause):
            qatkit.export(model, text(), path, dynamic_shapes=shapes)


@pytest.mark.parametrize("weight", [Format(), Format(granularity="tensor"), Format(bits=4, range="learned")])
@pytest.mark.slow
def test_zero_negative_and_tiny_gammas_fold_exactly(path, weight):
    model, x = ConvNet(), images()
    with torch.no_grad():
        model.stem[1].weight[:4] = torch.tensor([0.0, -1.5, 1e-9, -1e-30])
        model.stem[1].bias[:4] = 2.0
    calibrated(model, x, Recipe(weight=weight))
    result = qatkit.export(model, x, path)
    assert result.snr > 45 and not result.float_layers
    stored = {tensor.data_type for tensor in onnx.load(path).graph.initializer if tensor.name.endswith("weight.codes")}
    assert (stored == {onnx.TensorProto.INT4}) == (weight.bits == 4)


@pytest.mark.parametrize(
    "activation", [Format(bits=4), Format(symmetric=True), Format(bits=16), Format(range="learned"), None], ids=repr
)
@pytest.mark.slow
def test_other_activation_formats_export_what_they_simulate(path, activation):
    model = calibrated(ConvNet(), images(), Recipe(activation=activation))
    assert qatkit.export(model, images(), path).snr > 45


def test_float_layers_are_named_and_the_runtime_leaves_them_in_float(path):
    rules = [Rule("blocks.1.conv2", weight=None), Rule("blocks.1.conv1", activation=None)]
    model = calibrated(ConvNet(), images(), skip=["blocks.0.conv1"], rules=rules)
    qatkit.quantizers(model)["stem.0.weight"].enabled = False
    result = qatkit.export(model, images(), path)
    assert set(result.float_layers) == {f"blocks.{n}:conv#0" for n in ("0.conv1", "1.conv1", "1.conv2")} | {
        "stem.0:conv#0"
    }
    assert runtime_ops(path)["QLinearConv"] == 1
    assert result.snr > 45


@pytest.mark.slow
def test_a_file_that_disagrees_is_not_written(path, monkeypatch):
    def spoiled(*args):
        layer = freeze_layer(*args)
        wrong = layer.weight._replace(codes=layer.weight.codes.flip(1))
        return layer._replace(weight=wrong) if layer.name.startswith("blocks.1.conv1") else layer

    freeze_layer = freezing.freeze_layer
    monkeypatch.setattr(freezing, "freeze_layer", spoiled)
    path.write_text("the old file")
    with pytest.raises(VerificationError, match="disagrees") as caught:
        qatkit.export(calibrated(ConvNet(), images()), images(), path)
    assert (caught.value.result.verified, caught.value.result.first_mismatch) == (False, "blocks.1.relu:relu#0")
    assert path.read_text() == "the old file" and list(path.parent.iterdir()) == [path]
    assert caught.value.skip == "blocks.1.conv1" and "'blocks.1.conv1' to skip" in str(caught.value)
    assert qatkit.export(calibrated(ConvNet(), images(), skip=caught.value.skip), images(), path).verified


def test_any_name_of_a_module_exports(path):
    model, x = nn.Sequential(), images()
    for name in ('a"b', "c'\\\n"):
        model.add_module(name, nn.Sequential(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3)))
    assert qatkit.export(calibrated(model, x), x, path).verified


def test_large_weights_go_to_external_data(path, monkeypatch):
    monkeypatch.setattr(writer, "EXTERNAL_DATA_FROM", 1000)
    x = torch.randn(3, 64)
    model = calibrated(nn.Linear(64, 64), x).eval()
    result = qatkit.export(model, x, path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert result.size == sum(file.stat().st_size for file in path.parent.iterdir())
    assert snr(model(x), run_file(path, input=x)[0]) > 80


@pytest.mark.slow
def test_a_half_precision_model_exports_from_a_copy(path):
    model = calibrated(ConvNet(), images()).bfloat16()
    assert qatkit.export(model, images().bfloat16(), path).verified
    assert model.head.weight.dtype == torch.bfloat16


def test_bad_calls_write_nothing(path):
    model = qatkit.prepare(ConvNet(), images())
    with pytest.raises(QuantizationError, match=r"no range yet; call qatkit\.calibrate"):
        qatkit.export(model, images(), path)
    qatkit.calibrate(model, [images()])
    with pytest.raises(QuantizationError, match="rejected example_inputs"):
        qatkit.export(model, torch.ones(2, 5), path)
    with pytest.raises(QuantizationError, match="does not exist"):
        qatkit.export(model, images(), path.parent / "missing" / "model.onnx")
    with pytest.raises(QuantizationError, match="not prepared"):
        qatkit.export(ConvNet(), images(), path)
    model.head.weight.data[0, 0] = float("nan")
    with pytest.raises(QuantizationError, match=r"head\.weight holds NaN"):
        qatkit.export(model, images(), path)
    assert not list(path.parent.iterdir()) and model.training


def test_a_tensor_that_is_returned_twice_has_both_names(tmp_path):
    model = Net(lambda net, x: dict.fromkeys(("last", "again"), net.layer(x)), layer=nn.Linear(8, 4))
    result = qatkit.export(calibrated(model, x := torch.randn(3, 8)), x, tmp_path / "model.onnx")
    assert [value.name for value in onnx.load(result.path).graph.output] == ["last", "again"]


@pytest.mark.parametrize("ids", [torch.tensor(3), torch.tensor([[5, 2**63 - 1], [0, 1]])], ids=["scalar", "hashes"])
def test_a_table_takes_any_ids(ids, tmp_path):
    model = Net(lambda net, x: net.table(x % 9), table=nn.Embedding(9, 8))
    assert qatkit.export(qatkit.prepare(model, ids), ids, tmp_path / "model.onnx").verified


def test_an_empty_axis_is_fixed_with_a_warning_and_the_others_are_tried(tmp_path):
    model = Net(lambda net, x: net.layer(torch.cat(x, 1)), layer=nn.Linear(8, 4))
    example = ([torch.randn(2, 0, 8), torch.randn(2, 3, 8)],)
    with pytest.warns(qatkit.QuantizationWarning, match="axis 1 of x_0 has a fixed size .* empty in the example"):
        result = qatkit.export(calibrated(model, example), example, tmp_path / "model.onnx")
    assert result.verified and not result.untried
