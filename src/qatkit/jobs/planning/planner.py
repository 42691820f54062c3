"""The decisions of a language model's run. The first output makes them for all, and the checkpoint keeps them."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from qatkit.deploy.labels import label_of
from qatkit.jobs.dataset import Batches, Dataset, generated_tokens, tuning_tokens
from qatkit.jobs.estimate import Estimate, RunCosts, Text
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.planning.sizing import Sizing
from qatkit.jobs.series import Series
from qatkit.jobs.settings import Settings
from qatkit.passes.recipe import Rule, as_data
from qatkit.run.attachment import detach
from qatkit.run.engine import Engine, engine_of
from qatkit.support.errors import warn
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.allocation.stand_ins import float_stand_in, rules_from, without_warnings
from qatkit.tuning.training.effort import EFFORTS, Effort


class Planner:
    """Serves one output until its tuning starts.

    Attributes:
        engines: if it is the first, those of a prepared model for it and for each later output. The later ones share
            its parameters. For a size they have guessed types, until ``choose_types``.
    """

    def __init__(
        self, series: Series, index: int, loaded: LoadedModel, example: Any, prepare: Callable[..., Any]
    ) -> None:
        """``prepare`` is the one that the loaded model has been through, with all arguments but the model."""
        self.series, self.index, self.checkpoint, self.loaded = series, index, series.checkpoint, loaded
        self._prepare, self._template, self.is_first = prepare, template_of(loaded.model), index == series.first
        self.engines: list[Engine] = []
        if not self.is_first:
            return
        if series.outputs[index].size is None:
            later = (self._stand_in(recipe=settings.loaded_recipe) for settings in series.outputs[index + 1 :])
            self.engines = [engine_of(loaded.model), *later]
        else:
            self._sizing = Sizing(loaded, example, series.outputs, series.device)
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
            text = Text(sizes, sum(sizes), sum(batch["input_ids"].numel() for batch in dataset.scoring) // ranks)
        series.estimate = found = self._costs.estimate(settings, text, time.monotonic() - series.started)
        series.say(str(found))
        is_least = settings.effort_row.tokens <= EFFORTS["quick"].tokens
        if settings.minutes and is_least and found.seconds > 60 * settings.minutes:
            warn(f"the run will take longer than --minutes {settings.minutes:g}, although it tunes on the least text")
        return found

    def choose_types(self, settings: Settings, batches: Batches, side: int) -> Settings:
        """Prepare the model again, with the rules for its size. Return the settings with the names that tell those."""

        def measured() -> Any:
            self.series.say("Choosing the types")
            return as_data(self._sizing.measured(batches, side))

        own, *others = map(rules_from, self.checkpoint.once("rules", measured)[self.index :])
        later = [self._stand_in(rules) for rules in others if self.is_first]
        detach(engine_of(self.loaded.model))
        self.engines = [engine_of(self._prepare(self.loaded.model, rules=own, template=self._template)), *later]
        if self.is_first:
            self.series.name(self.checkpoint.once("labels", lambda: [label_of(each.root) for each in self.engines]))
        named = self.series.outputs[self.index]
        return dataclasses.replace(settings, output=named.output, report=named.report)

    def with_own_steps(self, settings: Settings) -> Settings:
        """Return the settings to tune with, once the text is there and the types are known."""
        if "steps" in settings.given or (self.series.is_one and settings.size is None):
            return settings
        steps = [settings.effort_row.steps_for(engine) for engine in self.engines if engine.quantizers]
        self.checkpoint.once("holds few", lambda: not all(steps))
        return dataclasses.replace(settings, steps=settings.effort_row.steps_for(engine_of(self.loaded.model)))

    def _stand_in(self, rules: Sequence[Rule] = (), **changes: Any) -> Engine:
        with without_warnings():  # Each output gives its own, in its turn.
            model = float_stand_in(self.loaded.model)
            return engine_of(self._prepare(model, rules=rules, template=self._template, **changes))

    def _planned_text(self, settings: Settings, is_written: bool) -> Text:
        """Return this rank's text as it will be written or, if there is enough of it, read."""
        loaded, ranks = self.loaded, self.series.process.ranks
        given = (settings.eval_samples or 0) * loaded.tokens // ranks
        if is_written:
            tokens, _, scored = generated_tokens(loaded, settings, ranks)
            return Text(None, tokens, scored or given)
        tokens, batch = tuning_tokens(loaded, settings) // ranks, (settings.batch_size or 1) * loaded.tokens
        return Text([batch] * -(-tokens // batch), tokens, given)
