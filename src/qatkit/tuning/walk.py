"""Going through a model's blocks in order, without running the finished ones again."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.weights import WeightSource
from qatkit.recording.calls import ROLES, tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.observing import Observe
from qatkit.run.runner import Handler, Runner
from qatkit.support import scratch
from qatkit.support.torch_internals import tree_flatten, tree_unflatten
from qatkit.tuning.walker import EarlyExit, LayerCall, Replacements, Source, Walker, Watcher, exit_after

_MOST_RERUN = 2


class _Sharing(Observe):
    """Computes what ``inner`` does, in a run that notes in the caller's set which quantizers have run."""

    def __init__(self, inner: Handler, made: set[str]) -> None:
        super().__init__(inner)
        self.made = made

    def forward(self, run: Runner, call: Callable[[], Any]) -> Any:
        run.made = self.made
        return super().forward(run, call)


class _StoredResult:
    """A copy of what a block returned for one batch.

    Attributes:
        kinds: the device and the type of each tensor, by its place among the leaves.
        made: the quantizers that had run by then, which the engine has to know of the tensors that follow.
    """

    def __init__(self, result: Any, made: Collection[str], float_type: torch.dtype | None) -> None:
        self.leaves, self.structure = tree_flatten(result)
        self.kinds = {key: (x.device, x.dtype) for key, x in enumerate(self.leaves) if isinstance(x, Tensor)}
        for key, x in self.tensors().items():
            self.leaves[key] = x.to(float_type if float_type and x.is_floating_point() else x.dtype, copy=True)
        self.made, self.nbytes = set(made), sum(x.nbytes for x in self.tensors().values())

    def tensors(self) -> dict[int, Tensor]:
        return {key: self.leaves[key] for key in self.kinds}

    def holding(self, tensors: Mapping[int, Tensor]) -> "_StoredResult":
        """Return a result of the same form with other tensors."""
        other = copy.copy(self)
        other.leaves = [tensors.get(key, leaf) for key, leaf in enumerate(self.leaves)]
        return other

    def move_to_cpu(self, on_disk: bool) -> None:
        for key, x in self.tensors().items() if self.nbytes else ():
            self.leaves[key] = scratch.copy(x) if on_disk else x.cpu()

    def drop_values(self) -> None:
        """Keep only the shapes, which take no memory, once nothing that still runs reads the values."""
        self.leaves, self.nbytes = self._shapes(), 0

    def get(self, is_read: bool) -> Any:
        leaves = self._shapes()
        for key, (device, dtype) in self.kinds.items() if is_read else ():
            leaves[key] = self.leaves[key].to(device, copy=True).to(dtype)  # The model may write to it.
        return tree_unflatten(leaves, self.structure)

    def _shapes(self) -> list[Any]:
        leaves = list(self.leaves)
        for key, (device, dtype) in self.kinds.items():
            leaves[key] = torch.zeros((), dtype=dtype, device=device).expand(leaves[key].shape)
        return leaves


def _can_stand_in(result: Any, block: nn.Module, given: list[Tensor], arguments: Any) -> bool:
    """Whether a copy of a block's result does all that the call did.

    It does not if the block has changed a list of the tensors that it was ``given``, as a U-Net's does with its skip
    connections, if it has kept the result in an attribute too, or if that holds tensors which can't be copied out.
    """
    returned = {id(tensor) for tensor in tensors_in(result)}
    kept = tensors_in([vars(module) for module in block.modules()])
    return (
        [*map(id, given)] == [*map(id, tensors_in(arguments))]
        and returned.isdisjoint(map(id, kept))
        and returned <= set(map(id, tree_flatten(result)[0]))
    )


