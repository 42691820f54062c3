"""Trying changes that leave a language model's float function as it is, and keeping those that lower its error.

Rotations spread outliers over many channels, as in QuaRot (Ashkboos et al., 2024) and SpinQuant (Liu et al., 2024).
Only those are tried that fold into the weights. A change has to win on held-back text, and to pass a float run.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from qatkit.models.pretrained import pretrained_in
from qatkit.models.weights import LazyTable
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import from_all_ranks, own_share
from qatkit.support.store import Store, Tensors
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.batches import count_to_reach
from qatkit.tuning.draws import random_signs
from qatkit.tuning.hessian import Hessian, output_blocks
from qatkit.tuning.hessian.language import BlockHessians, HeldRows, LanguageHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.rounding.judge import SAMPLED_ROWS, Cost, Judge, Verdict, changed_moments, input_axes, steps_of
from qatkit.tuning.smoothing.factors import Change, ChannelFactors, change_in, state_of
from qatkit.tuning.smoothing.formulas import mild_rms_ratio, rms_ratio
from qatkit.tuning.smoothing.places import Place, Places
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker, token_ids

FEWEST_TOKENS, _FEWEST_PER_CHANNEL = 8192, 4  # With less text, as at the quick effort, trials take too large a share.
JUDGING_TOKENS, _PROVING_TOKENS = 1024, 16
_STREAM_BLOCKS, _STREAM_SHARE = 4, 16  # So many blocks judge the stream's rotation, with one batch in so many.
_MOST_MIXED = 256  # Channels of the stream. The work of reading a weight grows with it.
_MOST_FACTOR = 64.0
_LEAST_GAIN = 1e-4  # Of a norm, if the inputs of its layers are to be divided by it.
_TOLERANCE = 1e-3


def fewest_tokens(width: int) -> int:
    """Return how much text a model of this width must be tuned on for anything to be tried."""
    return max(FEWEST_TOKENS, _FEWEST_PER_CHANNEL * width)


class Trials:
    """Adds changes to ``source``. Each decision is in the store before a weight that depends on it is rounded.

    Attributes:
        base: the weights that the Hessian pass runs on. They lack the changes within blocks, which then reach the
            Hessians in the same way whether they are new or come from the store.
    """

    def __init__(
        self,
        walker: Walker,
        source: ChannelFactors,
        names: Collection[str],
        vectors: Collection[str],
        pruned: Pruned,
        store: Store,
    ) -> None:
        """Only the rounded weights in ``names`` and the ``vectors`` may change, and a float embedding or head."""
        self.walker, self.weights, self.source, self.names, self._store = walker, walker.weights, source, names, store
        ends = {self.weights.embedding, self.weights.head}.difference(
            [""], walker.engine.quantizers, self.weights.fixed
        )
        floats = (name for name in ends if source.tensors[name].requires_grad)
        self._free = {name for name in (*names, *vectors, *floats) if source.tensors[name] not in pruned}
        self._axes, self._taken, self._is_on = input_axes(walker), dict[str, Change](), False
        self.base = source.then([])

    def start(self, batches: list[Inputs], held: list[Inputs], side: int, between: Callable[[], None]) -> list[Inputs]:
        """Decide on the stream, take up the stored decisions, and return the batches that are to judge the blocks."""
        self._is_on = bool(self._store.once("trials", lambda: self._mark(batches)))
        if not self._is_on:
            return []
        self._held = held[: count_to_reach(JUDGING_TOKENS, (token_ids(inputs).numel() for inputs in held))]
        self._probe = [batches[0].map(lambda x: x[:1, :_PROVING_TOKENS] if x.dim() == 2 else x)]
        if self._decided("stream", lambda: self._of_stream(batches, side, between)):
            for name in (self.weights.embedding, self.weights.head):
                self.source(name)  # The base then shares its copy on disk.
            self.base = self.source.then([])
        for key in (*map(str, range(len(self.walker.layers))), "head"):
            if all(from_all_ranks(f"changes-{key}" in self._store.own)):
                self._decided(key, list)
        return self._held

    def in_block(self, found: BlockHessians) -> None:
        place = next((p for p, own in enumerate(self.walker.layers) if not own.keys().isdisjoint(found.hessians)), None)
        if not self._is_on or place is None:
            return
        change = self._decided(str(place), lambda: self._of_block(place, found))
        for names in found.groups:
            found.orders |= self._follow(change, {name: found.hessians[name] for name in names})
        found.held.clear()

    def at_ends(self, estimate: LanguageHessians, hessians: dict[str, Hessian]) -> None:
        if self._is_on and (head := self.weights.head) in hessians and head != self.weights.embedding:
            own = {head: hessians[head]}
            self._follow(self._decided("head", lambda: self._of_head(estimate, own)), own)

    def _mark(self, batches: list[Inputs]) -> Tensors:
        """A static range would not follow a change, and nor would an adapter that trains on."""
        tokens = sum(from_all_ranks(sum(token_ids(inputs).numel() for inputs in batches)))
        fewest = fewest_tokens(self.weights.parameters[self.weights.embedding].shape[1])
        is_on = tokens >= fewest and self.names and not (self.walker.engine.activations() or self.weights.adapters)
        return {"on": torch.ones(1, device="cpu")} if is_on else {}

    def _decided(self, key: str, decide: Callable[[], Change]) -> Change:
        if key not in self._taken:
            self._taken[key] = change_in(self._store.once(f"changes-{key}", lambda: state_of(decide())))
            self.source.take(self._taken[key])
        return self._taken[key]

    def _follow(self, change: Change, hessians: dict[str, Hessian]) -> dict[str, Tensor]:
        """Change the Hessians of weights that share an input. Return the new orders of rows, which come last."""
        orders = {}
        for index, (name, hessian) in enumerate(hessians.items()):
            inputs, outputs = steps_of(change, name, self._axes[name], self.walker.device)
            if outputs and outputs[-1].dtype == torch.int64:
                orders[name] = outputs.pop().cpu()
            if inputs and not index and hessian.inputs is not None:
                hessian.inputs.copy_(changed_moments(hessian.inputs[None], inputs)[0])
            if outputs and hessian.outputs is not None:
                hessian.outputs = changed_moments(hessian.outputs, outputs)
        return orders

    @functools.cached_property
    def places(self) -> Places:
        with self.walker.engine.running(None):
            return Places(self.walker.model, self.source.names)

    # Within a block, and before the head.

    def _of_block(self, index: int, found: BlockHessians) -> Change:
        """The ranks divide the places among them, and each judges on its own text."""
        names, by_readers = self.walker.block_names[index], defaultdict[str, list[Place]](list)
        grouped = {name for group in found.groups for name in group}
        for place in self.places.local if self.walker.spec.blocks[index].is_self_contained else ():
            if place.names <= names & self._free and grouped.issuperset(self._matrices(place)):
                by_readers[place.readers[0].name].append(place)
        cached = functools.cache(self.base.exact)

        def run(change: Change) -> Any:
            tried = ChannelFactors(self.source.tensors, cached, self.walker.device).then(change)
            return self._walk.result(0, index, lambda name: tried.exact(name) if name in names else self.base(name))

        judge, proves = Judge(self.walker, found.hessians, found.held_rows(found.hessians), cached), _prover(run)
        sizes = [len(places[0].readers[0].channels) ** 2 * len(places) for places in by_readers.values()]
        own = {key: self._best(by_readers[key], judge, proves) for key in own_share([*by_readers], sizes)}
        return [step for changes in from_all_ranks(own) for change in changes.values() for step in change]

    def _of_head(self, estimate: LanguageHessians, hessians: dict[str, Hessian]) -> Change:
        places = [p for p in self.places.local if p.kind == "pair" and [s.name for s in p.readers] == [*hessians]]
        places = [place for place in places if place.names <= self._free and not self._is_hidden_read()]
        mine = own_share(places, [1] * len(places))
        change = self._best(mine, self._judge_of_ends(estimate, hessians), _prover(self._logits))
        return [step for own in from_all_ranks(change) for step in own]

    def _best(self, places: list[Place], judge: Judge, proves: Callable[[Change], bool]) -> Change:
        """Return the changes that win, one upon another, at places that have the same readers."""
        kept: Change = []
        costs: dict[tuple[str, ...], Cost] = {}  # With what is kept, by the layers that are judged.
        for place in places:
            is_values = place.kind == "values"  # Elsewhere only whole rows of the makers change, which costs nothing.
            names = tuple(self._matrices(place) if is_values else (side.name for side in place.readers))
            if not judge.held.keys() >= {*names}:
                continue
            if is_values and not (self._is_rotatable(place, judge) and proves(kept + place.rotated(place.size))):
                continue
            for rivals in self._candidates(place, judge, kept):
                for change in rivals:
                    before, tried = costs.get(names) or judge.cost(names, kept), judge.cost(names, kept + change)
                    verdict, costs[names] = tried.against(before), before
                    if verdict.wins and proves(kept + change):
                        kept += change
                        costs = {names: tried}
                    if verdict.wins or verdict.gain > 0:
                        break
        return kept

    def _candidates(self, place: Place, judge: Judge, kept: Change) -> Iterator[list[Change]]:
        """Yield a change, with any opposite that is tried if it loses. The next builds on what ``kept`` then has."""
        name, axis, channels = place.readers[0]
        energies = judge.hessians[name].diagonals()[0].cpu()
        smoothed = self.base.along(name, axis)
        if place.kind == "neurons":
            scales = math.prod(steps_of(kept, name, axis, energies.device)[0], start=torch.ones_like(energies))
            yield [place.ordered((energies / scales.square()).argsort(descending=True, stable=True))]
        elif len(smoothed) == 1 and smoothed[0].is_floating_point():  # Twice the smoothing, or none.
            factors = smoothed[0].cpu()
            twice = factors.square().clamp(1 / _MOST_FACTOR, _MOST_FACTOR)
            yield [self._scaled(place, wanted / factors) for wanted in (twice, 1)]
        elif not smoothed and (place.kind == "values" or name == self.weights.head):
            sums = energies, judge.matrix(name).square().sum(0).cpu()
            inputs, weights = (own.new_zeros(int(channels.max()) + 1).index_add(0, channels, own) for own in sums)
            formula = rms_ratio if name in self.weights.input_quantizers else mild_rms_ratio
            yield [self._scaled(place, formula(inputs, weights))]
        if place.kind == "values":
            yield [place.rotated(place.size)]

    def _scaled(self, place: Place, factors: Tensor) -> Change:
        return place.scaled(self.base.storable(factors, [side.name for side in place.makers]))

    def _matrices(self, place: Place) -> list[str]:
        return [side.name for side in (*place.makers, *place.readers) if self.source.tensors[side.name].dim() == 2]

    def _is_rotatable(self, place: Place, judge: Judge) -> bool:
        """A head must lie within one block of its output Hessian."""
        outputs = judge.hessians[place.makers[0].name].outputs
        return outputs is not None and outputs.shape[1] % place.size == 0

    @functools.cached_property
    def _walk(self) -> Walk:
        walk = Walk(self.walker, self._probe, self.base)
        walk.kept_as = torch.float32
        walk.finish(len(self.walker.layers) - 1)
        return walk

    # The residual stream.

    def _of_stream(self, batches: list[Inputs], side: int, between: Callable[[], None]) -> Change:
        """Judge by a Hessian pass of its own, which is short: a few blocks stand for all."""
        if not (change := self._rotation_of_stream(side)):
            return []
        layers, ends = self.walker.layers, {self.weights.embedding, self.weights.head} & {*self.names}
        sampled = {(2 * n + 1) * len(layers) // (2 * _STREAM_BLOCKS) for n in range(_STREAM_BLOCKS)}
        some = batches[: max(1, len(batches) // _STREAM_SHARE)]
        estimate = LanguageHessians(self.walker, [*some, *self._held], self.base, Store(), side, len(self._held))
        touched, verdicts = {step.name for step in change}, list[tuple[float, float]]()

        def add(judge: Judge, weight: float) -> None:
            gain, variance = judge.cost(judge.held, change).against(judge.cost(judge.held, []))
            verdicts.append((weight * gain, weight**2 * variance))

        names = ends.union(*(layers[place] for place in sampled)) & touched
        for found in estimate.by_block(names, "Trying a rotation", between):
            judge = Judge(
                self.walker, found.hessians, found.held_rows(found.hessians), functools.cache(self.base.exact)
            )
            add(judge, len(layers) / len(sampled))
        add(self._judge_of_ends(estimate, estimate.of_ends(ends)), 1)
        verdict = Verdict(*map(sum, zip(*(each for own in from_all_ranks(verdicts) for each in own), strict=True)))
        return change if verdict.wins and all(from_all_ranks(_prover(self._logits)(change))) else []

    def _rotation_of_stream(self, side: int) -> Change:
        """Move each norm's gains into its layers, and rotate. Nothing that the file has may be left behind."""
        walker, weights = self.walker, self.weights
        if weights.head in ("", weights.embedding) or walker.spec.experts or template_of(walker.model):
            return []
        unread = {*weights.parameters.values()} - {*walker.engine.parameters()} - self.places.read
        if (stream := self.places.stream) is None or unread or self._is_hidden_read():
            return []
        gains = [self.base(norm.makers[0].name).float() for norm in self.places.norms]
        if not stream.names.union(*(norm.names for norm in self.places.norms)) <= self._free:
            return []
        if not all(gain.abs().min() > _LEAST_GAIN * gain.abs().max() for gain in gains):
            return []
        folded = [step for norm, gain in zip(self.places.norms, gains, strict=True) for step in norm.scaled(gain)]
        return folded + stream.rotated(output_blocks(output_blocks(stream.size, side)[1], _MOST_MIXED)[1])

    def _is_hidden_read(self) -> bool:
        """Whether the batches ask for hidden states, or the checkpoint may have draft layers that the model lacks."""
        if self._probe[0].kwargs.get("output_hidden_states"):
            return True
        model = pretrained_in(self.walker.model)
        keys = [key for key, value in vars(model.config.get_text_config()).items() if value]
        ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any("mtp" in key or "nextn" in key for key in (*keys, *ignored))

    def _judge_of_ends(self, estimate: LanguageHessians, hessians: dict[str, Hessian]) -> Judge:
        """The rows of the held tokens stand for a table's."""
        ids = torch.cat([token_ids(x).flatten().cpu()[self.walker.real_tokens(x).cpu() > 0] for x in self._held])
        ids, random = ids[torch.arange(SAMPLED_ROWS, device="cpu") * len(ids) // SAMPLED_ROWS], torch.Generator()
        held = {}
        for name in hessians:
            x = estimate.held_at(name)
            held[name] = HeldRows(x, random_signs((len(x), len(ids)), random.manual_seed(0)).to(x) / len(ids) ** 0.5)
        return Judge(self.walker, hessians, held, lambda n: self.base.exact(n, ids % len(self.base.tensors[n])))

    def _logits(self, change: Change) -> Tensor:
        """Return a few of them, from a run in which nothing is rounded to 16 bits."""
        tried = self.base.then(change)

        def source(name: str) -> Any:
            if name not in self.walker.tables:
                return tried.exact(name)
            return LazyTable(functools.partial(tried.exact, name), tried.tensors[name].shape, tried.read(name).device)

        hidden = next(Walk(self.walker, self._probe, source).outputs())
        return hidden @ tried.exact(self.weights.head, slice(SAMPLED_ROWS)).T


def _prover(run: Callable[[Change], Any]) -> Callable[[Change], bool]:
    """Return a test of whether a change leaves each token's results as they are, to within float32's rounding."""
    wanted = functools.cache(lambda: [*tensors_in(run([]))])

    def proves(change: Change) -> bool:
        both = ((a, b) for a, b in zip(tensors_in(run(change)), wanted(), strict=True) if b.is_floating_point())
        return all(bool(((a - b).norm(dim=-1) <= _TOLERANCE * b.norm(dim=-1)).all()) for a, b in both)

    return proves
