"""Placement through the whole network, which needs none of the runtimes."""

import copy
import sys
import warnings

import onnx
import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Recipe
from qatkit.deploy.runtimes import qnn
from qatkit.run.engine import engine_of
from qatkit.targets import TARGETS
from tests.mobile import Attending, Detector, Gated, block, pictures
from tests.support import Net, calibrated, output, run_file, runtime_ops, snr

strict = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")


def sites(model, kind):
    return [site for site in engine_of(model).plan.sites() if site.kind == kind]


@strict
@pytest.mark.parametrize("target", ["litert", "qnn"])
def test_a_mobile_network_has_no_op_in_float_and_still_trains(target):
    original, x = Gated().eval(), pictures(8)
    model = calibrated(copy.deepcopy(original), x, target=target)
    assert not engine_of(model).plan.float_ops
    assert 25 < snr(output(original, x), output(model, x)) < 70
    with qatkit.disabled(model):
        assert torch.equal(output(model, x), output(original, x))
    for each in (original, model):
        each(x)[:, 0].sum().backward()
    assert snr(original.head.weight.grad, model.head.weight.grad) > 15
    assert model.stem[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(("target", "recipe", "levels"), [("litert", "int8", 2**8), ("qnn", "w8a16", 2**16)])
def test_a_fixed_range_stays_through_calibration_tuning_and_training(target, recipe, levels):
    layers = nn.Conv2d(3, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 1), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(4, 2, 1)
    model = calibrated(nn.Sequential(*layers), x := pictures(4), recipe, target=target)
    qatkit.refine(model, [x])
    for _ in range(3):
        model.train()(x).sum().backward()
    sigmoid, tanh = (qatkit.quantizers(model)[name] for name in ("1:sigmoid#0", "3:tanh#0"))
    assert (sigmoid.scale, sigmoid.zero_point, tanh.scale, tanh.zero_point) == (1 / levels, 0, 2 / levels, levels // 2)
    assert sites(model, "conv")[1].inputs == {0: sigmoid.name}


@pytest.mark.parametrize("target", ["litert", "qnn", "executorch"])
def test_a_concatenation_has_one_range_that_holds_all_its_parts(target):
    def forward(net, x):
        return net.last(torch.cat([net.small(x), net.large(x)], 1))

    model = Net(forward, small=nn.Conv2d(3, 2, 1), large=nn.Conv2d(3, 2, 1), last=nn.Conv2d(4, 2, 1))
    model.large.weight.data *= 20
    x = pictures(4)
    peak = model.large(x).abs().max()
    (cat,) = sites(calibrated(model, x, target=target), "cat")
    assert {cat.output} == {*cat.inputs.values()} == {site.output for site in sites(model, "conv")[:2]}
    assert qatkit.quantizers(model)[cat.output].scale * 255 > 0.9 * peak


def test_attention_is_two_integer_products_and_a_layer_norm_is_named():
    with pytest.warns(QuantizationWarning, match=r"layer_norm \(at norm:layer_norm#0\): litert has no .* batch norm"):
        model = calibrated(Attending(), x := pictures(4), "int8", target="litert")
    assert [len(site.inputs) for site in sites(model, "matmul")] == [2, 2]
    assert list(qatkit.report(model, [x]).float_ops) == ["add", "layer_norm"]
    with warnings.catch_warnings(action="error", category=QuantizationWarning):
        qatkit.prepare(Attending(), x, "int8", target="litert", skip="norm")
        qatkit.prepare(Attending(), x, target="qnn")


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("target", "norm"), [("litert", nn.LayerNorm(16)), ("executorch", nn.LayerNorm(16)), ("qnn", rms_norm)]
)
@pytest.mark.filterwarnings("ignore:these ops")
def test_a_residual_stream_stays_in_float_before_a_norm_that_does(target, norm):
    def forward(net, x):
        x = net.first(x)
        return net.last(norm(x + 0.5 * net.second(x) + net.third(x)))

    layers = {name: nn.Linear(16, 16) for name in ("first", "second", "third", "last")}
    model = qatkit.prepare(Net(forward, **layers), torch.randn(2, 4, 16), "int8", target=target)
    assert not sites(model, "add") and not sites(model, "mul")
    assert all(site.result for site in sites(model, "linear"))


@strict
def test_with_a_scale_per_token_only_convolutions_have_static_ranges():
    found = qatkit.quantizers(qatkit.prepare(Attending(), pictures(), "w8a8", target="litert")).values()
    static = [q.name for q in found if q.role == "activation" and q.format.granularity == "tensor"]
    assert static == ["patches:conv#0.input", "patches:conv#0"]


def test_skip_is_not_advised_for_an_op_whose_module_holds_layers():
    model = Net(
        lambda net, x: net.last(nn.functional.mish(net.first(x))), first=nn.Conv2d(3, 4, 1), last=nn.Conv2d(4, 4, 1)
    )
    with pytest.warns(QuantizationWarning, match="mish .* replace them before you train$"):
        qatkit.prepare(nn.Sequential(model), pictures(), target="litert")


def test_spelled_out_ops_survive_checkpoints_of_both_kinds(tmp_path):
    model = calibrated(Gated(), x := pictures(4), target="litert")
    qatkit.save(model, tmp_path / "model.safetensors")
    for restored in (qatkit.load(Gated(), tmp_path / "model.safetensors"), copy.deepcopy(model)):
        assert torch.equal(output(restored, x), output(model, x))


def test_a_variance_and_a_mask_are_never_quantized():
    def forward(net, x):
        y = net.first(x)
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-12)
        return net.last((y @ y.mT + torch.full((5, 5), -1e9).triu(1)).softmax(-1) @ y)

    original, x = Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8)), torch.randn(4, 5, 8)
    x[0, 0], original.first.bias.data[:] = 0.01, 0
    with pytest.warns(QuantizationWarning, match="part of a divisor.*mask's huge values"):
        model = calibrated(copy.deepcopy(original), x, "int8", target="litert")
    assert not sites(model, "mean") and not sites(model, "softmax")
    assert output(model, x).isfinite().all()


