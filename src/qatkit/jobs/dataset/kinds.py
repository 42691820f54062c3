"""What a model is whose class does not say: a classifier, an embedder, a detector, or none of these."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.jobs.loading.camera import CameraInput
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.reading.media.arrays import NO_CLASS
from qatkit.jobs.tasks import TASKS, boxes, measures
from qatkit.support.errors import QuantizationError, warn
from qatkit.tuning.distillation import is_embedding

_IMAGENET, _CLOSE = 1000, 1e-3
_MEASURES = {"classifier": measures.CLASSES, "embedder": measures.EMBEDDINGS, "model": measures.VALUES}
_IF_CLASSES = "If it gives scores of classes, list those in model.classes"
_DECISIONS = {
    "classifier": "a classifier. If it gives embeddings, have forward return {'embedding': ...}",
    "embedder": f"an embedder, and scored by cosine. {_IF_CLASSES}",
    "model": f"neither a classifier nor an embedder, and scored by SNR. {_IF_CLASSES}",
}


@contextlib.contextmanager
def last_layer(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the result of the linear layer or convolution which runs last."""
    last: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, result: Any) -> None:
        last[:] = [result.clone()] if isinstance(result, Tensor) else []

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                stack.enter_context(module.register_forward_hook(keep))
        yield last


def infer_task(loaded: LoadedModel, result: Any, first: Tensor, last: list[Tensor], labels: Counter[str]) -> None:
    """Give a model its task, by its ``result`` for a batch and by the data's labels. Warn if that takes a guess.

    Args:
        first: its first output, which has two axes if it is a vector for each sample.
        last: as from ``last_layer``.
    """
    if detector := _detector(result, loaded.output_names):
        loaded.task = TASKS["detector"]._replace(reads=loaded.task.reads, **detector)
        return
    has_head = bool(last) and last[0].numel() == first.numel()
    if (role := _evident(loaded, loaded.output_names[0], first, labels)) is None:
        role, reason = _likely(first, has_head)
        warn(f"the model does not name its outputs' classes, and {reason}, so it is taken as {_DECISIONS[role]}")
    if role == "classifier" and first.shape[1] == 1:
        is_logit = (has_head and last[0].flatten().equal(first.flatten())) or first.min() < 0 or first.max() > 1
        loaded.boundary = 0.0 if is_logit else 0.5
    if role == "embedder" and isinstance(result, Tensor):  # Tuning goes by this name.
        loaded.model.register_forward_hook(lambda module, inputs, vectors: {"embedding": vectors})
        loaded.output_names = ["embedding"]
    loaded.task = loaded.task._replace(name=loaded.task.name.replace("classifier", role), measure=_MEASURES[role])


def _detector(result: Any, names: list[str]) -> dict[str, Any] | None:
    """Return the outputs to score, and their measure, if they are a detector's."""
    if "boxes" in names and isinstance(result, list):
        raise QuantizationError(
            "the model returns a list of each image's boxes, as torchvision's detectors do, and a file can't pick "
            "boxes by their values; use qatkit.prepare, and qatkit.export with outputs= to end the file before that"
        )
    if "pred_boxes" in names and (logits := {"logits", "pred_logits"}.intersection(names)):
        return {"outputs": (min(logits), "pred_boxes")}
    if {"boxes", "scores"} <= {*names}:
        return {"outputs": ("boxes", "scores", *{"labels"}.intersection(names)), "measure": boxes.DECODED}
    return None


def _evident(loaded: LoadedModel, name: str, first: Tensor, labels: Counter[str]) -> str | None:
    """Return what the model's own names, the labels or a softmax show it to be."""
    model = loaded.model.model if isinstance(loaded.model, CameraInput) else loaded.model
    width, stated = first.shape[1], getattr(model, "num_classes", None)
    classes = max(width, 2)  # One output is the score of the second of two classes.
    if is_embedding(name) or (stated == 0 and first.dim() == 2):
        return "embedder"
    if len(loaded.classes) == classes:
        return "classifier"
    if NO_CLASS in labels:
        return "model"
    if first.dim() == 2 and len({label.casefold() for label in labels}) == classes:
        return "classifier"
    if width == 1 or first.dim() == 3:
        return None
    # timm counts the outputs of CLIP's projection as classes too. torchvision's segmenters call their scores "out".
    is_named = "logits" in name or (stated == width and not _is_round(width)) or (name == "out" and first.dim() == 4)
    are_shares = (first.min() >= 0 and _are_ones(first.sum(1))) or _are_ones(first.exp().sum(1))
    return "classifier" if is_named or are_shares or width == _IMAGENET else None


def _likely(first: Tensor, has_head: bool) -> tuple[str, str]:
    """Return what the output's shape and the last layer suggest, and why."""
    width = first.shape[1]
    if first.dim() > 2 or width == 1:
        return "model", f"its output for a sample has the shape {list(first.shape[1:])}"
    if _are_ones(first.norm(dim=1)):
        return "embedder", "its vectors have a length of 1"
    if not has_head:
        return "embedder", f"its {width:,} outputs come from no linear layer"
    return "embedder" if _is_round(width) else "classifier", f"its last layer has {width:,} outputs"


def _is_round(width: int) -> bool:
    """Whether a width looks chosen for the hardware, as an embedding's is, and not counted, as classes are."""
    return width == 16 or width % 32 == 0


def _are_ones(values: Tensor) -> bool:
    return torch.allclose(values, torch.ones_like(values), atol=_CLOSE)
