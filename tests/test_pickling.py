"""A pickled model holds versioned state, and names none of qatkit's classes."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qatkit
from qatkit.support import pickling
from tests.released import models


def modules_named(model):
    return {word.split()[0] for op, word, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}


@pytest.mark.parametrize("name", ["residual", "tied-w4", "converted", "paddle", "paddle-frozen"])
def test_one_function_is_all_that_a_pickle_names(name):
    model = models.prepared(name) if name in models.PREPARED else models.OTHERS[name][0]()
    assert {module for module in modules_named(model) if module.startswith("qatkit")} == {"qatkit.support.pickling"}


@pytest.mark.slow
def test_migrations_are_imported_only_by_a_pickle_that_needs_them():
    code = """if True:
        import pickle, sys, torch, qatkit
        pickle.loads(pickle.dumps(qatkit.prepare(torch.nn.Linear(2, 2), torch.ones(1, 2))))
        ours = {name: module for name, module in sys.modules.items() if name.startswith("qatkit")}
        assert "qatkit.migrations" not in ours and all(hasattr(module, "__file__") for module in ours.values())
        case = torch.load("tests/released/503e515/converted.state.pt")
        model = torch.load("tests/released/503e515/converted.pickle.pt", weights_only=False)
        torch.testing.assert_close(model(case["input"]), case["output"])
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", 2)
        data = pickle.dumps(models.prepared("fp8"))
    with pytest.raises(qatkit.QuantizationError, match="format version 2"):
        pickle.loads(data)


def test_switches_and_an_optimizer_in_the_same_pickle_survive():
    model = models.prepared("residual")
    first, second, *_ = qatkit.quantizers(model).values()
    first.enabled, second.frozen = False, True
    model, optimizer = pickle.loads(pickle.dumps((model, torch.optim.SGD(model.parameters(), 0.1))))
    assert {id(p) for p in optimizer.param_groups[0]["params"]} == {id(p) for p in model.parameters()}
    first, second, *_ = qatkit.quantizers(model).values()
    assert (first.enabled, first.frozen, second.enabled, second.frozen) == (False, False, True, True)
