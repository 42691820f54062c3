"""All that happens to a language model's weights before training: their channels change, and they are rounded.

The changes are chosen for the first recipe's types, and the Hessians depend on none. So one pass can round for several.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qatkit.kernels.cpu import memory
from qatkit.models.store import RoundedStore, Types, types_of
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.support.collectives import from_all_ranks
from qatkit.support.store import Store, Tensors
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.rounding.language import Rounding
from qatkit.tuning.rounding.trials import Trials
from qatkit.tuning.smoothing.equalization import smoothing_factors
from qatkit.tuning.smoothing.factors import ChannelFactors, change_in
from qatkit.tuning.walker import Walker


class Sharing(NamedTuple):
    """What the runs of several recipes on one float model and one text have in common.

    Attributes:
        store: the same for all of them.
        later: the prepared models of the runs to come. They will find their rounded weights in the store.
    """

    store: Store
    later: Sequence[Engine] = ()


class BlockwiseRounding:
    """Rounds the weights in ``names``, and may change the norms and biases in ``vectors`` with them.

    Attributes:
        source: the float model's weights as they are rounded, which compute the same as its own.
        store: the rounded weights.
    """

    def __init__(
        self, walker: Walker, names: set[str], vectors: Collection[str], work: Store, sharing: Sharing | None
    ) -> None:
        self.walker, self.names, self.vectors, self._work = walker, names, vectors, work
        self._shared = work if sharing is None else sharing.store.part(_kind(walker))
        later = (Walker(engine) for engine in (sharing.later if sharing else ()))
        alike = [walker, *(other for other in later if _kind(other) == _kind(walker))]
        self._types: Types = types_of([each.weights.quantizers for each in alike], names)
        weights = walker.weights
        self.source = ChannelFactors(weights.parameters, weights.original, walker.device, weights.tables)
        self.store = RoundedStore(self._shared, walker.weights.quantizers)

    def load(self, factors: Tensors, rounded: Tensors) -> None:
        """Take the work of a checkpoint of version 1 or 2, which has no store beside it."""
        self._shared.once("factors", lambda: factors)
        self._shared.once("trials", dict)
        self.store.load(rounded)

    def run(
        self, batches: list[Inputs], held: list[Inputs], side: int, pruned: Pruned, between_blocks: Callable[[], None]
    ) -> None:
        """Do what the store does not have yet. The ``held`` batches only judge, and nothing is learned from them."""
        self.source.take(change_in(self._shared.once("factors", lambda: self._smoothing_factors(batches))))
        trials = Trials(self.walker, self.source, self.names, self.vectors, pruned, self._shared)
        judged = trials.start(batches, held, side, between_blocks)
        if waiting := set().union(*from_all_ranks(self.store.lacking(self._types))):
            estimate = LanguageHessians(self.walker, [*batches, *judged], trials.base, self._work, side, len(judged))
            rounding = Rounding(self.walker, self.source, {name: self._types[name] for name in waiting}, pruned)
            self._round(estimate, trials, rounding, between_blocks)

    def _round(
        self, estimate: LanguageHessians, trials: Trials, rounding: Rounding, between_blocks: Callable[[], None]
    ) -> None:
        """Round each block as the backward pass leaves it, once the trials have changed it and its Hessians."""
        for found in estimate.by_block(rounding.types, "Rounding blocks", between_blocks):
            if found.last and (outputs := found.hessians[found.last].outputs) is not None:
                self.store.put_output_hessian(found.last, outputs)
            trials.in_block(found)
            rounding.add_block(found)
            self.store.put(rounding.of_all_ranks())
            memory.trim()
        # The embedding and the head have an input Hessian. Any other weight outside the blocks is rounded plainly.
        others = sorted(set(rounding.types).difference(*self.walker.layers))
        trials.at_ends(estimate, ends := estimate.of_ends(others))
        for name in others:
            between_blocks()
            rounding.add_rows(name, ends.pop(name, Hessian(None)))
            self.store.put(rounding.of_all_ranks())

    def _smoothing_factors(self, batches: list[Inputs]) -> Tensors:
        """After smoothing, a static range would no longer fit its channels."""
        if self.walker.engine.activations() or not self.names:
            return {}
        return smoothing_factors(self.walker, batches, {*self.names, *self.vectors}).state()


def _kind(walker: Walker) -> str:
    """Return a name that prepared models have in common if they are smoothed alike."""
    weights = walker.weights
    names = sorted(weights.quantizers.keys() - weights.kept - weights.fixed.keys())
    described = repr((names, bool(weights.input_quantizers), bool(walker.engine.activations())))
    return hashlib.sha256(described.encode()).hexdigest()[:8]
