"""Tuning a language model without a second copy of it: the rounded weights wait on disk until they prove better.

Training fits them block by block first. Then their codes stay fixed, and scales, norms and biases train end to end.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.models.reference import float_weights, plain_name, remember, unknown
from qatkit.models.weights import WeightSource
from qatkit.run.engine import Engine
from qatkit.snapshots import Snapshot, parked
from qatkit.support import scratch
from qatkit.support.collectives import max_over_ranks
from qatkit.support.errors import warn
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.calibration import is_calibrated
from qatkit.tuning.hessian import SIDE
from qatkit.tuning.logits import Head, divergence_gradient
from qatkit.tuning.pruning import find_pruned, off_zero
from qatkit.tuning.rounding.blockwise import BlockwiseRounding, Sharing
from qatkit.tuning.rounding.language import search_scales
from qatkit.tuning.training.batch_stream import Batch, BatchStream
from qatkit.tuning.training.candidate import Candidate, Tensors, TrainingStep, part_of, prefixed
from qatkit.tuning.training.fitting import BlockFitting
from qatkit.tuning.training.optimizer import Optimizer
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.training.trainable import is_frozen
from qatkit.tuning.training.tuned_weights import TunedWeights
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

_CALIBRATED_BATCHES = 8
_WRITTEN_ROWS = 4096  # At a time, since a whole table or stack is large in float32.


class DiskOptions(NamedTuple):
    """How a language model is tuned.

    Attributes:
        device: where each block goes in turn. By default that is where the model runs.
        store: keeps each piece of finished work. A run with the same float model and batches goes on from there.
        side: the greatest side of an output Hessian's blocks. A smaller one saves memory.
        frozen_stay: whether a weight that requires no gradient is left as it is.
        remembers: whether the float weights are kept for later calls, which may take their size on disk.
        writes: whether the model gets the result. Only one rank needs it, to write the file.
        sharing: for a run that is one of several, each with its own recipe.
    """

    device: torch.device | None = None
    store: Store | None = None
    side: int = SIDE
    frozen_stay: bool = True
    remembers: bool = True
    writes: bool = True
    sharing: Sharing | None = None


class OnDisk(Candidate):
    """The model is not written to until the end, so it serves as its own teacher.

    Attributes:
        names: the weights to round.
        present: the present state, or None for the model as it is.
        trains: whether there will be steps of training, and so the blocks are fitted.
    """

    is_slow, teacher_factor = True, 1.2

    def __init__(
        self,
        engine: Engine,
        stream: BatchStream,
        evaluate: Callable[[], float] | None,
        options: DiskOptions,
        trains: bool = False,
    ) -> None:
        super().__init__(evaluate)
        self.trains = trains
        if (originals := float_weights(engine)) is None:
            raise unknown("finetune", "load the float weights into the model first, or pass that model as teacher=")
        self.engine, self.stream, self.originals, self.options = engine, stream, originals, options
        self.frozen_stay = options.frozen_stay and not is_frozen(engine)
        self.walker = Walker(engine, device=options.device, floats=originals)
        self._work = options.store or Store()
        self.weights, self.pruned = self.walker.weights, find_pruned(engine)
        self.names = set(filter(self._may_change, self.weights.quantizers))
        self.sample = [batch.inputs for batch in stream.sample]
        self.calibration_batches = self.sample[:_CALIBRATED_BATCHES]
        self.rounding = BlockwiseRounding(self.walker, self.names, [*self._vectors()], self._work, options.sharing)
        self.present: TunedWeights | None = None
        self.optimizer: Optimizer | None = None

    def useful_steps(self, steps: int) -> int:
        """Return how many of the steps to make. A second pass over the same tokens would only learn them by heart."""
        layers, batches = self.walker.layers, torch.tensor(self.stream.length or steps, device=self.walker.device)
        steps = min(steps, -int(max_over_ranks(-batches)))  # The rank with the fewest batches decides.
        if any(layers) and all(map(self.weights.kept.issuperset, layers)):
            return 0  # The blocks are those of the checkpoint, and have no error to make up for.
        if any(layers) and all(map(self.names.isdisjoint, layers)):
            warn(
                "finetune can gain little, since the weights of all blocks are frozen and some other parameters are "
                "not, as merge_and_unload may leave them; call model.requires_grad_() first to have them all tuned"
            )
            return steps * any(self._may_change(name) for name, p in self.weights.parameters.items() if p.dim() == 1)
        return steps

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_calibrated(self.engine) else Snapshot(self.engine)

    def start(self, state: Tensors | None) -> int:
        state = state or {}
        self._resumed = part_of(state, "offsets"), part_of(state, "adam")
        if rounded := part_of(state, "rounded"):  # Checkpoints of version 1 and 2 have no store beside them.
            self.rounding.load(part_of(state, "factors"), rounded)
        with full_precision():
            search_scales(self.walker, self._work)
        self._held = [batch.inputs for batch in self.stream.held]
        self._scorer = TextScorer(self.walker, self._held, self._work.part("held"))
        self.keep_if_best("start")
        return int(state["progress"]) if self._resumed[0] else 0

    def state(self, step: int, steps: int) -> Tensors:
        trained = (self.present and self.present.offsets) or self._resumed[0]
        offsets = {name: offset.detach() for name, offset in trained.items()}
        adam = self._resumed[1] if self.optimizer is None else self.optimizer.state()
        return prefixed(offsets=offsets, adam=adam) | {"progress": torch.tensor([step], device="cpu")}

    def correct(self, between_steps: Callable[[], None]) -> None:
        with self.engine.running(None), full_precision():
            self.rounding.run(self.sample, self._held, self.options.side, self.pruned, between_steps)
        store = self.rounding.store
        rounded = TunedWeights(self.walker, self._float, {name: store for name in self.names if name in store}, {})
        self.present = rounded
        self.keep_if_best("rounded")
        if self.trains:
            with self.engine.running(None), full_precision(), torch.no_grad():
                fitting = BlockFitting(rounded, self.sample, self._held, self._work.part("fitted"))
                fitted = fitting.run(store.output_hessian, self.pruned, between_steps)
            if fitted is not rounded:
                self.present = fitted
                self.keep_if_best("fitted")
                self.present = fitted if self.losses["fitted"] <= self.losses["rounded"] else rounded

    def _vectors(self) -> Iterator[str]:
        """Yield the norms and biases that are not frozen, and whose values reach the file."""
        template = template_of(self.engine.root)
        for name, vector in self.weights.parameters.items():
            reaches_file = name not in self.walker.idle_names and (template is None or template.lets_train(name))
            if vector.dim() == 1 and vector.requires_grad and reaches_file:
                yield name

    @contextlib.contextmanager
    def training(self, steps: int, checks: Collection[int]) -> Iterator[TrainingStep]:
        assert self.present is not None
        walker, (source, optimizer) = self.walker, self.present.trainable(self._vectors(), steps, self.pruned)
        self.present, self.optimizer = source, optimizer
        for name, offset in self._resumed[0].items():
            source.offsets[name].copy_(offset)
        optimizer.load(self._resumed[1])
        self._resumed = {}, {}
        our_head, their_head = Head(walker, source), Head(walker, self.weights.original)
        targets: dict[int, Tensor] = {}

        @full_precision()
        def train(batch: Batch, step: int) -> None:
            if step not in targets:  # One pass of the float model serves all the steps whose batches are known.
                batches = self.sample[step:steps] or [batch.inputs]
                found = Walk(walker, batches, self.weights.original).outputs()
                targets.update({later: scratch.copy(x.flatten(0, -2)) for later, x in enumerate(found, step)})
            target = targets.pop(step)
            with torch.enable_grad():
                hidden = walker.run(batch.inputs, source, quantizes_inputs=True).flatten(0, -2)
            gradient = divergence_gradient(hidden, our_head, walker.to_device(target), their_head)
            real = walker.real_tokens(batch.inputs).unsqueeze(1)
            hidden.backward(gradient * real / real.sum().clamp_min(1))
            optimizer.step(step)

        yield train
        self.optimizer = None

    def forget_steps(self) -> None:
        self.present = self.present and replace(self.present, offsets={})

    def held_back_loss(self, stage: str) -> float:
        """Return the mean KL divergence of the next token from the float model's."""
        return self._scorer.score(self.present, stage)["divergence"]

    # The tuned weights.

    def best_weights(self) -> WeightSource:
        """Return those that the model is about to get."""
        return (self.best and self.best.snapshot) or self.weights.quantized

    def _may_change(self, name: str) -> bool:
        if name in self.weights.fixed or name in self.weights.kept:
            return False
        return not self.frozen_stay or self.weights.parameters[name].requires_grad

    def _float(self, name: str) -> Tensor:
        """Return a parameter as it is before rounding and training."""
        return self.rounding.source(name) if self._may_change(name) else self.weights.present(name)

    # Writing them to the model.

    def snapshot(self) -> TunedWeights | None:
        """Offsets need no copy, since nothing trains after they have been measured."""
        return self.present

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        before = Snapshot(self.engine.root, shares_mapped=True)
        try:
            if self.present is not None:
                self._write(self.present)
            yield
        finally:
            before.restore()

    def finish(self) -> None:
        """The best state becomes the present one, also if the model is not to get it."""
        self.present = state = self.best.snapshot if self.best else None
        if state is None or not self.options.writes:
            return
        # A mapped weight gets another file, so ``parked`` keeps its present data without a copy.
        changed = {plain_name(name): self.weights.parameters[name].data for name in self._changed(state)}
        originals = parked(changed | self.originals) if self.options.remembers else None
        self._write(state)
        remember(self.engine, originals)

    def _changed(self, state: TunedWeights) -> list[str]:
        """An earlier run may have changed what this one leaves as it is in the float model."""
        ours = {*state.rounded, *state.offsets, *self.rounding.source.by_tensor}
        names = filter(self._may_change, self.weights.parameters)
        return [name for name in names if name in ours or plain_name(name) in self.originals]

    def _write(self, state: TunedWeights) -> None:
        names = self._changed(state)
        self.weights.write((n, self._tuned_weight(n, state) if n in state.rounded else state(n)) for n in names)
        for name in filter(state.rounded.__contains__, names):
            self.weights.quantizers[name].reset()
            self.weights.quantizers[name].set_scales(state.codes(name).scales)

    def _tuned_weight(self, name: str, state: TunedWeights) -> Tensor:
        """Return a rounded weight in its parameter's type, and where that is."""
        parameter, quantizer = self.weights.parameters[name], self.weights.quantizers[name]
        rounded = state.codes(name)
        rows = parameter.new_empty(rounded.levels.shape)
        for some in (slice(start, start + _WRITTEN_ROWS) for start in range(0, len(rows), _WRITTEN_ROWS)):
            levels = state.values(rounded.rows(some))
            rows[some] = off_zero(levels, levels.new_full((), 2.0**-24), levels.to(rows.dtype))
        weight = quantizer.from_rows(rows)
        return weight.masked_fill_(self.pruned[parameter], 0) if parameter in self.pruned else weight
