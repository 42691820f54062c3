"""How far a quantized model's outputs are from its teacher's."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy.freeze.signature import named_tensors_in
from qatkit.run.padding import without_padding
from qatkit.support.errors import QuantizationError

_MASKED = 1e4  # Magnitudes from here on in logits are masks, not scores.
_TINY = 1e-20
_SURE = 0.5, 0.995  # A classifier's mean top probability. Embeddings stay below this, and large regressions above.
_BESIDE_PREDICTIONS = 0.03


def _compared(result: Any) -> list[tuple[str, Tensor]]:
    found = [(name, y) for name, y in named_tensors_in(result, None, "") if y.is_floating_point() and y.numel()]
    logits = [entry for entry in found if "logits" in entry[0]]
    return logits or [entry for entry in found if not re.fullmatch(r"loss(_\d+)*", entry[0])] or found


def compared_outputs(result: Any, masks: list[Tensor]) -> list[tuple[str, Tensor]]:
    """Return the logits, if the result names any, or else everything but a loss. Padded positions are left out."""
    return [(name, without_padding(masks, y)) for name, y in _compared(result)]


def distillation_loss(ours: Any, theirs: Any, masks: list[Tensor], *, predictions_first: bool = False) -> Tensor:
    """Return the squared error relative to the teacher's power, plus the KL divergence of outputs named logits.

    ``predictions_first`` is for a model that can't match all outputs: of a classifier's, mostly the divergence counts.
    """
    shapes = [[list(tensor.shape) for _, tensor in _compared(side)] for side in (ours, theirs)]
    if not shapes[0] or shapes[0] != shapes[1]:
        raise QuantizationError(
            f"finetune compares float outputs, and the model gives {shapes[0]} where the teacher gives {shapes[1]}; "
            "pass a loss that compares the two"
        )
    pairs = zip(compared_outputs(ours, masks), compared_outputs(theirs, masks), strict=True)
    terms = [
        _distance(y.float(), target.to(y.device, torch.float32), "logits" in name, predictions_first)
        for (name, y), (_, target) in pairs
    ]
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


def _distance(output: Tensor, target: Tensor, is_logits: bool, predictions_first: bool) -> Tensor:
    low, high = torch.aminmax(target)
    limit, real = _MASKED if is_logits else 1e30, None
    if not -limit < low <= high < limit:
        real = target.abs() < limit
        output, target = torch.where(real, output, 0), torch.where(real, target, 0)
    power = torch.linalg.vector_norm(target).square() / target.numel()
    squared = F.mse_loss(output, target) / power.clamp_min(_TINY)
    if not (output.dim() == 2 or (output.dim() > 2 and is_logits)) or output.shape[-1] == 1:
        return squared
    if real is not None:
        output, target = torch.where(real, output, -_MASKED), torch.where(real, target, -_MASKED)
    logs = target.flatten(0, -2).log_softmax(-1)
    divergence = F.kl_div(output.flatten(0, -2).log_softmax(-1), logs, reduction="batchmean", log_target=True)
    if predictions_first and is_classifier(logs.exp()):
        return _BESIDE_PREDICTIONS * squared + divergence
    if is_logits:
        return squared + divergence
    # Rows that may be logits, embeddings or regressions. The geometric mean weighs both measures alike at any scale.
    return (squared + _TINY).sqrt() * (squared + divergence.clamp_min(0) + _TINY).sqrt()


def is_classifier(probabilities: Tensor) -> bool:
    """Whether the softmax of an output is about as sure of itself as a classifier's."""
    return bool(_SURE[0] < probabilities.amax(-1).mean() < _SURE[1])
