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

from qatkit.support.torch_internals import storage_users

POOLED, _POOL_BYTES = 1 << 20, 64 << 20
_SCRATCH_BYTES = 128 << 20
_LARGE = 4 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
if _HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Block(NamedTuple):
    storage: torch.UntypedStorage
    address: int
    size: int

    def references(self) -> int:
        """Count who holds the storage's Python object. Only a count taken by this very line can be compared with it."""
        return sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        """Whether nothing else can see the block, and no user has resized it or moved it to shared memory."""
        if storage_users(self.storage) or self.references() != _UNSHARED:
            return False
        return self.storage.data_ptr() == self.address and self.storage.nbytes() == self.size


# Python's releases count differently, so the count of a block that nothing else holds is measured.
_UNSHARED = _Block(torch.empty(1, device="cpu").untyped_storage(), 0, 0).references()
_pool: list[_Block] = []  # From the least recently used to the most.
_scratch: list[_Block] = []
_lock = threading.Lock()


def trim() -> None:
    """Give the C allocator's free pages back to the system.

    glibc leaves the hole of each freed tensor below 32 MB in memory, and small objects then split it, so that a loop
    over a model's weights grows by each one's size.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


def empty_like(x: Tensor, dtype: torch.dtype | None = None, *, scratch: bool = False) -> Tensor:
    """Like ``torch.empty_like``, for a dense ``x``.

    ``scratch`` is for a result that one op reads and drops. All those that are too large for the pool share one block.
    """
    size = x.numel() * (dtype or x.dtype).itemsize
    if size < POOLED:
        return torch.empty_like(x, dtype=dtype)
    pooled = size <= _POOL_BYTES // 4
    # A thread that finds the pool busy does without, so a fork can't leave the child waiting.
    if not (pooled or (scratch and size <= _SCRATCH_BYTES)) or not _lock.acquire(blocking=False):
        return _fresh(x, dtype, size)
    try:
        blocks, room = (_pool, _POOL_BYTES) if pooled else (_scratch, size)
        for index in reversed(range(len(blocks))):
            block = blocks[index]
            if (block.size == size if pooled else block.size >= size) and block.is_free():
                blocks.append(blocks.pop(index))
                return x.new_empty(0, dtype=dtype).set_(block.storage, 0, x.shape, x.stride())
        y = _fresh(x, dtype, size)
        blocks.append(_Block(y.untyped_storage(), y.data_ptr(), size))
        while sum(block.size for block in blocks) > room:
            del blocks[0]
        return y
    finally:
        _lock.release()


def _fresh(x: Tensor, dtype: torch.dtype | None, size: int) -> Tensor:
    """Allocate, and ask Linux for huge pages under a large result, as NumPy does."""
    y = torch.empty_like(x, dtype=dtype)
    if _HUGE_PAGES is not None and size >= _LARGE:
        skipped = -y.data_ptr() % mmap.PAGESIZE
        _madvise(y.data_ptr() + skipped, size - skipped, _HUGE_PAGES)
    return y
