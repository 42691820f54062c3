"""Have an op save its quantized operands for backward as their codes, a quarter of the size.

Only the innermost ``saved_tensors_hooks`` apply, so ours pass what they keep on to the hooks around them:
checkpointing, offloading and the user's own see the codes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.kernels import Codes, Grid
from qatkit.recording.calls import Call
from qatkit.torch_internals import allows_saved_tensor_hooks, saved_tensor_hooks, storage_id, version


class _Coded(NamedTuple):
    """A view of a quantized tensor, and what it takes to compute that tensor again."""

    kept: Any
    grid: Grid
    dtype: torch.dtype
    backend: Any
    layout: tuple[Any, Any]
    view: tuple[Any, Any, Any]


def run_saving_codes(call: Call, operands: list[tuple[Tensor, Codes | None]]) -> Any:
    coded = {
        storage_id(values): (values.storage_offset(), codes)
        for values, codes in operands
        if codes is not None and codes.data is not None
    }
    if not coded or not allows_saved_tensor_hooks():
        return call.run()
    keep, fetch = saved_tensor_hooks() or (None, None)

    def pack(tensor: Tensor) -> Any:
        offset, codes = coded.get(storage_id(tensor) if type(tensor) is Tensor else 0, (0, None))
        data = None if codes is None else codes.data
        if codes is None or data is None or tensor.numel() != data.numel():
            return (tensor, version(tensor)) if keep is None else keep(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset() - offset
        kept = data if keep is None else keep(data)
        return _Coded(kept, codes.grid, codes.dtype, codes.backend, (data.shape, data.stride()), view)

    def unpack(packed: Any) -> Tensor:
        if not isinstance(packed, _Coded):
            return _unchanged(*packed) if fetch is None else fetch(packed)
        data = packed.kept if fetch is None else fetch(packed.kept)
        if data.stride() != packed.layout[1]:
            data = data.new_empty_strided(*packed.layout).copy_(data)
        return packed.backend.dequantize(data, packed.grid, packed.dtype).as_strided(*packed.view)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return call.run()
    finally:
        coded.clear()  # The graph holds on to ``pack``, and must not hold the codes through it.


def _unchanged(tensor: Tensor, saved: int) -> Tensor:
    """Make the check that autograd skips for a tensor that went through hooks."""
    if version(tensor) != saved:
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    return tensor
