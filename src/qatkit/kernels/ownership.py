"""Whether a backward function is the only holder of its incoming gradient, and so may overwrite it.

A fresh result would cost more in page faults and memory traffic than the kernel. A hook, another branch of the graph or
the caller may hold the same tensor, and each of them raises a reference count. The counts of a gradient that nothing
else holds vary between PyTorch releases, so they are measured once.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.dispatch import has_memory
from qatkit.kernels.layout import holders


def references(g: Tensor) -> tuple[int, ...] | None:
    """Count the references to a gradient. Call it on ``backward``'s own argument, before any other use."""
    if not (g.is_cpu and has_memory(g)) or torch.is_grad_enabled():
        return None
    storage = g.untyped_storage()
    # Memory that can't be resized belongs to someone else, such as a NumPy array.
    uses = g._use_count()  # type: ignore[attr-defined]
    return sys.getrefcount(g), uses, sys.getrefcount(storage), holders(storage), storage.resizable()


def is_sole_holder(counts: tuple[int, ...] | None) -> bool:
    return counts is not None and counts == _unshared()


@functools.cache
def _unshared() -> tuple[int, ...] | None:
    found = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, g: Tensor) -> Tensor:  # type: ignore[override]
            found.append(references(g))
            return g

    with torch.inference_mode(False), torch.enable_grad():
        Probe.apply(torch.zeros(2, device="cpu", requires_grad=True)).neg().sum().backward()
    return found[0]
