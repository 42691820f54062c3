"""``qatkit quantize`` with arrays from NumPy's files."""

from pathlib import Path

import numpy as np
import pytest
import torch

from qatkit import QuantizationError, QuantizationWarning
from qatkit.jobs.reading.media import arrays
from tests.jobs import samples
from tests.jobs.samples import settled
from tests.support import run_file

# A sample of class c has a raised column c, and the model's output c is mostly the mean of that column.
SPOTTER = """
from torch import nn

class Spotter(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.Linear(4, outputs)

    def forward(self, mfcc):
        return 0.1 * self.head(self.conv(mfcc).relu().mean((2, 3))) + mfcc[:, 0, :, : self.head.out_features].mean(1)

class OneOutput(Spotter):
    def forward(self, mfcc):
        return (super().forward(mfcc) - 2).sigmoid()

class Masked(Spotter):
    def forward(self, mfcc, mask):
        return super().forward(mfcc * mask)

def build():
    return Spotter()

def binary():
    return OneOutput(1)

def masked():
    return Masked()

def over_time():
    return nn.Sequential(nn.Conv1d(5, 3, 3), nn.AdaptiveAvgPool1d(1))
"""
Y = np.arange(60) % 3
X = np.random.default_rng(0).normal(size=(60, 9, 5)) / 2 + 4 * np.eye(3, 5)[Y][:, None]
WANTED = arrays.Wanted(["mfcc"])


@pytest.fixture(autouse=True)
def _spotter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(SPOTTER)


def read(name, wanted=WANTED, **options):
    found = list(arrays.read(Path(name), wanted, **options))
    return np.stack([sample.content.load()["mfcc"] for sample in found]), [sample.label for sample in found]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "content",
    [
        {"x": X, "y": Y},
        {"Data": X.astype(">f4"), "Labels": Y[:, None].astype(float), "classes": np.array(["a", "b", "c"])},
        {"arr_0": np.asfortranarray(X), "arr_1": np.eye(3)[Y]},
        {"mfcc": X, "x": X[:, 0], "target": Y.astype("S1"), "notes": np.array([{}])},
        {"log_mels": X, "label": Y.astype(str)},
        {"x_test": X[:2], "y_test": Y[:2], "x_train": X, "y_train": Y},
        {"trainX": X, "trainY": Y, "val_images": X[:2], "val_labels": Y[:2]},
    ],
)
def test_an_archive_in_any_usual_form_gives_the_same_samples(content, save):
    save("data.npz", **content)
    values, labels = read("data.npz")
    assert values.dtype == np.float32 and np.array_equal(values, X.astype(np.float32))
    assert labels == [*map(str, Y)]


def test_a_large_file_is_mapped():
    np.lib.format.open_memmap("data.npy", "w+", np.float32, (100, 1000, 100))
    np.savez("data.npz", x=X)
    for name in ("data.npy", "data.npz"):
        assert isinstance(arrays.table(Path(name), WANTED).inputs["mfcc"].values, np.memmap)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": X, "b": X}, r"has 'a', 'b', and it is not clear.*'mfcc'"),
        ({"x": X, "y": Y, "labels": Y}, "--label-column"),
        ({f"arr_{i}": X for i in range(4)}, "'arr_3', and it is not clear"),
        ({"x": X, "y": Y[:5]}, r"\[60, 9, 5\] and .* \[5\]; the first axis"),
        ({"x": np.array([Trap(), Trap()])}, "pickled objects"),
        ({"x": X, "y": np.array([Trap()] * 60)}, "'y' holds pickled objects"),
        ({"x": X.astype(complex)}, "must hold real numbers"),
        ({"x": X[:0]}, "must hold real numbers"),
        ({}, "has no array"),
    ],
)
def test_an_unclear_or_unsafe_archive_is_refused_by_its_keys(content, message):
    np.savez("data.npz", **content)
    with pytest.raises(QuantizationError, match=message):
        read("data.npz")
    assert not Path("unpickled").exists()


def test_the_labels_may_be_named():
    np.savez("data.npz", x=X, speaker=Y[::-1], word=Y)
    assert read("data.npz", WANTED._replace(label="word"))[1] == [*map(str, Y)]


@pytest.mark.parametrize("name", ["data.npy", "data.npz"])
@pytest.mark.parametrize("kept", [0, 30, 1000])
def test_a_file_that_was_cut_short_is_called_damaged(name, kept):
    (np.save if name.endswith("y") else np.savez)(name, X)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    with pytest.raises(QuantizationError, match=f"{name} is damaged"):
        read(name)


