"""Tuning that changes the model's own tensors and trains them all, with a copy of the float model as its teacher."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.reference import float_copy, float_weights, own_tensors, put_back, remember, unknown
from qatkit.models.weights import has_block_scales
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.padding import output_masks
from qatkit.run.runner import FLOAT
from qatkit.snapshots import Snapshot, device_of
from qatkit.support.collectives import average_over_ranks, is_distributed
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import batch_size, run_batch
from qatkit.tuning.calibration import set_ranges
from qatkit.tuning.clipping import choose_clipping
from qatkit.tuning.distillation import distillation_loss
from qatkit.tuning.layers import find_layers
from qatkit.tuning.pruning import find_pruned
from qatkit.tuning.rounding.corrections import correct_layers
from qatkit.tuning.smoothing.equalization import equalize
from qatkit.tuning.training import norms
from qatkit.tuning.training.batch_stream import Batch, BatchStream
from qatkit.tuning.training.candidate import BestState, Candidate, Tensors, TrainingStep, part_of, prefixed
from qatkit.tuning.training.optimizer import Optimizer, is_very_coarse, parameter_rates

_EQUALIZED_BATCHES = 8
_FREEZE_AT = 0.9  # The share of the steps after which batch norms keep still, for the weights to settle against.
_BATCH_NOISE = 1.25  # How much worse the loss may be on batch statistics for training to use them.
_SAME_TEACHER = 1e-3  # A loss between two models that their float types explain.


class InModel(Candidate):
    """The weights are the model's own, and the best state is a copy of them.

    Attributes:
        original: a copy of the float model, with the channels scaled as in the best state.
        live_until: the step up to which batch norms use each batch's statistics.
    """

    def __init__(
        self,
        engine: Engine,
        stream: BatchStream,
        evaluate: Callable[[], float] | None,
        steps: int,
        teacher: Callable[..., Any] | None,
        loss: Callable[..., Tensor] | None,
        round_blocks: Callable[[], None] | None,
    ) -> None:
        """``round_blocks`` makes the corrections for a language model that can be rounded block by block."""
        super().__init__(evaluate)
        self.engine, self.model, self.stream, self.steps = engine, engine.root, stream, steps
        self.teacher, self.user_loss, self.round_blocks = teacher, loss, round_blocks
        self.loss_takes_batch = loss is not None and _required_arguments(loss) > 2
        self.floats = float_weights(engine)
        if self.floats is None and teacher is None:
            raise unknown("finetune", "pass the float model as teacher=")
        # The corrections and estimates that precede training should not outlast it.
        self.sample = self.calibration_batches = [batch.inputs for batch in stream.sample[: max(8, steps // 4)]]
        self.very_coarse, self.live_until = is_very_coarse(engine), 0
        self._resumed: Tensors | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with Snapshot(self.model):
            self._copy_float_model(self.floats)
            self.learns_anew = self.steps > 0 and (self.loss_takes_batch or self._has_another_teacher())
            self.teacher = self.original.root if self.teacher is None else self.teacher
            self.pruned = find_pruned(self.engine)
            self.held_at_zero = find_pruned(self.engine, new_channels_learn=True) if self.learns_anew else self.pruned
            yield

    def start(self, state: Tensors | None) -> int:
        if state is None:
            self.keep_if_best("start")
            return 0
        step, live_until, score = state["progress"].tolist()
        self.best = BestState("resumed", -score, Snapshot(self.model, part_of(state, "best")))
        self.live_until, self._resumed = int(live_until), part_of(state, "adam")
        Snapshot(self.model, part_of(state, "model") or self.best.snapshot.values).restore()
        return int(step)

    def state(self, step: int, steps: int) -> Tensors:
        assert self.best is not None
        state = prefixed(best=self.best.snapshot.values)
        if step < steps:
            state |= prefixed(model=Snapshot(self.model).values, adam=self.optimizer.state())
        progress = [step, self.live_until, -self.best.loss]
        return state | {"progress": torch.tensor(progress, dtype=torch.float64, device="cpu")}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model)

    def finish(self) -> None:
        self._restore_best()
        if self.best is not None and self.best.stage != "start":
            # What the model has learned from labels or from another model, no later call may take away.
            floats = {} if self.learns_anew else own_tensors(self.original)
            remember(self.engine, None if self.floats is None else floats)

    def forget_steps(self) -> None:
        self._restore_best()

    def _restore_best(self) -> None:
        if self.best is not None:
            self.best.snapshot.restore()

    def _keep_or_undo(self, stage: str) -> None:
        self.keep_if_best(stage)
        self._restore_best()

    def _copy_float_model(self, floats: Tensors | None) -> None:
        self.original = float_copy(self.engine, floats)
        self.original.handlers.append(FLOAT)

    def _has_another_teacher(self) -> bool:
        if self.teacher is None:
            return False
        ours, theirs = (run_batch(self.original.root, self.sample[0], 0), self._teacher_output(self.sample[0], 0))
        try:
            distance = float(distillation_loss(ours, theirs, output_masks(self.model, self.sample[0])))
        except QuantizationError:
            return True
        return not mean_over_ranks(distance, device_of(self.model)) < _SAME_TEACHER

    # The corrections before training.

    def correct(self, between_steps: Callable[[], None]) -> None:
        if self._resumed is not None or is_sharded(self.model):
            return
        if not has_block_scales(self.engine):
            with self._from_the_float_weights(), full_precision():
                self._smooth()
                choose_clipping(self.engine, self.sample)
                self.keep_if_best("clipped")
                self._round()
        elif self.round_blocks is not None and self.floats is not None:
            self.round_blocks()
            self._keep_or_undo("rounded")

    @contextlib.contextmanager
    def _from_the_float_weights(self) -> Iterator[None]:
        """Have a model that was tuned before start over, and then compete with what it was."""
        if not self.floats:
            yield
            return
        entry, original = self.best, self.original
        assert entry is not None
        try:
            put_back(self.engine, self.floats, frozen_stay=True)
            self.best = None
            self.keep_if_best("float weights")
            yield
        finally:
            if self.best is None or entry.loss < self.best.loss:
                self.best, self.original = entry, original
                self._restore_best()

    def _smooth(self) -> None:
        """Even out the outlier channels, where each of them sets a whole token's scale."""
        if all(quantizer.format.granularity != "token" for quantizer in self.engine.quantizers.values()):
            return
        equalize(self.engine, self.sample[:_EQUALIZED_BATCHES], frozen_stay=True)
        if self.engine.activations():
            set_ranges(self.engine, self.sample)
        self._keep_or_undo("smoothed")
        still_tuned = own_tensors(self.engine).items() if self.floats else ()
        frozen = {name for name, tensor in still_tuned if isinstance(tensor, nn.Parameter) and not tensor.requires_grad}
        self._copy_float_model({name: values for name, values in (self.floats or {}).items() if name in frozen})

    def _round(self) -> None:
        """Round the weights and correct the biases, as ``refine`` does by default, but only those that may train."""
        layers = [layer for layer in find_layers(self.engine, self.sample) if layer.stored.requires_grad]
        for layer in layers:
            layer.biases = [bias if bias is not None and bias.requires_grad else None for bias in layer.biases]
        correct_layers(self.engine, self.original, layers, self.sample, ("gptq", "bias"), self.pruned)
        self._keep_or_undo("rounded")

    # Training.

    @contextlib.contextmanager
    def training(self, steps: int, checks: Collection[int]) -> Iterator[TrainingStep]:
        if self._resumed is None:
            self.live_until = self._steps_on_batch_statistics(steps)
        live_until, usual_rows = self.live_until, batch_size(self.sample[0])
        rates = parameter_rates(self.engine, relearns=self.very_coarse and live_until > 0)
        self.optimizer = Optimizer(rates, steps, self.held_at_zero, device_of(self.model))
        if self._resumed:
            self.optimizer.load(self._resumed)

        def train(batch: Batch, step: int) -> None:
            live = step < live_until and 2 * batch_size(batch.inputs) > usual_rows
            with norms.batch_statistics(self.engine) if live else contextlib.nullcontext(), torch.enable_grad():
                loss = self._loss(batch, step)
                if not loss.requires_grad:
                    raise QuantizationError("finetune: the loss has no gradient; it must depend on the model's output")
                loss.backward()
                self.optimizer.step(step)
            if step < live_until and step + 1 in (*checks, live_until):
                norms.reestimate(self.engine, self.sample)

        yield train

    def _steps_on_batch_statistics(self, steps: int) -> int:
        """Return for how long batch norms follow the batches: not at all if that adds much noise of its own."""
        last = int(_FREEZE_AT * steps)
        last = last if self.engine.plan.freeze_bn is None else min(last, self.engine.plan.freeze_bn)
        some = self.stream.sample[:1]
        lacks_variance = mean_over_ranks(batch_size(some[0].inputs) < 2, device_of(self.model))
        if not last or not norms.batch_norms(self.model) or lacks_variance:
            return 0
        some += [batch for batch in self.stream.sample[1:4] if batch_size(batch.inputs) > 1]
        still, buffers = self._mean_loss(some), Snapshot(self.model, parameters=False)
        with norms.batch_statistics(self.engine):
            live = self._mean_loss(some)
        buffers.restore()
        return last if live <= still + (_BATCH_NOISE - 1) * abs(still) else 0

    @torch.no_grad()
    def _teacher_output(self, inputs: Inputs, index: int) -> Any:
        return run_batch(self.teacher, inputs, index, "teacher")

    def _loss(self, batch: Batch, index: int) -> Tensor:
        theirs = self._teacher_output(batch.inputs, index)
        ours = run_batch(self.model, batch.inputs, index)
        if self.user_loss is None:
            masks = output_masks(self.model, batch.inputs)
            return distillation_loss(ours, theirs, masks, predictions_first=self.very_coarse)
        loss = self.user_loss(ours, theirs, *[batch.whole] * self.loss_takes_batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise QuantizationError(f"finetune: loss must return a tensor of one element, not {found}")
        return loss.reshape(())

    @full_precision()
    def _mean_loss(self, batches: list[Batch]) -> float:
        total = sum(float(self._loss(batch, index)) for index, batch in enumerate(batches))
        return mean_over_ranks(total / len(batches), device_of(self.model))

    def held_back_loss(self, stage: str) -> float:
        return self._mean_loss(self.stream.held)


def mean_over_ranks(value: float, device: torch.device) -> float:
    if not is_distributed():  # MPS has no float64, and no collectives either.
        return float(value)
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    average_over_ranks([shared])
    return float(shared)


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return 0
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
