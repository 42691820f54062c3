"""The block of arguments that a loop reads, and the threads that run it."""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.kernels.layout import Layout
from qatkit.support.torch_internals import openmp_parallel

CHUNK = 16384
"""The most elements of one row in an item. A multiple of the vector width, so that items never share a mask word."""

_GRAIN = 32768  # Fewer elements than this do not repay waking another thread.
_SPANS = ("x", "g", "y", "mask", "codes", "table", "zero", "partial", "results")


class Tiling(NamedTuple):
    """A layout cut into items: ``chunks`` per row, and ``tile`` rows each (more than one only if ``across``)."""

    items: int
    length: int = 1
    chunks: int = 1
    repeats: int = 1
    channels: int = 1
    tile: int = 1
    tiles: int = 1


JOB = np.dtype(
    [(name, "i8") for name in ("ticket", "shares", *Tiling._fields)]
    + [(field, "i8") for name in _SPANS for field in (name, f"{name}_size")]
    + [(name, "f4") for name in ("qmin", "qmax", "floor", "ceiling")],
    align=True,
)
_PACKING = struct.Struct(f"{2 + len(Tiling._fields) + 2 * len(_SPANS)}q4f")
_Buffer = ctypes.c_int64 * (JOB.itemsize // 8)


@functools.lru_cache(maxsize=4096)
def tiling(layout: Layout) -> Tiling:
    chunks = -(-layout.length // CHUNK)
    tile = max(16, CHUNK // layout.length) if layout.across else 1
    tiles = -(-layout.repeats // tile)
    slabs = layout.outer * tiles if layout.across else layout.rows
    return Tiling(slabs * chunks, layout.length, chunks, layout.repeats, layout.channels, tile, tiles)


def run(
    loop: Any,
    cut: Tiling,
    size: int,
    spans: tuple[Tensor | None, ...],
    numbers: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0),
    then: Any = None,
) -> None:
    """Run ``loop`` over ``size`` elements on as many threads as PyTorch uses, and ``then`` on one.

    ``spans`` holds x, g, y, mask, codes, table, zero, partial and results; ``numbers`` qmin, qmax and the clip.
    """
    fields: list[int] = []
    for tensor in spans:
        fields += (0, 0) if tensor is None else (tensor.data_ptr(), tensor.numel())
    run_on_addresses(loop, cut, size, (*fields, *numbers), then)


def run_on_addresses(loop: Any, cut: Tiling, size: int, fields: tuple[float, ...], then: Any = None) -> None:
    """Like ``run``, with each span as its address and its size already, and the four numbers after them."""
    # A thread stops at its first empty share, and may be the only one to start. So no share may be empty.
    job, threads = _Buffer(), 1 if size < 2 * _GRAIN else min(threads_for(size), cut.items)
    _PACKING.pack_into(job, 0, 0, threads, *cut, *fields)
    if threads == 1:
        loop.ctypes(job)
    else:
        launch(loop, job, threads)
    if then is not None:
        then.ctypes(job)


def threads_for(size: int) -> int:
    return 1 if size < 2 * _GRAIN or _forked else min(torch.get_num_threads(), size // _GRAIN)


def launch(loop: Any, job: Any, threads: int) -> None:
    if threads == 1:
        loop.ctypes(job)
    else:
        _team()(loop, job, threads)


@functools.cache
def _team() -> Callable[[Any, Any, int], None]:
    """Return a way to call a loop on several threads.

    PyTorch's own OpenMP team is the first choice. Its workers spin between operators, so a second pool such as
    Numba's would compete with them for the cores; and Numba's pools abort after a fork or on concurrent callers.
    """
    parallel = openmp_parallel()
    if parallel is None:
        return _python_threads
    # The whole team wakes, however few shares there are: OpenMP would rebuild it for each change of size.
    return lambda loop, job, _: parallel(loop.address, job)


_pool = futures.ThreadPoolExecutor(os.cpu_count(), "qatkit")  # It starts a thread when it has no idle one.


def _python_threads(loop: Any, job: Any, threads: int) -> None:
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is shutting down.
            for _ in range(threads - 1):
                helpers.append(_pool.submit(loop.ctypes, job))
        loop.ctypes(job)
    finally:
        # All shares are taken by now, so a helper that has not begun is not needed.
        futures.wait([helper for helper in helpers if not helper.cancel()])


_forked = False


def _after_fork() -> None:
    # GNU OpenMP waits for ever on workers that did not survive the fork.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
