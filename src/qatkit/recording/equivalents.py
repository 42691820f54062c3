"""Replacements for some layers and ops that compute the same result out of ops that qatkit can quantize."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.recording.calls import ATTENTION, ATTENTION_MASK, Call

NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def is_frozen_norm(module: nn.Module) -> bool:
    """Whether it is one of the many ``FrozenBatchNorm`` classes, which compute with a product and a sum."""
    name = type(module).__name__
    return "Frozen" in name and "BatchNorm" in name and all(hasattr(module, tensor) for tensor in NORM_TENSORS)


def frozen_norm(module: Any, x: Tensor) -> Tensor:
    statistics = (getattr(module, name) for name in NORM_TENSORS)
    y = F.batch_norm(x, *statistics, training=False, eps=getattr(module, "eps", 1e-5))  # type: ignore[misc]
    return module.act(module.drop(y)) if hasattr(module, "act") and hasattr(module, "drop") else y


def computes_frozen_norm(module: Any) -> bool:
    """Whether ``frozen_norm`` gives what a module in eval does. A class may do more than its name says."""
    for axes in range(4) if is_frozen_norm(module) else ():
        x = torch.randn(2, len(module.weight), *[3] * (2, 1, 3, 0)[axes]).to(module.weight)
        try:
            theirs, ours = type(module).forward(module, x.clone()), frozen_norm(module, x)
        except Exception:  # It takes inputs of another rank.
            continue
        if theirs.shape == ours.shape:
            return bool((theirs - ours).abs().max() <= 16 * torch.finfo(x.dtype).eps * theirs.abs().max())
    return False


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """``F.embedding_bag`` as an embedding and a reduction."""
    padding_idx = None if padding_idx is None else padding_idx % len(weight)
    rows = F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    counted = (input >= 0 if padding_idx is None else input != padding_idx).unsqueeze(-1)
    rows = rows if padding_idx is None else rows.masked_fill(~counted, -math.inf if mode == "max" else 0.0)
    if offsets is None or input.dim() == 2:
        bags, counts = rows.amax(1) if mode == "max" else rows.sum(1), counted.sum(1)
    else:
        # Each row's bag is the number of bags that have started by its place, less one.
        starts = offsets.new_zeros(input.shape[0] + 1).scatter_add(0, offsets.long(), torch.ones_like(offsets))
        bag, size = (starts.cumsum(0)[:-1] - 1).unsqueeze(-1), offsets.shape[0]
        counts = bag.new_zeros(size, 1).scatter_add(0, bag, counted.long())
        empty = rows.new_full((size, rows.shape[1]), -math.inf if mode == "max" else 0.0)
        bags = empty.scatter_reduce(0, bag.expand_as(rows), rows, "amax" if mode == "max" else "sum")
        bags, counts = (bags[:-1], counts[:-1]) if include_last_offset else (bags, counts)
    return bags / counts.clamp_min(1) if mode == "mean" else bags.masked_fill(counts == 0, 0.0)


def _silu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.mul_(input.sigmoid()) if inplace else input * input.sigmoid()


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return F.relu6(input.add_(3), inplace=True).mul_(1 / 6) if inplace else F.relu6(input + 3) * (1 / 6)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights = (scaled @ key.transpose(-2, -1)).softmax(-1)
    return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value


DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {"silu": _silu, "hardsigmoid": _hardsigmoid, ATTENTION: _attention}
"""By kind, the ops that some runtimes compute as several simpler ones. ``Target.decomposed`` selects among them."""


def can_decompose(call: Call) -> bool:
    """Whether the call is in ``DECOMPOSITIONS``. Masked attention stays whole, since no grid holds a mask's values."""
    if call.kind != ATTENTION:
        return call.kind in DECOMPOSITIONS
    return call.get(ATTENTION_MASK) is None and not call.option(5, "is_causal") and not call.option(7, "enable_gqa")
