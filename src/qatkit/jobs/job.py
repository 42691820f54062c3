"""One run of ``qatkit quantize``, from the model's name to the scores."""

import contextlib
import dataclasses
import glob
import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import qatkit
from qatkit import files, folders
from qatkit.deploy import layouts
from qatkit.deploy.writer import writer_of
from qatkit.errors import QuantizationError
from qatkit.jobs import devices, loading, measures, ranks, scoring, speed, training
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.dataset import CALIBRATION_BATCHES, Dataset
from qatkit.jobs.loading.encoders import SentenceEncoder
from qatkit.jobs.options import Options
from qatkit.jobs.reading import labels
from qatkit.jobs.sessions import export_float
from qatkit.passes.recipe import as_data
from qatkit.printing import counted
from qatkit.progress import waiting
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import find_engine
from qatkit.snapshots import Snapshot
from qatkit.targets import TARGETS

_REPORTED_BATCHES = 2


class Job:
    """Every rank calibrates and trains. The first one alone writes and scores.

    Attributes:
        export: the last file that was written.
        scores: after the run, under "float", "calibrated" and, if there were steps, "trained".
    """

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self.options, self.say = options, say
        self.device = devices.choose(options.device)
        self.stop = training.StopSignals()
        self.files: dict[str, tuple[Path, int]] = {}
        self.report: qatkit.Report | None = None
        self.slowness: str | None = None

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
            try:
                yield
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _resumable(self) -> Iterator[None]:
        options = self.options
        self.checkpoint = Checkpoint(options.base, resume=options.resume)
        self.checkpoint.require({"--steps": options.steps, "--target": options.target})
        if "recipe" not in options.unset:
            self._settle_recipe()
        try:
            yield
        except KeyboardInterrupt:
            if self.process.rank == 0 and not self.checkpoint.path.exists():
                self.checkpoint.write({})
            self.say(f"Stopped. Run the same command with --resume to go on from {self.checkpoint.path}")
            raise

    def _settle_recipe(self) -> None:
        self.recipe = self.options.chosen_recipe()
        self.checkpoint.require({"--recipe": as_data(self.recipe)}, shown=isinstance(self.recipe, str))

    def _pick_recipe(self) -> None:
        """Take the one that suits the model and the target. A stopped run keeps the one that it had."""
        task, target, stored = self.loaded.task, TARGETS[self.options.target], self.checkpoint.stored.get("--recipe")
        name = self.options.recipe if target.fitter or not target.dynamic else task.recipe
        self.options = dataclasses.replace(self.options, recipe=stored if isinstance(stored, str) else name)
        self._settle_recipe()

    def _say_recipe(self) -> None:
        if "recipe" in (options := self.options).unset:
            self.say(f"Without --recipe, this {self.loaded.task.name} gets {options.recipe} for {options.target}")

    def _load_model(self, tokens: int | None, dtype: Any) -> None:
        options = self.options
        torch.manual_seed(0)  # For a function that leaves some weights random: all ranks must get the same.
        self.loaded = loading.load(
            options.model, data=options.data, trust=options.trust_remote_code, tokens=tokens, dtype=dtype
        )
        self.model = self.loaded.model.eval()
        if find_engine(self.model) is not None:
            raise QuantizationError(f"{options.model} is prepared already; return the float model")
        if "recipe" in options.unset:
            self._pick_recipe()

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
            self.loaded.outputs = labels.match(self.dataset.labels, self.loaded.classes, outputs)
        batches = self.dataset.training
        self.checkpoint.require({"--batch-size": batches.size, "--max-length": self.loaded.tokens, "ranks": count})
        self.checkpoint.require({"MODEL": digest(self.model), "--data": self.dataset.digest()}, shown=False)
        self.say(
            f"{options.model}: {task.name}, {counted(len(batches.samples), 'sample')} to learn from and "
            f"{len(self.dataset.scoring.samples):,} to score"
        )
        self._say_recipe()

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
        """Calibrate and train. Return the calibrated state, if there were steps after it."""
        options, model, process = self.options, self.model, self.process
        batches = self.dataset.training.share(process.rank, process.ranks)
        process.on_first(self._export_float)
        spares = self.loaded.task.float_convolutions and "recipe" in options.unset
        paths = [path for path, module in model.named_modules() if spares and isinstance(module, nn.Conv1d)]
        rules = [qatkit.Rule(glob.escape(path), activation=None) for path in paths]
        qatkit.prepare(model, self.example, self.recipe, target=options.target, skip=self.skip, rules=rules)
        qatkit.calibrate(model.to(process.device), batches.first(CALIBRATION_BATCHES))
        if not options.steps:
            return None
        calibrated = Snapshot(model) if process.rank == 0 else None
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
        path, beside = self._place(name), {"tokenizer": self.loaded.preprocessor} if self.options.is_folder else {}
        with waiting(f"Exporting and verifying the {name} model"):
            try:
                self.export = qatkit.export(self.model, self.example, path, **beside)
            except qatkit.VerificationError as error:
                layer = error.result.first_mismatch if error.result else None
                raise qatkit.VerificationError(
                    f"verification failed at {layer}: the {name} model's file disagrees with it, so "
                    f"{self.options.output} was not written; leave that layer in float, by a rule in a recipe file",
                    error.result,
                ) from error
        self.files[name] = path, self.export.size

    def _finish(self, calibrated: Snapshot | None) -> None:
        """Replace the user's files only when all that needs room or memory is done."""
        options, batches = self.options, self.dataset.scoring
        self._export("trained" if options.steps else "calibrated")
        if calibrated is not None:
            calibrated.restore()
        self.scores = scoring.compare(self.files, batches, options.target, None if calibrated is None else self.model)
        self.slowness = speed.why_slower(self.export, self.scores)
        if options.report:
            shown = self.dataset.training if self.loaded.task.writes else batches
            self.report = qatkit.report(self.model, shown.first(_REPORTED_BATCHES), options.report)
        self._publish()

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
