"""Loading a model whose parameters are mapped from its files, so that they take no memory of the process's own.

transformers maps a checkpoint's tensors by itself. Those that it converts, such as stacked experts, go to scratch.
"""

import contextlib
import json
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from qatkit.kernels.cpu import memory
from qatkit.snapshots import swapped
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError

INDEX, ONE_FILE = "model.safetensors.index.json", "model.safetensors"

_WITHOUT_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python has the name from 3.13 on.
_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool},
}


def on_disk(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor itself if it lies in a file and has this type, and else a copy in scratch."""
    tensor = tensor.detach()
    if dtype not in (None, tensor.dtype):
        return scratch.zeros(tensor.shape, dtype).copy_(tensor)
    if scratch.is_mapped(tensor):
        return tensor
    # PyTorch can resize only the memory that it has allocated. On Windows, transformers reads a file and maps none.
    is_in_file = tensor.is_cpu and not tensor.untyped_storage().resizable() and sys.platform != "win32"
    if not is_in_file or tensor.data_ptr() % tensor.itemsize or not tensor.is_contiguous():
        return scratch.copy(tensor)
    return scratch.mark_mapped(tensor)


def move_to_disk(model: nn.Module) -> None:
    """Move the parameters that are still in memory, one at a time."""
    for parameter in filter(_is_plain, model.parameters()):
        _move(parameter)


def _move(parameter: nn.Parameter) -> None:
    address, parameter.data = parameter.data_ptr(), on_disk(parameter)
    if parameter.data_ptr() != address and parameter.nbytes >= scratch.SMALLEST:
        memory.trim()


def _is_plain(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Have ``from_pretrained`` make one parameter at a time, and put each on disk as it takes its empty one's place."""

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if getattr(getattr(module, name, None), "is_meta", False) and _is_plain(parameter):
            _move(parameter)

    one_thread = [(os.environ, _WITHOUT_THREADS, "1")]  # Its threads would run far ahead.
    with swapped(one_thread), register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
        yield


@contextlib.contextmanager
def unless_too_large() -> Iterator[None]:
    """Leave the block if Linux refuses to map a file that is larger than the memory. ``stored_tensors`` can map it."""
    try:
        yield
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise


def stored_tensors(fetch: Callable[[str], Path | None]) -> dict[str, Tensor]:
    """Return a checkpoint's tensors by name, unread. ``fetch`` gives the path of one of its files, if it has that."""
    shards = json.loads(index.read_bytes()).get("weight_map", {}).values() if (index := fetch(INDEX)) else ()
    tensors: dict[str, Tensor] = {}
    for name in sorted({*shards}) or [ONE_FILE]:
        if (path := fetch(name)) is None:
            raise QuantizationError(f"it lacks {name}; download or save it again")
        try:
            tensors |= _tensors_in(_mapping(path))
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise QuantizationError(
                f"its {name} is damaged, or holds an unknown type ({error}); download or save it again"
            ) from error
    return tensors


def _mapping(path: Path) -> mmap.mmap:
    """What is written to it stays out of the file, so the system would reserve memory for all of it unless told."""
    with path.open("rb") as file:
        if sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _tensors_in(data: mmap.mmap) -> dict[str, Tensor]:
    if (start := 8 + int.from_bytes(data[:8], "little")) > len(data):
        raise ValueError("it ends within its header")
    header, tensors = json.loads(data[8:start]), {}
    for name in header.keys() - {"__metadata__"}:
        (first, end), dtype = header[name]["data_offsets"], _TYPES[header[name]["dtype"]]
        place = {"offset": start + first, "count": (end - first) // dtype.itemsize}
        flat = torch.frombuffer(data, dtype=dtype, **place) if end > first else torch.empty(0, dtype=dtype)
        tensors[name] = flat.view(header[name]["shape"])
    return dict(sorted(tensors.items()))