class Walk:
    """Takes batches through a model's blocks in order, for a method that changes one layer after another.

    A block is finished once its weights are final. It then runs one last time, and its result is stored for each batch
    and stands in for it. So each block runs about twice, and the time is linear in the depth. A walk of the float model
    gives each block its float inputs, and one of the model being tuned gives it its quantized inputs.

    With a weight source, all batches go through a block before the next one's weights are fetched.

    Attributes:
        results: for each batch, those of the finished blocks, by their places.
        kept_as: if set, results are stored in this type, and stay when no later block reads them.
    """

    kept_as: torch.dtype | None = None

    def __init__(
        self,
        walker: Walker,
        batches: list[Inputs],
        source: Source,
        *,
        room: float = math.inf,
        quantizes_inputs: bool = False,
        on_disk: bool = False,
    ) -> None:
        """``source`` computes what is finished. A batch whose results exceed the ``room``, in bytes, runs again."""
        self._on_disk = on_disk
        self.walker, self.batches, self.source, self._room = walker, batches, source, room
        self.results: list[dict[int, _StoredResult]] = [{} for _ in batches]
        self._finished, self._quantizes_inputs = 0, quantizes_inputs
        self._lasting: dict[str, Any] = {}  # The weights that every run needs.

    def finish(self, count: int) -> None:
        """Run the batches through the first ``count`` blocks, of which those that were finished before are skipped."""
        while self._finished < count:
            stop = count if isinstance(self.source, Handler) else self._finished + 1
            source = self._loaded(self.source, stop - 1)
            for index in range(len(self.batches)):
                self._run(index, source, stop, stops=True)
            self._finished = stop

    def outputs(self, others: Replacements | None = None) -> Iterator[Any]:
        """Finish all blocks, and yield what ``Walker.run`` returns for each batch, with any ``others`` replaced."""
        self.finish(depth := len(self.walker.spec.blocks))
        source = self._loaded(self.source, depth)
        return (self._run(index, source, depth, others=others) for index in range(len(self.batches)))

    def result(self, index: int, place: int, source: WeightSource | None = None) -> Any:
        """Return what a block gives for a batch, once those before it are finished. It may have another ``source``."""
        if source is None and place in self.results[index]:
            return self.results[index][place].get(True)
        block = self.walker.spec.blocks[place].module
        return self._run(index, source or self.source, place, others={block: exit_after})

    def visit(
        self, uses: Mapping[str, int], watcher: Watcher, source: Source | None = None, kinds: Collection[str] = ROLES
    ) -> None:
        """Show ``watcher`` some layers on each batch in turn, and finish the blocks before them on the way.

        Visit layers in the order in which they run: those in a finished block are not shown again.

        Args:
            uses: by the name of a weight, how often a batch uses it. A batch runs no further than that takes.
            source: another one than the walk's.
            kinds: the ops that count as a use. A tied weight has several, such as a lookup and a product.
        """
        count = max(self._finished, min(self.walker.spec.blocks_before.get(name, 0) for name in uses))
        missing = Counter[str]()

        def watch(layer: LayerCall) -> Tensor | None:
            if layer.site.kind not in kinds:
                return None
            output = watcher(layer)
            missing[layer.name] -= 1
            if not +missing:
                raise EarlyExit(None)
            return output

        with self.walker.watching(self._loaded(source or self.source, count), uses, watch) as watched:
            for index in range(len(self.batches)):
                missing = Counter(uses)
                self._run(index, watched, count)
        self._finished = count

    def _loaded(self, source: Source, place: int) -> Source:
        """Return a source that makes the weights of the block at ``place`` once for all batches.

        Those outside the blocks are made once for the whole walk, and so are those of the first few blocks that run
        again each time, as two of Gemma 4's do for their keys and values.
        """
        if isinstance(source, Handler):
            return source
        walker, blocks, made = self.walker, self.walker.spec.blocks, dict[str, Any]()
        rerun = [earlier for earlier in range(place) if not blocks[earlier].is_self_contained][:_MOST_RERUN]
        lasting = {*walker.tables, *walker.outer_names}.union(*(walker.block_names[earlier] for earlier in rerun))
        passing = walker.block_names[place] if place < len(blocks) else set()

        def weights(name: str) -> Tensor:
            cache = self._lasting if name in lasting else made if name in passing else {}
            if name not in cache:
                cache[name] = source(name) if name in walker.tables else walker.to_device(source(name))
            return cache[name]

        return weights

    def _run(
        self,
        index: int,
        source: Source,
        finished: int,
        *,
        stops: bool = False,
        others: Replacements | None = None,
        around: Callable[[int, Callable[[], Any]], Any] = lambda place, call: call(),
    ) -> Any:
        """Run one batch, with stored results in place of blocks, and store those of the newly finished ones.

        ``others`` replace more modules. ``around`` makes each call of a finished block, given its place.
        """
        blocks, stored = self.walker.spec.blocks, self.results[index]
        fresh, called, made = dict[int, _StoredResult](), set[int](), set[str]()

        def block(place: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(place, lambda: result_of(place, forward, args, kwargs))

        def result_of(place: int, forward: Any, args: Any, kwargs: Any) -> Any:
            is_first_call = place not in called
            called.add(place)
            if is_first_call and place in stored:
                made.update(stored[place].made)
                is_passed_over = blocks[place].feeds_only_next and place + 1 in stored and place + 1 < finished
                return stored[place].get(not is_passed_over)
            given = list(tensors_in((args, kwargs)))
            result = forward(*args, **kwargs)
            is_storable = is_first_call and blocks[place].is_self_contained
            if is_storable and _can_stand_in(result, blocks[place].module, given, (args, kwargs)):
                fresh[place] = _StoredResult(result, made, self.kept_as)
                if self.kept_as:  # The next block gets the same now as on the way back.
                    result = fresh[place].get(True)
                elif place - 1 in fresh and blocks[place - 1].feeds_only_next:
                    fresh[place - 1].drop_values()
            if stops and place + 1 == finished:
                raise EarlyExit(None)
            return result

        replacements = {blocks[place].module: functools.partial(block, place) for place in range(finished)}
        source = _Sharing(source, made) if isinstance(source, Handler) else source
        options: dict[str, Any] = {"index": index, "quantizes_inputs": self._quantizes_inputs, "recomputes": False}
        output = self.walker.run(
            self.batches[index], source, replacements={**replacements, **(others or {})}, **options
        )
        spent = [stored[place - 1] for place in fresh if place - 1 in stored and blocks[place - 1].feeds_only_next]
        growth = sum(result.nbytes for result in fresh.values()) - sum(result.nbytes for result in spent)
        if growth <= self._room:
            self._room -= growth
            stored.update(fresh)
            for result in () if self.kept_as else spent:
                result.drop_values()
            for result in fresh.values():
                result.move_to_cpu(self._on_disk)
        return output
