"""Scoring for the runtimes of language models: in PyTorch, block by block, with no float file and no second copy."""

import zlib

import torch
from torch import Tensor

from qatkit.deploy.freeze import signature
from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.scoring.outputs import OutputScorer, Predictor
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.tasks.measures import Scores
from qatkit.models.pretrained import pretrained_in
from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.snapshots import evaluating
from qatkit.support.collectives import rank_count, this_rank
from qatkit.support.printing import counted
from qatkit.support.progress import waiting
from qatkit.support.torch_internals import full_precision
from qatkit.targets import TARGETS
from qatkit.tuning.batches import inputs_of
from qatkit.tuning.rounding.language import search_scales
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

UNTYPED = "untyped"
"""The stage of a float model that runs without its token types, since its runtime has none."""

_TYPES = "token_type_ids"
_TIMED_TOKENS = 64


class NextTokenScorer(Scorer):
    """Scores a language model by how its next tokens differ from the float model's.

    The stages are "float", "rounded" to the nearest levels, and "tuned".
    """

    last_stage, is_for_all_ranks = "tuned", True

    def before_tuning(self, batches: Batches) -> None:
        engine = engine_of(self.loaded.model)
        walker, own = Walker(engine, device=self.device), list(inputs_of(engine, batches))[this_rank() :: rank_count()]
        with evaluating(walker.model, keep_buffers=False), full_precision():
            search_scales(walker, self.store)
        with waiting("Scoring the float model and plain rounding"):
            self.text = TextScorer(walker, own, store=self.store.part(f"scored-{_digest(batches)}"))
            self.measured = {"float": self.text.float_score(), "rounded": self.text.score(stage="rounded")}

    def after_tuning(self, weights: WeightSource) -> None:
        with waiting("Scoring the tuned model"):
            self.measured["tuned"] = self.text.score(weights, "tuned")

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Scores]:
        scores, runtime = super().scores(export, batches), runtime_of(TARGETS[export.target])
        if self.can_time:
            with waiting("Timing"):
                scores["tuned"]["tokens_per_second"] = runtime.tokens_per_second(export.path, _TIMED_TOKENS)
        return scores

    def conditions(self, dataset: Dataset, *, timed: bool = True) -> str:
        tokens = sum(len(sample.tokens) for sample in dataset.scoring.samples)
        return f"Scores are from PyTorch, on {tokens:,} tokens {dataset.origin}, and compare with the float model."


class EncoderScorer(OutputScorer):
    """Scores an embedder or a reranker.

    The stages are "float", "rounded" to the nearest levels and, if there is data, "tuned". llama.cpp gives all tokens
    the first type. If the data has others, the float model without them is one more stage.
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

    def quality(self, batches: Batches) -> dict[str, Scores]:
        if self.last_stage not in self.outputs:
            with waiting("Scoring the tuned model"):
                self.outputs[self.last_stage] = self._outputs(self.last_stage)
        if not self.measured:
            self.measured = self._measure({stage: _replaying(each) for stage, each in self.outputs.items()}, batches)
        return self.measured

    def conditions(self, dataset: Dataset, *, timed: bool = True) -> str:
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


def _digest(batches: Batches) -> int:
    """A run that is taken up again may score other text."""
    return zlib.crc32(repr((batches.size, [sample.tokens or sample.content for sample in batches.samples])).encode())
