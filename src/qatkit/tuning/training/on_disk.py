"""Tuning a language model without a second copy of it: the rounded weights wait on disk until they prove better.

Once the weights are rounded their codes stay fixed, and only scales, norms and biases train.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from qatkit.models.reference import float_weights, plain_name, remember, unknown
from qatkit.models.store import RoundedStore
from qatkit.models.weights import LazyTable, WeightSource
from qatkit.quantizers.scale_search import Rounded
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import Snapshot, parked
from qatkit.support.collectives import max_over_ranks
from qatkit.support.errors import warn
from qatkit.support.torch_internals import full_precision
from qatkit.targets import target_named
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.calibration import is_calibrated
from qatkit.tuning.hessian import LanguageHessians
from qatkit.tuning.logits import Head, divergence_gradient
from qatkit.tuning.pruning import find_pruned, off_zero
from qatkit.tuning.rounding.language import round_language_model
from qatkit.tuning.smoothing.equalization import smoothing_factors
from qatkit.tuning.smoothing.factors import ChannelFactors
from qatkit.tuning.training.batch_stream import Batch, BatchStream
from qatkit.tuning.training.candidate import Candidate, Tensors, TrainingStep, part_of, prefixed
from qatkit.tuning.training.optimizer import Optimizer
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.training.trainable import is_frozen
from qatkit.tuning.walker import Walker

_CALIBRATED_BATCHES = 8
_WRITTEN_ROWS = 4096  # At a time, since a whole table or stack is large in float32.
_RATE = 0.006  # A relative change, times the share of a grid that one step is.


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
        device: torch.device | None,
        *,
        frozen_stay: bool,
        remembers: bool,
    ) -> None:
        super().__init__(evaluate)
        if (originals := float_weights(engine)) is None:
            raise unknown("finetune", "load the float weights into the model first, or pass that model as teacher=")
        self.engine, self.stream, self.originals, self.remembers = engine, stream, originals, remembers
        self.frozen_stay = frozen_stay and not is_frozen(engine)
        self.walker = Walker(engine, device=device, floats=originals)
        self.weights, self.pruned = self.walker.weights, find_pruned(engine)
        self.names = set(filter(self._may_change, self.weights.quantizers))
        self.sample = [batch.inputs for batch in stream.sample]
        self.calibration_batches = self.sample[:_CALIBRATED_BATCHES]
        self.smoothed = ChannelFactors(self.weights.parameters, self.weights.original, self.walker.device)
        self.offsets: Tensors | None = None
        self.optimizer: Optimizer | None = None
        self._targets: tuple[Tensor, ...] = ()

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

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        uncalibrated = contextlib.nullcontext() if is_calibrated(self.engine) else Snapshot(self.engine)
        with RoundedStore() as self.store, uncalibrated:
            yield

    def start(self, state: Tensors | None) -> int:
        state = state or {}
        self._resumed = part_of(state, "offsets"), part_of(state, "adam")
        step = int(state["progress"]) if self._resumed[0] else 0
        self.store.load(part_of(state, "rounded"))
        if self.store.places:  # Its weights have the factors of the run that was stopped.
            self.smoothed.load(part_of(state, "factors"))
        state.clear()  # The rounded weights are on disk now, and the caller's dict would keep them in memory.
        self._scorer = TextScorer(self.walker, [batch.inputs for batch in self.stream.held], self.weights.original)
        self.keep_if_best("start")
        return step

    def state(self, step: int, steps: int) -> Tensors:
        offsets = {name: offset.detach() for name, offset in (self.offsets or self._resumed[0]).items()}
        adam = self._resumed[1] if self.optimizer is None else self.optimizer.state()
        state = prefixed(rounded=self.store.state(), offsets=offsets, factors=self.smoothed.state(), adam=adam)
        return state | {"progress": torch.tensor([step], device="cpu")}

    def correct(self, between_steps: Callable[[], None]) -> None:
        # After smoothing, a static range would no longer fit its channels.
        smooths = not target_named(self.engine.plan.target).ggml and not self.engine.activations()
        self.offsets = {}
        with self.engine.running(None), full_precision():
            if smooths and self.names and not self.store.places:
                self.smoothed = smoothing_factors(self.walker, self.sample, self.names)
            if self.names - self.store.places.keys():
                self._round(between_steps)
        self.keep_if_best("rounded")

    def _round(self, between_steps: Callable[[], None]) -> None:
        hessians = LanguageHessians(self.walker, self.sample, self.smoothed)
        round_language_model(
            self.walker, hessians, self.store, self.names, self.pruned, self.sample, self._source({}), between_steps
        )
        self._targets = hessians.targets

    @contextlib.contextmanager
    def training(self, steps: int, checks: Collection[int]) -> Iterator[TrainingStep]:
        walker = self.walker
        self.offsets, self.optimizer = offsets, optimizer = self._trainable_offsets(steps)
        for name, offset in self._resumed[0].items():
            offsets[name].copy_(offset)
        optimizer.load(self._resumed[1])
        self._resumed = {}, {}
        tuned = self._source(offsets)
        made_once = {name: tuned(name) for name in walker.tables}

        def source(name: str) -> Tensor:
            return made_once[name] if name in made_once else tuned(name)

        our_head, their_head = Head(walker, source), Head(walker, self.weights.original)

        @full_precision()
        def train(batch: Batch, step: int) -> None:
            # With the same weights as for the stored targets, which a resumed run may lack.
            target = self._targets[step] if step < len(self._targets) else self._target(batch.inputs, self.smoothed)
            with torch.enable_grad():
                hidden = walker.run(batch.inputs, source, quantizes_inputs=True).flatten(0, -2)
            gradient = divergence_gradient(hidden, our_head, walker.to_device(target), their_head)
            real = walker.real_tokens(batch.inputs).unsqueeze(1)
            hidden.backward(gradient * real / real.sum().clamp_min(1))
            optimizer.step(step)

        yield train
        self.optimizer = None

    def _trainable_offsets(self, steps: int) -> tuple[Tensors, Optimizer]:
        """Return offsets of zero, which lie where their parameters do, and what trains them."""
        weights = self.weights
        names = [name for layers in self.walker.layers for name in layers if name in self.store.places]
        rates = {name: _RATE * 2.0 ** -weights.quantizers[name].format.bits for name in names}
        offsets = {name: torch.zeros_like(weights.quantizers[name].learned) for name in names}  # type: ignore[arg-type]
        typical, pruned = sum(rates.values()) / max(len(rates), 1), dict[Tensor, Tensor]()
        template = template_of(self.engine.root)
        for name, vector in weights.parameters.items():
            reaches_file = name not in self.walker.idle_names and (template is None or template.lets_train(name))
            if vector.dim() == 1 and vector.requires_grad and reaches_file:
                offsets[name] = torch.zeros_like(vector, dtype=torch.float32)
                rates[name] = typical * float(self._float(name).abs().float().cpu().median())
                pruned |= {offsets[name]: self.pruned[vector]} if vector in self.pruned else {}
        by_tensor = {offsets[name].requires_grad_(): rate for name, rate in rates.items()}
        return offsets, Optimizer(by_tensor, steps, pruned, self.walker.device)

    @full_precision()
    def _target(self, inputs: Inputs, source: WeightSource) -> Tensor:
        return self.walker.run(inputs, source).flatten(0, -2).cpu()

    def held_back_loss(self) -> float:
        """Return the mean KL divergence of the next token from the float model's."""
        return self._scorer.score(self._source(self.offsets), over_ranks=True)["divergence"]

    # The tuned weights.

    def _may_change(self, name: str) -> bool:
        if name in self.weights.fixed or name in self.weights.kept:
            return False
        return not self.frozen_stay or self.weights.parameters[name].requires_grad

    def _float(self, name: str) -> Tensor:
        """Return a parameter as it is before rounding and training."""
        return self.smoothed(name) if self._may_change(name) else self.weights.present(name)

    def _rounded(self, name: str, offsets: Tensors) -> Rounded:
        (levels, scales), device = self.store.get(name), self.walker.device
        scales = scales.to(device)
        if name in offsets:
            scales = scales.moved(offsets[name].to(device), self.weights.quantizers[name].blocks.mantissa)
        return Rounded(levels.to(device), scales)

    def _source(self, offsets: Tensors | None) -> WeightSource:
        """Return the weights of a state, with gradients to its offsets."""
        weights = self.weights
        if offsets is None:
            return weights.quantized

        def source(name: str) -> Any:
            if name in self.store.places and name in weights.side_tables:
                table = self.store.get(name)
                return LazyTable(lambda ids: table.rows(ids).values(), table.levels.device)
            if name in self.store.places:
                return weights.quantizers[name].from_rows(self._rounded(name, offsets).values())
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
        before = Snapshot(self.engine.root)
        try:
            if self.offsets is not None:
                self._write(self.offsets)
            yield
        finally:
            before.restore()

    def finish(self) -> None:
        if self.best is None or (offsets := self.best.snapshot) is None:
            return
        changed = {plain_name(name): self.weights.parameters[name] for name in self._changed(offsets)}
        originals = parked(changed | self.originals) if self.remembers else None
        self._write(offsets)
        remember(self.engine, originals)

    def _changed(self, offsets: Tensors) -> list[str]:
        """An earlier run may have changed what this one leaves as it is in the float model."""
        ours = {*self.store.places, *offsets, *self.smoothed.by_tensor}
        names = filter(self._may_change, self.weights.parameters)
        return [name for name in names if name in ours or plain_name(name) in self.originals]

    def _write(self, offsets: Tensors) -> None:
        weights, source = self.weights, self._source(offsets)
        for name in self._changed(offsets):
            if name not in self.store.places:
                weights.write(name, source(name))
                continue
            parameter, quantizer = weights.parameters[name], weights.quantizers[name]
            rounded = self._rounded(name, offsets)
            rows = quantizer.as_rows(parameter.detach()).clone()
            for some in (slice(start, start + _WRITTEN_ROWS) for start in range(0, len(rows), _WRITTEN_ROWS)):
                levels = rounded.rows(some).values().to(parameter.device)
                rows[some] = off_zero(levels, levels.new_tensor(2.0**-24), rows[some])
            weights.write(name, quantizer.from_rows(rows))
            if parameter in self.pruned:
                parameter.masked_fill_(self.pruned[parameter], 0)
            quantizer.reset()
            quantizer.set_scales(rounded.scales)
