"""The reference kernels with the Triton kernels' layout of masks, for use once Triton has failed.

A backward may need the mask of a forward from before the failure, and a checkpoint's rerun has to save the same.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.dispatch import warn_of_fallback
from qatkit.kernels.gpu.launch import LaunchError, tiling
from qatkit.kernels.grid import Grid, Quantized
from qatkit.kernels.layout import BitMask, dense, finish_quantize, with_strides

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_failed = False


def or_else(plain: Callable[..., Result]) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Run ``plain`` in place of a function from the first failure on. The function must fail before it writes."""

    def decorate(fused: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(fused)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            global _failed
            if not _failed:
                try:
                    return fused(*args, **kwargs)
                except LaunchError as error:
                    _failed = True
                    warn_of_fallback("gpu", str(error))
            return plain(*args, **kwargs)

        return run

    return decorate


def _places(x: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=x.device)


def quantize(
    x: Tensor, grid: Grid, *, inplace: bool = False, mask: bool = False, codes: bool = False, seen: Tensor | None = None
) -> Quantized:
    source, layout = dense(x, grid.scale.shape)
    results = reference.quantize(source, grid, mask=mask, codes=codes, seen=seen)
    y, bits, indices = (None if t is None else with_strides(t, source.shape, source.stride()) for t in results)
    if bits is not None:
        rows = F.pad(bits.as_strided((layout.rows, layout.length), (layout.length, 1)), (0, -layout.length % 8))
        bits = (rows.reshape(-1, 8).byte() << _places(x)).sum(1, dtype=torch.uint8)
    assert y is not None
    return finish_quantize(x, y, layout, bits, indices, inplace)


def masked(g: Tensor, mask: BitMask) -> Tensor:
    flags = (mask.checked(tiling(mask.layout).mask_bytes, g)[:, None] >> _places(g)) & 1
    flags = flags.view(mask.layout.rows, -1)[:, : mask.layout.length].contiguous()
    return reference.masked(g, flags.as_strided(mask.shape, mask.strides))


def accumulate(partial: Tensor, seen: Tensor) -> None:
    low, high, others = torch.cat([seen[:, None], partial.view(3, -1)], 1)
    seen.copy_(torch.stack([low.min(), high.max(), others.sum()]))
