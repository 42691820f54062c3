"""Stand-ins for a model's matrices, which are never whole in the type that it computes with, or on its device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.kernels.cpu import memory
from qatkit.support.torch_internals import tree_leaves, tree_map_only

GROUP = 32
"""So many neighbours in a rounded matrix share a scale."""
DEVICE_TILE = 1 << 25
"""So many values are rounded or dequantized at a time on a GPU."""
_CPU_TILE = 1 << 18  # For each thread. In float32 these stay in the cache between their conversion and their product.
_FEWEST_ROWS = 256  # Of a tile. Each product packs its input again.


def cpu_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which this CPU multiplies such weights. Without kernels for 16 bits, widening is faster."""
    has_kernels = dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype if has_kernels or dtype.itemsize != 2 else torch.float32


class LazyWeight:
    """Poses as a weight of ``dtype`` on ``device``. Whatever uses it computes where ``values`` are.

    A linear layer converts it tile by tile, and an embedding or an index only the part that it reads.
    """

    def __init__(self, values: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.values, self.shape, self.dtype, self.device = values, values.shape, dtype, device
        self.work_dtype = cpu_dtype(dtype) if values.is_cpu else dtype

    def part(self, index: Any) -> "LazyWeight":
        """Index the first axis."""
        return LazyWeight(self.values[index], self.dtype, self.device)

    def floats(self) -> Tensor:
        """Return the values where they are, in the type that products take there."""
        if self.values.dtype == self.work_dtype or not self.values.is_contiguous():
            return self.values.to(self.work_dtype)
        return memory.empty_like(self.values, self.work_dtype).copy_(self.values)  # Fresh pages would be slow.

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is None or first is ...:
            return self.floats()[index].to(self.device, self.dtype)
        part = self.part(first.to(self.values.device) if isinstance(first, Tensor) else first)
        if len(self.shape) == 3 and len(part.shape) == 2 and not rest:  # One expert.
            return part
        kept = (slice(None),) * (len(part.shape) - len(self.shape) + 1)
        return part.floats()[(*kept, *rest)].to(self.device, self.dtype)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.__torch_function__(torch.matmul, (), (self, other))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.floats().to(self.device, self.dtype), name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return args[1][args[0]]
        if func is F.linear and len(args) > 1 and isinstance(args[1], LazyWeight):
            return _linear(*args, **kwargs)
        held = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyWeight))
        given = tree_map_only(Tensor, lambda x: _moved(x, held.values.device, held.work_dtype), (args, kwargs))
        args, kwargs = tree_map_only(LazyWeight, lambda weight: weight.floats(), given)
        return tree_map_only(Tensor, lambda x: _moved(x, held.device, held.dtype), func(*args, **kwargs))


class PackedWeight(LazyWeight):
    """Holds codes of 8 bits, or two of 4 bits in each byte, with a scale for each group."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__(codes, scales.dtype, codes.device)
        self.scales, self.shape = scales, torch.Size((*codes.shape[:-2], codes.shape[-2] * GROUP))

    @classmethod
    def of(cls, weight: Tensor, bits: int, device: torch.device) -> "PackedWeight":
        """Round to the nearest levels on ``device``. The value of the greatest size in a group gets the lowest."""
        groups, half = weight.unflatten(-1, (-1, GROUP)), 1 << (bits - 1)
        codes = torch.empty((*groups.shape[:-1], GROUP * bits // 8), dtype=torch.int8, device=device)
        scales = torch.empty((*groups.shape[:-1], 1), dtype=weight.dtype, device=device)
        step = max(1, DEVICE_TILE // weight[0].numel())
        for some in (slice(start, start + step) for start in range(0, len(weight), step)):
            values = groups[some].to(device).float()
            scales[some] = values.gather(-1, values.abs().argmax(-1, keepdim=True)) / -half
            levels = (values / scales[some]).nan_to_num_(0).round_().clamp_(-half, half - 1).to(torch.int8)
            codes[some] = levels if bits == 8 else levels[..., GROUP // 2 :] * 16 + (levels[..., : GROUP // 2] & 15)
        return cls(codes, scales)

    def part(self, index: Any) -> "PackedWeight":
        return PackedWeight(self.values[index], self.scales[index])

    def floats(self) -> Tensor:
        codes = self.values
        levels = codes if codes.shape[-1] == GROUP else torch.cat([(codes << 4) >> 4, codes >> 4], -1)
        return (levels * self.scales).flatten(-2)


def _moved(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return x.to(device, dtype if x.is_floating_point() else None)


def tile_rows(weight: LazyWeight) -> int:
    """Return how many rows of a matrix are converted and multiplied at a time."""
    tile = _CPU_TILE * torch.get_num_threads() if weight.values.is_cpu else DEVICE_TILE
    return max(_FEWEST_ROWS, tile // weight.shape[-1] // 16 * 16)


def _linear(x: Tensor, weight: LazyWeight, bias: Any = None) -> Tensor:
    rows, step = x.reshape(-1, x.shape[-1]).to(weight.values.device, weight.work_dtype), tile_rows(weight)
    # With the weight on the left, a CPU multiplies few rows up to half as fast again.
    columns, result = rows.T.contiguous(), rows.new_empty(weight.shape[0], len(rows))
    for some in (slice(start, start + step) for start in range(0, weight.shape[0], step)):
        torch.mm(weight.part(some).floats(), columns, out=result[some])
    result = result.T.contiguous().view(*x.shape[:-1], weight.shape[0]).to(weight.device, weight.dtype)
    return result if bias is None else result.add_(bias)
