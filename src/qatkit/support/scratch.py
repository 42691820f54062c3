"""Tensors that live on disk, so that memory does not grow with the model.

Each lies in a temporary file without a name, which is mapped into memory. The system pages it in as it is read, drops
those pages when memory is short, and frees the disk when the tensor is gone, however the process ends.
"""

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from qatkit.support import files

SMALLEST = 1 << 16
"""Fewer bytes than this stay in memory, since a process may have only so many mappings."""

_ALIGNMENT = 64
_PIECE = 1 << 26  # So many bytes of a tensor leave its device, or are made contiguous, at a time.
_folders: list[Path] = []
_mapped: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


@contextlib.contextmanager
def located(folder: Path) -> Iterator[None]:
    """Put the files in ``folder`` for a while. Otherwise they go to the system's temporary folder."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def mark_mapped(tensor: Tensor) -> Tensor:
    """Note that a tensor lies in another mapped file, such as a checkpoint's, and return it."""
    _mapped.add(tensor.untyped_storage())
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor lies in a file. Writing to one of a checkpoint's would copy its pages into memory."""
    return type(tensor.data) is Tensor and tensor.is_cpu and tensor.untyped_storage() in _mapped


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor to write to. Its room on the disk is taken now, where a full disk is an error and no crash."""
    if (size := torch.Size(shape).numel() * dtype.itemsize) < SMALLEST:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    with _file() as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(_PIECE, size - start)) for start in range(0, size, _PIECE))
        return _as(_mapping(file, size), shape, dtype)


def zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros that are on disk if the tensor is, and otherwise on its device."""
    return zeros(tensor.shape, tensor.dtype) if is_mapped(tensor) else torch.zeros_like(tensor)


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies of tensors from any device. They share one file."""
    if sum(tensor.nbytes for tensor in tensors.values()) < SMALLEST:
        return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    starts = {}
    with _file() as file:
        for name, tensor in tensors.items():
            starts[name], rows = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR), torch.atleast_1d(tensor.detach())
            for piece in rows.split(max(1, _PIECE * len(rows) // rows.nbytes)) if rows.nbytes else ():
                file.write(piece.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        data = _mapping(file, file.truncate())
    return {name: _as(data[starts[name] :], tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def copy(tensor: Tensor) -> Tensor:
    return copies({"": tensor})[""]


@contextlib.contextmanager
def _file() -> Iterator[IO[bytes]]:
    folder = _folders[-1] if _folders else None
    place = f"to {folder}" if folder else f"to the temporary folder {tempfile.gettempdir()}, which TMPDIR sets"
    with files.writing(place), tempfile.TemporaryFile(dir=folder) as file:
        yield file


@torch.inference_mode(False)
def _mapping(file: IO[bytes], size: int) -> Tensor:
    """PyTorch's mapping keeps no file open, of which a process may have only a few. On Windows it needs a name."""
    file.flush()
    if sys.platform == "win32":
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    return torch.from_file(f"/dev/fd/{file.fileno()}", shared=True, size=size, dtype=torch.uint8, device="cpu")


@torch.inference_mode(False)
def _as(data: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return the first bytes as a tensor that is no view, so that it counts its own versions."""
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    start = data.storage_offset() // dtype.itemsize
    return mark_mapped(tensor.set_(data.untyped_storage(), start, shape))  # type: ignore[call-overload]
