"""Reading the evaluation data."""

import csv
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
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
    """Return padded batches and their labels from a ``sentence<TAB>label`` file, by length and shuffled if seeded."""
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    if seed is not None:
        rows.sort(key=lambda row: len(row["sentence"]))
    batches = []
    for start in range(0, len(rows), batch_size):
        chunk = rows[start : start + batch_size]
        texts = [row["sentence"] for row in chunk]
        inputs = tokenizer(texts, padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt")
        batches.append((dict(inputs), torch.tensor([int(row["label"]) for row in chunk])))
    if seed is not None:
        random.Random(seed).shuffle(batches)
    return batches


class Augmented:
    """An endless stream of batches of photos, through a random transform."""

    def __init__(self, paths: Sequence[Path], transform: Callable[[Image.Image], Tensor], batch_size: int) -> None:
        self.paths, self.transform, self.batch_size = paths, transform, batch_size

    def __iter__(self) -> Iterator[Tensor]:
        chance = random.Random(0)
        order = (path for _ in itertools.count() for path in chance.sample(self.paths, len(self.paths)))
        while True:
            images = photos(list(itertools.islice(order, self.batch_size)), self.transform)[0]
            yield images.contiguous(memory_format=torch.channels_last)


def token_rows(path: Path, tokenizer: Any, length: int) -> Tensor:
    """Return a text as rows of ``length`` tokens."""
    ids = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    return ids[: len(ids) // length * length].view(-1, length)
