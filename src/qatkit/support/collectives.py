"""The collectives that ranges and tensor-parallel layers need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_BUCKET = 1 << 27  # So many values are averaged at a time, since joining them takes three copies on the device.


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def this_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def from_all_ranks(value: T) -> list[T]:
    """Return each rank's value, whose tensors must be on the CPU. No rank goes on before all have called this."""
    values = [value] * rank_count()
    if is_distributed():
        dist.all_gather_object(values, value)
    return values


def own_share(items: Sequence[T], costs: Sequence[float]) -> list[T]:
    """Deal out work, the costliest first and each time to the rank that has least, and return this rank's."""
    loads, own = [0.0] * rank_count(), []
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        loads[rank] += costs[index]
        own += [items[index]] * (rank == this_rank())
    return own


def max_over_ranks(values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Return the elementwise maximum over the ranks of ``group``; with one process, ``values`` itself."""
    if not is_distributed():
        return values
    values = values.detach().clone()
    dist.all_reduce(values, op=dist.ReduceOp.MAX, group=group)
    return values


@torch.no_grad()
def average_over_ranks(tensors: list[Tensor], device: torch.device | None = None) -> None:
    """Replace each tensor by its mean over all ranks, in few collectives on ``device`` or that of the first tensor."""
    if is_distributed() and len(tensors) == 1 and tensors[0].dtype == torch.float32 and device is None:
        dist.all_reduce(total := tensors[0].contiguous())  # A Hessian may be too large to copy.
        torch.div(total, dist.get_world_size(), out=tensors[0])
    elif is_distributed() and len(tensors) > 1 and sum(map(torch.numel, tensors)) > _BUCKET:
        for half in (tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]):
            average_over_ranks(half, device or tensors[0].device)
    elif is_distributed() and tensors:
        device = device or tensors[0].device
        parts = [t.to(device, torch.promote_types(t.dtype, torch.float32)).flatten() for t in tensors]
        flat = torch.cat(parts) / dist.get_world_size()
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


@torch.no_grad()
def copy_from_first_rank(tensors: list[Tensor]) -> None:
    for tensor in tensors if is_distributed() else ():
        values = tensor.contiguous()
        dist.broadcast(values, 0)
        tensor.copy_(values)


@dataclass(frozen=True)
class Ranks:
    """The ranks that share a tensor, each holding an equal part. With one rank every method returns its argument.

    ``copy``, ``sum``, ``split`` and ``gather`` are differentiable, for a loss that is the same on every rank.
    """

    group: "dist.ProcessGroup | None" = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group can't be copied, and the copy of a model talks to the same ranks.

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group) if is_distributed() else 1

    def max(self, values: Tensor) -> Tensor:
        return max_over_ranks(values, self.group) if self.size > 1 else values

    def copy(self, x: Tensor) -> Tensor:
        """Hand a tensor that all ranks hold to work that each does a part of: the gradients add up."""
        return self._exchange(x, torch.clone, self._all_reduce)

    def sum(self, x: Tensor) -> Tensor:
        return self._exchange(x, self._all_reduce, torch.clone)

    def split(self, x: Tensor) -> Tensor:
        """Keep this rank's slice of the last axis."""
        return self._exchange(x, self._own_slice, self._all_gather)

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' slices along the last axis."""
        return self._exchange(x, self._all_gather, self._own_slice)

    def _exchange(self, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        return _Exchange.apply(x, there, back) if self.size > 1 else x

    def _all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _all_gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x, group=self.group)
        return torch.cat(parts, -1)

    def _own_slice(self, x: Tensor) -> Tensor:
        width = x.shape[-1] // self.size
        return x.narrow(-1, dist.get_rank(self.group) * width, width).clone(memory_format=torch.contiguous_format)


class _Exchange(torch.autograd.Function):
    """A linear map between ranks, whose backward is its adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = back, there
        return there(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _Exchange.apply(g, *ctx.adjoint), None, None
