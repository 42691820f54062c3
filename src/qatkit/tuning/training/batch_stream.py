"""An endless stream of batches to train on, without the rows that are held back to measure the loss on."""

import itertools
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from qatkit.recording.inputs import Inputs, check_batches
from qatkit.run.engine import Engine
from qatkit.snapshots import device_of
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import tree_leaves, tree_map_only
from qatkit.tuning.batches import batch_size, count_to_reach, inputs_of
from qatkit.tuning.walker import token_ids

FIRST_BATCHES = 72
HELD_EVERY, _MOST_HELD = 9, 0.25
FEW_HELD = 512
"""So many tokens are enough to tell whether rounding with GPTQ beats plain rounding."""
_KEPT_BYTES = 1 << 30
_LOADER_SETTINGS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


class Batch(NamedTuple):
    """The model's arguments, and the batch as it came, with its labels."""

    inputs: Inputs
    whole: Any


class BatchStream:
    """Holds back the rows of every ninth of the first batches. A single batch has to serve for both.

    The rows of a ``DataLoader`` are known by their indices, and all others by their values. Where one that is held back
    turns up again, another row of that batch takes its place.

    Attributes:
        sample: the other batches among those first ones.
        length: how many those are, if there are no more batches, or else None.
    """

    def __init__(
        self,
        engine: Engine,
        batches: Iterable[Any],
        *,
        holds_back: bool,
        count: int = FIRST_BATCHES,
        tokens: int = 0,
        holds_few: bool = False,
    ) -> None:
        """The first batches are ``count`` many, or as many more as it takes to have so many ``tokens``.

        If it ``holds_few``, it holds back no more batches once it has ``FEW_HELD`` tokens.
        """
        self._engine, self._source, self._bytes = engine, check_batches(batches), 0
        self._held_rows, self._seen_rows, self._by_rows = set[Hashable](), set[Hashable](), True
        self.held: list[Batch] = []
        if holds_back and _has_indices(self._source):
            held, self._source = _split(self._source)
            self.held, holds_back = list(self._read(held)), False
        self._rest = iter(self._source)
        self._once = self._rest is self._source
        self.sample: list[Batch] = []
        for batch in self._read(self._rest):
            self.sample.append(batch)
            tokens -= token_ids(batch.inputs).numel() if tokens > 0 else 0
            is_enough = len(self.sample) + len(self.held) >= count and tokens <= 0
            if (not self._fits(batch) and len(self.sample) > 1) or is_enough:
                break
        if not self.sample:
            raise QuantizationError("finetune needs batches, but there were none (a generator can be read only once)")
        if holds_back:
            self._hold_back(self.sample, holds_few)
        self.length = len(self.sample) if self._is_spent() else None
        self.held = self.held or self.sample[:1]

    def _hold_back(self, head: list[Batch], holds_few: bool) -> None:
        rows = [self._rows(batch) for batch in head]
        if len({some[0] for some in rows}) == 1:  # The first axis is then time, and all sequences start alike.
            self._by_rows = False
            rows = [self._rows(batch) for batch in head]
        places = _held_places(rows)
        if holds_few:
            places = places[: few_held([token_ids(head[place].inputs).numel() for place in places])]
        self.held, self._held_rows = [head[p] for p in places], {row for p in places for row in rows[p]}
        self.sample = list(self._not_held(head))

    def _is_spent(self) -> bool:
        following = list(itertools.islice(self._rest, 1))
        self._rest = itertools.chain(following, self._rest)
        return not following

    def _read(self, batches: Iterable[Any]) -> Iterator[Batch]:
        """A loader may fill the same memory with its next batch, so its tensors are copied."""
        device, copy = device_of(self._engine.root), not isinstance(self._source, list | tuple)
        for batch in batches:
            whole = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), batch)
            yield Batch(next(inputs_of(self._engine, [whole])), whole)

    def _fits(self, batch: Batch) -> bool:
        self._bytes += sum(tensor.nbytes for tensor in batch.inputs.tensors())
        return self._bytes <= _KEPT_BYTES

    def _rows(self, batch: Batch) -> list[Hashable]:
        """Return a hash for each row. A batch whose tensors differ in length is one row."""
        tensors = [tensor for tensor in batch.inputs.tensors() if tensor.dim() and tensor.numel()]
        lengths = {len(t) for t in (*tensors, *tree_leaves(batch.whole)) if isinstance(t, Tensor) and t.dim()}
        count = lengths.pop() if self._by_rows and len(lengths) == 1 else 1
        parts = [
            t.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).view(count, -1) for t in tensors
        ]
        rows = zip(*(part.numpy() for part in parts), strict=True)
        return [hash(tuple(part.tobytes() for part in row)) for row in rows] or [repr(batch.inputs)]

    def _not_held(self, batches: Iterable[Batch], *, again: bool = False) -> Iterator[Batch]:
        """A later pass ends at a row that the first did not have, which may be a held one in another augmentation."""
        if not self._held_rows:
            yield from batches
            return
        for batch in batches:
            rows = self._rows(batch)
            if again and not self._seen_rows.issuperset(rows):
                self._once = True
                return
            self._seen_rows.update(rows if not self._once else ())
            if places := _free_places(rows, self._held_rows):
                yield batch if self._held_rows.isdisjoint(rows) else _with_rows(batch, places)

    def __iter__(self) -> Iterator[Batch]:
        """Go through the batches again and again. Of those that can't be read again, the first GB comes again."""
        kept, keeps = list(self.sample), self._once or (self._held_rows and not isinstance(self._source, list | tuple))
        yield from self.sample
        for batch in self._not_held(self._read(self._rest)):
            if keeps and self._fits(batch):
                kept.append(batch)
            yield batch
        while not self._once:
            self._once = True  # Stays so if this pass is empty, as it is for an iterable that hides a generator.
            for batch in self._not_held(self._read(self._source), again=True):
                self._once = False
                yield batch
        yield from itertools.cycle(kept)


