"""The pipeline behind ``qatkit quantize``, for every kind of model: load, read, tune, write and score."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import qatkit
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.deploy.verify.tokens import check_tokenizer
from qatkit.jobs import devices, loading, shortages, training
from qatkit.jobs.card import Card
from qatkit.jobs.checkpoint import model_digest, recipe_for
from qatkit.jobs.dataset import (
    CALIBRATION_BATCHES,
    Batches,
    Dataset,
    built_in,
    built_in_dataset,
    generate_dataset,
    read_dataset,
)
from qatkit.jobs.estimate import Estimate
from qatkit.jobs.options import Options
from qatkit.jobs.output import Output
from qatkit.jobs.planning import sizing
from qatkit.jobs.planning.candidates import with_searched_rows
from qatkit.jobs.planning.planner import Planner
from qatkit.jobs.scoring import metrics, quality, speed
from qatkit.jobs.scoring.blockwise import EncoderScorer, NextTokenScorer
from qatkit.jobs.scoring.outputs import FileScorer
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.series import Series, in_own_folder
from qatkit.jobs.tasks import Task, has_towers
from qatkit.jobs.tasks.measures import Scores
from qatkit.models import shipped
from qatkit.models.encoders import SentenceEncoder
from qatkit.run.engine import engine_of, find_engine
from qatkit.snapshots import named_tensors
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.printing import counted
from qatkit.targets import TARGETS
from qatkit.targets.matching import require_config
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.rounding.blockwise import Sharing
from qatkit.tuning.training.on_disk import DiskOptions
from qatkit.tuning.training.trainer import Trainer

_REPORTED_BATCHES = 2
_EXAMPLE_TEXT = "Hello, world."


class Results(NamedTuple):
    """What a run has to tell of one output. Of one that a stopped run wrote, only the data is known.

    Attributes:
        data: what ``--json`` prints.
        scores: by stage, from "float" to the model that was written.
        conditions: sentences that say on what data, and in what runtime, the scores were measured.
    """

    data: dict[str, Any]
    scores: dict[str, Scores]
    conditions: str = ""
    export: qatkit.ExportResult | None = None
    report: qatkit.Report | None = None


def run_job(options: Options, say: Callable[[str], None], done: list[Results]) -> Estimate | None:
    """Quantize a model, and tell the progress to ``say``. Return the estimate of a dry run.

    ``done`` gets the results of each output as it is written, so that the caller has them after a failure too. Under
    torchrun, only the first rank gets anything.
    """
    with (
        shortages.named("try a smaller --batch-size or --max-length, or another --device"),
        in_own_folder(options.output),
        Series(options, say).running() as series,
    ):
        if series.process.rank == 0:
            done += (Results(data, data["scores"]) for data in series.checkpoint.finished)
        for index in range(series.first, len(series.outputs)):
            series.begin(index)
            results = Job(series, index).run()
            if options.dry_run:
                return None if series.process.rank else series.estimate
            done += [results] if results else []
            gc.collect()  # A prepared model refers to itself, and the next output needs its memory.
    return None


class Job:
    """Makes one output of a run. Every rank calibrates and tunes, and the first one alone writes and scores.

    What depends on the kind of model is in its ``Task``. A runtime of language models, such as llama.cpp, takes models
    that may not fit in memory. Those stay in their files and their own dtype, go to the device block by block, and are
    scored without a float file. All that grows with such a model lies on disk, beside the output.
    """

    def __init__(self, series: Series, index: int) -> None:
        self.series, self.index, self.settings, self.say = series, index, series.outputs[index], series.say
        self.process, self.checkpoint, self.device = series.process, series.checkpoint, series.device
        self.target, self.output = TARGETS[self.settings.target], Output(self.settings)
        self.is_first, self._started = index == series.first, time.monotonic()

    def run(self) -> Results | None:
        self._load()
        # A language model's recipe says how many steps need text, and the clock how much text there is time for.
        if self.target.is_for_language_models and (not self.is_encoder or self.settings.minutes):
            self._prepare()
            self._read()
        else:
            self._read()
            self._prepare()
        if self.target.is_for_language_models:
            self._estimate()
        steps = 0 if self.settings.is_float or self.settings.dry_run else self._tune()
        self.process.leave()
        if self.process.rank or self.settings.dry_run:
            return None
        results = self._write_and_score(steps)
        self.series.finish(self.index, self.output, results.data)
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
        if target.is_for_language_models:
            runtime_of(target).require()  # Before gigabytes are downloaded.
        dtype = "auto" if target.is_for_language_models else torch.float32
        self.loaded = loading.load(settings, dtype, self._require_config)
        self.settings = settings = settings.for_task(self.loaded.task)
        scorer: type[Scorer] = FileScorer
        if target.is_for_language_models:
            scorer = Scorer if settings.is_float else EncoderScorer if self.is_encoder else NextTokenScorer
        self.model, self.scorer = self.loaded.model.eval(), scorer(self.loaded, settings, self.device)
        if find_engine(self.model) is not None:
            raise QuantizationError(f"{settings.model} is prepared already; return the float model")
        self.output.require_fit(self.loaded)
        if self.is_first and getattr(getattr(self.model, "config", None), "vision_config", None):
            for later in self.series.outputs[self.index + 1 :]:  # Each has its own file for the vision tower.
                Output(later).require_fit(self.loaded)
        if settings.chooses_bits and self.is_encoder and settings.data is None:
            option, name = "--size" if settings.size else "--max-loss", self.loaded.task.name
            raise QuantizationError(f"{option} needs --data, since a {name} can't write text to choose on")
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
        say = self.say if self.is_first else lambda message: None
        size = settings.batch_size
        if settings.is_float:
            self.dataset = Dataset(Batches(loaded, [], size), Batches(loaded, [], size), "")
            return
        checkpoint.require({"--batch-size": size, "--max-length": loaded.tokens, "ranks": self.process.ranks})
        checkpoint.require({"MODEL": model_digest(self.model) + loaded.adapter_digest}, shown=False)
        if settings.data is None and self.is_encoder and loaded.task.name in built_in.KINDS:
            checkpoint.require({"--data": None}, shown=False)
            say(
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
            say(f"{settings.model}: without --data, the model writes the text to learn from")
            return
        self.dataset = read_dataset(loaded, settings, self.process)
        checkpoint.require_data(
            self.dataset.digest,
            is_for_language_model=self.target.is_for_language_models or loaded.task.reads == "passages",
        )
        say(
            f"{settings.model}: {loaded.task.name}, {counted(self.dataset.drawn, 'sample')} to learn from and "
            f"{len(self.dataset.scoring.samples):,} to score"
        )

    def _prepare(self) -> None:
        settings, model, checkpoint = self.settings, self.model, self.checkpoint
        is_large = self.target.is_for_language_models
        self.example = example = self.loaded.encode([(_EXAMPLE_TEXT,)]) if is_large else self.dataset.example
        self.process.on_first(lambda: self.scorer.before_preparing(example, self.output.staged_path))
        given = {"example_inputs": example, "recipe": recipe_for(settings, checkpoint, model, example)}
        prepare: Callable[..., Any] = functools.partial(
            qatkit.prepare, **given, target=self.target.name, skip=self.skip
        )
        prepare(model, template=settings.template)
        checkpoint.require({"--template": engine_of(model).plan.request.get("template")}, shown=False)
        if settings.template is not None:  # Only the prepared model knows the template, whose tokenizer is kept.
            check_tokenizer(self.target, model, self.loaded.preprocessor)
        if settings.recipe is None and not settings.chooses_bits:
            name = checkpoint.stored.get("--recipe")
            name = name if isinstance(name, str) else engine_of(model).plan.request["recipe"]
            checkpoint.require({"--recipe": name})
            self.say(f"Without --recipe, this {self.loaded.task.name} gets {name} for {settings.target}")
        if self.process.rank == 0 and settings.size is None:
            self.output.require_room(model)
        if is_large and not settings.is_float and (reason := why_not_blockwise(engine_of(model))):
            raise QuantizationError(f"{settings.model} can't be tuned, since {reason}")
        self.planner = Planner(self.series, self.index, self.loaded, example, prepare)
        if settings.is_float:
            return
        if is_large:
            self.settings = self.planner.with_effort(settings, writes_text=self.writes_text)
        checkpoint.reserve = sum(parameter.nbytes for parameter in model.parameters())
        # Only static ranges need a large model on the device whole.
        if not is_large or (engine_of(model).activations() and devices.has_room(self.device, checkpoint.reserve)):
            model.to(self.device)

    def _estimate(self) -> None:
        is_unwritten = self.writes_text and not self.settings.is_float
        estimate = self.planner.estimate(self.settings, None if is_unwritten else self.dataset)
        self.scorer.can_time, self.checkpoint.reserve = estimate.can_time, 0

    def _disk_options(self, estimate: Estimate) -> DiskOptions:
        """Get a language model's text, and return how it is tuned."""
        settings, process = self.settings, self.process
        shared = self.series.store
        own = shared if self.series.is_one else shared.branch(f"output{self.index}-")
        if self.writes_text:
            self.dataset = generate_dataset(self.loaded, settings, process, shared, estimate.length)
            self.dataset = self.dataset if settings.max_loss is None else with_searched_rows(self.dataset)
        sharing = None if self.series.is_one and settings.max_loss is None else Sharing(shared)
        # All of the weights are rounded, whichever of them the model's loader has frozen.
        options = DiskOptions(self.device, own, estimate.side, frozen_stay=False, sharing=sharing)
        return options._replace(remembers=settings.report is not None, writes=process.rank == 0)

    def _tune(self) -> int:
        """Calibrate, round and train. Return how many steps were taken."""
        process, series, checkpoint = self.process, self.series, self.checkpoint
        if (state := checkpoint.state) is not None:
            done, steps = int(state["progress"][0]), int(state.get("steps", self.settings.steps or 0))
            is_own = done and self.settings.max_loss is None  # A search keeps the steps of a finished candidate.
            self.say(f"Resuming {f'after step {done} of {steps}' if is_own else f'from {checkpoint.path}'}")
        on_disk = None if series.estimate is None else self._disk_options(series.estimate)
        self.settings, on_disk = self.planner.finish(self.settings, self.dataset, on_disk)
        del self.planner  # Its stand-ins have scales of their own.
        self.output, self.scorer.store = Output(self.settings), (on_disk and on_disk.store) or self.scorer.store
        batches = self.dataset.training
        qatkit.calibrate(self.model, batches.first(CALIBRATION_BATCHES))
        if self.scorer.is_for_all_ranks:
            self.scorer.before_tuning(self.dataset.scoring)
        else:
            process.on_first(lambda: self.scorer.before_tuning(self.dataset.scoring))
        if self.is_encoder and self.settings.data is None:
            return 0
        minutes = series.minutes_to_tune(self.index, time.monotonic() - self._started)
        if on_disk is None:
            checkpoint.require_tensors(named_tensors(self.model))
        amounts: dict[str, Any] = {"steps": self.settings.steps, "effort": self.settings.effort_row, "minutes": minutes}
        holds_few = checkpoint.settings.get("holds few", False)
        trainer = Trainer(self.model, batches, **amounts, on_disk=on_disk, holds_few=holds_few)
        training.train(trainer, checkpoint, process, series.stop, self.scorer)
        return trainer.steps

    def _write_and_score(self, steps: int) -> Results:
        """The user's files are replaced last, when all that needs room or memory is done."""
        settings, task, dataset = self.settings, self.loaded.task, self.dataset
        stored, report = self.checkpoint.settings, None
        recipe = stored["labels"][self.index] if settings.chooses_bits else settings.recipe or stored["--recipe"]
        if not settings.is_float:
            shipped.narrow(self.model)
        has_card = settings.is_folder or self.target.is_for_language_models  # A file for ONNX or a phone has none.
        card = Card(self.loaded, settings, recipe, self.scorer, dataset) if has_card else None
        export = self.output.export(self.loaded, self.example, self.scorer.last_stage, self.device, card)
        sizing.require_within(settings, export, self.loaded.extras)
        scores = self.scorer.scores(export, dataset.scoring)
        if settings.report:  # A decoder needs the replies, which only the samples for training have.
            shown = dataset.training if task.generates else dataset.scoring
            report = qatkit.report(self.model, shown.first(_REPORTED_BATCHES), settings.report)
        plain_scores = {stage: metrics.as_data(row) for stage, row in scores.items()}
        ruined = quality.verdict(plain_scores, dataset.scoring, settings, recipe)
        mix = sizing.mix_of(self.model) if settings.chooses_bits else {}
        why_slower = speed.why_slower(export, scores, advises_int8=speed.may_take_int8(settings, mix))
        export = self.output.publish(export, self.loaded.extras, card)
        data = {
            "model": settings.model,
            "kind": task.name,
            "recipe": recipe,
            "target": export.target,
            "steps": steps,  # A language model takes fewer than were asked for if its text runs out.
            "effort": settings.effort,
            "estimate": self.series.estimate and self.series.estimate.as_data(),
            "ranks": self.process.ranks,
            "samples": len(dataset.scoring.samples),
            "output": str(export.path),
            "projector": export.projector and str(export.projector),
            "report": None if report is None else str(report.path),
            "verified": export.verified,
            **{name: getattr(export, name) for name in ("inputs", "input_types", "input_scales", "arena_size")},
            "ruined": ruined,
            "integer_layers": export.integer_layers,
            "float_layers": export.float_layers,
            "kept_layers": export.kept_layers,
            "scores": plain_scores,
            "why_slower": why_slower,
            "device": str(self.device),
            "runtime": export.runtime,
            "read_back": export.read_back,
            "stand_in": export.stand_in,
        }
        data |= {"size": settings.most_bytes} if settings.size else {}
        data |= {"mix": mix} if mix else {}
        data |= {} if settings.max_loss is None else quality.budget_data(self.scorer, dataset, settings)
        data |= {"minutes": settings.minutes} if settings.minutes else {}
        return Results(data, scores, self.scorer.conditions(dataset), export, report)
