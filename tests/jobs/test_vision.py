"""``qatkit quantize`` with image embedders, detectors, and a camera's bytes."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms

from qatkit import QuantizationError
from qatkit.jobs import loading
from qatkit.jobs.loading import camera
from qatkit.jobs.loading.preprocessing import with_preprocessing
from qatkit.jobs.options import Options
from qatkit.jobs.tasks import TASKS, boxes
from qatkit.tuning.distillation import distillation_loss, partners
from tests.jobs import samples
from tests.jobs.samples import settled
from tests.support import run_file

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {**LAYERS, "image_size": 16, "patch_size": 8}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8))


def saved(model, processor=None):
    model.eval().save_pretrained("float")
    (processor or transformers.ViTImageProcessor(size={"height": 16, "width": 16})).save_pretrained("float")
    return model


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clip():
    text = {**LAYERS, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=VIT, projection_dim=4))


# Each model, and how its own library gets an embedding from it.
EMBEDDERS = {
    "DINOv2": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)), lambda m, x: m(x).pooler_output),
    "ViT without its pooler": (
        lambda: transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False),
        lambda m, x: m(x).last_hidden_state[:, 0],
    ),
    "BEiT": (lambda: transformers.BeitModel(transformers.BeitConfig(**VIT)), lambda m, x: m(x).pooler_output),
    "SigLIP's tower": (
        lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VIT)),
        lambda m, x: m(x).pooler_output,
    ),
    "CLIP's tower": (
        lambda: transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VIT, projection_dim=4)),
        lambda m, x: m(x).image_embeds,
    ),
    "CLIP": (clip, lambda m, x: m.get_image_features(x).pooler_output),
    "ResNet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])),
        lambda m, x: m(x).pooler_output.flatten(1),
    ),
}


@pytest.mark.filterwarnings("ignore:.*only the one for images")
@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_gives_the_vector_that_its_library_does(name):
    build, embed = EMBEDDERS[name]
    model, loaded = saved(build()), loading.load(Options(model="float", output="out.onnx"), torch.float32)
    batch = loaded.encode([PHOTO])
    assert loaded.task.name == "image embedder"
    torch.testing.assert_close(loaded.model.eval()(**batch), {"image_embedding": embed(model, batch["pixel_values"])})
    assert not any("text" in name or "pooler.dense" in name for name, _ in loaded.model.named_parameters())


@pytest.mark.slow
def test_an_embedder_is_scored_by_cosine_although_its_photos_have_classes(command, colours):
    model = saved(EMBEDDERS["DINOv2"][0]())
    status, result, err = command("quantize", "float", "--data", "photos", "--steps", 2, "-o", "out.onnx", "--json")
    assert (status, result["kind"]) == (0, "image embedder") and "warning" not in err
    score = result["scores"]["trained"]
    assert (score["accuracy"], score["agreement"]) == (None, None) and 0.98 < score["cosine"] < 1
    x = transformers.AutoImageProcessor.from_pretrained("float")(Image.open("photos/red/0.png"), return_tensors="pt")
    assert F.cosine_similarity(run_file("out.onnx", **x)[0], model(**x).pooler_output) > 0.98


@pytest.mark.filterwarnings("ignore:accuracy is not measured")
@pytest.mark.parametrize(("classes", "kind"), [(0, "image embedder"), (10, "image classifier")])
def test_a_model_of_timm_without_a_head_is_an_embedder(classes, kind, colours):
    model = timm.create_model("test_resnet", num_classes=classes)
    timm.models._hub.save_for_hf(model, "timm", safe_serialization=True)
    assert settled("timm", "photos")[0].task.name == kind


OWN = """
import torch, numpy
from torch import nn

