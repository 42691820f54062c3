"""The pipeline behind ``qatkit quantize``, for every kind of model: load, read, tune, write and score."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import qatkit
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.deploy.verify.tokens import check_tokenizer
from qatkit.jobs import devices, loading, ranks, shortages, training
from qatkit.jobs.checkpoint import model_digest, recipe_for, resumable
from qatkit.jobs.dataset import (
    CALIBRATION_BATCHES,
    Batches,
    Dataset,
    built_in,
    built_in_dataset,
    generate_dataset,
    generated_tokens,
    read_dataset,
)
from qatkit.jobs.estimate import Estimate, Text, estimate
from qatkit.jobs.options import Options
from qatkit.jobs.output import Output
from qatkit.jobs.scoring import quality, speed
from qatkit.jobs.scoring.comparison import FileScorer
from qatkit.jobs.scoring.encoders import EncoderScorer
from qatkit.jobs.scoring.next_tokens import NextTokenScorer, SizeScorer
from qatkit.jobs.scoring.scorer import Score, Scorer
from qatkit.jobs.settings import Settings, settle
from qatkit.jobs.tasks import Task, has_towers
from qatkit.models import shipped
from qatkit.models.encoders import SentenceEncoder
from qatkit.run.engine import engine_of, find_engine
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.printing import counted
from qatkit.targets import TARGETS
from qatkit.targets.matching import require_config
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.training.effort import EFFORTS
from qatkit.tuning.training.on_disk import DiskOptions

_REPORTED_BATCHES = 2
_EXAMPLE_TEXT = "Hello, world."


class Results(NamedTuple):
    """What a finished run has to tell.

    Attributes:
        scores: by stage, from "float" to the model that was written.
        conditions: sentences that say on what data, and in what runtime, the scores were measured.
        ruined: why nobody would ship the file, and what to try, if its scores say so.
        why_slower: the likeliest cause and what to do, if the file is slower than the float one.
        data: what ``--json`` prints.
    """

    export: qatkit.ExportResult
    report: qatkit.Report | None
    scores: dict[str, Score]
    conditions: str
    ruined: str | None
    why_slower: str | None
    data: dict[str, Any]


def run_job(options: Options, say: Callable[[str], None]) -> Results | Estimate | None:
    """Quantize a model, and tell the progress to ``say``. Under torchrun, only the first rank gets the results.

    A dry run gives only the estimate.
    """
    with shortages.named("try a smaller --batch-size or --max-length, or another --device"):
        return Job(settle(options), say).run()


class Job:
    """One run. Every rank calibrates and tunes, and the first one alone writes and scores.

    What depends on the kind of model is in its ``Task``. A runtime of language models, such as llama.cpp, takes models
    that may not fit in memory. Those stay in their files and their own dtype, go to the device block by block, and are
    scored without a float file. All that grows with such a model lies on disk, beside the output.
    """

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.settings, self.say, self.target = settings, say, TARGETS[settings.target]
        self.device, self.output, self.stop = devices.choose(settings.device), Output(settings), training.StopSignals()
        self.estimate: Estimate | None = None
        self._started = time.monotonic()

    def run(self) -> Results | Estimate | None:
        with self.stop.listening(), contextlib.ExitStack() as stack:
            self.process = ranks.join(self.device)
            if self.process.rank == 0:
                stack.enter_context(self.output.claimed())
            stack.enter_context(scratch.located(self.settings.base.parent))
            self.checkpoint = stack.enter_context(resumable(self.settings, self.process.rank, self.say))
            self._load()
            if self.target.is_for_language_models and not self.is_encoder:
                self._prepare()  # The recipe says how many steps need text.
                self._read()
            else:
                self._read()
                self._prepare()
            if self.target.is_for_language_models:
                self._estimate()
            steps = 0 if self.settings.is_float or self.settings.dry_run else self._tune()
            self.process.leave()
            if self.process.rank or self.settings.dry_run:
                return None if self.process.rank else self.estimate
            results = self._write_and_score(steps)
            self.checkpoint.delete()
        return results

    @property
    def writes_text(self) -> bool:
        return self.settings.data is None and self.target.is_for_language_models and not self.is_encoder

    @property
    def is_encoder(self) -> bool:
        """Whether the model goes to a runtime of language models without being one, as an embedder does."""
        return self.target.is_for_language_models and self.loaded.task.reads != "passages"

    def _load(self) -> None:
        """Load the float model, and refuse as early as possible what could not be written."""
        settings, target = self.settings, self.target
        torch.manual_seed(0)  # For a function that leaves some weights random: all ranks must get the same.
        scorer: type[Scorer]
        if target.is_for_language_models:
            runtime_of(target).require()  # Before gigabytes are downloaded.
            self.loaded = loading.load(settings, "auto", self._require_config)
            self.settings = settings = settings.for_encoder() if self.is_encoder else settings
            scorer = SizeScorer if settings.is_float else EncoderScorer if self.is_encoder else NextTokenScorer
        else:
            self.loaded, scorer = loading.load(settings, torch.float32, self._require_config), FileScorer
        self.model, self.scorer = self.loaded.model.eval(), scorer(self.loaded, settings, self.device)
        if find_engine(self.model) is not None:
            raise QuantizationError(f"{settings.model} is prepared already; return the float model")
        self.output.require_fit(self.loaded)
        if target.static_shapes:  # A phone's runtime is an extra.
            runtime_of(target).require()
        self.loaded.task.measure.require()
        self.skip: list[str] = []
        if settings.is_folder and isinstance(self.model, SentenceEncoder):
            # sentence-transformers runs the layers after the pooling by itself, from their own files.
            self.model.shows_tokens, self.skip = True, ["head"]
            self.model.head.requires_grad_(False)

    def _require_config(self, config: Any, task: Task) -> None:
        if self.target.is_for_language_models:
            if self.settings.template is None:
                require_config(config, self.target.name)
        elif task.reads == "passages" and has_towers(config):
            raise QuantizationError(
                f"a file for {self.target.name} would have only its text tower; write a .gguf file, or a folder with "
                "--target vllm"
            )

    def _read(self) -> None:
        """Draw the samples to learn from and to score, and make sure that a stopped run had the same."""
        settings, loaded, checkpoint = self.settings, self.loaded, self.checkpoint
        size = settings.batch_size or loaded.task.batch
        if settings.is_float:
            self.dataset = Dataset(Batches(loaded, [], size), Batches(loaded, [], size), "")
            return
        checkpoint.require({"--batch-size": size, "--max-length": loaded.tokens, "ranks": self.process.ranks})
        checkpoint.require({"MODEL": model_digest(self.model) + loaded.adapter_digest}, shown=False)
        if settings.data is None and self.is_encoder and loaded.task.name in built_in.KINDS:
            checkpoint.require({"--data": None}, shown=False)
            self.say(
                f"{settings.model}: a {loaded.task.name} can't write text to learn from, so without --data its weights "
                "are rounded to the nearest levels"
            )
            if settings.steps and "steps" in settings.given:
                warn("--steps needs --data for this model, so the run takes none")
            self.dataset = built_in_dataset(loaded, settings)
            return
        if self.writes_text:
            # The text follows from the settings. Those for scoring count too, since they change how much is written.
            held_out = 0 if settings.eval else settings.eval_samples
            checkpoint.require({"--data": None, "--eval or --eval-samples": held_out}, shown=False)
            self.say(f"{settings.model}: without --data, the model writes the text to learn from")
            return
        self.dataset = read_dataset(loaded, settings, self.process)
        checkpoint.require_data(
            self.dataset.digest,
            is_for_language_model=self.target.is_for_language_models or loaded.task.reads == "passages",
        )
        self.say(
            f"{settings.model}: {loaded.task.name}, {counted(self.dataset.drawn, 'sample')} to learn from and "
            f"{len(self.dataset.scoring.samples):,} to score"
        )

    def _prepare(self) -> None:
        settings, model, checkpoint = self.settings, self.model, self.checkpoint
        is_large = self.target.is_for_language_models
        self.example = example = self.loaded.encode([(_EXAMPLE_TEXT,)]) if is_large else self.dataset.example
        self.process.on_first(lambda: self.scorer.before_preparing(example, self.output.staged_path))
        recipe = recipe_for(settings, checkpoint, model, example)
        qatkit.prepare(model, example, recipe, target=self.target.name, skip=self.skip, template=settings.template)
        checkpoint.require({"--template": engine_of(model).plan.request.get("template")}, shown=False)
        if settings.template is not None:  # Only the prepared model knows the template, whose tokenizer is kept.
            check_tokenizer(self.target, model, self.loaded.preprocessor)
        if settings.recipe is None:
            name = checkpoint.stored.get("--recipe")
            name = name if isinstance(name, str) else engine_of(model).plan.request["recipe"]
            checkpoint.require({"--recipe": name})
            self.say(f"Without --recipe, this {self.loaded.task.name} gets {name} for {settings.target}")
        if self.process.rank == 0:
            self.output.require_room(model)
        if settings.is_float:
            return
        checkpoint.reserve = sum(parameter.nbytes for parameter in model.parameters())
        if is_large and (reason := why_not_blockwise(engine_of(model))):
            raise QuantizationError(f"{settings.model} can't be tuned, since {reason}")
        if settings.steps is None:  # A stopped run keeps its own, although this release may have another default.
            steps = checkpoint.stored.get("--steps", EFFORTS[settings.effort].steps_for(engine_of(model)))
            self.settings = dataclasses.replace(settings, steps=steps)
            checkpoint.require({"--steps": steps})
        # Only static ranges need a large model on the device whole.
        if not is_large or (engine_of(model).activations() and devices.has_room(self.device, checkpoint.reserve)):
            model.to(self.device)

    def _estimate(self) -> None:
        """Say what the run will take, and refuse it if that can't fit."""
        settings, checkpoint, count, text = self.settings, self.checkpoint, self.process.ranks, None
        if self.writes_text and not settings.is_float:
            tokens, rows, scored = generated_tokens(self.loaded, settings, count)
            checkpoint.require({"--max-length or --eval-samples": [tokens, rows, scored]}, shown=False)
            text = Text(None, tokens, scored or (settings.eval_samples or 0) * self.loaded.tokens // count)
        elif not settings.is_float:
            sizes = [batch["input_ids"].numel() for batch in self.dataset.training]
            scored = sum(batch["input_ids"].numel() for batch in self.dataset.scoring)
            text = Text(sizes, sum(sizes), scored // count)
        done = checkpoint.folder if checkpoint.state is not None and checkpoint.folder.is_dir() else None
        self.estimate = estimate(self.model, settings, text, self.device, done, time.monotonic() - self._started)
        self.scorer.can_time, checkpoint.reserve = self.estimate.can_time, 0
        self.say(str(self.estimate))

    def _tune(self) -> int:
        """Calibrate, round and train. Return how many steps were taken."""
        settings, process, on_disk = self.settings, self.process, None
        if self.estimate is not None:
            store = self.scorer.store = self.checkpoint.open_store(process)
            # All of the weights are rounded, whichever of them the model's loader has frozen.
            on_disk = DiskOptions(self.device, store, self.estimate.side, frozen_stay=False)
            on_disk = on_disk._replace(remembers=settings.report is not None, writes=process.rank == 0)
            if self.writes_text:
                self.dataset = generate_dataset(self.loaded, settings, process, store, self.estimate.length)
            process.on_first(self.checkpoint.write_early)
        batches = self.dataset.training
        qatkit.calibrate(self.model, batches.first(CALIBRATION_BATCHES))
        if self.scorer.is_for_all_ranks:
            self.scorer.before_tuning(self.dataset.scoring)
        else:
            process.on_first(lambda: self.scorer.before_tuning(self.dataset.scoring))
        if self.is_encoder and self.settings.data is None:
            return 0
        if self.checkpoint.state is not None:
            done = int(self.checkpoint.state["progress"][0])
            where = f"after step {done} of {self.settings.steps}" if done else f"from {self.checkpoint.path}"
            self.say(f"Resuming {where}")
        return training.train(self.model, batches, settings, self.checkpoint, process, self.stop, on_disk, self.scorer)

    def _write_and_score(self, steps: int) -> Results:
        """The user's files are replaced last, when all that needs room or memory is done."""
        settings, task, dataset = self.settings, self.loaded.task, self.dataset
        recipe, report = settings.recipe or self.checkpoint.settings["--recipe"], None
        if not settings.is_float:
            shipped.narrow(self.model)
        self.output.describe(self.loaded, settings, recipe, self.scorer, dataset, self.checkpoint.settings)
        export = self.output.export(self.loaded, self.example, self.scorer.last_stage, self.device)
        scores = self.scorer.scores(export, dataset.scoring)
        if settings.report:  # A decoder needs the replies, which only the samples for training have.
            shown = dataset.training if task.generates else dataset.scoring
            report = qatkit.report(self.model, shown.first(_REPORTED_BATCHES), settings.report)
        ruined = quality.verdict(scores, dataset.scoring, settings, recipe)
        why_slower = speed.why_slower(export, scores)
        export = self.output.publish(export, self.loaded.extras)
        data = {
            "model": settings.model,
            "kind": task.name,
            "recipe": recipe,
            "target": export.target,
            "steps": steps,  # A language model takes fewer than were asked for if its text runs out.
            "effort": settings.effort,
            "estimate": self.estimate and self.estimate.as_data(),
            "ranks": self.process.ranks,
            "samples": len(dataset.scoring.samples),
            "output": str(export.path),
            "projector": export.projector and str(export.projector),
            "report": None if report is None else str(report.path),
            "verified": export.verified,
            "ruined": ruined,
            "integer_layers": export.integer_layers,
            "float_layers": export.float_layers,
            "kept_layers": export.kept_layers,
            "scores": {name: score.as_data() for name, score in scores.items()},
            "why_slower": why_slower,
            "device": str(self.device),
            "runtime": export.runtime,
            "read_back": export.read_back,
            "stand_in": export.stand_in,
        }
        return Results(export, report, scores, self.scorer.conditions(dataset), ruined, why_slower, data)
