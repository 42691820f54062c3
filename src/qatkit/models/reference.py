"""The float model of a prepared one, which tuning learns from and every error is measured against.

``refine`` and ``finetune`` overwrite its weights, so the engine keeps the originals. The plan holds checksums of what
they left. Once the weights differ from those, the user has trained the model, and it is its own float model again.
"""

import contextlib
import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.models.mapped import on_disk
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import copy_model, is_mapped, named_tensors, parked
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_dtensor, own_part, reshard, whole
from qatkit.support.torch_internals import version

_PIECE = 1 << 18  # So many values are converted at a time.
_RUNS, _RUN = 16, 1024
_known = WeakIdKeyDictionary()
"""By tensor, its last stamp and checksum."""


def plain_name(name: str) -> str:
    """Return the name of a tensor, or of its quantizer, in the form that an adapter on its layer does not change."""
    return re.sub(r"(\.base_layer)+(:\w+#0)?\.", ".", name)


def own_tensors(engine: Engine) -> dict[str, Tensor]:
    """Return the model's floating-point tensors, without the quantizers', by their plain names."""
    ours = {*engine.parameters(), *engine.buffers()}
    tensors = ((name, t) for name, t in named_tensors(engine.root).items() if t not in ours and not t.is_meta)
    return {plain_name(name): tensor for name, tensor in tensors if tensor.is_floating_point()}


def _checksums(values: Tensor, *, with_half: bool) -> list[int]:
    """The first is of the values in bfloat16, so a cast to that type or from it changes nothing.

    The second, ``with_half``, is what the first becomes after a cast to float16.
    """
    sums = [0] * (1 + with_half)
    for piece in values.reshape(-1).split(_PIECE):
        for index, each in enumerate((piece, piece.half()) if with_half else (piece,)):
            data = each.to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy().data
            sums[index] = zlib.crc32(data, sums[index])
    return sums


def _stamp(tensor: Tensor) -> tuple[Any, ...] | None:
    """Tell cheaply that a tensor on disk is unchanged. A sample shows writes through ``data``, which leave no trace."""
    if not is_mapped(tensor) or tensor.is_inference() or tensor.numel() < _PIECE:
        return None
    runs = tensor.detach().reshape(-1).unfold(0, _RUN, tensor.numel() // _RUNS)
    return tensor.data_ptr(), tensor.shape, tensor.dtype, version(tensor), *_checksums(runs, with_half=False)


def _checksum(tensor: Tensor) -> int:
    """Return the first of ``_checksums``, without reading a tensor on disk again that has not changed."""
    stamp = _stamp(tensor)
    if stamp is None or _known.get(tensor, (None,))[0] != stamp:
        _known[tensor] = stamp, _checksums(whole(tensor.detach()), with_half=False)[0]
    return _known[tensor][1]


def float_weights(engine: Engine) -> dict[str, Tensor] | None:
    """Return the float model's tensors where they differ from the model's, or None if they are no longer known."""
    tensors = own_tensors(engine) if engine.plan.tuned else {}
    for name, checksums in engine.plan.tuned.items():
        if name not in tensors or _checksum(tensors[name]) not in checksums:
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
            checksums[name] = _checksums(values, with_half=True)
            _known[tensor] = _stamp(tensor), checksums[name][0]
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
        values = on_disk(values, tensor.dtype) if is_mapped(tensor) and is_mapped(values) else values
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
