"""What other devices and settings ask of tuning, as far as a CPU can show it."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qatkit
from qatkit.quantizers.histogram import Histogram
from qatkit.support.errors import QuantizationWarning
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.refinement import METHODS
from qatkit.tuning.rounding import adaround
from tests.support import ConvNet, assert_same_state, calibrated, images, snapshot

aten = torch.ops.aten
CALLS = {
    "refine": lambda model, batches: qatkit.refine(model, batches, methods=METHODS),
    "finetune": lambda model, batches: qatkit.finetune(model, batches, steps=2),
    "report": qatkit.report,
    "choose_bits": lambda model, batches: qatkit.choose_bits(model, batches, error=0.5),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(adaround, "ITERATIONS", 2)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class AsDeterministicCuda(TorchDispatchMode):
    """Refuses what ``use_deterministic_algorithms`` refuses on CUDA. Float64 stands for work that is on the CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (aten.histc.default, aten.median.dim, aten.nanmedian.dim, aten.put_.default)
        assert func is not aten.cumsum.default or args[0].dtype in (torch.float64, torch.int64)
        assert func is not aten.bincount.default or len(args) < 2 or args[1] is None
        return func(*args, **kwargs or {})


@each_call
def test_no_op_is_used_that_deterministic_cuda_refuses(call, deterministic):
    model = qatkit.prepare(ConvNet(), images())
    with AsDeterministicCuda():
        qatkit.calibrate(model, [images()])
        call(model, [images()])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_deterministic_histogram_has_the_same_counts(scale, request):
    x = torch.cat([torch.randn(50_000), torch.arange(-4, 4, 0.25), torch.tensor([torch.nan, torch.inf])]) * scale
    expected = Histogram().add(x).counts
    request.getfixturevalue("deterministic")
    assert torch.equal(Histogram().add(x).counts, expected)


@pytest.fixture
def tf32():
    with full_precision():  # It undoes the setting.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        yield


@each_call
def test_comparisons_run_without_tf32_and_training_with_the_users_setting(call, tf32):
    model, seen = calibrated(ConvNet(), images()), []

    def note(*_):
        seen.append(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)

    model.register_forward_pre_hook(note)
    call(model, [images()])
    assert seen and sum(seen) == (4 if call is CALLS["finetune"] else 0)  # Two steps, of the model and its teacher.
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


class FailingBackward(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        def fail(_):
            raise self.error

        if x.requires_grad:
            x.register_hook(fail)
        return x


def test_clipping_raises_for_memory_and_warns_of_other_failures_in_backward():
    x, last = torch.randn(8, 8), FailingBackward(torch.OutOfMemoryError())
    model = calibrated(nn.Sequential(nn.Linear(8, 8), last), x)
    before = snapshot(model)
    with pytest.raises(torch.OutOfMemoryError):
        qatkit.refine(model, [x])
    last.error = RuntimeError("no derivative")
    with pytest.warns(QuantizationWarning, match="no derivative"):
        qatkit.refine(model, [x], methods="clipping")
    assert_same_state(model, before)
