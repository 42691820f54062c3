"""Which backend runs a tensor."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import reference
from qatkit.support.errors import first_line, warn
from qatkit.support.torch_internals import (
    dispatch_mode_count,
    has_storage,
    in_transform,
    is_functionalized,
    is_functorch_wrapped,
    is_jit_tracing,
)

_PLAIN = (Tensor, torch.nn.Parameter)
_fused = os.environ.get("QATKIT_KERNELS", "fused") != "reference"


@contextlib.contextmanager
def fused_kernels(enabled: bool) -> Iterator[None]:
    """Allow or forbid the fused kernels, in the whole process. ``QATKIT_KERNELS=reference`` forbids them at start."""
    global _fused
    before, _fused = _fused, enabled
    try:
        yield
    finally:
        _fused = before


def fused_kernels_allowed() -> bool:
    return _fused


def warn_of_fallback(device: str, reason: str) -> None:
    warn(f"the fused {device} kernels are unavailable ({reason}); using the slower reference")


@functools.cache
def _load(device: str) -> Any:
    try:
        return importlib.import_module(f"qatkit.kernels.{device}.backend")
    except ImportError as error:
        warn_of_fallback(device, first_line(error))
        return None


@functools.cache
def _load_for_gpu(index: int) -> Any:
    backend = _load("gpu")
    if backend is not None and (reason := backend.unsupported_reason(index)):
        warn_of_fallback("gpu", reason)
        return None
    return backend


def has_memory(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor whose elements are the bytes at its address."""
    return (
        type(x) in _PLAIN
        and x.layout is torch.strided
        and not x.is_nested
        and not x.is_neg()
        and not is_functorch_wrapped(x)
        and not is_functionalized(x)
        and has_storage(x)
        and (x.data_ptr() != 0 or x.numel() == 0)
    )


def backend_for(x: Tensor, *others: Tensor | None) -> Any:
    """Return the module whose kernels take ``x`` along with ``others``."""
    on_cpu = x.is_cpu
    if not (_fused and (on_cpu or x.is_cuda) and has_memory(x) and x.numel()) or in_transform():
        return reference
    for other in others:
        if other is not None:
            beside = other.is_cpu if on_cpu else other.is_cuda and other.get_device() == x.get_device()
            if not (beside and has_memory(other)):
                return reference
    backend = _load("cpu") if on_cpu else _load_for_gpu(x.get_device())
    return backend if backend is not None and x.dtype in backend.DTYPES else reference


def rounding_loop(x: Tensor) -> Any:
    """Return GPTQ's inner loop for ``x``. It has no reference: the CPU's loop serves any device without its own."""
    device = "gpu" if x.is_cuda and backend_for(x) is not reference else "cpu"
    return importlib.import_module(f"qatkit.kernels.{device}.rounding").round_tiles


def is_traced() -> bool:
    """Whether something is recording operators, and would miss a kernel that is called directly."""
    return torch.compiler.is_compiling() or dispatch_mode_count() > 0 or is_jit_tracing()
