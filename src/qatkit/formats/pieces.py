"""Working on a matrix in pieces of rows, so that the memory for it does not grow with the matrix."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

PIECE = 1 << 22
"""About so many elements make a piece."""

Rows = Tensor | slice


def row_pieces(shape: tuple[int, ...], order: Tensor | None = None, *, multiple: int = 1) -> list[Rows]:
    """Return the indices of each piece: of all rows, or of those in ``order``. A ``multiple`` of rows stays whole."""
    step = max(1, PIECE // max(1, math.prod(shape[1:])) // multiple) * multiple
    if order is not None:
        return list(order.split(step))
    return [slice(start, start + step) for start in range(0, max(1, shape[0]), step)]


def in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's values in their order, cut along its first axis."""
    tensor = torch.atleast_1d(tensor.detach())
    return (tensor[some] for some in row_pieces(tensor.shape))


def is_finite(tensor: Tensor) -> bool:
    """Tell by its extremes, since ``isfinite`` takes several times the memory of the tensor itself."""
    has_extremes = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
    return bool((torch.stack(tensor.detach().aminmax()) if has_extremes else tensor).isfinite().all())
