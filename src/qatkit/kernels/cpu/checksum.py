"""A checksum that tells whether a tensor has been written to, for writes that autograd's version counter misses.

It is UMAC's NH hash: add a random key to each 64-bit word, multiply the word's halves, and sum. Whatever the change,
at most one key in 2³² misses it. A second sum with the keys shifted makes that one in 2⁶⁴. Each block keeps its sums.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.kernels.cpu import job
from qatkit.kernels.cpu.compiling import compile_loop
from qatkit.kernels.cpu.job import JOB
from qatkit.kernels.cpu.lanes import record, view
from qatkit.kernels.cpu.loops import claim_share
from qatkit.kernels.layout import dense

_BLOCK, _SHIFT = 1024, 8  # In words. The keys stay in the first cache, and the copy aligns them with its lines.
_KEYS = torch.frombuffer(bytearray(os.urandom(8 * (_BLOCK + _SHIFT))), dtype=torch.int64).clone()


@functools.cache
def _loop() -> Any:
    def loop(address: Any) -> None:
        task = record(address, JOB)
        words, keys = view(task.x, task.length, np.uint64), view(task.table, task.table_size, np.uint64)
        sums = view(task.partial, task.partial_size, np.uint64)
        half, low, shift = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(_SHIFT)
        begin, end = claim_share(address, task)
        while begin < end:
            for item in range(begin, end):
                start, first, second = np.uint64(item * _BLOCK), np.uint64(0), np.uint64(0)
                for i in range(np.uint64(min(_BLOCK, words.size - item * _BLOCK))):
                    a, b = words[start + i] + keys[i], words[start + i] + keys[shift + i]
                    first += (a & low) * (a >> half)
                    second += (b & low) * (b >> half)
                sums[2 * item], sums[2 * item + 1] = first, second
            begin, end = claim_share(address, task)

    return compile_loop(loop)


def checksum(x: Tensor) -> bytes:
    x = dense(x, ())[0]
    words, rest = divmod(x.nbytes, 8)
    blocks = -(-words // _BLOCK)
    sums = torch.empty(2 * blocks, dtype=torch.int64, device="cpu")
    cut = job.Tiling(blocks, words)
    job.run(_loop(), cut, x.numel(), (x, None, None, None, None, _KEYS, None, sums, None))
    return sums.numpy().tobytes() + ctypes.string_at(x.data_ptr() + 8 * words, rest)
