"""A run's widths, and a language model's effort and steps. The first output decides, and the checkpoint keeps that."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from qatkit.jobs.dataset import Batches, Dataset, generated_tokens, tuning_tokens
from qatkit.jobs.estimate import Estimate, RunCosts, TextSize
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.planning.candidates import Candidates, name_of
from qatkit.jobs.planning.sizing import Sizing, label_of
from qatkit.jobs.series import Series
from qatkit.jobs.settings import Settings
from qatkit.passes.recipe import Rule, as_data
from qatkit.run.attachment import detach
from qatkit.run.engine import Engine, engine_of
from qatkit.support.errors import warn
from qatkit.targets import TARGETS
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.allocation.stand_ins import float_stand_in, rules_from, without_warnings
from qatkit.tuning.training.effort import EFFORTS, Effort
from qatkit.tuning.training.on_disk import DiskOptions


class Planner:
    """Serves one output until its tuning starts.

    Attributes:
        engines: if it is the first, those of a prepared model for it and for each later output. The later ones share
            its parameters. For a size they have guessed types, until ``finish``.
    """

    def __init__(
        self, series: Series, index: int, loaded: LoadedModel, example: Any, prepare: Callable[..., Any]
    ) -> None:
        """``prepare`` is the one that the loaded model has been through, with all arguments but the model."""
        self.series, self.index, self.checkpoint, self.loaded = series, index, series.checkpoint, loaded
        self._prepare, self._template, self.is_first = prepare, template_of(loaded.model), index == series.first
        self.engines: list[Engine] = []
        self._example, own = example, series.outputs[index]
        if not self.is_first or not TARGETS[own.target].is_for_language_models:
            return
        if own.chooses_bits:
            self._sizing = self._sizing_on(None)
        if own.size is None:
            later = (self._stand_in(recipe=settings.loaded_recipe) for settings in series.outputs[index + 1 :])
            self.engines = [engine_of(loaded.model), *later]
        else:
            self.engines = [self._stand_in(rules) for rules in self._sizing.guessed()[index:]]
        folder = self.checkpoint.folder
        done = folder if self.checkpoint.state is not None and folder.is_dir() else None
        self._costs = RunCosts(self.engines, series.device, done)

    def with_effort(self, settings: Settings, *, writes_text: bool) -> Settings:
        """Return the settings that say how much text there is. That goes by the output with the most steps."""
        if settings.minutes:
            left = self.series.started + 60 * settings.minutes - time.monotonic()
            given = left, settings, lambda trial: self._planned_text(trial, writes_text)
            fitted = self.checkpoint.once("effort", lambda: self._costs.effort_within(*given))
            settings = dataclasses.replace(settings, fitted=Effort(*fitted))
        # A stopped run keeps its own steps, although this release may have another default.
        steps = self.checkpoint.once("--steps", lambda: max(map(settings.effort_row.steps_for, self.engines)))
        return dataclasses.replace(settings, steps=steps)

    def estimate(self, settings: Settings, dataset: Dataset | None) -> Estimate:
        """Say what the run will take, and refuse it if that can't fit. Without a dataset, the model writes its text."""
        series, ranks, text = self.series, self.series.process.ranks, None
        if series.estimate is not None:
            return series.estimate
        if dataset is None:
            amounts = generated_tokens(self.loaded, settings, ranks)
            self.checkpoint.require({"--max-length or --eval-samples": amounts}, shown=False)
            text = self._planned_text(settings, is_written=True)
        elif not settings.is_float:
            sizes = [batch["input_ids"].numel() for batch in dataset.training]
            text = TextSize(sizes, sum(sizes), sum(batch["input_ids"].numel() for batch in dataset.scoring) // ranks)
        series.estimate = found = self._costs.estimate(settings, text, time.monotonic() - series.started)
        series.say(
            str(found) + ". --max-loss repeats the tuning for a few candidates" * (settings.max_loss is not None)
        )
        is_least = settings.effort_row.tokens <= EFFORTS["quick"].tokens
        if settings.minutes and is_least and found.seconds > 60 * settings.minutes:
            warn(f"the run will take longer than --minutes {settings.minutes:g}, although it tunes on the least text")
        return found

    def finish(
        self, settings: Settings, dataset: Dataset, on_disk: DiskOptions | None
    ) -> tuple[Settings, DiskOptions | None]:
        """Make the last decisions, once the data is there. Only a language model has options ``on_disk``."""
        if settings.chooses_bits:
            settings = self._choose_types(settings, dataset, on_disk)
        if on_disk is None:
            return settings, None
        if settings.max_loss is not None:  # The chosen candidate's work is there.
            on_disk = on_disk._replace(store=self.series.store.branch(name_of(self._rules)))
        if on_disk.sharing is not None:
            later = [engine for engine in self.engines[1:] if engine.quantizers]
            on_disk = on_disk._replace(sharing=on_disk.sharing._replace(later=later))
        settings = self._with_own_steps(settings)
        self.series.process.on_first(self.checkpoint.write_early)
        return settings, on_disk

    def _choose_types(self, settings: Settings, dataset: Dataset, on_disk: DiskOptions | None) -> Settings:
        """Prepare the model again, with the rules for its size or loss. Return the settings with their names."""

        def chosen() -> Any:
            sizing = self._sizing if on_disk else self._sizing_on(dataset.training)
            self.series.say("Choosing the types")
            if settings.size is not None:
                return as_data(sizing.measured(dataset.training, on_disk))
            return as_data([Candidates(self.series, settings, self.loaded, dataset, on_disk).choose(sizing)])

        self.series.process.on_first(self.checkpoint.write_early)
        own, *others = map(rules_from, self.checkpoint.once("rules", chosen)[self.index :])
        if on_disk is None:  # It is prepared beside its example.
            self.loaded.model.cpu()
        later = [self._stand_in(rules) for rules in others if self.is_first]
        detach(engine_of(self.loaded.model))
        self.engines = [engine_of(self._prepare(self.loaded.model, rules=own, template=self._template)), *later]
        if self.is_first:
            self.series.name(self.checkpoint.once("labels", lambda: [label_of(each.root) for each in self.engines]))
        if on_disk is None:
            self.loaded.model.to(self.series.device)
        self._rules, named = own, self.series.outputs[self.index]
        return dataclasses.replace(settings, output=named.output, report=named.report)

    def _with_own_steps(self, settings: Settings) -> Settings:
        """Return the settings to tune with, once the text is there and the types are known."""
        if settings.max_loss is not None:  # As for each of its candidates.
            self.checkpoint.once("holds few", lambda: True)
        if "steps" in settings.given or (self.series.is_one and not settings.chooses_bits):
            return settings
        steps = [settings.effort_row.steps_for(engine) for engine in self.engines if engine.quantizers]
        self.checkpoint.once("holds few", lambda: not all(steps))
        return dataclasses.replace(settings, steps=settings.effort_row.steps_for(engine_of(self.loaded.model)))

    def _sizing_on(self, batches: Batches | None) -> Sizing:
        sizing = Sizing(self.loaded, self._example, self.series.device, batches)
        if self.series.outputs[self.index].size is not None:
            sizing.require_sizes(self.series.outputs)
        return sizing

    def _stand_in(self, rules: Sequence[Rule] = (), **changes: Any) -> Engine:
        with without_warnings():  # Each output gives its own, in its turn.
            model = float_stand_in(self.loaded.model)
            return engine_of(self._prepare(model, rules=rules, template=self._template, **changes))

    def _planned_text(self, settings: Settings, is_written: bool) -> TextSize:
        """Return this rank's text as it will be written or, if there is enough of it, read."""
        loaded, ranks = self.loaded, self.series.process.ranks
        given = settings.eval_samples * loaded.tokens // ranks
        if is_written:
            tokens, _, scored = generated_tokens(loaded, settings, ranks)
            return TextSize(None, tokens, scored or given)
        tokens, batch = tuning_tokens(loaded, settings) // ranks, settings.batch_size * loaded.tokens
        return TextSize([batch] * -(-tokens // batch), tokens, given)
