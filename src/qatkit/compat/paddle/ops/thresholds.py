"""The rules that turn batches into a clipping threshold. They never wait for a tensor's value."""

import torch
from torch import Tensor

from qatkit.formats.groups import Groups
from qatkit.support.torch_internals import in_backward, is_exporting

INITIAL_SCALE = 0.001
_SAME_PEAK = 1e-6


def may_write(x: Tensor) -> bool:
    """Whether ``x`` counts as a new batch: it has values, and is no export's example or checkpoint's rerun."""
    if x.is_meta or is_exporting():
        return False
    return torch.compiler.is_compiling() or not in_backward()


def peak(x: Tensor, axis: int | None = None) -> Tensor:
    """Return the greatest finite magnitude as a vector, of ``x`` or of each slice along ``axis``; -inf for none."""
    low, high = Groups(None if axis is None else axis % x.dim()).min_max(x)
    return torch.maximum(-low, high).reshape(-1)


def abs_max(peaks: Tensor) -> Tensor:
    return peaks.clamp(min=0).abs()


@torch.no_grad()
def update_moving_average(peaks: Tensor, scale: Tensor, state: Tensor, accum: Tensor, rate: float) -> None:
    """Fold a batch into the average, unless it has no finite value or would overflow the sum."""
    dtype = torch.promote_types(peaks.dtype, accum.dtype)
    count, total = rate * state.to(dtype) + 1, rate * accum.to(dtype) + peaks.reshape(())
    usable = total.to(accum.dtype).isfinite()
    for stored, value in ((scale, total / count), (state, count), (accum, total)):
        stored.copy_(torch.where(usable, value, stored).reshape(stored.shape))


@torch.no_grad()
def update_window(peaks: Tensor, scale: Tensor, ring: Tensor, counter: Tensor) -> None:
    """Put a batch's peak in the ring, and search the ring when the peak that set the threshold drops out of it."""
    newest, current = peaks.reshape(()).to(ring.dtype), scale.reshape(())
    usable = newest.isfinite()
    counter.add_(usable.to(counter.dtype))
    steps = counter.reshape(1).long()
    slot = steps % len(ring)
    oldest = ring.index_select(0, slot)
    ring.index_copy_(0, slot, torch.where(usable, newest, oldest))
    greatest = torch.where(torch.arange(len(ring), device=ring.device) < steps, ring, 0).amax()
    expired = usable & ((oldest - current).abs() < _SAME_PEAK)
    value = torch.where(usable & (newest > current), newest, torch.where(expired, greatest, current))
    scale.copy_(value.reshape(scale.shape))
