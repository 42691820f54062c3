"""Which zeros of a model were pruned, and so have to stay."""

import torch
from torch import Tensor

from qatkit.run.engine import Engine
from qatkit.sharding import reshard, whole

Pruned = dict[Tensor, Tensor]
"""For each parameter that has pruned values, where they are."""

_BY_CHANCE = 1e-5  # About one trained weight in a million is zero in float16.


@torch.no_grad()
def find_pruned(engine: Engine) -> Pruned:
    """Take every exact zero for pruned, except in a parameter that is as it was initialized: zeros or an identity."""
    reshard(engine.root)
    grids, pruned = set(engine.parameters()), Pruned()
    for parameter in engine.root.parameters():
        if parameter in grids or not parameter.is_floating_point() or parameter.is_meta:
            continue
        values = whole(parameter.detach())
        count, size = int(values.count_nonzero()), values.numel()
        if not count or size - count <= _BY_CHANCE * size:
            continue
        if values.dim() < 2 or (values == 1).count_nonzero() < count:
            pruned[parameter] = values == 0
    for module in engine.root.modules():
        own = dict(module.named_parameters(recurse=False))
        weight, bias = own.get("weight"), own.get("bias")
        if weight is not None and weight in pruned and bias is not None and bias.shape == weight.shape[:1]:
            # A bias of all zeros may learn, but not where that would bring a pruned channel back.
            dead = pruned[weight].reshape(len(weight), -1).all(1) & (whole(bias.detach()) == 0)
            if dead.any():
                pruned.setdefault(bias, dead)
    return pruned


def off_zero(levels: Tensor, step: Tensor, like: Tensor) -> Tensor:
    """Return rounded weights in the type of ``like``, with those on the level zero a hair beside it.

    Their codes are the same, and no later call takes them for pruned.
    """
    limits = torch.finfo(like.dtype)
    hair = (step.abs() * 2.0**-40).clamp_min(limits.tiny * limits.eps)
    return torch.where(levels == 0, hair.copysign(like), levels).to(like.dtype)
