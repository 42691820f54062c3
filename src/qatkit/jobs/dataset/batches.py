"""Samples as the batches that a model takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from qatkit.jobs.loading.preprocessing import LoadedModel, padded
from qatkit.jobs.reading.media import arrays, photos, sounds
from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import explained


@dataclass
class Batches:
    """They are made afresh on each pass, so that only paths and texts stay in memory."""

    loaded: LoadedModel
    samples: list[Sample]
    size: int

    def __len__(self) -> int:
        return -(-len(self.samples) // self.size)

    def __iter__(self) -> Iterator[Any]:
        return map(self.encode, self.parts())

    def parts(self) -> Iterator[list[Sample]]:
        return (self.samples[start : start + self.size] for start in range(0, len(self.samples), self.size))

    def first(self, count: int) -> "Batches":
        return Batches(self.loaded, self.samples[: count * self.size], self.size)

    def share(self, rank: int, ranks: int) -> "Batches":
        """Return one rank's samples. All get equally many, so that they take the same steps."""
        count = len(self.samples) // ranks
        return Batches(self.loaded, self.samples[rank::ranks][:count] if count else self.samples, self.size)

    def encode(self, samples: list[Sample]) -> Any:
        loaded, contents = self.loaded, list[Any](sample.content for sample in samples)
        if loaded.task.reads == "images":
            contents = [_image(sample, loaded.image_mode) for sample in samples]
        elif loaded.task.reads == "sounds":
            contents = [sounds.load(path, loaded.sampling_rate, loaded.seconds) for path in contents]
        with explained("the model's preprocessing failed"):
            batch = (
                loaded.pad([s.tokens for s in samples]) if loaded.pad and samples[0].tokens else loaded.encode(contents)
            )
        if not samples[0].reply:
            return batch
        ids, mask = padded([sample.reply for sample in samples], 0)
        return batch | {"decoder_input_ids": ids, "decoder_attention_mask": mask}


def _image(sample: Sample, mode: str) -> Image.Image:
    content: Any = sample.content
    return content.image(mode) if isinstance(content, arrays.Row) else photos.load(content, mode, white=sample.white)
