"""The float model of a prepared one, which tuning learns from and every error is measured against.

``refine`` and ``finetune`` overwrite its weights, so the engine keeps the originals. The plan holds checksums of what
they left. Once the weights differ from those, the user has trained the model, and it is its own float model again.
"""

import contextlib
import re
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import copy_model, named_tensors, parked
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_dtensor, own_part, reshard, whole


def plain_name(name: str) -> str:
    """Return the name of a tensor, or of its quantizer, in the form that an adapter on its layer does not change."""
    return re.sub(r"(\.base_layer)+(:\w+#0)?\.", ".", name)


def own_tensors(engine: Engine) -> dict[str, Tensor]:
    """Return the model's floating-point tensors, without the quantizers', by their plain names."""
    ours = {*engine.parameters(), *engine.buffers()}
    tensors = ((name, t) for name, t in named_tensors(engine.root).items() if t not in ours and not t.is_meta)
    return {plain_name(name): tensor for name, tensor in tensors if tensor.is_floating_point()}


def _checksum(values: Tensor) -> int:
    """It is of the values in bfloat16, so a cast to that type or from it changes nothing."""
    return zlib.crc32(values.to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy().data)


def float_weights(engine: Engine) -> dict[str, Tensor] | None:
    """Return the float model's tensors where they differ from the model's, or None if they are no longer known."""
    tensors = own_tensors(engine) if engine.plan.tuned else {}
    for name, checksums in engine.plan.tuned.items():
        if name not in tensors or _checksum(whole(tensors[name].detach())) not in checksums:
            return {}
    if not tensors or engine.float_weights is None:
        return None if tensors else {}
    return {n: kept for n, kept in engine.float_weights.items() if n in tensors and tensors[n].shape == kept.shape}


@torch.no_grad()
def remember(engine: Engine, floats: dict[str, Tensor] | None) -> None:
    """Note that tuning has left the model as it is now, and that ``floats`` are the tensors of its float model."""
    changed, checksums = {}, {}
    for name, tensor in own_tensors(engine).items():
        values = whole(tensor.detach())
        if floats and name in floats and not torch.equal(values, floats[name].to(values)):
            changed[name] = floats[name]
        if isinstance(tensor, torch.nn.Parameter):
            checksums[name] = [_checksum(values), _checksum(values.half())]
    is_tuned = floats is None or bool(changed.keys() & checksums.keys())
    engine.plan.tuned = checksums if is_tuned else {}
    engine.float_weights = parked(changed) if is_tuned and changed else None


def unknown(caller: str, advice: str) -> QuantizationError:
    return QuantizationError(
        f"{caller} needs the float model, but refine or finetune has changed these weights, and the originals are gone "
        f"(a checkpoint does not hold them); {advice}"
    )


@torch.no_grad()
def put_back(engine: Engine, floats: dict[str, Tensor], *, frozen_stay: bool = False) -> None:
    for name, tensor in own_tensors(engine).items():
        if name in floats and not (frozen_stay and isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad):
            tensor.copy_(floats[name])


def float_copy(engine: Engine, floats: dict[str, Tensor] | None) -> Engine:
    """Return the engine of a frozen copy of the model, which has whole tensors, and these in place of its own."""
    copy = engine_of(copy_model(engine.root).requires_grad_(False))
    put_back(copy, floats or {})
    return copy


@contextlib.contextmanager
def float_model(engine: Engine) -> Iterator[bool]:
    """Have ``engine.root`` compute as the float model: quantizers off, and the weights from before tuning.

    It yields False if the model was tuned and those weights are no longer known. The model's own then stay.
    """
    floats = float_weights(engine)
    tensors = own_tensors(engine) if floats else {}
    with contextlib.ExitStack() as stack:
        for name, values in (floats or {}).items():
            stack.enter_context(_holding(tensors[name], values))
        if floats:  # FSDP would keep the float weights that it has gathered.
            stack.callback(reshard, engine.root)
        stack.enter_context(engine.running(None))
        yield floats is not None


@contextlib.contextmanager
def _holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    """Go through ``data``, so that a graph which waits for its backward sees no change, and add nothing to a device."""
    present = own_part(tensor.data)
    if is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.to(present), tensor.device_mesh, tensor.placements).to_local()  # type: ignore[attr-defined]
    if tensor.is_cpu and not is_dtensor(tensor):
        tensor.data = values.to(tensor.dtype, copy=not isinstance(tensor, torch.nn.Parameter))
        try:
            yield
        finally:
            tensor.data = present
        return
    before = present.to("cpu", copy=True)
    try:
        present.copy_(values)
        yield
    finally:
        present.copy_(before)
