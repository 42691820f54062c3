"""Scoring a model's outputs against the float model's. An ordinary model's two files run in the target's runtime."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.freeze import layouts, signature
from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.scoring import sessions
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.tasks import boxes, decoding
from qatkit.jobs.tasks.measures import ScoredBatch, Scores
from qatkit.recording.inputs import as_inputs
from qatkit.run.padding import real_positions, without_padding
from qatkit.snapshots import Snapshot, device_of
from qatkit.support.errors import explained
from qatkit.support.printing import counted
from qatkit.support.progress import track, waiting
from qatkit.targets import target_named

_TIMED_ROUNDS, _GENERATED_TOKENS = 9, 128
_STAND_INS = {
    "litert-micro": "LiteRT, in place of TFLite Micro",
    "qnn": "ONNX Runtime on the CPU, in place of the NPU",
    "tensorrt": "ONNX Runtime without optimizations, in place of TensorRT",
}

Predictor = Callable[[ScoredBatch], list[Tensor]]
"""Returns the outputs that the task scores."""


class OutputScorer(Scorer):
    """Scores the outputs of each stage by the task's measure.

    Attributes:
        predictions: what each stage predicts for each sample, once that is known.
        rows: the fewest samples that a batch may have. If the model's code fixes their number, so does its file.
    """

    predictions: dict[str, list[Any]]
    rows = 1

    def _encoded(self, batches: Batches, samples: list[Sample]) -> ScoredBatch:
        inputs = as_inputs(batches.encode(samples))
        return ScoredBatch(self.loaded, samples, dict(signature.named_inputs(self.loaded.model, inputs)), inputs)

    def _filled(self, batches: Batches, samples: list[Sample]) -> ScoredBatch:
        """Return a batch of ``rows`` samples, which repeats these."""
        return self._encoded(batches, (samples * self.rows)[: self.rows])

    def _scored(self, outputs: dict[str, Tensor]) -> list[Tensor]:
        return [outputs[name].cpu() for name in self.loaded.task.outputs or list(outputs)[:1]]

    def _measure(self, predictors: dict[str, Predictor], batches: Batches) -> dict[str, Scores]:
        """Return each stage's scores by name: the task's own, and the SNR of its first output."""
        task = self.loaded.task
        predictions: dict[str, list[Any]] = {name: [] for name in predictors}
        signal, noise = 0.0, dict.fromkeys(predictors, 0.0)
        for samples in track(batches.parts(), "Scoring", len(batches)):
            batch, firsts = self._encoded(batches, samples), {}
            filled = self._filled(batches, samples) if len(samples) < self.rows else None
            for name, predictor in predictors.items():
                with explained(f"the {name} file failed on a batch of the data"):
                    outputs = predictor(batch) if filled is None else [y[: len(samples)] for y in predictor(filled)]
                predictions[name] += task.measure.predict(batch, *outputs)
                firsts[name] = without_padding(real_positions(batch.inputs.items()), outputs[0])
            if not task.generates:  # Token ids have no SNR.
                signal += float(torch.linalg.vector_norm(firsts["float"]).square())
                for name, output in firsts.items():
                    noise[name] += float(torch.dist(output, firsts["float"]).square())
        self.predictions = predictions
        return {
            name: task.measure.score(found, predictions["float"], batches.samples, self.loaded)
            | {"snr": 10 * math.log10(signal / noise[name]) if signal and 0 < noise[name] < math.inf else None}
            for name, found in predictions.items()
        }


class FileScorer(OutputScorer):
    """The stages are "float", "calibrated" and, if there are steps, "trained".

    Only the first and the last are written. After training, the calibrated model is restored and runs in PyTorch. Its
    file would have the shapes, and so the size and the speed, of the trained one.
    """

    @property
    def last_stage(self) -> str:
        return "trained" if self.settings.steps else "calibrated"

    def before_preparing(self, example: Any, path_for: Callable[[str], Path]) -> None:
        self.float_path = path_for("float")
        with waiting("Exporting the float model"):
            written = sessions.export_float(self.loaded.model, example, self.float_path, self.settings.target)
        self.float_size = sum(file.stat().st_size for file in written)

    def before_tuning(self, batches: Batches) -> None:
        self.calibrated = Snapshot(self.loaded.model) if self.settings.steps or self.settings.report else None

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Scores]:
        """This leaves the model as it was after calibration, which is also what a report is about."""
        if self.calibrated is not None:
            self.calibrated.restore()
        if isinstance(rows := next((shape[0] for shape in export.inputs.values() if shape), None), int):
            self.rows, batches = rows, dataclasses.replace(batches, size=rows)
        files = {"float": self._in_runtime(self.float_path), self.last_stage: self._in_runtime(export.path)}
        self.measured = self._measure({"float": files["float"], "calibrated": self._in_pytorch} | files, batches)
        one = self._filled(batches, batches.samples[:1])
        rivals = {name: functools.partial(predictor, one) for name, predictor in files.items()}
        is_slow = self.loaded.task.generates or self.loaded.task.name == "detector"
        seconds = sessions.median_seconds(rivals, rounds=2 if is_slow else _TIMED_ROUNDS)
        scores = {}
        for name, values in self.measured.items():
            size, file = (self.float_size, name) if name == "float" else (export.size, self.last_stage)
            scores[name] = values | {"size": size, "latency_ms": 1e3 * seconds[file]}
        return scores

    def conditions(self, dataset: Dataset, *, timed: bool = True) -> str:
        samples, target = counted(len(dataset.scoring.samples), "sample"), self.settings.target
        runtime = _STAND_INS.get(target) or runtime_of(target_named(target)).name
        times = f" and latency is for {'one' if self.rows == 1 else f'a batch of {self.rows}'}," * timed
        sentences = [f"Scores are on {samples} {dataset.origin},{times} in {runtime}.", *self._terms()]
        return " ".join(sentences) + " The calibrated model ran in PyTorch." * bool(self.settings.steps)

    def _terms(self) -> Iterator[str]:
        """Say what is compared, and how long the recordings are."""
        loaded = self.loaded
        if loaded.task.name == "detector":
            yield (
                f"A box counts if it scores above {boxes.CONFIDENT}, as {self.measured['float']['boxes']:,} of the "
                f"float model's do. It is kept if the other model has it above {boxes.REPORTED}, with its class and "
                f"an IoU of {boxes.OVERLAP} or more."
            )
        else:
            yield "Agreement, cosine, correlation and SNR compare with the float model."
        if loaded.is_padded and loaded.task.reads == "sounds":
            yield f"Recordings are padded to {loaded.wave_length:,} samples, at {loaded.sampling_rate:,} Hz."

    def _in_runtime(self, path: Path) -> Predictor:
        task, model, target = self.loaded.task, self.loaded.model, self.settings.target
        if task.generates:
            names = layouts.ENCODER, layouts.DECODER, layouts.WITH_PAST
            graphs = {name: sessions.open_session(path / name, target) for name in names}
            return lambda batch: [decoding.greedy(graphs, model, batch.inputs, _GENERATED_TOKENS)]
        session = sessions.open_session(path / layouts.WHOLE if path.is_dir() else path, target)
        if target_named(target).suffix == ".onnx":
            return lambda batch: self._scored(session(batch.inputs))
        order = self.loaded.output_names  # A phone's runtime knows them only by their places.
        return lambda batch: self._scored(dict(zip(order, session(batch.inputs).values(), strict=False)))

    def _in_pytorch(self, batch: ScoredBatch) -> list[Tensor]:
        model, device = self.loaded.model.eval(), device_of(self.loaded.model)
        given = batch.arguments.map(lambda tensor: tensor.to(device, copy=True))
        with torch.no_grad(), device:
            if self.loaded.task.generates:
                return [decoding.greedy(decoding.in_pytorch(model), model, given.kwargs, _GENERATED_TOKENS).cpu()]
            return self._scored(dict(signature.named_outputs(given.call(model), list(batch.inputs))))
