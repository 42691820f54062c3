"""Reading the evaluation data."""

import csv
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor


def photos(paths: Sequence[Path], transform: Callable[[Image.Image], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the images and labels of files named ``<class index>_<anything>.jpg``."""
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    return images, torch.tensor([int(path.name.partition("_")[0]) for path in paths])


def sentences(
    path: Path, tokenizer: Any, *, batch_size: int, seed: int | None = None
) -> list[tuple[dict[str, Tensor], Tensor]]:
    """Return padded batches and their labels from a ``sentence<TAB>label`` file, shuffled if there is a seed."""
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    if seed is not None:
        random.Random(seed).shuffle(rows)
    batches = []
    for start in range(0, len(rows), batch_size):
        chunk = rows[start : start + batch_size]
        texts = [row["sentence"] for row in chunk]
        inputs = tokenizer(texts, padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt")
        batches.append((dict(inputs), torch.tensor([int(row["label"]) for row in chunk])))
    return batches
