"""Joining the other processes that torchrun has started, if there are any."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from qatkit.support.errors import explained

_LONGEST_WAIT = timedelta(days=1)


class Process(NamedTuple):
    """One of the ranks.

    Attributes:
        waiting_group: the one in which they wait for each other. Unlike NCCL, gloo waits on the CPU, and notices at
            once when a process has ended.
    """

    rank: int
    ranks: int
    device: torch.device
    waiting_group: "dist.ProcessGroup | None" = None

    def on_first(self, work: Callable[[], None]) -> None:
        """Have rank 0 do something that may take long, and the others wait for it."""
        if self.rank == 0:
            work()
        self._meet()

    def leave(self) -> None:
        """Not for after a failure, when another rank may be waiting in a collective."""
        if self.waiting_group is not None:
            self._meet()
            dist.destroy_process_group()

    def _meet(self) -> None:
        if self.waiting_group is not None:
            with explained(f"rank {self.rank} lost another rank", (RuntimeError,), advice="see that one's message"):
                dist.all_reduce(torch.zeros(1), group=self.waiting_group)


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=_LONGEST_WAIT))


def join(device: torch.device, turn: int | None = None) -> Process:
    """Ranks that leave and join again give each ``turn`` its own number, which keeps their addresses apart."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if count() == 1:
        return Process(0, 1, device)
    with explained("the ranks could not connect", advice="name their network interface in GLOO_SOCKET_IFNAME"):
        # With NCCL alone, the codes that ranks exchange as objects would pass through the GPU's memory.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        place: dict[str, Any] = {}
        if turn is not None:
            store, rank, size = _rendezvous()
            place = {"store": dist.PrefixStore(f"turn{turn}", store), "rank": rank, "world_size": size}
        dist.init_process_group(backend, timeout=_LONGEST_WAIT, **place)
        waiting_group: Any = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    return Process(dist.get_rank(), count(), device, waiting_group)
