"""What a released qatkit stored still opens and gives the same results, and programs written for it still run."""

import io
import json
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import qatkit
from tests.released import models, surface
from tests.support import assert_same_state

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=[release.name for release in RELEASES])


def stored(release, name):
    if not (release / f"{name}.state.pt").exists():
        pytest.skip("this model came with a later release")
    return torch.load(release / f"{name}.state.pt")


def unpickled(release, name):
    return torch.load(release / f"{name}.pickle.pt", weights_only=False)


@torch.no_grad()
def assert_gives(model, case):
    assert_close(model.eval()(case["input"]), case["output"], rtol=1e-5, atol=1e-5)
    found = model.state_dict()
    assert [key for key in found if key in case["state_dict"] or not key.endswith("._anchor")] == [*case["state_dict"]]
    for key, tensor in case["state_dict"].items():
        assert key.endswith("qatkit.plan") or torch.equal(found[key], tensor), key


@pytest.mark.parametrize("name", [*models.PREPARED, *models.OTHERS])
def test_state_dicts(release, name):
    case = stored(release, name)
    model = models.prepared(name) if name in models.PREPARED else models.OTHERS[name][0]()
    model.load_state_dict(case["state_dict"])
    assert_gives(model, case)


@pytest.mark.parametrize("name", models.PREPARED)
def test_save_files(release, name):
    case = stored(release, name)
    assert_gives(qatkit.load(models.PREPARED[name][0](), release / f"{name}.safetensors"), case)


def test_the_switches_in_a_save_file(release):
    if not (release / "switches.safetensors").exists():
        pytest.skip("this file came with a later release")
    first, second, *_ = qatkit.quantizers(qatkit.load(models.mlp(), release / "switches.safetensors")).values()
    assert (first.enabled, first.frozen, second.enabled, second.frozen) == (False, False, True, True)


@pytest.mark.parametrize("name", [*models.PREPARED, *models.OTHERS])
def test_pickled_models_also_pickle_again_and_load_a_state_dict(release, name):
    case, model, file = stored(release, name), unpickled(release, name), io.BytesIO()
    assert_gives(model, case)
    torch.save(model, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    again.load_state_dict(case["state_dict"])
    assert_gives(again, case)


@pytest.mark.parametrize("name", models.PREPARED)
def test_pickled_models_train_on_as_loaded_ones_do(release, name):
    x = stored(release, name)["input"]
    pair = unpickled(release, name), qatkit.load(models.PREPARED[name][0](), release / f"{name}.safetensors")
    for model in pair:
        optimizer = torch.optim.SGD(model.train().parameters(), 0.01)
        model(x).square().mean().backward()
        optimizer.step()
    assert_same_state(pair[0], pair[1].state_dict())


def test_a_pickled_model_exports(release, tmp_path):
    x = stored(release, "residual")["input"]
    assert qatkit.export(unpickled(release, "residual"), x, tmp_path / "model.onnx").verified


def test_a_pickled_recipe(release):
    assert unpickled(release, "recipe") == models.PREPARED["residual"][2]


def test_names_signatures_and_options(release):
    """A call may gain keywords and last parameters, with defaults. A default may become None, for qatkit to choose."""
    now = surface.describe()
    for name, parameters in json.loads((release / "surface.json").read_text()).items():
        added = list(now[name])
        for then in parameters:
            same = then, re.sub("=.*", "=None", then)
            kept = [found for found in (added if then.startswith("keyword_only") else added[:1]) if found in same]
            assert kept, f"{name}: {then}"
            added.remove(kept[0])
        assert all("=" in parameter for parameter in added), name
