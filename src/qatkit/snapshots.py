"""The one way to copy a model, and the one way to undo a change to it."""

import contextlib
import copy
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from qatkit.kernels.dispatch import has_memory
from qatkit.quantizers.quantizer import Quantizer
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.pickling import tensors_of
from qatkit.support.sharding import is_dtensor, original_classes, own_part, reshard, whole
from qatkit.support.torch_internals import hook_function, hook_tables, tensor_tables

Model = TypeVar("Model", bound=nn.Module)

_MISSING = object()

_RESIDENT_BYTES = 1 << 27
_FIRST_PARAMETERS = 16  # Among so many is a large one. Small ones may stay in memory.


def copy_model(model: Model, *, share_parameters: bool = False, memo: dict[int, Any] | None = None) -> Model:
    """Return a copy of ``model`` with whole tensors and no gradients. If it is sharded, every rank has to call this.

    ``memo`` is that of ``copy.deepcopy``, for the caller to copy more that refers to the model.
    """
    reshard(model)
    memo = {} if memo is None else memo
    for module in model.modules():
        memo |= {id(value): None for key, value in vars(module).items() if key.startswith("__composable_api")}
        # A weight that a hook computed in training has a history, which deepcopy refuses.
        memo |= {id(t): t.detach().clone() for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf}
        for hooks in hook_tables(module):
            if any(map(_is_distributed_hook, hooks.values())):
                memo[id(hooks)] = OrderedDict(
                    (key, hook) for key, hook in hooks.items() if not _is_distributed_hook(hook)
                )
    memo |= {id(parameter): parameter for parameter in model.parameters() if share_parameters}
    with torch.no_grad():
        for parameter in filter(is_dtensor, model.parameters()):
            memo[id(parameter)] = nn.Parameter(whole(parameter.detach()).clone(), parameter.requires_grad)
    memo |= {id(parameter.grad): None for parameter in model.parameters() if parameter.grad is not None}
    with explained("this works on a copy, so make copy.deepcopy accept the model"), original_classes(model):
        return copy.deepcopy(model, memo)


def _is_distributed_hook(hook: Any) -> bool:
    return getattr(hook_function(hook), "__module__", "").startswith("torch.distributed")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    reshard(model)
    return tensors_of(model)


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor lies in a file. It may be one that a tracer or a transform has made, and that lies nowhere."""
    return has_memory(tensor) and scratch.is_mapped(tensor)


def is_on_disk(model: nn.Module) -> bool:
    """Whether a model's parameters are mapped. It may then be larger than the memory, and so may any copy of them."""
    return any(map(is_mapped, itertools.islice(model.parameters(), _FIRST_PARAMETERS)))


@torch.inference_mode(False)
def parked(tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Return copies on the CPU, or None if they are large and the disk has no room for them.

    A tensor that lies in a file is not copied unless it is a parameter, so nothing may write to it afterwards.
    """
    new = {name: t.detach() for name, t in tensors.items() if isinstance(t, nn.Parameter) or not is_mapped(t)}
    if sum(tensor.nbytes for tensor in new.values()) <= _RESIDENT_BYTES:
        return tensors | {name: tensor.to("cpu", copy=True) for name, tensor in new.items()}
    with contextlib.suppress(QuantizationError):
        return tensors | scratch.copies(new)
    return None


class Snapshot:
    """The values of a model's parameters and buffers. As a context, it restores them if the block fails."""

    def __init__(
        self,
        model: nn.Module,
        values: dict[str, Tensor] | None = None,
        *,
        parameters: bool = True,
        shares_mapped: bool = False,
    ) -> None:
        """Copy the model's values, unless earlier ones are given. If the model is on disk, the copies are too.

        ``shares_mapped`` promises that the model's own mapped parameters only get other ``data``, and are not written
        to. They then need no copy.
        """
        self.model, self._parameters = model, parameters
        own = (module for module in model.modules() if shares_mapped and not isinstance(module, Quantizer))
        self._shared = {p: p.data for module in own for p in module.parameters(recurse=False) if is_mapped(p)}
        self.values = self._copies() if values is None else values
        self._buffers = [(table, dict(table)) for _, table in map(tensor_tables, model.modules()) if table]

    def _tensors(self) -> dict[str, Tensor]:
        tensors = named_tensors(self.model) if self._parameters else dict(self.model.named_buffers())
        return {name: tensor for name, tensor in tensors.items() if tensor not in self._shared}

    def _copies(self) -> dict[str, Tensor]:
        tensors = self._tensors()
        to_disk = is_on_disk(self.model) or any(map(is_mapped, tensors.values()))
        plain = {name: t for name, t in tensors.items() if to_disk and t.is_cpu and t.layout == torch.strided}
        copies = scratch.copies(plain)
        return {name: copies[name] if name in copies else t.detach().clone() for name, t in tensors.items()}

    @torch.no_grad()
    def restore(self) -> None:
        """Write into the same tensors, but only where they differ: a graph that waits for its backward may hold one."""
        for table, buffers in self._buffers:
            table.update(buffers)
        for parameter, data in self._shared.items():
            parameter.data = data
        for name, tensor in self._tensors().items():
            value = self.values.get(name)
            if value is None or value.shape != tensor.shape or tensor.is_meta:
                continue
            if not torch.equal(own_part(tensor), own_part(value).to(tensor.device)):
                tensor.copy_(value)
        for module in self.model.modules():
            if isinstance(module, Quantizer):
                module.has_range(recheck=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.restore()


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextlib.contextmanager
def evaluating(model: nn.Module, *, keep_buffers: bool = True) -> Iterator[None]:
    """Run in eval mode without gradients. Then restore the modes, the random state, and what forward did to buffers."""
    modes = [(module, module.training) for module in model.modules()]
    device, buffers = device_of(model), Snapshot(model, parameters=False) if keep_buffers else None
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.no_grad(), torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        try:
            model.eval()
            yield
        finally:
            if buffers is not None:
                buffers.restore()
            model.train(modes[0][1])  # Some models drop their eval caches here.
            for module, training in modes:
                module.training = training


@contextlib.contextmanager
def with_autocast(enabled: bool) -> Iterator[None]:
    """Leave the caller's autocast, or keep it without its cache, which would hide changed weights."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=enabled, cache_enabled=False))
        yield


@contextlib.contextmanager
def swapped(changes: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Set each ``table[key] = value`` for a while."""
    before = [(table, key, table.get(key, _MISSING)) for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        yield
    finally:
        for table, key, value in reversed(before):
            if value is _MISSING:
                table.pop(key, None)
            else:
                table[key] = value
