"""Models whose tensors are spread over ranks, by FSDP2 or by tensor parallelism."""

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.errors import QuantizationError, first_line

_HOOKS = (
    "_forward_hooks", "_forward_pre_hooks", "_state_dict_hooks", "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip


def _is_instance(value: Any, module: str, name: str) -> bool:
    # Importing these modules takes a second, and nothing is an instance before someone has.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_spread(x: Any) -> bool:
    """Whether ``x`` is a DTensor."""
    return type(x) is not Tensor and type(x) is not nn.Parameter and hasattr(x, "device_mesh")


def whole(x: Tensor) -> Tensor:
    """Return all of ``x`` as a plain tensor. For a DTensor, every rank of its mesh has to call this."""
    return x.full_tensor() if is_spread(x) else x  # type: ignore[attr-defined]


def own_part(x: Tensor) -> Tensor:
    return x.to_local() if is_spread(x) else x  # type: ignore[attr-defined]


def beside(other: Any, x: Tensor) -> Tensor:
    """Return ``x``, which all ranks hold alike, in a form that can be combined with ``other``."""
    if not is_spread(other) or is_spread(x):
        return x
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(x, other.device_mesh, run_check=False)


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_instance(module, "torch.distributed.fsdp", "FSDPModule")]


def is_sharded(model: nn.Module) -> bool:
    return bool(_units(model)) or any(map(is_spread, model.parameters()))


def reshard(model: nn.Module) -> None:
    """Put FSDP's own parameters back in place. After a forward without a backward, the root holds gathered copies."""
    for unit in _units(model):
        unit.reshard()


def gathered_copy(model: nn.Module, *, share_parameters: bool = False) -> nn.Module:
    """Return a copy of ``model`` with whole tensors and no gradients. If it is sharded, every rank has to call this."""
    reshard(model)
    memo: dict[int, Any] = {}
    for module in model.modules():
        memo |= {id(value): None for key, value in vars(module).items() if key.startswith("__composable_api")}
        # A weight that a hook computed in training has a history, which deepcopy refuses.
        memo |= {id(t): t.detach().clone() for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf}
        for hooks in (getattr(module, name) for name in _HOOKS):
            if any(map(_is_torchs, hooks.values())):
                memo[id(hooks)] = OrderedDict((key, hook) for key, hook in hooks.items() if not _is_torchs(hook))
    memo |= {id(parameter): parameter for parameter in model.parameters() if share_parameters}
    with torch.no_grad():
        for parameter in filter(is_spread, model.parameters()):
            memo[id(parameter)] = nn.Parameter(whole(parameter.detach()).clone(), parameter.requires_grad)
    memo |= {id(parameter.grad): None for parameter in model.parameters() if parameter.grad is not None}
    try:
        with _original_classes(model):
            return copy.deepcopy(model, memo)
    except Exception as error:
        raise QuantizationError(
            f"this works on a copy, so make copy.deepcopy accept the model ({first_line(error)})"
        ) from error


def _is_torchs(hook: Any) -> bool:
    function = getattr(hook, "hook", getattr(hook, "func", hook))
    return getattr(function, "__module__", "").startswith("torch.distributed")


@contextlib.contextmanager
def _original_classes(model: nn.Module) -> Iterator[None]:
    """FSDP gives its units subclasses that refuse to be copied."""
    classes = {unit: type(unit) for unit in _units(model)}
    try:
        for unit, kind in classes.items():
            unit.__class__ = kind.__bases__[-1]
        yield
    finally:
        for unit, kind in classes.items():
            unit.__class__ = kind
