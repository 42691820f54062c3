"""A backward pass that takes all batches through one block at a time, so that no block is loaded more than twice."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from qatkit.models.spec import token_example
from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import from_all_ranks
from qatkit.support.progress import track
from qatkit.support.store import Store, Tensors
from qatkit.support.torch_internals import tree_leaves, tree_map_only
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Source, Walker, Watcher, exit_after

_EMBEDDING = -1  # Its place, before the first block.


class BackwardWalk(Walk):
    """Walks forward and puts each block's results in a store. On the way back, a block runs again on those before it.

    The gradients between two blocks go to the store too, so another process can go on from any block. Both are kept
    in bfloat16. A gradient that passes between blocks other than in their results, as through shared keys, is left out.

    Attributes:
        remaining: how many blocks the gradients have yet to pass, or None if they have not been started.
    """

    kept_as = torch.bfloat16

    def __init__(self, walker: Walker, batches: list[Inputs], source: WeightSource, store: Store) -> None:
        super().__init__(walker, batches, source)
        self._store, self._depth = store.own, len(walker.spec.blocks)
        self._gradients: Tensors = {}  # By "place/batch/tensor", at the results of the remaining blocks.
        counts = [count for count in range(self._depth + 1) if f"gradients{count}" in self._store]
        saved = set(counts).intersection(*from_all_ranks(counts))
        self.remaining = min(saved, default=None)
        if self.remaining is not None:
            self._gradients = dict(self._store.get(f"gradients{self.remaining}"))
        stored = next(place for place in itertools.count() if f"results{place}" not in self._store)
        self._restore(min(from_all_ranks(stored)) if self.remaining is None else max(self.remaining - 1, 0))

    def go_forward(self, description: str, between_blocks: Callable[[], None]) -> None:
        for place in track(range(self._finished, self._depth), description, piped=True):
            between_blocks()
            self.finish(place + 1)
            results = ((index, own[place]) for index, own in enumerate(self.results) if place in own)
            tensors = {f"{index}/{key}": t for index, result in results for key, t in result.tensors().items()}
            self._store.put(f"results{place}", tensors)
            self._read(place, self.results)

    def start(self, gradient_at: Callable[[int, Tensor], Tensor]) -> None:
        """``gradient_at`` takes a batch's index and its last hidden state, and returns the gradient there."""
        source = self._loaded(self.source, self._depth)
        for index in range(len(self.batches)):
            hidden, inputs = self._run_tapped(index, source, self._depth)
            self._add_gradients([(hidden, gradient_at(index, hidden.detach()))], inputs)
        self.remaining = self._depth

    def go_back(self, names: Collection[str], watcher: Watcher, after_batch: Callable[[int], None]) -> None:
        """Take the gradients through one more block, and show ``watcher`` each use of the named weights in it."""
        assert self.remaining
        place = self.remaining - 1
        with self.walker.watching(self._loaded(self.source, place), names, watcher) as source:
            for index in range(len(self.batches)):
                result, inputs = self._run_tapped(index, source, place)
                outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
                gradients = (self._gradients.pop(f"{place}/{index}/{n}", None) for n in range(len(outputs)))
                self._add_gradients(list(zip(outputs, gradients, strict=True)), inputs)
                del result, outputs
                after_batch(index)
        self.remaining = place

    def save(self) -> None:
        """Note that what the gradients have passed is done with, and free the disk that only this needed."""
        assert self.remaining is not None
        self._store.put(f"gradients{self.remaining}", self._gradients)
        from_all_ranks(None)  # Until every rank has got this far, a later run may have to go on from the last ones.
        for own in self.results:
            own.pop(self.remaining - 1, None)
        self._store.drop(f"results{self.remaining - 1}")
        self._store.drop(f"gradients{self.remaining + 1}")

    def at_embedding(self) -> list[Tensor]:
        """Return the gradients at the embedding's output, once they have passed all blocks."""
        keys = (f"{_EMBEDDING}/{index}/0" for index in range(len(self.batches)))
        return [self._gradients[key] for key in keys if key in self._gradients]

    def _restore(self, count: int) -> None:
        """Take the results of the first blocks from the store. A few tokens show in what form each returns them."""
        sample = Walk(self.walker, [token_example(self.walker.model)], self.source)
        sample.finish(count)
        for place in range(count):
            self._read(place, sample.results * len(self.batches))
        self._finished = count

    def _read(self, place: int, forms: list[dict[int, Any]]) -> None:
        tensors = self._store.get(f"results{place}")
        for index, (own, form) in enumerate(zip(self.results, forms, strict=True)):
            if place in form:
                own[place] = form[place].holding({key: tensors[f"{index}/{key}"] for key in form[place].kinds})

    def _run_tapped(self, index: int, source: Source, place: int) -> tuple[Any, Tensors]:
        """Return what the block at ``place`` returns, or else the model, and the results before it that it may read."""
        blocks, inputs = self.walker.spec.blocks, dict[str, Tensor]()

        def tapped(earlier: int, call: Callable[[], Any]) -> Any:
            with torch.no_grad():
                result, numbers = call(), itertools.count()

            def tap(tensor: Tensor) -> Tensor:
                key = f"{earlier}/{index}/{next(numbers)}"
                if not tensor.is_floating_point() or key in inputs:
                    return tensor
                inputs[key] = tensor.detach().requires_grad_()
                return inputs[key].clone()  # The model may write to it.

            is_read = earlier + 1 == place or not blocks[earlier].feeds_only_next
            return tree_map_only(Tensor, tap, result) if is_read else result

        def look_up(forward: Any, /, *args: Any) -> Any:
            return tapped(_EMBEDDING, functools.partial(forward, *args))

        others: dict[Any, Any] = {blocks[place].module: exit_after} if place < self._depth else {}
        others |= {self.walker.spec.embedding: look_up} if place == 0 else {}
        with torch.enable_grad():
            return self._run(index, source, place, others=others, around=tapped), inputs

    def _add_gradients(self, at_outputs: list[tuple[Tensor, Tensor | None]], inputs: Tensors) -> None:
        pairs = [(y, g.to(y.device).to(y.dtype)) for y, g in at_outputs if g is not None and y.requires_grad]
        if pairs and inputs:
            outputs, gradients = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, [*inputs.values()], gradients, allow_unused=True)
            for key, gradient in zip(inputs, found, strict=True):
                if gradient is not None:
                    gradient = gradient.to(torch.bfloat16).cpu()
                    self._gradients[key] = gradient + self._gradients[key] if key in self._gradients else gradient
