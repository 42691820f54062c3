"""The one collective that ranges need."""

import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def max_over_ranks(values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Return the elementwise maximum over the ranks of ``group``; with one process, ``values`` itself."""
    if not is_distributed():
        return values
    values = values.detach().clone()
    dist.all_reduce(values, op=dist.ReduceOp.MAX, group=group)
    return values
