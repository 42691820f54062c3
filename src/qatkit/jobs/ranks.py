"""Joining the other processes that torchrun has started, if there are any."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist


class Process(NamedTuple):
    rank: int
    ranks: int
    device: torch.device


@contextlib.contextmanager
def joined() -> Iterator[Process]:
    ranks, device = int(os.environ.get("WORLD_SIZE", 1)), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if ranks == 1 or "MASTER_ADDR" not in os.environ:
        yield Process(0, 1, device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Process(dist.get_rank(), ranks, device)
    # Not after a failure, when another rank may be waiting in a collective.
    dist.barrier()
    dist.destroy_process_group()
