"""A checksum that tells whether a tensor has been written to, for writes that autograd's version counter misses."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.kernels.cpu import job, loops
from qatkit.kernels.cpu.job import CHUNK, JOB
from qatkit.kernels.cpu.lanes import record, view
from qatkit.kernels.cpu.loops import claim_share
from qatkit.kernels.layout import dense


@functools.cache
def _loop(bits: int) -> Any:
    storage, version = np.uint32 if bits == 32 else np.uint16, loops.fingerprint()

    def loop(address: Any) -> None:
        _ = version
        task = record(address, JOB)
        x, sums = view(task.x, task.x_size, storage), view(task.partial, task.partial_size, np.uint64)
        begin, end = claim_share(address, task)
        while begin < end:
            for item in range(begin, end):
                total = np.uint64(0)
                for i in range(np.uint64(item * CHUNK), np.uint64(min((item + 1) * CHUNK, x.size))):
                    # An odd factor per place: any change to one element shows, and so does a swap of two.
                    total += np.uint64(x[i]) * np.uint64(np.uint32(np.uint32(i) * np.uint32(0x9E3779B2) + np.uint32(1)))
                sums[item] = total
            begin, end = claim_share(address, task)

    return loops.compile_loop(loop)


def checksum(x: Tensor) -> bytes:
    x, layout = dense(x, ())
    cut = job.tiling(layout)
    sums = torch.empty(cut.items, dtype=torch.int64, device="cpu")
    job.run(_loop(8 * x.element_size()), cut, x.numel(), (x, None, None, None, None, None, None, sums, None))
    return sums.numpy().tobytes()
