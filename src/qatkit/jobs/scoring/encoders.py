"""Scoring an embedder or a reranker in PyTorch, block by block. It needs no float file and no second copy."""

from dataclasses import replace

import torch
from torch import Tensor

from qatkit.deploy.freeze import signature
from qatkit.deploy.result import ExportResult
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.scoring.comparison import OutputScorer, Predictor
from qatkit.jobs.scoring.next_tokens import float_size
from qatkit.jobs.scoring.scorer import UNTYPED, Score
from qatkit.models.pretrained import pretrained_in
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.snapshots import evaluating
from qatkit.support.printing import counted
from qatkit.support.progress import waiting
from qatkit.support.torch_internals import full_precision
from qatkit.targets import TARGETS
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

_TYPES = "token_type_ids"


class EncoderScorer(OutputScorer):
    """The stages are "float", "rounded" to the nearest levels and, if there is data, "tuned".

    llama.cpp gives all tokens the first type. If the data has others, the float model without them is one more stage.
    """

    @property
    def last_stage(self) -> str:
        return "rounded" if self.settings.data is None else "tuned"

    def before_tuning(self, batches: Batches) -> None:
        self.walker = Walker(engine_of(self.loaded.model), device=self.device)
        self.batches = [self._encoded(batches, samples) for samples in batches.parts()]
        types = (batch.inputs[_TYPES] for batch in self.batches if _TYPES in batch.inputs)
        self.drops_types = TARGETS[self.settings.target].ggml and any(each.any() for each in types)
        with waiting("Scoring the float model and plain rounding"):
            stages = ("float", *[UNTYPED] * self.drops_types, "rounded")
            self.outputs = {stage: self._outputs(stage) for stage in stages}
        self.measured = {}

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Score]:
        sizes = {"float": float_size(self.loaded.model), self.last_stage: export.size}
        return {stage: replace(score, size=sizes.get(stage, 0)) for stage, score in self.figures(batches).items()}

    def figures(self, batches: Batches) -> dict[str, Score]:
        if self.last_stage not in self.outputs:
            with waiting("Scoring the tuned model"):
                self.outputs[self.last_stage] = self._outputs(self.last_stage)
        if not self.measured:
            self.measured = self._measure({stage: _replaying(each) for stage, each in self.outputs.items()}, batches)
        return {stage: Score(**values) for stage, values in self.measured.items()}

    def conditions(self, dataset: Dataset) -> str:
        samples = counted(len(dataset.scoring.samples), "sample")
        return (
            f"Scores are from PyTorch, on {samples} {dataset.origin}, and compare with the float model."
            + (f' The rows from "{UNTYPED}" on have no token types, as in llama.cpp; that one is the float model.')
            * self.drops_types
        )

    @torch.no_grad()
    def _outputs(self, stage: str) -> list[list[Tensor]]:
        """Return what the task scores of each batch, with the weights as they are now."""
        walker, is_quantized = self.walker, stage not in ("float", UNTYPED)
        source = walker.weights.quantized if is_quantized else walker.weights.original
        # The walker would stop at the hidden states, before the pooling or the classifier.
        to_the_end = {pretrained_in(walker.model).base_model: lambda forward, /, *args, **more: forward(*args, **more)}
        given = [batch.arguments for batch in self.batches]
        if self.drops_types and stage != "float":
            given = [Inputs(args, {**named, _TYPES: torch.zeros_like(named[_TYPES])}) for args, named in given]
        with evaluating(walker.model), full_precision():
            results = Walk(walker, given, source, quantizes_inputs=is_quantized).outputs(to_the_end)
            named = (signature.named_outputs(y, list(b.inputs)) for y, b in zip(results, self.batches, strict=True))
            return [self._scored(dict(outputs)) for outputs in named]


def _replaying(outputs: list[list[Tensor]]) -> Predictor:
    remaining = iter(outputs)
    return lambda batch: next(remaining)
