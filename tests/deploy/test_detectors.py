"""Exporting a model up to its post-processing."""

import ast

import pytest
import torch
from torch import nn

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from tests.mobile import Detector, pictures
from tests.support import Net, calibrated, output, run_file, snr


@torch.no_grad()
def results_of(model, module, *inputs):
    found = []
    with module.register_forward_hook(lambda module, args, result: found.append(result)):
        model.eval()(*inputs)
    return found[0]


def advised_outputs(model, example, path):
    with pytest.raises(QuantizationError, match="pass outputs=") as refusal:
        qatkit.export(model, example, path)
    assert not list(path.parent.iterdir())
    return ast.literal_eval(str(refusal.value).rpartition("outputs=")[2])


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y[y > 0].sum() if y[y > 0].max() > 0.1 else y,
        lambda y: y if y.max() > 0 else -y,
        torch.linalg.eigvalsh,
    ],
    ids=["mask", "branch", "op"],
)
@pytest.mark.slow
def test_a_model_that_does_not_export_is_cut_only_when_the_user_follows_the_error(tail, tmp_path):
    body, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(4, 8)
    model = calibrated(Net(lambda net, x: tail(getattr(net, "body[0]")(x)), **{"body[0]": body}), x)
    result = qatkit.export(model, x, path := tmp_path / "model.onnx", outputs=advised_outputs(model, x, path))
    assert result.ends_at == ("body[0]",) and snr(output(body, x), run_file(path, x=x)[0]) > 35


def test_no_cut_is_advised_that_would_fail_too(tmp_path):
    first = Net(lambda net, x: net.fc(torch.linalg.eigh(x)[1]), fc=nn.Linear(4, 4))
    model = calibrated(Net(lambda net, x: net.first(x).exp(), first=first), x := torch.randn(4, 4))
    with pytest.raises(QuantizationError, match="no ONNX form") as refusal:
        qatkit.export(model, x, tmp_path / "model.onnx")
    assert "outputs" not in str(refusal.value)


@pytest.mark.slow
def test_a_detector_that_picks_boxes_is_told_to_end_at_its_head(tmp_path):
    model, path = calibrated(Detector(picks=True), x := pictures(2)), tmp_path / "model.onnx"
    result = qatkit.export(model, x, path, outputs=advised_outputs(model, x, path))
    assert (result.verified, result.ends_at, result.outputs) == (True, ("head",), ("boxes", "scores"))
    other = pictures(3)
    for ours, theirs in zip(
        results_of(model, model.head, other).values(), run_file(result.path, images=other), strict=True
    ):
        assert snr(ours, theirs) > 35


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
def test_the_user_names_the_modules_that_end_the_file(tmp_path):
    model = calibrated(Detector(), x := pictures(2))
    result = qatkit.export(model, x, tmp_path / "model.onnx", outputs=["head.boxes.*"])
    assert result.outputs == ("head_boxes_0", "head_boxes_1")
    assert result.left_out == ("head.scores.0", "head.scores.1")
    assert snr(results_of(model, model.head.boxes[1], x), run_file(result.path, images=x)[1]) > 35
    for outputs, message in (
        ("haed", "closest path is 'head'"),
        ("head.boxes", "that the example runs"),
        ([], "must name"),
    ):
        with pytest.raises(QuantizationError, match=message):
            qatkit.export(model, x, tmp_path / "other.onnx", outputs=outputs)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_model_that_shares_a_module_is_cut_too_and_lists_only_the_float_layers_in_its_file(tmp_path):
    model = Detector()
    model.second[-1] = model.first[-1]
    calibrated(model, x := pictures(2), skip=["head.scores.1", "second.0"])
    result = qatkit.export(model, x, tmp_path / "model.onnx", outputs="head.boxes.*")
    assert result.verified and list(result.float_layers) == ["second.0:conv#0"]


def test_a_cut_model_still_lists_a_layer_that_the_example_never_reached(tmp_path):
    model = Detector()
    model.head.spare = torch.nn.Linear(4, 4)
    with pytest.warns(QuantizationWarning, match="never reached"):
        calibrated(model, x := pictures(2))
    result = qatkit.export(model, x, tmp_path / "model.onnx", outputs="head")
    assert list(result.float_layers) == ["head.spare.weight"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_torchvisions_detectors_export_up_to_their_post_processing(kind, tmp_path):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU())
    backbone.out_channels, anchors = 8, detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"anchor_generator" if kind == "RetinaNet" else "rpn_anchor_generator": anchors}
    model, image = getattr(detection, kind)(backbone, 3, min_size=32, max_size=32, **options), pictures()[0]
    outputs = advised_outputs(calibrated(model, ([image],)), ([image],), tmp_path / "model.onnx")
    result = qatkit.export(model, ([image],), tmp_path / "model.onnx", outputs=outputs)
    assert result.verified
    assert result.ends_at == (("head",) if kind == "RetinaNet" else ("backbone", "rpn.head"))
    assert len(result.left_out) == (0 if kind == "RetinaNet" else 4)
