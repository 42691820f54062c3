"""One run of ``qatkit quantize``, from the model's name to the scores."""

import contextlib
import dataclasses
import hashlib
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import qatkit
from qatkit.deploy.freeze import layouts
from qatkit.deploy.quality import QualityWarning
from qatkit.deploy.result import format_bytes
from qatkit.deploy.writers.writer import writer_of
from qatkit.jobs import devices, loading, ranks, training
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.dataset import CALIBRATION_BATCHES, Dataset
from qatkit.jobs.loading.encoders import SentenceEncoder
from qatkit.jobs.options import Options
from qatkit.jobs.reading import labels
from qatkit.jobs.scoring import comparison, measures, quality, speed
from qatkit.jobs.scoring.sessions import export_float
from qatkit.passes import defaults
from qatkit.passes.recipe import as_data, as_recipe
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import engine_of, find_engine
from qatkit.snapshots import Snapshot
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError
from qatkit.support.printing import counted
from qatkit.support.progress import waiting
from qatkit.targets import TARGETS

_REPORTED_BATCHES = 2


class Job:
    """Every rank calibrates and trains. The first one alone writes and scores.

    Attributes:
        export: the last file that was written.
        scores: after the run, under "float", "calibrated" and, if there were steps, "trained".
        ruin: why nobody would ship the file, and what to try, if its scores say so.
    """

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self.options, self.say = options, say
        self.device = devices.choose(options.device)
        self.stop = training.StopSignals()
        self.files: dict[str, tuple[Path, int]] = {}
        self.report: qatkit.Report | None = None
        self.slowness: str | None = None
        self.ruin: str | None = None

    def run(self) -> bool:
        """Return whether this process has the results."""
        with self.stop.listening(), contextlib.ExitStack() as stack:
            self.process = ranks.join(self.device)
            if self.process.rank == 0:
                stack.enter_context(self._claimed())
            stack.enter_context(self._resumable())
            self._load()
            calibrated = self._quantize()
            self.process.leave()
            if self.process.rank:
                return False
            self._finish(calibrated)
            self.checkpoint.delete()
        return True

    def as_data(self) -> dict[str, Any]:
        return self._described(len(self.dataset.scoring.samples))

    def _described(self, samples: int) -> dict[str, Any]:
        options = self.options
        return {
            "model": options.model,
            "kind": self.loaded.task.name,
            "recipe": options.recipe,
            "target": options.target,
            "steps": options.steps,
            "ranks": self.process.ranks,
            "samples": samples,
            "output": str(self.export.path),
            "report": options.report and str(options.report),
            "verified": self.export.verified,
            "ruined": self.ruin,
            "integer_layers": self.export.integer_layers,
            "float_layers": self.export.float_layers,
            "scores": {name: score.as_data() for name, score in self.scores.items()},
            "why_slower": self.slowness,
            "device": str(self.device),
        }

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Keep other runs from the output and its checkpoint, and make a folder for what is not finished."""
        output = self.options.output
        self.folder = self.options.base.with_name(f".{self.options.base.stem}.qatkit")
        refusal = f"another run is writing {output}; wait for it, or choose another --output"
        with files.locked(self.folder.with_name(f"{self.folder.name}.lock"), refusal):
            shutil.rmtree(self.folder, ignore_errors=True)  # A killed run leaves it.
            files.clear_leftovers()
            try:
                yield
            except QuantizationError as error:  # The user knows the output, and not where it waits.
                waiting_at = rf"{re.escape(str(self.folder))}\S*?(?=:? |$)"
                error.args = (re.sub(waiting_at, lambda _: str(output), str(error)),)
                raise
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _resumable(self) -> Iterator[None]:
        options = self.options
        self.checkpoint = Checkpoint(options.base, resume=options.resume)
        self.checkpoint.require({"--steps": options.steps, "--target": options.target})
        self.recipe = options.chosen_recipe()
        if self.recipe is not None:
            self.checkpoint.require({"--recipe": as_data(self.recipe)}, shown=isinstance(self.recipe, str))
        try:
            yield
        except KeyboardInterrupt:
            if self.process.rank == 0 and not self.checkpoint.path.exists():
                self.checkpoint.write({}, stopping=True)
            way_on = f" Run the same command with --resume to go on from {self.checkpoint.path}"
            self.say("Stopped." + way_on * self.checkpoint.path.exists())
            raise

    def _prepare(self, skip: list[str]) -> None:
        """Without --recipe the library chooses one, but a stopped run keeps the one that it had."""
        options, target = self.options, TARGETS[self.options.target]
        qatkit.prepare(self.model, self.example, self._stored_recipe() or self.recipe, target=target.name, skip=skip)
        if self.recipe is None:
            name = self.checkpoint.stored.get("--recipe")
            name = name if isinstance(name, str) else engine_of(self.model).plan.request["recipe"]
            self.options = dataclasses.replace(options, recipe=name)
            self.checkpoint.require({"--recipe": name})
            self.say(f"Without --recipe, this {self.loaded.task.name} gets {name} for {options.target}")
        self._require_room()

    def _stored_recipe(self) -> str | qatkit.Recipe | None:
        """Return a stopped run's named recipe, if ``prepare`` would not come to the same by itself."""
        target, stored = TARGETS[self.options.target], self.checkpoint.stored
        block_size = stored.get("block size", target.named_block_size)
        self.checkpoint.require({"block size": block_size})
        if not isinstance(name := stored.get("--recipe"), str):
            return None
        if block_size != target.named_block_size:
            return as_recipe(name, dataclasses.replace(target, named_block_size=block_size))
        if self.recipe is None and name != defaults.default_recipe(qatkit.capture(self.model, self.example), target)[0]:
            return name
        return None

    def _require_room(self) -> None:
        """Refuse a disk on which not even the weights' codes fit, and keep checkpoints from filling it."""
        output, quantizers = self.options.output, qatkit.quantizers(self.model)
        weights = dict(self.model.named_parameters())
        least = sum(w.numel() * quantizers[name].format.bits // 8 for name, w in weights.items() if name in quantizers)
        self.checkpoint.reserve = sum(weight.nbytes for weight in weights.values())
        if self.process.rank == 0 and (free := shutil.disk_usage(self.options.base.parent).free) < least:
            raise QuantizationError(
                f"{output} will take over {format_bytes(least)}, and its disk has {format_bytes(free)} left; free some "
                "space, or choose another --output"
            )

    def _load_model(self, tokens: int | None, dtype: Any, check: Callable[[Any], None] | None = None) -> None:
        options = self.options
        torch.manual_seed(0)  # For a function that leaves some weights random: all ranks must get the same.
        self.loaded = loading.load(options, tokens, dtype, check)
        self.model = self.loaded.model.eval()
        if find_engine(self.model) is not None:
            raise QuantizationError(f"{options.model} is prepared already; return the float model")

    def _load(self) -> None:
        self._load_model(self.options.max_length, torch.float32)
        options, count, task = self.options, self.process.ranks, self.loaded.task
        self._fit_to_output()
        task.measure.require()
        self.dataset = Dataset(self.loaded, options, count)
        if task.writes:
            self.dataset.training = self.dataset.training.with_replies(self.process.device)
        self.example = self.dataset.example()
        outputs = _count_outputs(self.model, self.example)
        if task.measure is measures.CLASSES:
            self.loaded.outputs = labels.match(
                self.dataset.labels, self.loaded.classes, outputs, self.dataset.predictions
            )
        batches = self.dataset.training
        self.checkpoint.require({"--batch-size": batches.size, "--max-length": self.loaded.tokens, "ranks": count})
        self.checkpoint.require({"MODEL": digest(self.model)}, shown=False)
        self.checkpoint.require_data(self.dataset.digest(), is_for_language_model=task.reads == "passages")
        self.say(
            f"{options.model}: {task.name}, {counted(len(batches.samples), 'sample')} to learn from and "
            f"{len(self.dataset.scoring.samples):,} to score"
        )

    def _fit_to_output(self) -> None:
        options, task, self.skip = self.options, self.loaded.task, list[str]()
        if (target := TARGETS[options.target]).static_shapes:
            if task.reads != "images":
                raise QuantizationError(
                    f"a file for {target.name} takes inputs of one size, and those of this {task.name} vary; pad them "
                    "to one length, and use qatkit.prepare and qatkit.export"
                )
            writer_of(target).require_runtime()
        if task.writes and not options.is_folder:
            raise QuantizationError(f"a {task.name} becomes three graphs; give a folder as --output")
        if options.is_folder and task.reads == "passages":
            raise QuantizationError(
                "a language model's folder is for --target onnxruntime-genai, which optimum loads too, or vllm"
            )
        if options.is_folder and layouts.pretrained_in(self.model) is None:
            raise QuantizationError(
                f"--output: only a model of transformers gets a folder; end the name in .onnx, unlike {options.output}"
            )
        if options.is_folder and isinstance(self.model, SentenceEncoder):
            # sentence-transformers runs the layers after the pooling by itself, from their own files.
            self.model.shows_tokens, self.skip = True, ["head"]
            self.model.head.requires_grad_(False)

    def _quantize(self) -> Snapshot | None:
        """Calibrate, round and train. Return the calibrated state, if the scores or the report need it."""
        options, model, process = self.options, self.model, self.process
        batches = self.dataset.training.share(process.rank, process.ranks)
        process.on_first(self._export_float)
        self._prepare(self.skip)
        qatkit.calibrate(model.to(process.device), batches.first(CALIBRATION_BATCHES))
        calibrated = Snapshot(model) if process.rank == 0 and (options.steps or options.report) else None
        if self.checkpoint.state is not None:
            self.say(f"Resuming after step {int(self.checkpoint.state['progress'][0])} of {options.steps}")
        training.train(model, batches, options.steps, self.checkpoint, process, self.stop)
        return calibrated

    def _place(self, name: str) -> Path:
        path = self.folder / name / self.options.output.name
        with files.writing(self.options.output):
            (path if self.options.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        return path

    def _export_float(self) -> None:
        with waiting("Exporting the float model"):
            written = export_float(self.model, self.example, path := self._place("float"), self.options.target)
        self.files["float"] = path, sum(file.stat().st_size for file in written)

    def _export(self, name: str) -> None:
        path, holds_tokenizer = (
            self._place(name),
            self.options.is_folder or TARGETS[self.options.target].is_for_language_models,
        )
        beside = {"tokenizer": self.loaded.preprocessor} if holds_tokenizer else {}
        # Its quality is scored on the data, which says more than the example does.
        with (
            waiting(f"Exporting and verifying the {name} model"),
            warnings.catch_warnings(action="ignore", category=QualityWarning),
        ):
            try:
                self.export = qatkit.export(self.model, self.example, path, **beside)
            except qatkit.VerificationError as error:
                message = str(error).replace(str(path), str(self.options.output))
                if error.result is not None and not TARGETS[self.options.target].is_for_language_models:
                    rule = (
                        f'; give {error.skip!r} weight = "float" and activation = "float", by a rule in a recipe file'
                    )
                    message = (
                        f"verification failed at {error.result.first_mismatch}: the {name} model's file disagrees with "
                        f"it, so {self.options.output} was not written" + rule * bool(error.skip)
                    )
                raise qatkit.VerificationError(message, error.result, error.skip) from error
        self.files[name] = path, self.export.size

    def _finish(self, calibrated: Snapshot | None) -> None:
        """Replace the user's files only when all that needs room or memory is done."""
        options, batches = self.options, self.dataset.scoring
        self._export("trained" if options.steps else "calibrated")
        if calibrated is not None:
            calibrated.restore()
        self.scores = comparison.compare(self.files, batches, options.target, self.model if options.steps else None)
        self._check_quality(len(batches.samples))
        self.slowness = speed.why_slower(self.export, self.scores)
        if options.report:
            shown = self.dataset.training if self.loaded.task.writes else batches
            self.report = qatkit.report(self.model, shown.first(_REPORTED_BATCHES), options.report)
        self._publish()

    def _check_quality(self, samples: int) -> None:
        options, (floats, *_, ours) = self.options, (score.as_data() for score in self.scores.values())
        if fault := quality.ruin(ours, floats, samples, writes=self.loaded.task.writes):
            recipe, target = str(options.recipe).lower(), TARGETS[options.target]
            advice = quality.advice(recipe, target, trained=options.steps > 0, has_report=options.report is not None)
            self.ruin = (
                f"{options.output} computes what the quantized model does, but that is ruined: {fault}. {advice}"
            )

    def _publish(self) -> None:
        written, output = self.export.path, self.options.output
        if self.options.is_folder:
            with files.writing(output):
                for name, source in self.loaded.extras.items():
                    (written / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(source, written / name)
            folders.publish(written, output)
        else:
            files.publish_all(written.parent, output)
        self.export = dataclasses.replace(self.export, path=output)


@torch.no_grad()
def _count_outputs(model: nn.Module, example: Any) -> int:
    inputs = as_inputs(example, "what the preprocessing returns")
    shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs.tensors())
    result = inputs.run(model, f"the model rejected a batch of shape {shapes} from its preprocessing")
    first = next(iter(tensors_in(result)), None)
    if first is None or not first.is_floating_point():
        raise QuantizationError("the model's first output must be a tensor of scores or embeddings")
    if first.isnan().any():
        raise QuantizationError("the float model gives NaN on the data; check its weights and its preprocessing")
    return first.shape[1] if first.dim() > 1 and first[0].numel() == first.shape[1] else 0


def digest(model: nn.Module) -> str:
    """Tell one float model from another by a few values of each parameter."""
    hashed = hashlib.sha256()
    for name, parameter in model.named_parameters():
        hashed.update(name.encode() + parameter.detach().flatten()[:256].view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()
