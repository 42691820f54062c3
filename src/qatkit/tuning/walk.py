"""Going through a model's blocks in order, without running the finished ones again."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.calls import ROLES, tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.observing import Observe
from qatkit.run.runner import Handler, Runner
from qatkit.support.torch_internals import tree_flatten, tree_unflatten
from qatkit.tuning.walker import EarlyExit, LayerCall, Source, Walker, Watcher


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
        made: the quantizers that had run by then, which the engine has to know of the tensors that follow.
    """

    def __init__(self, result: Any, made: Collection[str]) -> None:
        self.leaves, self.structure = tree_flatten(result)
        self.devices = {place: leaf.device for place, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)}
        self.made, self.nbytes = set(made), sum(self.leaves[place].nbytes for place in self.devices)
        for place in self.devices:
            self.leaves[place] = self.leaves[place].clone()

    def move_to_cpu(self) -> None:
        for place in self.devices:
            self.leaves[place] = self.leaves[place].cpu()

    def drop_values(self) -> None:
        """Keep only the shapes, which take no memory, once nothing that still runs reads the values."""
        for place, device in self.devices.items():
            self.leaves[place] = self.leaves[place].new_zeros((), device=device).expand(self.leaves[place].shape)
        self.devices, self.nbytes = {}, 0

    def get(self) -> Any:
        leaves = list(self.leaves)
        for place, device in self.devices.items():
            leaves[place] = leaves[place].to(device, copy=True)  # The model may write to it.
        return tree_unflatten(leaves, self.structure)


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
    """

    def __init__(self, walker: Walker, batches: list[Inputs], source: Source, *, room: float = math.inf) -> None:
        """``source`` computes what is finished. A batch whose results exceed the ``room``, in bytes, runs again."""
        self.walker, self.batches, self.source, self._room = walker, batches, source, room
        self._results: list[dict[int, _StoredResult]] = [{} for _ in batches]
        self._finished = 0

    def finish(self, count: int) -> None:
        """Run the batches through the first ``count`` blocks, of which those that were finished before are skipped."""
        if count > self._finished:
            source = self._loaded(self.source)
            for index in range(len(self.batches)):
                self._run(index, source, count, stops=True)
            self._finished = count

    def visit(
        self, uses: Mapping[str, int], watcher: Watcher, source: Source | None = None, kinds: Collection[str] = ROLES
    ) -> None:
        """Show ``watcher`` some layers on each batch in turn, and finish the blocks before them on the way.

        Visit layers in the order in which they run: those in a finished block are not shown again.

        Args:
            uses: by the name of a weight, how often a batch uses it. A batch runs no further than that takes.
            source: another one than the walk's. A weight source then gives only the weights of the unfinished blocks.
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

    def visit_block(
        self, place: int, names: Collection[str], watcher: Watcher, source: Source, at_end: Callable[[int, Any], None]
    ) -> None:
        """Run the next block whole, with gradients on, and show ``watcher`` every use of the named weights.

        This is for layers of which the data decides how often they run. ``at_end`` gets a batch's index and result.
        """

        def block(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> None:
            with torch.enable_grad():
                at_end(index, forward(*args, **kwargs))
            raise EarlyExit(None)

        self.finish(place)
        with self.walker.watching(self._loaded(source, place), names, watcher) as watched:
            for index in range(len(self.batches)):
                self._run(index, watched, place, last=functools.partial(block, index))

    def _loaded(self, source: Source, finished: int = 0) -> Source:
        """Return a source that makes each weight once for all batches."""
        if isinstance(source, Handler) or isinstance(self.source, Handler):
            return source
        walker, ours = self.walker, self.source
        ahead = (module for block in walker.spec.blocks[finished:] for module in block.module.modules())
        theirs = {name for module in ahead for name in walker.weights.names_in(module).values()}

        @functools.cache
        def weights(name: str) -> Tensor:
            if name == walker.weights.embedding:  # After the first block only its shape matters, so it is not decoded.
                return walker.weights.original(name) if self._finished else ours(name)
            if name in walker.tables:
                return ours(name)
            return walker.to_device((source if name in theirs else ours)(name))

        return weights

    def _run(self, index: int, source: Source, finished: int, *, stops: bool = False, last: Any = None) -> None:
        """Run one batch, with stored results in place of blocks, and store those of the newly finished ones.

        ``last`` replaces the forward of the block after those.
        """
        blocks, stored = self.walker.spec.blocks, self._results[index]
        fresh, called, made = dict[int, _StoredResult](), set[int](), set[str]()

        def block(place: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_first_call = place not in called
            called.add(place)
            if is_first_call and place in stored:
                made.update(stored[place].made)
                return stored[place].get()
            given = list(tensors_in((args, kwargs)))
            result = forward(*args, **kwargs)
            is_storable = is_first_call and blocks[place].is_self_contained
            if is_storable and _can_stand_in(result, blocks[place].module, given, (args, kwargs)):
                fresh[place] = _StoredResult(result, made)
                if place - 1 in fresh and blocks[place - 1].feeds_only_next:
                    fresh[place - 1].drop_values()
            if stops and place + 1 == finished:
                raise EarlyExit(None)
            return result

        replacements = {blocks[place].module: functools.partial(block, place) for place in range(finished)}
        replacements |= {} if last is None else {blocks[finished].module: last}
        source = _Sharing(source, made) if isinstance(source, Handler) else source
        self.walker.run(self.batches[index], source, index=index, replacements=replacements, recomputes=False)
        spent = [stored[place - 1] for place in fresh if place - 1 in stored and blocks[place - 1].feeds_only_next]
        growth = sum(result.nbytes for result in fresh.values()) - sum(result.nbytes for result in spent)
        if growth <= self._room:
            self._room -= growth
            stored.update(fresh)
            for result in spent:
                result.drop_values()
            for result in fresh.values():
                result.move_to_cpu()
