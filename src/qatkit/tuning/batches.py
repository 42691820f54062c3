"""Feeding a user's batches to a prepared model: once, or as an endless stream to train on."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from qatkit.errors import QuantizationError
from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs, check_batches, from_batch
from qatkit.run.engine import Engine
from qatkit.run.runner import Handler
from qatkit.snapshots import device_of
from qatkit.torch_internals import tree_map_only

_HEAD, _HELD_EVERY = 72, 9
_KEPT_BYTES = 1 << 30


def inputs_of(engine: Engine, batches: Iterable[Any]) -> Iterator[Inputs]:
    """Yield each batch as the model's arguments, on the model's device."""
    names, device = positional_names(engine.root.forward), device_of(engine.root)
    for batch in batches:
        yield from_batch(batch, engine.plan.example, names).map(lambda tensor: tensor.to(device))


def rows_of(inputs: Inputs) -> int:
    """Return the size of a batch."""
    return next((len(tensor) for tensor in inputs.tensors() if tensor.dim()), 1)


def first_batches(engine: Engine, batches: Iterable[Any], limit: int, caller: str) -> list[Inputs]:
    """Return copies, since a loader may fill the same memory with its next batch."""
    data = [inputs.copied() for inputs in itertools.islice(inputs_of(engine, check_batches(batches)), limit)]
    if not data:
        raise QuantizationError(f"{caller} needs batches, but there were none (a generator can be read only once)")
    return data


def run_batch(model: Any, inputs: Inputs, index: int, who: str = "model") -> Any:
    return inputs.run(model, f"the {who} rejected batch {index}", "give each batch the form of the example")


def run_batches(engine: Engine, handler: Handler, batches: Iterable[Inputs]) -> int:
    """Show all ``batches`` to a handler, and return how many there were."""
    count = 0
    with engine.running(handler):
        for count, inputs in enumerate(batches, 1):
            run_batch(engine.root, inputs, count - 1)
    return count


class Batch(NamedTuple):
    """The model's arguments, and the batch as it came, with its labels."""

    inputs: Inputs
    whole: Any


class Feed:
    """Holds back every ninth of the first 72 batches. A single batch has to serve for both training and judging.

    Attributes:
        sample: the other batches among those first ones.
        length: how many those are, if there are no more batches, or else None.
    """

    def __init__(self, engine: Engine, batches: Iterable[Any], *, holds_back: bool) -> None:
        self._engine, self._source = engine, check_batches(batches)
        self._rest = iter(self._source)
        self._once, self._bytes = self._rest is self._source, 0
        head: list[Batch] = []
        for batch in self._read(itertools.islice(self._rest, _HEAD)):
            head.append(batch)
            if not self._fits(batch) and len(head) > 1:
                break
        if not head:
            raise QuantizationError("finetune needs batches, but there were none (a generator can be read only once)")
        self._held_places = range(0, len(head) if holds_back and len(head) > 1 else 0, _HELD_EVERY)
        self.sample = [batch for place, batch in enumerate(head) if place not in self._held_places]
        self.length = len(self.sample) if self._is_spent() else None
        self.held = [head[place] for place in self._held_places] or head[:1]

    def _is_spent(self) -> bool:
        following = list(itertools.islice(self._rest, 1))
        self._rest = itertools.chain(following, self._rest)
        return not following

    def _read(self, batches: Iterable[Any]) -> Iterator[Batch]:
        device = device_of(self._engine.root)
        for batch in batches:
            whole = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
            yield Batch(next(inputs_of(self._engine, [whole])), whole)

    def _fits(self, batch: Batch) -> bool:
        self._bytes += sum(tensor.nbytes for tensor in batch.inputs.tensors())
        return self._bytes <= _KEPT_BYTES

    def __iter__(self) -> Iterator[Batch]:
        """Go through the batches again and again. Of those that can be read only once, the first GB comes again."""
        kept = list(self.sample)
        yield from self.sample
        for batch in self._read(self._rest):
            if self._once and self._fits(batch):
                kept.append(batch)
            yield batch
        while not self._once:
            self._once = True  # Stays so if this pass is empty, as it is for an iterable that hides a generator.
            for batch in self._read(b for place, b in enumerate(self._source) if place not in self._held_places):
                self._once = False
                yield batch
        yield from itertools.cycle(kept)
