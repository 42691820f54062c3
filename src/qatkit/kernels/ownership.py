"""Whether a backward function is the only holder of its incoming gradient, and so may overwrite it.

A fresh result would cost more in page faults and memory traffic than the kernel. A hook, another branch of the graph or
the caller may hold the same tensor, and each of them raises a reference count. The counts of a gradient that nothing
else holds vary between releases of PyTorch and of Python, so they are measured. They also vary with the way in which
Python calls a function, which changes while torch.compile watches the frames, so each way has a measurement of its own.
"""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.dispatch import has_memory
from qatkit.support.torch_internals import storage_users, tensor_users

_WORTH_OVERWRITING = 1 << 14


def counting(backward: Callable[[Any, Tensor, Any], Any]) -> Callable[[Any, Tensor], Any]:
    """Give a ``backward`` the counts for ``is_sole_holder`` as a third argument.

    From Python 3.14 on, a count depends on the bytecode that passes the object. So all are taken by this one line.
    """
    return lambda ctx, g: backward(ctx, g, _references(g, object()) if g.numel() >= _WORTH_OVERWRITING else None)


def _references(g: Tensor, control: object) -> tuple[int, ...] | None:
    """Nothing else holds ``control``. Its count comes first, and tells how Python has passed the arguments."""
    if not (g.is_cpu and has_memory(g)) or torch.is_grad_enabled():
        return None
    storage, passing = g.untyped_storage(), sys.getrefcount(control)
    of_tensor = sys.getrefcount(g), tensor_users(g)
    # Memory that can't be resized belongs to someone else, such as a NumPy array.
    return passing, *of_tensor, sys.getrefcount(storage), storage_users(storage), storage.resizable()


def is_sole_holder(counts: tuple[int, ...] | None) -> bool:
    return counts is not None and counts == _unshared(counts[0])


@functools.cache
def _unshared(passing: int) -> tuple[int, ...] | None:
    """Measure the counts of a gradient that nothing else holds. ``passing`` is only the key of the cache."""
    found = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        @counting
        def backward(ctx: Any, g: Tensor, counts: Any) -> Tensor:
            found.append(counts)
            return g

    def probe() -> None:
        Probe.apply(torch.zeros(_WORTH_OVERWRITING, device="cpu", requires_grad=True)).neg().sum().backward()

    with ThreadPoolExecutor(1) as pool:  # The caller's thread may have a mode on, which would hold the gradient too.
        pool.submit(probe).result()
    return found[0]
