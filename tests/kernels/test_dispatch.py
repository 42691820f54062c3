"""Which backend a tensor gets, and the fallback where a compiler is missing."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch

from qatkit import kernels
from qatkit.kernels import Grid, dispatch, reference
from qatkit.support.errors import QuantizationWarning


@pytest.fixture(autouse=True)
def _nothing_loaded(monkeypatch):
    for name in ("_load", "_load_for_gpu"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))


@pytest.fixture
def on_gpu(monkeypatch):
    """Return a maker of stand-ins for CUDA tensors."""
    monkeypatch.setattr(dispatch, "has_memory", lambda x: True)
    return lambda index=0, dtype=torch.float32, size=4: SimpleNamespace(
        is_cpu=False, is_cuda=True, dtype=dtype, numel=lambda: size, get_device=lambda: index
    )


def uninstall(monkeypatch, package, device):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith((f"qatkit.kernels.{device}", f"{package}."))]:
        monkeypatch.delitem(sys.modules, name)
    # Importing the subpackage again rebinds this attribute, which has to be put back as well.
    monkeypatch.setattr(kernels, device, None, raising=False)


def test_without_numba_the_reference_runs_with_one_notice(monkeypatch):
    uninstall(monkeypatch, "numba", "cpu")
    x, grid = torch.randn(50), Grid(torch.tensor(0.1), None, -8, 7)
    with pytest.warns(QuantizationWarning, match="cpu kernels are unavailable.*numba") as notices:
        results = [kernels.fake_quantize(x, grid) for _ in range(3)]
    assert len(notices) == 1
    assert all(torch.equal(y, reference.quantize(x, grid).values) for y in results)


def test_without_triton_the_reference_runs_with_one_notice(monkeypatch, on_gpu):
    uninstall(monkeypatch, "triton", "gpu")
    with pytest.warns(QuantizationWarning, match="gpu kernels are unavailable.*triton") as notices:
        assert all(dispatch.backend_for(on_gpu(index)) is reference for index in (0, 0, 1))
    assert len(notices) == 1


def test_an_old_gpu_takes_the_reference_with_one_notice(monkeypatch, on_gpu):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    with pytest.warns(QuantizationWarning, match="compute capability") as notices:
        assert all(dispatch.backend_for(on_gpu()) is reference for _ in range(2))
    assert len(notices) == 1


def test_the_gpu_kernels_take_tensors_that_share_one_gpu(monkeypatch, on_gpu):
    pytest.importorskip("triton")
    gpu = dispatch._load("gpu")
    monkeypatch.setattr(gpu, "unsupported_reason", lambda index: None)
    assert dispatch.backend_for(on_gpu(1), on_gpu(1), None) is gpu
    assert dispatch.backend_for(on_gpu(dtype=torch.float16)) is gpu
    assert dispatch.backend_for(on_gpu(0), on_gpu(1)) is reference
    assert dispatch.backend_for(on_gpu(), torch.tensor(0.1)) is reference
    assert dispatch.backend_for(on_gpu(dtype=torch.float64)) is reference
    assert dispatch.backend_for(on_gpu(size=0)) is reference
    with kernels.fused_kernels(False):
        assert dispatch.backend_for(on_gpu()) is reference
