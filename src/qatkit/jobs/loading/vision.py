"""Image models beyond classifiers: an embedder's one vector, and a detector's one size of photo."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image
from torch import Tensor, nn

from qatkit.jobs.tasks import Task

DETECTOR_SIDE = 512
"""DETR and its kin are trained on shorter sides from 480 up. Their usual 800 × 1333 costs four times as much."""
_WIDE_AND_TALL = ((96, 64), (64, 96))


class ImageEncoder(nn.Module):
    """Gives one vector for each image, from a model of transformers. Rules name its modules with ``model.`` first."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # ViT's pooler is a dense layer that most checkpoints lack or have never trained.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        if hasattr(model, "get_image_features"):
            for name in [name for name, _ in model.named_children() if name.startswith("text")]:
                delattr(model, name)
        self.model, self.config = model, model.config
        self.has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())

    def forward(self, pixel_values: Tensor, **more: Tensor) -> dict[str, Tensor]:
        tower = getattr(self.model, "get_image_features", self.model)
        return {"image_embedding": self._pooled(tower(pixel_values, **more))}

    def _pooled(self, result: Any) -> Tensor:
        for name in ("image_embeds", "pooler_output"):
            if result.get(name) is not None:
                return result[name].flatten(1)
        if (states := result["last_hidden_state"]).dim() == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


def with_own_outputs(model: nn.Module, task: Task) -> nn.Module:
    """Return a model of transformers without the hidden states that an embedder or a detector gives besides."""
    if task.name == "detector":  # Unlike a wrapper, a hook leaves the modules their paths.
        model.register_forward_hook(lambda module, inputs, result: {name: result[name] for name in task.outputs})
    return ImageEncoder(model) if task.name == "image embedder" else model


def at_one_size(processor: Any, side: int | None) -> Callable[..., Mapping[str, Tensor]]:
    """Return a detector's processor as one that gives every photo the same shape, and so needs no mask.

    Unless it does that already, it stretches them to a square. Boxes are shares of the sides, so they stay right.
    """
    batches = [processor(images=[Image.new("RGB", size)], return_tensors="pt") for size in _WIDE_AND_TALL]
    is_padded = any("pixel_mask" in batch and not batch["pixel_mask"].all() for batch in batches)
    if side is not None or is_padded or len({batch["pixel_values"].shape for batch in batches}) > 1:
        size = dict.fromkeys(("height", "width"), side or DETECTOR_SIDE)
        processor = functools.partial(processor, do_resize=True, size=size, do_pad=False)
    return lambda **given: {"pixel_values": processor(**given)["pixel_values"]}