def _held_places(batches: Sequence[Sequence[Hashable]]) -> list[int]:
    """Return which batches to hold back. Where rows repeat, that is fewer, so that most are left to train on."""
    distinct, held, places = len({row for rows in batches for row in rows}), set[Hashable](), list[int]()
    for place in range(0, len(batches), HELD_EVERY):
        held.update(batches[place])
        if len(held) > (_MOST_HELD * distinct if places else distinct - 1):
            break
        places.append(place)
    return places


def few_held(sizes: Sequence[int]) -> int:
    """Return how many of the first batches, which have so many tokens, it takes to have ``FEW_HELD``."""
    return count_to_reach(FEW_HELD, sizes)


def _free_places(rows: Sequence[Hashable], held: Container[Hashable]) -> list[int]:
    """Return the places of the rows that are not held, repeated to fill the batch: a model may rely on its size."""
    free = [place for place, row in enumerate(rows) if row not in held]
    return list(itertools.islice(itertools.cycle(free), len(rows)))


def _with_rows(batch: Batch, places: list[int]) -> Batch:
    def some(tensor: Tensor) -> Tensor:
        return tensor[places] if tensor.dim() and len(tensor) == batch_size(batch.inputs) else tensor

    whole = dict(batch.whole) if isinstance(batch.whole, Mapping) else batch.whole
    return Batch(batch.inputs.map(some), tree_map_only(Tensor, some, whole))


def _has_indices(source: Any) -> bool:
    is_plain = isinstance(source, DataLoader) and type(source).__iter__ is DataLoader.__iter__
    return (
        is_plain
        and source.batch_sampler is not None
        and not isinstance(source.dataset, torch.utils.data.IterableDataset)
    )


class _Sampler:
    """A batch sampler's indices without the held ones. Its first pass takes up the one that chose those."""

    def __init__(self, sampler: Iterable[Iterable[Any]]) -> None:
        self._sampler, rest = sampler, iter(sampler)
        head = [list(indices) for indices in itertools.islice(rest, FIRST_BATCHES)]
        self.held = [head[place] for place in _held_places([list(map(str, indices)) for indices in head])]
        self._next: Iterable[Iterable[Any]] = itertools.chain(head, rest)

    def __iter__(self) -> Iterator[list[Any]]:
        batches, self._next = self._next, self._sampler
        held = {str(index) for indices in self.held for index in indices}
        for indices in map(list, batches):
            if places := _free_places(list(map(str, indices)), held):
                yield [indices[place] for place in places]


def _split(loader: Any) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return a loader of the batches to hold back, and one of all other rows."""
    sampler, settings = _Sampler(loader.batch_sampler), {name: getattr(loader, name) for name in _LOADER_SETTINGS}
    held, rest = (DataLoader(loader.dataset, batch_sampler=part, **settings) for part in (sampler.held, sampler))
    return held, rest
