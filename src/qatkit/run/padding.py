"""Finding the positions of a batch that are padding, so that statistics, losses and comparisons can leave them out.

A mask here is a boolean ``[batch, length]`` that is False on padding. A batch has a list of them, since an encoder and
a decoder each have their own. The list is empty if the batch is known to have no padding.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.frames import named_arguments, positional_names
from qatkit.recording.inputs import Inputs


def real_positions(arguments: Iterable[tuple[Any, Any]]) -> list[Tensor]:
    """Return the masks among a model's arguments, which are given as pairs of a name and a value."""
    found: dict[tuple[int, ...], Tensor] = {}
    arguments = list(arguments)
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


def input_masks(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return the masks of one call of ``model``, for the tensors inside it."""
    return real_positions(named_arguments(positional_names(model.forward), *inputs))


def output_masks(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return the masks for the outputs of one call. Where two have the same shape, the decoder's counts."""
    arguments = named_arguments(positional_names(model.forward), *inputs)
    return real_positions(item for item in arguments if item[0] == "decoder_attention_mask") + real_positions(arguments)


def real_rows(masks: list[Tensor], x: Tensor) -> Tensor | None:
    """Return which rows of ``x`` (vectors along its last axis) are not padding, or None if no mask fits it."""
    for real in masks:
        for form in (real, real.T, real.flatten()):
            if x.shape[:-1] == form.shape:
                return form.to(x.device)
    return None


def token_mask(masks: list[Tensor], x: Tensor) -> Tensor:
    """Return a flat boolean with an entry for each row of ``x``, which is True unless that row is padding."""
    real = real_rows(masks, x)
    return x.new_ones(x.shape[:-1].numel(), dtype=torch.bool) if real is None else real.flatten()


def without_padding(masks: list[Tensor], output: Tensor) -> Tensor:
    """Return the rows of an output that are not padding. One that has no row for each position is returned whole."""
    if output.dim() < 3:  # It has a row for each sample, such as a classifier's logits.
        return output
    real = real_rows(masks, output.flatten(2))
    return output if real is None else output[real]
