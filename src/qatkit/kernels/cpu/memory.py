"""Memory for the kernels' results.

The C allocator often hands large blocks back to the system, and faulting them in again takes several times as long as
a kernel. Most results are gone one op later, so a few blocks are kept and used again.
"""

import ctypes
import mmap
import sys
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.kernels.layout import holders

_POOLED, _POOL_BYTES = 1 << 20, 64 << 20
_SCRATCH_BYTES = 128 << 20
_LARGE = 4 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
if _HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Block(NamedTuple):
    storage: torch.UntypedStorage
    address: int
    size: int

    def references(self) -> tuple[int, int]:
        return holders(self.storage), sys.getrefcount(self.storage)


_UNSHARED = _Block(torch.empty(1, device="cpu").untyped_storage(), 0, 0).references()
_pool: list[_Block] = []  # From the least recently used to the most.
_scratch: list[_Block] = []
_lock = threading.Lock()


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Like ``torch.empty_like``, for a dense ``x``."""
    size = x.numel() * (dtype or x.dtype).itemsize
    if size < _POOLED:
        return torch.empty_like(x, dtype=dtype)
    # A thread that finds the pool busy does without, so a fork can't leave the child waiting.
    if size > _POOL_BYTES // 4 or not _lock.acquire(blocking=False):
        return _fresh(x, dtype, size)
    try:
        for index in reversed(range(len(_pool))):
            block = _pool[index]
            if block.size == size and block.references() == _UNSHARED and _is_intact(block):
                _pool.append(_pool.pop(index))
                return x.new_empty(0, dtype=dtype).set_(block.storage, 0, x.shape, x.stride())
        y = _fresh(x, dtype, size)
        _pool.append(_Block(y.untyped_storage(), y.data_ptr(), size))
        while sum(block.size for block in _pool) > _POOL_BYTES:
            del _pool[0]
        return y
    finally:
        _lock.release()


def scratch_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Like ``empty_like``, for a result that one op reads and drops. All large ones share one block of memory."""
    size = x.numel() * dtype.itemsize
    if not _POOL_BYTES // 4 < size <= _SCRATCH_BYTES or not _lock.acquire(blocking=False):
        return empty_like(x, dtype)
    try:
        if _scratch and _scratch[0].size >= size and _scratch[0].references() == _UNSHARED and _is_intact(_scratch[0]):
            return x.new_empty(0, dtype=dtype).set_(_scratch[0].storage, 0, x.shape, x.stride())
        y = _fresh(x, dtype, size)
        _scratch[:] = [_Block(y.untyped_storage(), y.data_ptr(), size)]
        return y
    finally:
        _lock.release()


def _is_intact(block: _Block) -> bool:
    """Whether no user has resized the block or moved it to shared memory."""
    return block.storage.data_ptr() == block.address and block.storage.nbytes() == block.size


def _fresh(x: Tensor, dtype: torch.dtype | None, size: int) -> Tensor:
    """Allocate, and ask Linux for huge pages under a large result, as NumPy does."""
    y = torch.empty_like(x, dtype=dtype)
    if _HUGE_PAGES is not None and size >= _LARGE:
        skipped = -y.data_ptr() % mmap.PAGESIZE
        _madvise(y.data_ptr() + skipped, size - skipped, _HUGE_PAGES)
    return y
