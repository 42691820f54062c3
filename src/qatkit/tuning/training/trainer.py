"""The trainer: one run of tuning for any prepared model, which can be stopped and taken up by another process.

A run calibrates; smooths, clips and rounds; trains by distillation; and leaves the model in the best state that it
reached on rows that were held back. Where the weights live meanwhile, and which of them train, is up to a
``Candidate``: ``InModel`` for most models, and ``OnDisk`` for a language model that is rounded block by block.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.weights import has_block_scales
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import device_of, evaluating
from qatkit.support.collectives import from_all_ranks, rank_count
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.sharding import reshard
from qatkit.tuning.batches import tuning_modes
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.training.batch_stream import FIRST_BATCHES, BatchStream
from qatkit.tuning.training.candidate import Candidate, Tensors
from qatkit.tuning.training.costs import TuningCosts
from qatkit.tuning.training.effort import DEFAULT_EFFORT, EFFORTS, Effort, effort_within, hidden_size
from qatkit.tuning.training.in_model import InModel, mean_over_ranks
from qatkit.tuning.training.on_disk import DiskOptions, OnDisk
from qatkit.tuning.training.trainable import thawed, trains_adapters
from qatkit.tuning.walker import Walker

_CHECKS = (0.25, 0.5, 0.75)  # The shares of the steps after which the state is measured, as it is after the last.
_STEPS = 300
_TIMED_STEPS = 3  # The first of these pays for kernels and fresh pages, and does not count.
_USED_TIME = 0.9  # Measuring the states takes the rest.


class Trainer:
    """Tunes a prepared model in place. Ctrl-C leaves the best state so far, and any other failure the first.

    Attributes:
        steps: how many steps it trains, which for a language model is at most one pass over the batches.
        step: how many of them are done.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        steps: int | None = None,
        teacher: Callable[..., Any] | None = None,
        loss: Callable[..., Tensor] | None = None,
        evaluate: Callable[[nn.Module], float] | None = None,
        effort: Effort | None = None,
        minutes: float | None = None,
        on_disk: DiskOptions | None = None,
        holds_few: bool = False,
    ) -> None:
        """The arguments are those of ``finetune``. With ``minutes``, the steps are as many as fit in what is left.

        Args:
            on_disk: has it use ``OnDisk``; ask ``why_not_blockwise`` first. By default that is used wherever it can be.
            holds_few: whether to hold back only the rows of a run without steps, whose Hessians this one shares.
        """
        self.engine = engine = engine_of(model)
        self.step, self._teacher, self._is_timed = 0, teacher, False
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        score = evaluate and functools.partial(_evaluated, evaluate, engine.root)
        by_blocks = on_disk or (has_block_scales(engine) and not (trains_adapters(engine) or why_not_blockwise(engine)))
        if on_disk is None and by_blocks and teacher is None and loss is None:
            on_disk = DiskOptions()
        if minutes is not None and effort is None and by_blocks:
            costs = TuningCosts(Walker(engine, device=on_disk and on_disk.device))
            effort = from_all_ranks(effort_within(60 * minutes, costs.seconds_of))[0]
        if steps is None and effort is not None:
            steps = round(_STEPS * effort.step_factor) if on_disk is None else effort.steps_for(engine)
        self.steps = _STEPS if steps is None else steps
        usual = effort or EFFORTS[DEFAULT_EFFORT]
        tokens = usual.tokens_for(hidden_size(engine.root)) // rank_count() if by_blocks else 0
        count = 1 if by_blocks and effort else FIRST_BATCHES
        holds_back = on_disk is not None or evaluate is None
        few = on_disk is not None and (holds_few or not self.steps)
        self.stream = BatchStream(engine, batches, holds_back=holds_back, count=count, tokens=tokens, holds_few=few)
        self.candidate: Candidate
        if on_disk is not None:
            self.candidate = OnDisk(engine, self.stream, score, on_disk, trains=self.steps > 0)
            self.steps = self.candidate.useful_steps(self.steps)
        else:
            round_blocks = functools.partial(_round_blocks, engine, self.stream) if by_blocks else None
            self.candidate = InModel(engine, self.stream, score, self.steps, teacher, loss, round_blocks)

    @property
    def is_worth_saving(self) -> bool:
        """Whether the finished run took long enough to deserve a checkpoint."""
        return self.steps > 0 or self.candidate.is_slow

    def state(self) -> Tensors:
        """Return what ``run`` needs to go on from here. Call it from ``between_steps`` or ``at_end``."""
        planned = {"steps": torch.tensor([self.steps], device="cpu")} if self._is_timed else {}
        return self.candidate.state(self.step, self.steps) | planned

    def run(
        self,
        *,
        state: Tensors | None = None,
        between_steps: Callable[[], None] = lambda: None,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Tune, from the start or from the ``state`` of a run with the same float model, batches and steps."""
        candidate, interrupt = self.candidate, None
        with self._undisturbed(), thawed(self.engine), candidate.opened():
            try:
                if not is_calibrated(self.engine):
                    set_ranges(self.engine, candidate.calibration_batches)
                self.step = candidate.start(state)
                candidate.correct(between_steps)
                if state is not None and "steps" in state:
                    self.steps, self._is_timed = int(state["steps"]), True
                elif self.steps and self._deadline is not None:
                    self.steps, self._is_timed = self._steps_until(self._deadline), True
                if self.steps:
                    self._train(between_steps)
                    candidate.keep_if_best("distilled")
                at_end()
            except KeyboardInterrupt as error:
                if candidate.best is None:
                    raise
                interrupt = error
            candidate.finish()
        if interrupt is not None:
            raise interrupt

    def _steps_until(self, deadline: float) -> int:
        """Time a few steps, undo them, and return how many more fit."""
        if not all(from_all_ranks(time.monotonic() < deadline)):
            return 0
        ends = []
        with self.candidate.training(_TIMED_STEPS, ()) as train:
            for step, batch in enumerate(itertools.islice(self.stream.sample * _TIMED_STEPS, _TIMED_STEPS)):
                train(batch, step)
                torch.zeros(1, device=device_of(self.engine.root)).tolist()  # This waits for a GPU.
                ends.append(time.monotonic())
        self.candidate.forget_steps()
        seconds = max(ends[-1] - ends[0], 1e-3) / (_TIMED_STEPS - 1) * self.candidate.teacher_factor
        steps = max(0, min(from_all_ranks(int(_USED_TIME * (deadline - ends[-1]) / seconds))))
        return self.candidate.useful_steps(steps)

    def _train(self, between_steps: Callable[[], None]) -> None:
        candidate = self.candidate
        checks = {math.ceil(self.steps * share) for share in _CHECKS if not candidate.is_slow} - {self.steps}
        with candidate.training(self.steps, checks) as train:
            batches = itertools.islice(enumerate(self.stream), self.step, self.steps) if self.step < self.steps else ()
            for step, batch in track(batches, "Fine-tuning", self.steps, done=self.step, piped=candidate.is_slow):
                between_steps()
                train(batch, step)
                if step + 1 in checks:
                    candidate.keep_if_best(f"step {step + 1}")
                self.step = step + 1

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Work in eval mode, which is what gets deployed, and give back the modes, gradients and random state."""
        model = self.engine.root
        gradients = {parameter: parameter.grad for parameter in model.parameters()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(tuning_modes(self.engine, in_float32=isinstance(self.candidate, OnDisk)))
            for module in (model, self._teacher):
                if isinstance(module, nn.Module):
                    stack.enter_context(evaluating(module, keep_buffers=False))
            if any(p.is_cuda for m in model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()):
                # cuDNN has no backward in eval mode. Its ``flags`` would reset the user's other settings.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            try:
                model.zero_grad()
                yield
            finally:
                reshard(model)
                for parameter, gradient in gradients.items():
                    parameter.grad = gradient


def _round_blocks(engine: Engine, stream: BatchStream) -> None:
    """Round a language model block by block, before all its weights train on the user's teacher or loss."""
    known = engine.plan.tuned, engine.float_weights
    try:
        batches = [batch.whole for batch in stream.sample]
        Trainer(engine.root, batches, steps=0, on_disk=DiskOptions(remembers=False)).run()
    finally:  # The outer run settles these at its end.
        engine.plan.tuned, engine.float_weights = known


def _evaluated(evaluate: Callable[[nn.Module], float], model: nn.Module) -> float:
    try:
        score = evaluate(model)
    finally:
        model.eval()
    if not isinstance(score, Tensor | int | float) and not hasattr(score, "__float__"):
        raise QuantizationError(f"finetune: evaluate must return a number, not {type(score).__name__}")
    return mean_over_ranks(float(score), device_of(model))
