"""Scoring a language model in PyTorch, by how its next tokens differ from the float model's. It needs no float file."""

import zlib

from torch import nn

from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.scoring.scorer import Score, Scorer
from qatkit.models.weights import WeightSource
from qatkit.passes.recipe import as_recipe
from qatkit.run.engine import engine_of
from qatkit.snapshots import evaluating
from qatkit.support.collectives import rank_count, this_rank
from qatkit.support.progress import waiting
from qatkit.support.torch_internals import full_precision
from qatkit.targets import TARGETS
from qatkit.tuning.batches import inputs_of
from qatkit.tuning.rounding.language import search_scales
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.walker import Walker

_TIMED_TOKENS = 64


class NextTokenScorer(Scorer):
    """The stages are "float", "rounded" to the nearest levels, and "tuned"."""

    last_stage, is_for_all_ranks = "tuned", True

    def before_tuning(self, batches: Batches) -> None:
        engine, size = engine_of(self.loaded.model), float_size(self.loaded.model)
        walker, own = Walker(engine, device=self.device), list(inputs_of(engine, batches))[this_rank() :: rank_count()]
        with evaluating(walker.model, keep_buffers=False), full_precision():
            search_scales(walker, self.store)
        with waiting("Scoring the float model and plain rounding"):
            self.text = TextScorer(walker, own, store=self.store.part(f"scored-{_digest(batches)}"))
            self.earlier = {
                "float": Score(**self.text.float_score(), size=size),
                "rounded": Score(**self.text.score(stage="rounded"), size=0),
            }

    def after_tuning(self, weights: WeightSource) -> None:
        with waiting("Scoring the tuned model"):
            self.tuned = self.text.score(weights, "tuned")

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Score]:
        with waiting("Timing"):
            runtime = runtime_of(TARGETS[export.target])
            speed = runtime.tokens_per_second(export.path, _TIMED_TOKENS) if self.can_time else None
            return self.earlier | {"tuned": Score(**self.tuned, size=export.size, tokens_per_second=speed)}

    def figures(self, batches: Batches) -> dict[str, Score]:
        return self.earlier | {"tuned": Score(**self.tuned, size=0)}

    def conditions(self, dataset: Dataset) -> str:
        tokens = sum(len(sample.tokens) for sample in dataset.scoring.samples)
        return f"Scores are from PyTorch, on {tokens:,} tokens {dataset.origin}, and compare with the float model."


class SizeScorer(Scorer):
    """For the recipes that quantize nothing. The last stage has the recipe's name."""

    @property
    def last_stage(self) -> str:
        return str(as_recipe(self.settings.loaded_recipe or "").float_type)

    def before_tuning(self, batches: Batches) -> None:
        """There is none."""

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Score]:
        return {"float": Score(size=float_size(self.loaded.model)), self.last_stage: Score(size=export.size)}

    def conditions(self, dataset: Dataset) -> str:
        return "No weight is quantized, so nothing was tuned or scored."


def _digest(batches: Batches) -> int:
    """A run that is taken up again may score other text."""
    return zlib.crc32(repr((batches.size, [sample.tokens or sample.content for sample in batches.samples])).encode())


def float_size(model: nn.Module) -> int:
    ours = set(engine_of(model).parameters())
    return sum(parameter.nbytes for parameter in model.parameters() if parameter not in ours)
