"""``--max-loss``: each candidate is tuned as the output will be, and judged on other samples than that is.

The checkpoint keeps each one's loss, and the tuned state of the best so far. The job takes that up as it would a
stopped run's, so the winner is not tuned twice.
"""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

import qatkit
from qatkit.jobs.dataset import CALIBRATION_BATCHES, Batches, Dataset
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.planning.sizing import Sizing, in_words, mix_of
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.scoring.blockwise import EncoderScorer, NextTokenScorer
from qatkit.jobs.scoring.loss import NO_SCORE, CandidateScorer, expected_loss
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.series import Series
from qatkit.jobs.settings import Settings
from qatkit.jobs.tasks import measures
from qatkit.passes.recipe import Rule, as_data
from qatkit.run.engine import engine_of
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError
from qatkit.support.store import Tensors
from qatkit.tuning.allocation.ladder import Loss, within_loss
from qatkit.tuning.allocation.search import stages_of
from qatkit.tuning.allocation.stand_ins import float_stand_in, without_warnings
from qatkit.tuning.training.on_disk import DiskOptions, OnDisk
from qatkit.tuning.training.trainer import Trainer

Kind = TypeVar("Kind", bound=Scorer)

_KEPT = "kept candidate"
_SEARCHED = 8  # Of the text that a model wrote, one row in so many is searched on.


def name_of(rules: Sequence[Rule]) -> str:
    """Return what the checkpoint and the store call a candidate."""
    return f"candidate{zlib.crc32(repr(as_data(rules)).encode()):08x}-"


def with_searched_rows(dataset: Dataset) -> Dataset:
    """Set aside the last of each rank's generated rows. All ranks get all of those."""
    rows = dataset.training.samples
    kept = len(rows) - len(rows) // _SEARCHED
    searched = [row for own in from_all_ranks(rows[kept:]) for row in own]
    return dataclasses.replace(
        dataset, training=dataclasses.replace(dataset.training, samples=rows[:kept]), searched=searched
    )


class Candidates:
    """All ranks tune each candidate together, and go by the first one's figure."""

    def __init__(
        self, series: Series, settings: Settings, loaded: LoadedModel, dataset: Dataset, on_disk: DiskOptions | None
    ) -> None:
        if loaded.task.measure is measures.VALUES:
            raise QuantizationError(NO_SCORE)
        self.series, self.settings, self.loaded, self.on_disk = series, settings, loaded, on_disk
        self.checkpoint, self.training, self.budget = series.checkpoint, dataset.training, settings.max_loss or 0
        self._by_labels = any(sample.label for sample in dataset.scoring.samples) and bool(loaded.outputs)
        # Too few samples to set any aside serve both ends.
        samples: Sequence[Sample] = dataset.searched or from_all_ranks(dataset.training.samples)[0]
        if not any(sample.label for sample in dataset.scoring.samples):  # The same score must count as in the end.
            samples = [sample._replace(label=None) for sample in samples]
        self.searched = Batches(loaded, list(samples), dataset.scoring.size)
        self._losses: dict[str, Loss] = {}

    def choose(self, sizing: Sizing) -> list[Rule]:
        """Return the rules of the smallest within the loss or, if there is none, of the most exact."""
        self.stand_ins = sizing.costs.space.stand_ins
        damage = functools.partial(sizing.damage, self.training, self.on_disk)
        with without_warnings():
            stages = stages_of(sizing.costs, damage, self._untuned, self.budget, is_tuned=True)
            rules, _ = within_loss(stages, self._tuned, self.budget, is_costly=True)
        if self.checkpoint.known.get(_KEPT) != name_of(rules):
            self.checkpoint.state = None  # A stopped run has measured other damage, as a GPU may.
        return rules

    def _untuned(self, rules: list[Rule]) -> Loss:
        return self._loss_of(self._compared(self._calibrated(rules)))

    def _tuned(self, rules: list[Rule]) -> Loss:
        checkpoint, name = self.checkpoint, name_of(rules)
        if name not in checkpoint.stored:
            model = self._calibrated(rules)
            scorer, state = self._tune(model, name)
            loss, label = self._loss_of(scorer), in_words(mix_of(model))
            checkpoint.require({name: [label, *loss]})
            # Each one that holds is smaller than those before, and until one does, each is more exact.
            if self._holds(loss) or not any(map(self._holds, self._losses.values())):
                checkpoint.state, checkpoint.settings[_KEPT] = state, name
            self.series.process.on_first(lambda: self._save([*self._losses, name]))
        label, *figures = checkpoint.known[name]
        loss = self._losses[name] = Loss(*figures)
        verdict = "within the budget" if self._holds(loss) else "too much to be safe"
        self.series.say(f"Candidate {len(self._losses)} ({label}) should lose {loss.points:.3g} points: {verdict}")
        return loss

    def _holds(self, loss: Loss) -> bool:
        return loss.share_of(self.budget) <= 1

    def _save(self, tried: list[str]) -> None:
        """Write the checkpoint, and free the disk that only the other candidates needed."""
        self.checkpoint.write(self.checkpoint.state or {})
        for name in set(tried) - {self.checkpoint.known[_KEPT]}:
            self.series.clear_store(name)

    def _calibrated(self, rules: list[Rule]) -> nn.Module:
        model = self.stand_ins.prepared(rules, shares_parameters=self.on_disk is not None)
        qatkit.calibrate(model, self.training.first(CALIBRATION_BATCHES))
        return model

    def _tune(self, model: nn.Module, name: str) -> tuple[Scorer, Tensors]:
        """Return a scorer that has scored the tuned model, and the state of its tuning."""
        settings, effort = self.settings, self.settings.effort_row
        if self.on_disk is None:
            tuning = Trainer(model, self.training, steps=settings.steps, effort=effort)
            tuning.run()
            return self._compared(model), tuning.state()
        # A language model shares the float weights, so its tuned ones stay in the store.
        is_encoder = self.loaded.task.reads != "passages"
        scorer = self._scorer(EncoderScorer if is_encoder else NextTokenScorer, model)
        scorer.store = self.series.store.branch(name)
        scorer.before_tuning(self.searched)
        steps = settings.steps if "steps" in settings.given else effort.steps_for(engine_of(model))
        on_disk = self.on_disk._replace(store=scorer.store, remembers=False, writes=False)
        tuning = Trainer(model, self.training, steps=steps, effort=effort, on_disk=on_disk, holds_few=True)
        tuning.run()
        assert isinstance(tuning.candidate, OnDisk)
        scorer.after_tuning(tuning.candidate.best_weights())
        with tuning.candidate.in_model() if is_encoder else contextlib.nullcontext():
            scorer.quality(self.searched)
        return scorer, tuning.state()

    def _compared(self, model: nn.Module) -> Scorer:
        scorer = self._scorer(CandidateScorer, model)
        scorer.compare(self._scorer(CandidateScorer, float_stand_in(self.loaded.model)), self.searched)
        return scorer

    def _scorer(self, kind: type[Kind], model: nn.Module) -> Kind:
        return kind(dataclasses.replace(self.loaded, model=model), self.settings, self.series.device)

    def _loss_of(self, scorer: Scorer) -> Loss:
        return from_all_ranks(expected_loss(scorer, self.searched, by_labels=self._by_labels))[0]