class Network(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return {result}

def build():
    model = Network(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d({pool}), {head})
    {more}
    return model, lambda image: torch.from_numpy(numpy.array(image)).permute(2, 0, 1) / 255
"""


@pytest.mark.parametrize(
    ("width", "result", "more", "kind", "reason"),
    [
        (3, "y", "", "image classifier", None),  # As many as there are folders.
        (64, "y", "model.classes = list(range(64))", "image classifier", None),
        (64, "y.log_softmax(1)", "", "image classifier", None),
        (64, "{'logits': y}", "", "image classifier", None),
        (10, "{'embedding': y}", "", "image embedder", None),
        (10, "y", "", "image classifier", "last layer has 10 outputs"),
        (64, "y", "", "image embedder", "last layer has 64 outputs"),
        (10, "nn.functional.normalize(y)", "", "image embedder", "a length of 1"),
        (None, "y.mean((2, 3))", "", "image embedder", "12 outputs come from no linear layer"),
        (None, "y", "", "image model", "has the shape [12, 2, 2]"),
        (1, "y", "", "image model", "has the shape [1]"),
        (10, "{'boxes': y[:, :8].view(-1, 2, 4), 'scores': y[:, 8:]}", "", "detector", None),
    ],
)
def test_a_functions_model_is_told_by_the_evidence(width, result, more, kind, reason, colours, recwarn):
    head = f"nn.Flatten(), nn.Linear(48, {width})" if width else ""
    Path("own.py").write_text(OWN.format(pool=2, head=head, result=result, more=more))
    loaded, _ = settled("own.py:build", "photos")
    guesses = [str(warning.message) for warning in recwarn if "so it is taken as" in str(warning.message)]
    assert loaded.task.name == kind
    assert [reason in guess for guess in guesses] == [True] * (reason is not None)
    if kind == "image embedder":
        assert [*loaded.model(loaded.encode([PHOTO]))] == ["embedding"]


def test_a_random_pooler_inside_a_functions_own_class_is_named(colours):
    saved(EMBEDDERS["ViT without its pooler"][0]())
    model = "torch.nn.Sequential(transformers.ViTModel.from_pretrained('float'))"
    Path("own.py").write_text(f"import torch, transformers\ndef build(): return {model}, print")
    with pytest.warns(UserWarning, match="pooler_output is random"):
        loading.load(Options(model="own.py:build", output="out.onnx", data=Path("photos")), torch.float32)


def test_torchvisions_list_of_boxes_is_refused_with_the_way_to_go(command, colours):
    result = "[{'boxes': row[None], 'scores': row[:1]} for row in y]"
    Path("own.py").write_text(OWN.format(pool=1, head="nn.Flatten(), nn.Linear(12, 4)", result=result, more=""))
    status, _, err = command("quantize", "own.py:build", "--data", "photos", "-o", "out.onnx")
    assert status == 1 and "outputs=" in err


def test_an_embedding_is_tuned_toward_itself_and_not_toward_its_softmax():
    theirs = 5 * torch.randn(8, 32)
    ours = theirs + torch.randn(8, 32)
    squared = F.mse_loss(ours, theirs) / theirs.square().mean()
    for name in ("embedding", "image_embedding", "pooler_output"):
        loss = distillation_loss({name: ours}, {name: theirs}, [], predictions_first=True)
        torch.testing.assert_close(loss, squared)


def test_a_detectors_loss_sees_its_boxes_in_any_order():
    theirs = {
        "logits": torch.randn(2, 9, 5),
        "pred_boxes": torch.rand(2, 9, 4),
        "enc_topk_logits": torch.randn(2, 9, 5),
    }
    order = torch.randperm(9)
    ours = {name: y[:, order] for name, y in theirs.items()}
    assert distillation_loss(ours, theirs, []).item() == pytest.approx(0, abs=1e-6)
    moved = ours | {"pred_boxes": ours["pred_boxes"] + 0.01}
    power = theirs["pred_boxes"].square().mean().item()
    assert distillation_loss(moved, theirs, []).item() == pytest.approx(1e-4 / power, rel=0.02)


def test_the_cheapest_pairs_are_made_first():
    assert partners(torch.tensor([[2.0, 3.0], [1.0, 5.0], [torch.inf, 4.0]])).tolist() == [1, 0, -1]
    assert partners(torch.zeros(2, 0)).tolist() == [-1, -1]


def test_a_box_is_kept_by_one_box_of_its_class_that_overlaps_it():
    def image(*rows):
        table = torch.tensor(rows).view(-1, 3)
        corners = torch.tensor([0.0, 0, 10, 10]) + table[:, :1] * torch.tensor([1, 0, 1, 0])
        return boxes.Boxes(corners, table[:, 1], table[:, 2])

    # Each box is its shift, its score and its class. A shift of 3 leaves an IoU of 0.54, and one of 4 leaves 0.43.
    floats = [image((0, 0.9, 1), (1, 0.9, 1)), image((0, 0.9, 1), (50, 0.9, 2), (90, 0.9, 2), (200, 0.6, 1)), image()]
    ours = [image((0, 0.9, 1)), image((3, 0.6, 1), (54, 0.9, 2), (90, 0.9, 3), (200, 0.9, 1)), image((0, 0.8, 1))]
    assert boxes.QUERIES.score(ours, floats, [], None) == {"boxes": 5, "kept_boxes": 2 / 5, "new_boxes": 3}
    assert boxes.QUERIES.score(floats, floats, [], None) == {"boxes": 5, "kept_boxes": 1, "new_boxes": 0}
    assert boxes.QUERIES.score(ours[2:], floats[2:], [], None)["kept_boxes"] is None


def detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=4, num_labels=3, **sides)
    return transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()


def yolos():
    config = transformers.YolosConfig(**LAYERS, image_size=[32, 48], patch_size=8, num_detection_tokens=4, num_labels=3)
    return transformers.YolosForObjectDetection(config), transformers.YolosImageProcessor()


def confident_detector(build):
    """Every query gives class 1, far above the bar."""
    model, processor = build()
    [m for m in model.class_labels_classifier.modules() if isinstance(m, nn.Linear)][-1].bias.data[1] = 6
    Path("photos").mkdir()
    for index in range(15):
        PHOTO.rotate(index).resize((30 + 3 * index, 70 - 2 * index)).save(f"photos/{index}.png")
    return saved(model, processor)


@pytest.mark.slow
@pytest.mark.parametrize("build", [detr, yolos])
def test_a_detector_takes_photos_of_any_shape_and_is_scored_by_its_boxes(build, command):
    confident_detector(build)
    arguments = ("--data", "photos", "--max-length", 32, "--steps", 2, "-o", "out.onnx", "--json")
    status, result, err = command("quantize", "float", *arguments)
    assert (status, result["kind"]) == (0, "detector"), err
    assert [(s["boxes"], s["kept_boxes"], s["new_boxes"]) for s in result["scores"].values()] == [(12, 1, 0)] * 3
    session = onnxruntime.InferenceSession("out.onnx")
    assert [x.name for x in (*session.get_inputs(), *session.get_outputs())] == ["pixel_values", "logits", "pred_boxes"]


def normalized(*steps):
    return transforms.Compose([transforms.Resize(24), transforms.CenterCrop(20), transforms.ToTensor(), *steps])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "preprocess"),
    [
        (3, normalized(transforms.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3]))),
        (3, normalized(lambda x: 255 * x[[2, 0, 1]] - 100)),
        (1, normalized(lambda x: 1 - x)),
        (3, transformers.MobileViTImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 20, "width": 20})),
    ],
)
def test_a_model_that_takes_bytes_gives_what_it_gave_before(channels, preprocess, channels_last):
    class Network(nn.Conv2d):
        def forward(self, pixel_values):
            return super().forward(pixel_values)

    model = Network(channels, 4, 3)
    loaded = with_preprocessing(model, TASKS["image classifier"], preprocess, None)
    photo = PHOTO.convert(loaded.image_mode)
    expected = model(**x) if isinstance(x := loaded.encode([photo]), dict) else model(x)
    camera.take_form(loaded, channels_last, True)
    image = loaded.encode([photo])
    assert (image.dtype, image.is_contiguous()) == (torch.uint8, True)
    torch.testing.assert_close(loaded.model(image), expected, atol=1e-4, rtol=1e-4)
    if not hasattr(preprocess, "size"):  # The bytes are the photo's own, in the order red, green, blue.
        own = transforms.Compose([*preprocess.transforms[:2], transforms.PILToTensor()])(photo)
        assert image[0].equal(own.permute(1, 2, 0) if channels_last else own)


@pytest.mark.parametrize(
    "preprocess",
    [
        normalized(lambda x: x**2.2),
        normalized(lambda x: (x - x.mean()) / x.std()),
        normalized(lambda x: x.mean(0).expand_as(x)),
        normalized(lambda x: x - torch.linspace(0, 1, 20)),
        transforms.Compose([ImageOps.autocontrast, normalized()]),
    ],
)
def test_a_preprocessing_that_is_no_scale_and_shift_is_refused(preprocess):
    loaded = with_preprocessing(nn.Conv2d(3, 4, 3), TASKS["image classifier"], preprocess, None)
    with pytest.raises(QuantizationError, match="does more than"):
        camera.take_form(loaded, True, True)


@pytest.mark.slow
def test_the_file_takes_a_cameras_bytes(command, colours):
    status, result, err = command(*samples.COLOURS, "--steps", 2, "--layout", "NHWC", "--input-type", "UInt8", "--json")
    assert (status, result["scores"]["trained"]["accuracy"]) == (0, 1), err
    image = torch.tensor(np.array(Image.open("photos/green/0.png").resize((8, 8))))
    assert run_file("out.onnx", image=image[None])[0].argmax() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--layout", "hwc"), "neither nchw nor nhwc"), (("--input-type", "uint8"), "is for images")],
)
def test_the_options_for_a_camera_are_checked(options, message, command):
    samples.text_classifier(Path("bert"))
    Path("train.txt").write_text("\n".join(samples.sentences()))
    status, _, err = command("quantize", "bert", "--data", "train.txt", "-o", "out.onnx", *options)
    assert status == 1 and message in err
