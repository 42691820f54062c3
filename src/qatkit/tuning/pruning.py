"""Which zeros of a model were pruned, and so have to stay."""

from typing import Any

import torch
from torch import Tensor

from qatkit.models.reference import float_weights, own_tensors, plain_name
from qatkit.run.engine import Engine
from qatkit.snapshots import is_mapped
from qatkit.support import scratch
from qatkit.support.sharding import whole

Pruned = dict[Tensor, Tensor]
"""For each parameter that has pruned values, where they are."""

_BY_CHANCE = 1e-5  # About one trained weight in a million is zero in float16.
_SAMPLED = 1 << 18
_AS_COMMON = 0.75  # After rounding, neighbours are equal in size 1 to 1.7 times as often as a weight is zero.
_MOSTLY = 0.6  # With three levels, they differ only from one block to the next.
_UNLIKELY = 0.01
_HAIR = 2.0**-18


@torch.no_grad()
def find_pruned(engine: Engine, *, new_channels_learn: bool = False) -> Pruned:
    """Take the float model's exact zeros for pruned, but not those of an initialization or of an earlier rounding.

    With ``new_channels_learn``, neither those of inputs or outputs that were added to the model.
    """
    floats, pruned, widened = float_weights(engine), Pruned(), set[str]()
    parameters = {name: p for name, p in own_tensors(engine).items() if isinstance(p, torch.nn.Parameter)}
    axes = {plain_name(name): site.axis for site in engine.plan.sites() for name in site.weights if name}
    weights = [plain_name(name) for name, quantizer in engine.quantizers.items() if quantizer.role == "weight"]
    for name, parameter in parameters.items():
        values = (floats or {}).get(name, whole(parameter.detach()))
        count, size = int(values.count_nonzero()), values.numel()
        if name in widened or not count or size - count <= _BY_CHANCE * size:
            continue
        if values.dim() > 1 and all(((row == 0) | (row == 1)).all() for row in values):  # An identity.
            continue
        zeros = torch.eq(values, 0, out=scratch.zeros(values.shape, torch.bool)) if is_mapped(values) else values == 0
        if values.dim() > 1:
            axis = axes.get(name, 0)
            weight, marks = (t.movedim(axis, 0).unsqueeze(-1) for t in (values, zeros))
            if floats is not None:
                _unmark_rounded(weight.flatten(2), marks)
            if new_channels_learn and _are_new_channels(weight, marks, is_last=[name] == weights[-1:]):
                widened.add(name.removesuffix("weight") + "bias")
                continue
        if zeros.any():
            pruned[parameter] = zeros.to(parameter.device)
    for name, bias in parameters.items():
        owner = parameters.get(name.removesuffix("bias") + "weight")
        if name.endswith("bias") and owner is not None and owner in pruned and bias.shape == owner.shape[:1]:
            # A bias of all zeros may learn, but not where that would bring a pruned channel back.
            dead = pruned[owner].reshape(len(owner), -1).all(1) & (whole(bias.detach()) == 0)
            if dead.any():
                pruned.setdefault(bias, dead)
    return pruned | {layer.weight_orig: layer.weight_mask == 0 for layer in masked_layers(engine.root)}


def masked_layers(model: torch.nn.Module) -> list[Any]:
    """Return the layers whose weight ``torch.nn.utils.prune`` computes anew for each forward."""
    return [module for module in model.modules() if hasattr(module, "weight_orig") and hasattr(module, "weight_mask")]


def _unmark_rounded(weight: Tensor, marks: Tensor) -> None:
    """If ``[outputs, inputs, taps]`` was rounded, leave only whole channels marked, where chance can't explain them."""
    zeros = marks.flatten(2)
    outputs, inputs = zeros.flatten(1).all(1), zeros.all(2).all(0)
    if _was_rounded(weight[(~outputs).nonzero()[: max(64, _SAMPLED // weight[0].numel()), 0]][:, ~inputs]):
        share = float(zeros.count_nonzero()) / zeros.numel()
        by_chance = [len(dead) * share ** (zeros.numel() / len(dead)) for dead in (outputs, inputs)]
        outputs, inputs = outputs & (by_chance[0] < _UNLIKELY), inputs & (by_chance[1] < _UNLIKELY)
        marks.copy_((outputs[:, None] | inputs).view(*marks.shape[:2], *[1] * (marks.dim() - 2)))


def _was_rounded(weight: Tensor) -> bool:
    """Whether zero is one level among others, and no more common than rounding makes it."""
    sizes = weight.float().abs().cpu()
    zeros = sizes == 0
    hairs = (sizes < _HAIR * sizes.amax((1, 2), keepdim=True)) & ~zeros  # Our own rounding leaves these, not zeros.
    if not zeros.any() or hairs.any():
        return False
    for run in (run for run in (4, 8) if sizes.shape[1] % run == 0):  # As in 2:4.
        counts = zeros.unflatten(1, (-1, run)).sum(2)
        if counts.min() > 0 and (counts == counts.min()).float().mean() > 0.5:
            return False
    least = min(_AS_COMMON * float(zeros.float().mean()), _MOSTLY)
    return _repeats(sizes.flatten(1)) > least or _repeats(sizes.flatten(1).T) > least


def _repeats(rows: Tensor) -> float:
    """Return the share of the values other than zero that equal the one before them in their row."""
    values, row = rows[rows > 0], (rows > 0).nonzero()[:, 0]
    return float((values[1:] == values[:-1])[row[1:] == row[:-1]].float().mean())


def _are_new_channels(weight: Tensor, zeros: Tensor, *, is_last: bool) -> bool:
    """Whether the zeros are one run of whole inputs, or of the model's outputs, that no mask has made.

    A mask multiplies, and so leaves -0.0 for each negative weight.
    """
    for channels in (zeros.movedim(1, 0), zeros)[: 1 + is_last]:
        places = channels.flatten(1).all(1).nonzero()
        if 0 < len(places) * channels[0].numel() == zeros.sum() and places[-1] - places[0] < len(places):
            return not weight[zeros].signbit().any()
    return False


def off_zero(levels: Tensor, step: Tensor, like: Tensor) -> Tensor:
    """Return rounded weights in the type of ``like``, with those on the level zero a hair beside it.

    Their codes are the same, and they stay apart from pruned ones.
    """
    limits = torch.finfo(like.dtype)
    hair = (step.abs() * 2.0**-40).clamp_min(limits.tiny * limits.eps)
    return torch.where(levels == 0, hair.copysign(like), levels).to(like.dtype)