@pytest.mark.slow
def test_mfccs_get_their_channel_axis_and_are_scored_on_the_test_split(command):
    x = X.copy()
    x[3, 0, 0], x[4, 1, 1] = np.nan, -np.inf
    np.savez_compressed("data.npz", x_train=x[:45], y_train=np.eye(3)[Y[:45]], x_test=X[45:], y_test=np.eye(3)[Y[45:]])
    status, result, err = command(
        "quantize", "net.py:build", "--data", "data.npz", "--steps", 2, "-o", "a.onnx", "--json"
    )
    assert (status, result["kind"], result["samples"]) == (0, "array classifier", 15), err
    assert "skipping 2 of 45 samples with a NaN" in err and "gets them as [1, 9, 5]" in err
    assert [(score["accuracy"], score["agreement"]) for score in result["scores"].values()] == [(1, 1)] * 3
    assert run_file("a.onnx", mfcc=torch.tensor(X[:, None]).float())[0].argmax(1).tolist() == Y.tolist()


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize(
    ("function", "content", "kind", "shapes"),
    [
        ("build", {"x": X[..., None], "y": Y}, "array classifier", [[1, 9, 5]]),
        ("over_time", {"x": X, "y": Y}, "array classifier", [[5, 9]]),
        ("masked", {"mask": X[:, None] > 0, "mfcc": X, "y": Y}, "array classifier", [[1, 9, 5]] * 2),
        ("build", {"x": X, "y": X[:, 0, :3]}, "array model", [[1, 9, 5]]),
        ("build", {"x": (40 * X + 60).astype(np.uint8), "y": Y}, "image classifier", [[1, 9, 5]]),
    ],
)
def test_samples_take_the_form_that_the_model_does(function, content, kind, shapes):
    np.savez("data.npz", **content)
    loaded, dataset = settled(f"net.py:{function}", "data.npz")
    tensors = dataset.example.values() if isinstance(dataset.example, dict) else [dataset.example]
    assert (loaded.task.name, [list(x.shape[1:]) for x in tensors]) == (kind, shapes)


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
def test_one_output_with_two_labels_is_a_classifier():
    np.savez("data.npz", x=X, y=Y == 0)
    loaded, _ = settled("net.py:binary", "data.npz")
    assert (loaded.task.name, loaded.boundary, loaded.outputs) == ("array classifier", 0.5, {"0": 0, "1": 1})


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
def test_images_as_arrays_reach_a_camera_model_as_they_are():
    np.save("data.npy", images := (40 * X + 60).astype(np.uint8))
    _, dataset = settled("net.py:build", "data.npy", layout="nhwc", input_type="uint8")
    assert {row.numpy().tobytes() for row in dataset.example} <= {image.tobytes() for image in images}
    assert dataset.example.shape[1:] == (9, 5, 1)
    np.save("data.npy", X)
    assert settled("net.py:build", "data.npy", layout="nhwc")[1].example.shape[1:] == (9, 5, 1)
    with pytest.raises(QuantizationError, match="uint8 is for images"):
        settled("net.py:build", "data.npy", input_type="uint8")


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
def test_class_folders_hold_a_sample_in_each_file():
    for index, (x, y) in enumerate(zip(X, Y, strict=True)):
        Path(f"data/train/{y}").mkdir(parents=True, exist_ok=True)
        np.save(f"data/train/{y}/{index}.npy", x[None])
    Path("data/train/0/broken.npy").write_text("no array")
    with pytest.warns(QuantizationWarning, match=r"skipping .*broken\.npy is damaged"):
        loaded, dataset = settled("net.py:build", "data")
    assert (loaded.outputs, dataset.example.shape[1:]) == ({"0": 0, "1": 1, "2": 2}, (1, 9, 5))
    np.save("data/train/0/short.npy", X[:1, :7])
    with pytest.raises(QuantizationError, match=r"short\.npy has .*pad or cut all to one shape"):
        settled("net.py:build", "data")


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
def test_no_copy_of_a_scored_sample_is_trained_on():
    np.save("data.npy", np.concatenate([X, X]))
    _, dataset = settled("net.py:build", "data.npy")
    scored, trained = ({s.content.place % 60 for s in part.samples} for part in (dataset.scoring, dataset.training))
    assert scored and scored.isdisjoint(trained)


def test_token_ids_go_to_a_text_model_by_their_names():
    samples.text_classifier(Path("bert"))
    ids = np.random.default_rng(0).integers(0, 13, (30, 6), dtype=np.int32)
    np.savez("data.npz", input_ids=ids, attention_mask=np.ones_like(ids), labels=["negative", "positive"] * 15)
    loaded, dataset = settled("bert", "data.npz")
    assert {name: x.dtype for name, x in dataset.example.items()} == {
        "input_ids": torch.int64,
        "attention_mask": torch.int64,
    }
    assert loaded.outputs == {"negative": 0, "positive": 1}
