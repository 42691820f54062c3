"""One run of ``qatkit quantize`` for a runtime of language models. It needs no data, and writes once."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import torch

import qatkit
from qatkit.deploy.writers.writer import writer_of
from qatkit.jobs import training
from qatkit.jobs.dataset import CALIBRATION_BATCHES, Dataset
from qatkit.jobs.job import Job, digest
from qatkit.jobs.scoring.text_scoring import TextScore, TextScorer
from qatkit.run.engine import engine_of
from qatkit.support.errors import QuantizationError
from qatkit.support.printing import counted
from qatkit.support.progress import waiting
from qatkit.targets import TARGETS
from qatkit.tuning import generation
from qatkit.tuning.blockwise.tuning import BlockwiseTuning, obstacle

_ROWS, _LENGTH = 2, 256
_SCORED_ROWS, _FEWEST_STEPS = 8, 28  # With the dataset's own batches for calibration, as many as are generated.
_TIMED_TOKENS = 64
_GPU_SHARE = 0.5  # A model that takes less of a GPU's free memory moves there whole.


class LanguageJob(Job):
    """``scores`` has "float", "rounded" for the nearest levels, and "tuned"."""

    scores: dict[str, TextScore]  # type: ignore[assignment]

    def _load(self) -> None:
        target = TARGETS[self.options.target]
        self.writer = writer_of(target)
        self.writer.require_runtime()
        self._load_model(self.options.max_length or _LENGTH, "auto", target.require_architecture)
        options, count, model = self.options, self.process.ranks, self.model
        self.writer.check(model, self.loaded.preprocessor)
        self.example = self.loaded.encode([("Hello, world.",)])
        self._prepare([])
        if reason := obstacle(engine_of(model)):
            raise QuantizationError(f"{options.model} can't be tuned, since {reason}")
        self.checkpoint.require(
            {"--batch-size": options.batch_size, "--max-length": self.loaded.tokens, "ranks": count}
        )
        self.checkpoint.require({"MODEL": digest(model)}, shown=False)
        size = sum(parameter.nbytes for parameter in model.parameters())
        if self.device.type != "cuda" or size < _GPU_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            model.to(self.device)
        self._read() if options.data else self._generate()

    def _dataset(self, data: Path | None) -> Dataset:
        """Read text, and take the rows to score from it."""
        options = self.options
        rows, scored = options.batch_size or _ROWS, options.eval_samples or _SCORED_ROWS
        steps = max(options.steps, _FEWEST_STEPS)
        options = dataclasses.replace(options, data=data, steps=steps, batch_size=rows, eval_samples=scored)
        dataset = Dataset(self.loaded, options, 1)
        self.scored, self.origin = list(dataset.scoring), dataset.origin
        return dataset

    def _read(self) -> None:
        options, process = self.options, self.process
        dataset = self._dataset(options.data)
        self.checkpoint.require_data(dataset.digest(), is_for_language_model=True)
        self.batches: Any = dataset.training.share(process.rank, process.ranks)
        self.say(f"{options.model}: {counted(len(dataset.training.samples), 'sample')} to learn from")

    def _generate(self) -> None:
        options, process = self.options, self.process
        self.checkpoint.require_data(None, is_for_language_model=True)
        self.say(f"{options.model}: without --data, the model writes the text to learn from")
        rows = 0 if options.eval else options.eval_samples or _SCORED_ROWS
        self.checkpoint.require({"--eval or --eval-samples": rows}, shown=False)  # They change the text.
        length = self.loaded.tokens
        count = max(generation.TOKENS, options.steps * _ROWS * length) // process.ranks + (rows + rows % _ROWS) * length
        made = generation.generated(self.model, self.loaded.preprocessor, count, process.rank, self.device, length)
        kept = len(made) - math.ceil(rows / _ROWS)
        self.batches, self.scored, self.origin = made[:kept], made[kept:], "that the model wrote, held out"
        if options.eval:
            self._dataset(options.eval)

    def _quantize(self) -> None:
        options, engine = self.options, engine_of(self.model)

        qatkit.calibrate(self.model, itertools.islice(self.batches, CALIBRATION_BATCHES))

        def score() -> None:
            with waiting("Scoring the float model and plain rounding"):
                self.scorer = TextScorer(engine, self.scored, self.device)
                self.scores = {"float": self.scorer.exact, "rounded": self.scorer.quantized()}

        self.process.on_first(score)
        if self.checkpoint.state is not None:
            self.say(f"Resuming from {self.checkpoint.path}")
        tuning = BlockwiseTuning(engine, self.batches, steps=options.steps, device=self.device)
        training.run(tuning, self.checkpoint, self.process, self.stop)
        self.steps = tuning.steps

    def _finish(self, calibrated: None) -> None:  # type: ignore[override]
        self._export("tuned")
        with waiting("Scoring and timing"):
            tuned, speed = self.scorer.quantized(), self.writer.tokens_per_second(self.export.path, _TIMED_TOKENS)
        self.scores["tuned"] = dataclasses.replace(tuned, size=self.export.size, tokens_per_second=speed)
        self._check_quality(len(self.scored))
        self._publish()

    def as_data(self) -> dict[str, Any]:
        evidence = {
            "runtime": self.export.runtime,
            "read_back": self.export.read_back,
            "stand_in": self.export.stand_in,
        }
        return self._described(sum(len(batch["input_ids"]) for batch in self.scored)) | evidence | {"steps": self.steps}
