"""Other inputs than the example, made from it in such a way that ids, masks and offsets stay valid."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def variants(inputs: Tensors, shapes: Sequence[Sequence[int]] | None = None) -> Iterator[Tensors]:
    """Yield two sets of inputs in these shapes. The second is for a model that rejects new ids, or a row of padding."""
    generator, wanted = torch.Generator().manual_seed(0), shapes or [x.shape for x in inputs.values()]
    for cautious in (False, True):
        found: Tensors = {}
        for (name, x), shape in zip(inputs.items(), wanted, strict=True):
            resized = _resized(x, shape, from_end=cautious)
            keeps = _is_structure(name, x, first=not found) or (cautious and not x.is_floating_point())
            found[name] = resized if keeps else _varied(resized, x.min().item(), x.max().item(), generator)
        yield found


def _resized(x: Tensor, shape: Sequence[int], *, from_end: bool) -> Tensor:
    """Repeat or drop evenly spaced slices, so that what was sorted or padded at one end still is."""
    if not x.numel():
        return x.new_zeros(tuple(shape))
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if new != old:
            picks = torch.arange(new) * old // new
            x = x.index_select(axis, old - 1 - picks.flip(0) if from_end else picks)
    return x


def _is_structure(name: str, x: Tensor, *, first: bool) -> bool:
    """Whether ``x`` looks like a mask, a list of positions or a switch, rather than like data."""
    if not x.numel() or x.dtype == torch.bool or x.is_complex() or "mask" in name or not x.isfinite().all():
        return True
    is_sorted = not x.is_floating_point() and x.dim() > 0 and bool((x[..., 1:] >= x[..., :-1]).all())
    return not first and (is_sorted or bool(((x == x.min()) | (x == x.max())).all()))


def _varied(x: Tensor, low: float, high: float, generator: torch.Generator) -> Tensor:
    """Mix ``x`` with random values from ``low`` to ``high``."""
    share = torch.rand(x.shape, generator=generator, dtype=torch.float32)
    if x.is_floating_point():
        return torch.lerp(x, low + share * (high - low or 1), 0.25)
    end = min(int(high) + 1, torch.iinfo(torch.int64).max)
    others = torch.randint(int(low if low < high else min(low, 0)), end, x.shape, generator=generator)
    return torch.where(share < 0.5, x, others.to(x.dtype))
