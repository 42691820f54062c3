"""Scoring a detector without labels, by the float model's confident boxes that it keeps."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.tasks.measures import Measure, ScoredBatch, Scores
from qatkit.tuning.distillation import partners

REPORTED, CONFIDENT, OVERLAP = 0.5, 0.7, 0.5
"""A detector reports the boxes that score above the first. With one bar for both, a box at 0.501 would count as lost
at 0.499. The last is the least intersection over union of two boxes that are the same."""


class Boxes(NamedTuple):
    """Those of one image. A box is its left, top, right and bottom."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def above(self, score: float) -> "Boxes":
        return Boxes(*(part[self.scores > score] for part in self))


def _from_queries(batch: ScoredBatch, logits: Tensor, centred: Tensor) -> Iterable[Boxes]:
    """These are DETR's outputs. Its processor knows whether their logits go through a softmax or a sigmoid."""
    if decode := getattr(batch.loaded.preprocessor, "post_process_object_detection", None):
        found = decode(SimpleNamespace(logits=logits, pred_boxes=centred), threshold=REPORTED)
        return (Boxes(*(image[part] for part in Boxes._fields)) for image in found)
    has_background = (logits.argmax(-1) == logits.shape[-1] - 1).float().mean() > 0.5
    centres, sizes = centred.chunk(2, -1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
    return _decoded(batch, corners, logits.softmax(-1)[..., :-1] if has_background else logits.sigmoid())


def _decoded(batch: ScoredBatch, boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Iterable[Boxes]:
    """A box has one score, or one for each class."""
    best, classes = scores.reshape(*boxes.shape[:2], -1).max(-1)
    images = zip(boxes, best, classes if labels is None else labels.reshape(best.shape).round(), strict=True)
    return (Boxes(*image).above(REPORTED) for image in images)


def _found_in(wanted: Boxes, given: Boxes) -> int:
    """Count the wanted boxes that are among the given ones, each of which stands for one at most."""
    a, b = wanted.boxes[:, None], given.boxes[None]
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp_min(0).prod(-1)
    overlap = shared / (sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)) - shared)
    is_same = (wanted.labels[:, None] == given.labels) & ((overlap >= OVERLAP) | (a == b).all(-1))
    return int((partners(torch.where(is_same, -overlap.nan_to_num(1), torch.inf)) >= 0).sum())


def _kept(found: list[Boxes], floats: list[Boxes], samples: list[Sample], loaded: Any) -> Scores:
    ours, theirs = ([image.above(CONFIDENT) for image in side] for side in (found, floats))
    count, wanted = (sum(len(image.scores) for image in side) for side in (ours, theirs))
    kept, known = sum(map(_found_in, theirs, found)), sum(map(_found_in, ours, floats))
    return {"boxes": count, "kept_boxes": kept / wanted if wanted else None, "new_boxes": count - known}


QUERIES, DECODED = Measure(_from_queries, _kept), Measure(_decoded, _kept)
