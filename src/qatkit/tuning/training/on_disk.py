"""Tuning a language model without a second copy of it: the rounded weights wait on disk until they prove better.

Once the weights are rounded their codes stay fixed, and only scales, norms and biases train.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.models.reference import float_weights, plain_name, remember, unknown
from qatkit.models.store import RoundedStore
from qatkit.models.weights import LazyTable, WeightSource
from qatkit.quantizers.scale_search import Rounded
from qatkit.run.engine import Engine
from qatkit.snapshots import Snapshot, parked
from qatkit.support import scratch
from qatkit.support.collectives import from_all_ranks, max_over_ranks
from qatkit.support.errors import warn
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.calibration import is_calibrated
from qatkit.tuning.hessian import SIDE
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.logits import Head, divergence_gradient
from qatkit.tuning.pruning import find_pruned, off_zero
from qatkit.tuning.rounding.language import round_language_model, search_scales
from qatkit.tuning.smoothing.equalization import smoothing_factors
from qatkit.tuning.smoothing.factors import ChannelFactors
from qatkit.tuning.training.batch_stream import Batch, BatchStream
from qatkit.tuning.training.candidate import Candidate, Tensors, TrainingStep, part_of, prefixed
from qatkit.tuning.training.optimizer import Optimizer
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.training.trainable import is_frozen
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

_CALIBRATED_BATCHES = 8
_WRITTEN_ROWS = 4096  # At a time, since a whole table or stack is large in float32.
_RATE = 0.006  # A relative change, times the share of a grid that one step is.


class DiskOptions(NamedTuple):
    """How a language model is tuned.

    Attributes:
        device: where each block goes in turn. By default that is where the model runs.
        store: keeps each piece of finished work. A run with the same float model and batches goes on from there.
        side: the greatest side of an output Hessian's blocks. A smaller one saves memory.
        frozen_stay: whether a weight that requires no gradient is left as it is.
        remembers: whether the float weights are kept for later calls, which may take their size on disk.
        writes: whether the model gets the result. Only one rank needs it, to write the file.
    """

    device: torch.device | None = None
    store: Store | None = None
    side: int = SIDE
    frozen_stay: bool = True
    remembers: bool = True
    writes: bool = True


class OnDisk(Candidate):
    """The model is not written to until the end, so it serves as its own teacher.

    A state of the tuned weights is a dict of offsets on those in the store, or None for the model as it is.

    Attributes:
        names: the weights to round.
        smoothed: the float model's weights with the factors of smoothing in them.
        offsets: the present state. By the name of a rounded weight, it has the logarithm of a factor on each of its
            scales. For a norm or a bias, it has what is added to that.
    """

    is_slow = True

    def __init__(
        self,
        engine: Engine,
        stream: BatchStream,
        evaluate: Callable[[], float] | None,
        options: DiskOptions,
    ) -> None:
        super().__init__(evaluate)
        if (originals := float_weights(engine)) is None:
            raise unknown("finetune", "load the float weights into the model first, or pass that model as teacher=")
        self.engine, self.stream, self.originals, self.options = engine, stream, originals, options
        self.frozen_stay = options.frozen_stay and not is_frozen(engine)
        self.walker = Walker(engine, device=options.device, floats=originals)
        self._work = options.store or Store()
        self.store = RoundedStore(self._work)
        self.weights, self.pruned = self.walker.weights, find_pruned(engine)
        self.names = set(filter(self._may_change, self.weights.quantizers))
        self.sample = [batch.inputs for batch in stream.sample]
        self.calibration_batches = self.sample[:_CALIBRATED_BATCHES]
        self.smoothed = ChannelFactors(self.weights.parameters, self.weights.original, self.walker.device)
        self.offsets: Tensors | None = None
        self.optimizer: Optimizer | None = None
        self._stored: set[str] = set()  # The names that have been rounded.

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
            self._work.once("factors", lambda: part_of(state, "factors"))
            self.store.load(rounded)
        with full_precision():
            search_scales(self.walker, self._work)
        held = [batch.inputs for batch in self.stream.held]
        self._scorer = TextScorer(self.walker, held, self._work.part("held"))
        self.keep_if_best("start")
        return int(state["progress"]) if self._resumed[0] else 0

    def state(self, step: int, steps: int) -> Tensors:
        offsets = {name: offset.detach() for name, offset in (self.offsets or self._resumed[0]).items()}
        adam = self._resumed[1] if self.optimizer is None else self.optimizer.state()
        return prefixed(offsets=offsets, adam=adam) | {"progress": torch.tensor([step], device="cpu")}

    def correct(self, between_steps: Callable[[], None]) -> None:
        self.offsets = {}
        with self.engine.running(None), full_precision():
            self.smoothed.load(self._work.once("factors", self._smoothing_factors))
            if waiting := set().union(*from_all_ranks({name for name in self.names if name not in self.store})):
                estimate = LanguageHessians(self.walker, self.sample, self.smoothed, self._work, self.options.side)
                round_language_model(estimate, self.store, waiting, self.pruned, between_steps)
        self._stored = {name for name in self.names if name in self.store}
        self.keep_if_best("rounded")

    def _smoothing_factors(self) -> Tensors:
        """After smoothing, a static range would no longer fit its channels."""
        if self.engine.activations() or not self.names:
            return {}
        return smoothing_factors(self.walker, self.sample, {*self.names, *self._vectors()}).state()

    def _vectors(self) -> Iterator[str]:
        """Yield the norms and biases that are not frozen, and whose values reach the file."""
        template = template_of(self.engine.root)
        for name, vector in self.weights.parameters.items():
            reaches_file = name not in self.walker.idle_names and (template is None or template.lets_train(name))
            if vector.dim() == 1 and vector.requires_grad and reaches_file:
                yield name

    @contextlib.contextmanager
    def training(self, steps: int, checks: Collection[int]) -> Iterator[TrainingStep]:
        walker = self.walker
        self.offsets, self.optimizer = offsets, optimizer = self._trainable_offsets(steps)
        for name, offset in self._resumed[0].items():
            offsets[name].copy_(offset)
        optimizer.load(self._resumed[1])
        self._resumed = {}, {}
        source = self._source(offsets)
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

    def _trainable_offsets(self, steps: int) -> tuple[Tensors, Optimizer]:
        """Return offsets of zero, which lie where their parameters do, even on disk, and what trains them."""
        weights = self.weights
        names = [name for layers in self.walker.layers for name in layers if name in self._stored]
        rates = {name: _RATE * 2.0 ** -weights.quantizers[name].format.bits for name in names}
        offsets = {name: scratch.zeros_like(weights.quantizers[name].learned) for name in names}  # type: ignore[arg-type]
        typical, pruned = sum(rates.values()) / max(len(rates), 1), dict[Tensor, Tensor]()
        for name in self._vectors():
            vector = weights.parameters[name]
            offsets[name] = torch.zeros_like(vector, dtype=torch.float32)
            rates[name] = typical * float(self._float(name).abs().float().cpu().median())
            pruned |= {offsets[name]: self.pruned[vector]} if vector in self.pruned else {}
        by_tensor = {offsets[name].requires_grad_(): rate for name, rate in rates.items()}
        return offsets, Optimizer(by_tensor, steps, pruned, self.walker.device)

    def held_back_loss(self) -> float:
        """Return the mean KL divergence of the next token from the float model's."""
        stage = "start" if self.offsets is None else "distilled" if self.offsets else "rounded"
        return self._scorer.score(self._source(self.offsets), stage)["divergence"]

    # The tuned weights.

    def best_weights(self) -> WeightSource:
        """Return those that the model is about to get."""
        return self._source(None if self.best is None else self.best.snapshot)

    def _may_change(self, name: str) -> bool:
        if name in self.weights.fixed or name in self.weights.kept:
            return False
        return not self.frozen_stay or self.weights.parameters[name].requires_grad

    def _float(self, name: str) -> Tensor:
        """Return a parameter as it is before rounding and training."""
        return self.smoothed(name) if self._may_change(name) else self.weights.present(name)

    def _rounded(self, name: str, offsets: Tensors) -> Rounded:
        levels, scales = self.store.get(name)
        if name in offsets:
            device, mantissa = self.walker.device, self.weights.quantizers[name].blocks.mantissa
            scales = scales.to(device).moved(offsets[name].to(device), mantissa)
        return Rounded(levels, scales)

    def _values(self, rounded: Rounded) -> Tensor:
        return rounded.scales.to(self.walker.device).values(rounded.levels.to(self.walker.device))

    def _source(self, offsets: Tensors | None) -> WeightSource:
        """Return the weights of a state, with gradients to its offsets."""
        weights = self.weights
        if offsets is None:
            return weights.quantized

        def source(name: str) -> Any:
            if name in self._stored and name in weights.tables:
                table = self.store.get(name)
                return LazyTable(lambda ids: self._values(table.rows(ids)), table.levels.shape, table.levels.device)
            if name in self._stored:
                return weights.quantizers[name].from_rows(self._values(self._rounded(name, offsets)))
            if name in weights.quantizers:
                return weights.quantized(name)
            stored = self._float(name)
            if name not in offsets:
                return stored
            exact = stored.float() + offsets[name].to(stored.device)
            return exact.detach().to(stored.dtype).float() + (exact - exact.detach())

        return source

    # Writing them to the model.

    def snapshot(self) -> Tensors | None:
        """Offsets need no copy, since nothing trains after they have been measured."""
        return self.offsets

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        before = Snapshot(self.engine.root, shares_mapped=True)
        try:
            if self.offsets is not None:
                self._write(self.offsets)
            yield
        finally:
            before.restore()

    def finish(self) -> None:
        if self.best is None or (offsets := self.best.snapshot) is None or not self.options.writes:
            return
        # A mapped weight gets another file, so ``parked`` keeps its present data without a copy.
        changed = {plain_name(name): self.weights.parameters[name].data for name in self._changed(offsets)}
        originals = parked(changed | self.originals) if self.options.remembers else None
        self._write(offsets)
        remember(self.engine, originals)

    def _changed(self, offsets: Tensors) -> list[str]:
        """An earlier run may have changed what this one leaves as it is in the float model."""
        ours = {*self._stored, *offsets, *self.smoothed.by_tensor}
        names = filter(self._may_change, self.weights.parameters)
        return [name for name in names if name in ours or plain_name(name) in self.originals]

    def _write(self, offsets: Tensors) -> None:
        source, names = self._source(offsets), self._changed(offsets)
        self.weights.write((n, self._tuned_weight(n, offsets) if n in self._stored else source(n)) for n in names)
        for name in filter(self._stored.__contains__, names):
            self.weights.quantizers[name].reset()
            self.weights.quantizers[name].set_scales(self._rounded(name, offsets).scales)

    def _tuned_weight(self, name: str, offsets: Tensors) -> Tensor:
        """Return a rounded weight in its parameter's type, and where that is."""
        parameter, quantizer = self.weights.parameters[name], self.weights.quantizers[name]
        rounded = self._rounded(name, offsets)
        rows = parameter.new_empty(rounded.levels.shape)
        for some in (slice(start, start + _WRITTEN_ROWS) for start in range(0, len(rows), _WRITTEN_ROWS)):
            levels = self._values(rounded.rows(some))
            rows[some] = off_zero(levels, levels.new_full((), 2.0**-24), levels.to(rows.dtype))
        weight = quantizer.from_rows(rows)
        return weight.masked_fill_(self.pruned[parameter], 0) if parameter in self.pruned else weight