@strict
@pytest.mark.parametrize("target", ["litert", "qnn", "executorch", "onnxruntime"])
def test_boxes_and_scores_keep_ranges_of_their_own(target):
    original, x = Detector().eval(), pictures(8)
    model = calibrated(copy.deepcopy(original), x, target=target)
    assert (output(model, x) - output(original, x))[:, 4:].abs().max() < 0.01
    assert len(sites(model, "cat")) == (0 if target == "onnxruntime" else 2)


def test_onnx_runtime_keeps_silu_and_gates_on_integers(tmp_path):
    def forward(net, x):
        x = net.first(x)
        return net.last(x * net.gate(x.mean((2, 3), keepdim=True)).sigmoid()).sigmoid()

    model = Net(forward, first=block(3, 8, nn.SiLU(inplace=True)), gate=nn.Conv2d(8, 8, 1), last=nn.Conv2d(8, 4, 1))
    result = qatkit.export(calibrated(model, x := pictures(4)), x, tmp_path / "model.onnx")
    ops = runtime_ops(result.path)
    assert result.float_ops == {}
    assert (ops["QLinearMul"], ops["QLinearSigmoid"], ops["QLinearGlobalAveragePool"], ops["Sigmoid"]) == (2, 2, 1, 1)


@pytest.mark.parametrize(
    ("target", "recipe", "message"),
    [
        ("litert", "w4a4", "4-bit activations"),
        ("litert-micro", "w8a8", "needs constant scales"),
        ("qnn", "w4", "no kernels for weights alone"),
        ("qnn", "w4a4", "use bits=8 or bits=16"),
        ("qnn", "fp8", "has no FP8"),
        ("executorch", Recipe(activation=Format(granularity="token", symmetric=True)), "gives each token a zero point"),
    ],
)
def test_a_format_that_a_phone_cannot_run_is_refused(target, recipe, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    with pytest.raises(QuantizationError, match=message):
        qatkit.prepare(model, torch.randn(2, 32), recipe, target=target)


@pytest.mark.slow
def test_a_file_for_qnn_is_static_and_all_qdq_groups(tmp_path):
    model = calibrated(Gated(), x := pictures(2), target="qnn")
    result = qatkit.export(model, x, tmp_path / "model.onnx", verify=False)
    assert result.inputs == {"x": (2, 3, 16, 16)}
    assert qnn.float_nodes(onnx.load(result.path).graph) == []
    assert snr(output(model, x), run_file(result.path, x=x)[0]) > 35
    with pytest.raises(QuantizationError, match="qnn needs static shapes"):
        qatkit.export(model, x, result.path, dynamic_shapes=({0: "batch"},), verify=False)


@pytest.mark.parametrize(
    ("target", "package"),
    [("litert", "litert_torch"), ("executorch", "executorch.runtime"), ("qnn", "onnxruntime_qnn")],
)
def test_a_missing_runtime_gives_the_line_that_installs_it(target, package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    qnn.library.cache_clear()
    model = calibrated(nn.Sequential(nn.Conv2d(3, 2, 1)), x := pictures(), target=target)
    with pytest.raises(QuantizationError, match=rf"pip install 'qatkit\[{target}\]'"):
        qatkit.export(model, x, tmp_path / f"model{TARGETS[target].suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "kind", "is_smaller"),
    [
        ("qnn", "conv", True),
        ("qnn", "embedding", False),
        ("qnn", "lstm", False),
        ("litert", "linear", True),
        ("litert", "lstm", False),
        ("litert-micro", "linear", False),
        ("executorch", "conv", False),
        ("executorch", "gru_cell", False),
    ],
)
def test_choose_bits_takes_4_bits_only_where_the_file_stores_them_smaller(target, kind, is_smaller):
    layer, x = {
        "conv": (nn.Conv2d(8, 8, 3), torch.randn(2, 8, 5, 5)),
        "linear": (nn.Linear(32, 8), torch.randn(4, 32)),
        "embedding": (nn.Embedding(9, 32), torch.arange(9)),
        "lstm": (nn.LSTM(16, 16), torch.randn(3, 2, 16)),
        "gru_cell": (nn.GRUCell(16, 16), torch.randn(2, 16)),
    }[kind]
    rules = qatkit.choose_bits(qatkit.prepare(nn.Sequential(layer), x, "int8", target=target), [x], error=0.5)
    assert {rule.weight.bits for rule in rules} == {4 if is_smaller else 8}
