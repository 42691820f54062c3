"""How far a quantized model's outputs are from its teacher's."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.errors import QuantizationError
from qatkit.graph.inputs import Inputs

_MASKED = 1e4  # Magnitudes from here on in logits are masks, not scores.


def _named(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the float tensors of a model's result, each with the last key on the way to it."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.numel():
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, str(key))
    elif hasattr(value, "_asdict"):
        yield from _named(value._asdict())
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _named(item, name)
    elif dataclasses.is_dataclass(value):
        yield from _named({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})


def _compared(result: Any) -> list[tuple[str, Tensor]]:
    """Return the logits, if the result names any, or else everything but a loss."""
    found = list(_named(result))
    return [entry for entry in found if "logits" in entry[0]] or [e for e in found if e[0] != "loss"] or found


def distillation_loss(ours: Any, theirs: Any, inputs: Inputs) -> Tensor:
    """Return the squared error relative to the teacher's power, plus the KL divergence of outputs named logits."""
    outputs, targets = _compared(ours), _compared(theirs)
    shapes = [[list(tensor.shape) for _, tensor in side] for side in (outputs, targets)]
    if not outputs or shapes[0] != shapes[1]:
        raise QuantizationError(
            f"finetune compares float outputs, and the model gives {shapes[0]} where the teacher gives {shapes[1]}; "
            "pass a loss that compares the two"
        )
    mask = inputs.kwargs.get("decoder_attention_mask", inputs.kwargs.get("attention_mask"))
    terms = []
    for (name, output), (_, target) in zip(outputs, targets, strict=True):
        if isinstance(mask, Tensor) and output.dim() > 2 and mask.shape == output.shape[:2] and not mask.all():
            output, target = output[mask.bool()], target[mask.bool()]
        output, target = output.float(), target.float()
        limit = _MASKED if "logits" in name else 1e30
        low, high = torch.aminmax(target)
        if not -limit < low <= high < limit:
            real = target.abs() < limit
            output, target = (torch.where(real, side, -limit * ("logits" in name)) for side in (output, target))
            power = torch.where(real, target, 0).square().mean()
        else:
            power = torch.linalg.vector_norm(target).square() / target.numel()
        terms.append(F.mse_loss(output, target) / power.clamp_min(1e-20))
        if "logits" in name and output.dim() > 1 and output.shape[-1] > 1:
            terms.append(_divergence(output.flatten(0, -2), target.flatten(0, -2)))
    return torch.stack(terms).sum()


def _divergence(logits: Tensor, target: Tensor) -> Tensor:
    logs = target.log_softmax(-1)
    probabilities = logs.exp()
    return F.cross_entropy(logits, probabilities) + torch.linalg.vecdot(probabilities, logs).mean()
