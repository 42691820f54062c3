import errno
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import qatkit
from qatkit import QuantizationError
from qatkit.support import files
from tests.support import ConvNet, assert_same_state, calibrated, images, snapshot, snr


class Tied(nn.Module):
    def __init__(self, width=32, activation=nn.ReLU):
        super().__init__()
        self.embed, self.mix, self.act = nn.Embedding(10, width), nn.Linear(width, width), activation()
        self.head = nn.Linear(width, 10)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.act(self.mix(self.embed(ids))))


IDS = torch.arange(10)[None]


@pytest.fixture
def path(tmp_path):
    qatkit.save(calibrated(Tied(), IDS, "w4a4"), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("recipe", ["int8", "w4a4", "w4", "fp8"])
def test_training_goes_on_bit_for_bit(recipe, tmp_path):
    def train(model, batches):
        for x in batches:
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()

    batches = [images() for _ in range(4)]
    model = qatkit.prepare(ConvNet().to(memory_format=torch.channels_last), batches[0], recipe, skip="blocks.1.conv1")
    train(model, batches[:2])
    first, second = list(qatkit.quantizers(model).values())[:2]
    first.frozen, second.enabled = True, False
    qatkit.save(model, tmp_path / "model.safetensors")
    fresh = ConvNet().to(memory_format=torch.channels_last)
    assert qatkit.load(fresh, tmp_path / "model.safetensors") is fresh
    for each in (model, fresh):
        train(each, batches[2:])
    assert_same_state(fresh, model.state_dict())


def test_tied_weights_are_stored_once_and_a_prepared_model_loads_too(path):
    assert "head.weight" not in load_file(path)
    model, prepared = qatkit.load(Tied(), path), qatkit.load(qatkit.prepare(Tied(), IDS, "w4a4"), path)
    assert model.head.weight is model.embed.weight and torch.equal(model.eval()(IDS), prepared.eval()(IDS))


def test_a_sequential_model_and_one_that_was_never_calibrated(tmp_path):
    def kind():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    qatkit.save(qatkit.prepare(kind(), torch.ones(1, 4)), tmp_path / "model")
    with pytest.raises(QuantizationError, match="no range yet"):
        qatkit.load(kind(), tmp_path / "model").eval()(torch.ones(1, 4))


def test_a_version_1_file_still_gives_its_results():
    """The files are kept for good: never write them again."""
    here = Path(__file__).parent
    model = qatkit.load(Tied(), here / "saved-v1.safetensors").eval()
    assert snr(load_file(here / "saved-v1-output.safetensors")["output"], model(IDS)) > 60


def rewritten(path, *, drop="", **notes):
    with safe_open(path, "pt") as file:
        metadata = {"qatkit": json.dumps(json.loads(file.metadata()["qatkit"]) | notes)}
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != drop}, path, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save(Tied().state_dict(), path), "no safetensors file"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "no quantization plan"),
        (lambda path: rewritten(path, version=2), "version 2.*upgrade"),
        (lambda path: rewritten(path, aliases=3), "damaged"),
        (lambda path: rewritten(path, drop="mix.bias"), "lacks mix.bias"),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_a_bad_file_is_named_and_leaves_the_model_untouched(path, spoil, message):
    spoil(path)
    model = Tied()
    before = snapshot(model)
    with pytest.raises(QuantizationError, match=f"model.safetensors: .*{message}"):
        qatkit.load(model, path)
    assert_same_state(model, before)
    assert all("forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (lambda: Tied(16), r"has shape \[10, 32\] there"),
        (lambda: Tied(activation=nn.GELU), "act is a ReLU there"),
        (ConvNet, "no module 'embed'"),
        (lambda: qatkit.prepare(Tied(), IDS), "prepared with recipe"),
    ],
)
def test_another_model_is_refused(path, kind, message):
    model = kind()
    before = snapshot(model)
    with pytest.raises(QuantizationError, match=message):
        qatkit.load(model, path)
    assert_same_state(model, before)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file(path, failure, monkeypatch):
    def half_written(tensors, target, metadata):
        target.write_bytes(b"half")
        raise failure

    old = path.read_bytes()
    monkeypatch.setattr(files, "save_file", half_written)
    with pytest.raises(QuantizationError if isinstance(failure, OSError) else KeyboardInterrupt):
        qatkit.save(calibrated(Tied(), IDS), path)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_float_and_converted_models_are_not_saved(path):
    for model, message in ((Tied(), "not prepared"), (qatkit.convert(calibrated(Tied(), IDS), IDS), "converted")):
        with pytest.raises(QuantizationError, match=message):
            qatkit.save(model, path)
