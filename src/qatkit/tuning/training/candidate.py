"""What the trainer needs of the weights that it tunes, and how it keeps the best of their states."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from qatkit.recording.inputs import Inputs
from qatkit.support.store import Tensors
from qatkit.tuning.training.batch_stream import Batch

TrainingStep = Callable[[Batch, int], None]
"""Trains on a batch, given the number of steps before this one."""


@dataclass(frozen=True)
class BestState:
    """The best state so far: the stage that reached it, its loss, and what ``Candidate.snapshot`` returned."""

    stage: str
    loss: float
    snapshot: Any


class Candidate(ABC):
    """The weights under tuning. A subclass says where they live, and which of them train.

    Attributes:
        is_slow: whether each stage takes minutes. The state is then measured only after the last step of training.
        teacher_factor: on the time of a step, for a teacher that runs once before all the steps.
        calibration_batches: those that set the ranges of a model that has none.
        losses: by stage, the loss on the rows that are held back, or minus the user's score.
    """

    is_slow, teacher_factor = False, 1.0
    calibration_batches: list[Inputs]

    def __init__(self, evaluate: Callable[[], float] | None) -> None:
        self.evaluate = evaluate
        self.best: BestState | None = None
        self.losses: dict[str, float] = {}

    def useful_steps(self, steps: int) -> int:
        """Return how many of the steps to make."""
        return steps

    def keep_if_best(self, stage: str) -> None:
        """Measure the present state. Among equals the later one wins, as it is closer to the teacher."""
        if self.evaluate is None:
            loss = self.held_back_loss(stage)
        else:
            with self.in_model():
                loss = -self.evaluate()
        self.losses[stage] = math.inf if math.isnan(loss) else loss
        if self.best is None or loss <= self.best.loss:
            self.best = BestState(stage, self.losses[stage], self.snapshot())

    @abstractmethod
    def held_back_loss(self, stage: str) -> float:
        """Return the loss of the present state on the rows that are held back, averaged over all ranks."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Return what ``finish`` needs to give the model the present state."""

    def in_model(self) -> contextlib.AbstractContextManager[None]:
        """Have the model itself compute with the present state for a while."""
        return contextlib.nullcontext()

    # The trainer calls the rest in this order.

    @abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[None]:
        """Hold what a run needs. If the block fails, the model is left as it was."""

    @abstractmethod
    def start(self, state: Tensors | None) -> int:
        """Begin with the calibrated model, or from the ``state`` of a stopped run. Return how many steps are done."""

    @abstractmethod
    def correct(self, between_steps: Callable[[], None]) -> None:
        """Smooth, clip and round, as far as each applies and has not been done."""

    @abstractmethod
    def training(self, steps: int, checks: Collection[int]) -> contextlib.AbstractContextManager[TrainingStep]:
        """Hold what training needs. ``checks`` are the numbers of steps after which the state will be measured."""

    @abstractmethod
    def forget_steps(self) -> None:
        """Go back to the state before training, after a few steps that only served to be timed."""

    @abstractmethod
    def state(self, step: int, steps: int) -> Tensors:
        """Return what ``start`` needs to go on after ``step`` of the ``steps``.

        Its keys are a stored format, since the command's checkpoints hold them.
        """

    @abstractmethod
    def finish(self) -> None:
        """Give the model the best state."""


def prefixed(**parts: Tensors) -> Tensors:
    """Join several states into one, in which each key starts with its part's name and "/"."""
    return {f"{part}/{key}": tensor for part, state in parts.items() for key, tensor in state.items()}


def part_of(state: Tensors, part: str) -> Tensors:
    """Return one of the parts that ``prefixed`` has joined."""
    return {key.removeprefix(f"{part}/"): tensor for key, tensor in state.items() if key.startswith(f"{part}/")}
