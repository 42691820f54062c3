"""Finding the positions of a batch that are padding, whose values nothing has trained and which set no range."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def real_positions(arguments: list[tuple[Any, Any]]) -> list[Tensor]:
    """Return, for each mask among a model's arguments, a boolean ``[batch, length]`` that is False on padding."""
    found: dict[tuple[int, ...], Tensor] = {}
    nested = [item for _, value in arguments if isinstance(value, Mapping) for item in value.items()]
    for name, mask in (*arguments, *nested):
        if not (isinstance(name, str) and isinstance(mask, Tensor) and mask.dim() == 2):
            continue
        if name.endswith("key_padding_mask"):
            real = mask == 0
        elif name.endswith("attention_mask"):  # Ones and zeros, or else zeros and what a softmax takes for -inf.
            real = torch.where((mask > 0).any(), mask > 0, mask == 0)
        else:
            continue
        # An encoder's and a decoder's tensors of one length can't be told apart.
        found[tuple(mask.shape)] = real | found.get(tuple(mask.shape), real)
    return [real for real in found.values() if torch.compiler.is_compiling() or not (real.is_cpu and real.all())]


def real_rows(masks: list[Tensor], x: Tensor) -> Tensor | None:
    """Return which rows along the last axis of ``x`` are no padding, if it has one for each position of a mask."""
    for real in masks:
        for form in (real, real.T, real.flatten()):
            if x.shape[:-1] == form.shape:
                return form.to(x.device)
    return None
