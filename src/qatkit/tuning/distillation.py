"""How far a quantized model's outputs are from its teacher's."""

import re
from collections.abc import Sequence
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
_EMBEDDING = re.compile("embed|pooler|feature")


def _compared(result: Any) -> list[tuple[str, Tensor]]:
    found = [(name, y) for name, y in named_tensors_in(result, None, "") if y.is_floating_point() and y.numel()]
    if any("logits" in name for name, _ in found):
        # A detector of DETR's kind may also return what its inner layers predict.
        wanted = "^(logits|pred_.*)$" if "pred_boxes" in dict(found) else "logits|box"
        return [entry for entry in found if re.search(wanted, entry[0])]
    return [entry for entry in found if not re.fullmatch(r"loss(_\d+)*", entry[0])] or found


def is_embedding(name: str) -> bool:
    """Whether an output's name says that a softmax of it would mean nothing."""
    return "logits" not in name and _EMBEDDING.search(name) is not None


def compared_outputs(result: Any, masks: list[Tensor]) -> list[tuple[str, Tensor]]:
    """Return the logits and boxes, if the result names logits, or else all but a loss. Padding is left out."""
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
    names, outputs = zip(*((name, y.float()) for name, y in compared_outputs(ours, masks)), strict=True)
    targets = [target.to(y) for y, (_, target) in zip(outputs, compared_outputs(theirs, masks), strict=True)]
    if "pred_boxes" in names and all(y.dim() > 2 and y.shape[:2] == outputs[0].shape[:2] for y in outputs):
        order = _query_order(outputs, targets)
        outputs = tuple(y[torch.arange(len(y), device=y.device)[:, None], order] for y in outputs)
    terms = [_distance(*each, predictions_first) for each in zip(outputs, targets, names, strict=True)]
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


@torch.no_grad()
def _query_order(outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Return, for each of the teacher's queries, the one of ours that is most like it.

    A detector's boxes are a set. RT-DETR sorts its queries by their scores, so the least error reorders them.
    """

    def squared_distances(output: Tensor, target: Tensor) -> Tensor:
        output, target = (y.flatten(2).clamp(-_MASKED, _MASKED) for y in (output, target))
        distances = torch.cdist(target, output, compute_mode="donot_use_mm_for_euclid_dist")
        return distances.square() / target.square().sum().clamp_min(_TINY)

    costs = torch.stack([*map(squared_distances, outputs, targets)]).sum(0)
    return torch.stack([partners(image) for image in costs])


def partners(costs: Tensor) -> Tensor:
    """Pair a matrix's rows with its columns, the cheapest pairs first. Return each row's column, or -1 if it has none.

    A pair whose cost is infinite is never made.
    """
    costs, found = costs.clone(), torch.full(costs.shape[:1], -1, device=costs.device)
    while costs.numel() and costs.min() < torch.inf:
        least, columns = costs.min(1)
        is_mutual = costs.argmin(0)[columns] == torch.arange(len(costs), device=costs.device)
        paired = is_mutual & (least < torch.inf)
        found[paired] = columns[paired]
        costs[paired] = costs[:, columns[paired]] = torch.inf
    return found


def _distance(output: Tensor, target: Tensor, name: str, predictions_first: bool) -> Tensor:
    is_logits = "logits" in name
    low, high = torch.aminmax(target)
    limit, real = _MASKED if is_logits else 1e30, None
    if not -limit < low <= high < limit:
        real = target.abs() < limit
        output, target = torch.where(real, output, 0), torch.where(real, target, 0)
    power = torch.linalg.vector_norm(target).square() / target.numel()
    squared = F.mse_loss(output, target) / power.clamp_min(_TINY)
    if not (output.dim() == 2 or (output.dim() > 2 and is_logits)) or output.shape[-1] == 1 or is_embedding(name):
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
