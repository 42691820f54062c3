"""Making an op save less for backward: one-byte codes in place of floats, or nothing that can be recomputed.

Only the innermost ``saved_tensors_hooks`` apply, so ours pass what they keep on to the hooks around them:
checkpointing, offloading and the user's own see the codes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import Codes
from qatkit.recording.calls import Call
from qatkit.support.torch_internals import (
    allows_saved_tensor_hooks,
    in_transform,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    storage_id,
    version,
)

Recompute = Callable[[], Tensor]
"""Computes a tensor again in backward, from tensors that are kept anyway, such as parameters."""


def run_saving_codes(call: Call, operands: list[tuple[Tensor, Codes | Recompute | None]]) -> Any:
    """Run ``call``. Where it saves one of ``operands`` for backward, keep only the codes or function paired with it."""
    if not allows_saved_tensor_hooks() or in_transform():
        return call.run()
    sources = {
        storage_id(values): (values.storage_offset(), values.numel(), source)
        for values, source in operands
        if source is not None and (type(source) is not Codes or source.data is not None)
    }
    if not sources:
        return call.run()
    keep, fetch = saved_tensor_hooks() or (None, None)

    def pack(tensor: Tensor) -> Any:
        offset, size, source = sources.get(storage_id(tensor) if type(tensor) is Tensor else 0, _NO_SOURCE)
        if tensor.numel() != size:
            return None, (tensor, version(tensor)) if keep is None else keep(tensor), None
        view = tensor.shape, tensor.stride(), tensor.storage_offset() - offset
        if type(source) is not Codes:
            return source, None, view
        if keep is None:
            return source, source.data, view
        data: Any = source.data
        return source.without_data(), (keep(data), data.shape, data.stride()), view

    def unpack(packed: Any) -> Tensor:
        source, kept, view = packed
        if source is None:
            return unchanged(*kept) if fetch is None else fetch(kept)
        if type(source) is not Codes:
            values = source()
        elif fetch is None:
            values = source.values(kept)
        else:
            data = fetch(kept[0])
            is_same = data.dtype == torch.uint8 and data.shape == kept[1] and data.device == source.grid.scale.device
            if not is_same:
                raise ValueError("the codes were changed between forward and backward")
            values = source.values(data if data.stride() == kept[2] else data.new_empty_strided(*kept[1:]).copy_(data))
        return values.as_strided(view[0], view[1], view[2] + values.storage_offset())

    push_saved_tensor_hooks(pack, unpack)
    try:
        return call.run()
    finally:
        pop_saved_tensor_hooks()
        sources.clear()  # The graph holds on to ``pack``, and must not hold the codes through it.


_NO_SOURCE: tuple[int, int, Any] = (0, -1, None)


def run_max_pool(call: Call) -> Any:
    """Run a max pool without saving its input. Its backward needs only the indices and the input's layout."""
    x = call.args[0] if call.args else None
    if type(x) is not Tensor or not x.requires_grad or not x.is_floating_point():
        return call.run()
    layout, options = (x.shape, x.stride()), {"dtype": x.dtype, "device": x.device}
    return run_saving_codes(call, [(x, lambda: torch.empty_strided(*layout, **options))])  # type: ignore[arg-type]


def unchanged(tensor: Tensor, saved: int) -> Tensor:
    """Return ``tensor`` if its version is still ``saved``. Autograd skips this check for what went through hooks."""
    if version(tensor) != saved:
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    return tensor
