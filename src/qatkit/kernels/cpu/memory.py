"""Memory for the kernels' results."""

import ctypes
import mmap

import torch
from torch import Tensor

_LARGE = 4 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
if _HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Like ``torch.empty_like``, asking Linux for huge pages under a large result, as NumPy does.

    The allocator often hands large blocks back to the system, and faulting them in again 4 kB at a time takes several
    times as long as the kernel.
    """
    y = torch.empty_like(x, dtype=dtype)
    if _HUGE_PAGES is not None and (size := y.nbytes) >= _LARGE:
        skipped = -y.data_ptr() % mmap.PAGESIZE
        _madvise(y.data_ptr() + skipped, size - skipped, _HUGE_PAGES)
    return y
