"""Models whose tensors are spread over ranks, by FSDP2 or by tensor parallelism."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def is_dtensor(x: Any) -> bool:
    """Whether ``x`` is a DTensor."""
    return type(x) is not Tensor and type(x) is not nn.Parameter and hasattr(x, "device_mesh")


def whole(x: Tensor) -> Tensor:
    """Return all of ``x`` as a plain tensor. For a DTensor, every rank of its mesh has to call this."""
    return x.full_tensor() if is_dtensor(x) else x  # type: ignore[attr-defined]


def own_part(x: Tensor) -> Tensor:
    return x.to_local() if is_dtensor(x) else x  # type: ignore[attr-defined]


def beside(other: Any, x: Tensor) -> Tensor:
    """Return ``x``, which all ranks hold alike, in a form that can be combined with ``other``."""
    if not is_dtensor(other) or is_dtensor(x):
        return x
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(x, other.device_mesh, run_check=False)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    # Importing FSDP takes a second, and no module is sharded before someone has.
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def is_sharded(model: nn.Module) -> bool:
    return bool(_fsdp_modules(model)) or any(map(is_dtensor, model.parameters()))


def reshard(model: nn.Module) -> None:
    """Put FSDP's own parameters back in place. After a forward without a backward, the root holds gathered copies."""
    for module in _fsdp_modules(model):
        module.reshard()


@contextlib.contextmanager
def original_classes(model: nn.Module) -> Iterator[None]:
    """Give the modules that FSDP has sharded their own classes back for a while, since FSDP's refuse to be copied."""
    classes = {module: type(module) for module in _fsdp_modules(model)}
    try:
        for module, kind in classes.items():
            module.__class__ = kind.__bases__[-1]
        yield
    finally:
        for module, kind in classes.items():
            module.__class__ = kind
