"""The points of a run at which a model's scores are gathered."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.deploy.result import ExportResult
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.settings import Settings
from qatkit.jobs.tasks.measures import Scores
from qatkit.models.weights import WeightSource
from qatkit.passes.recipe import as_recipe
from qatkit.run.engine import engine_of
from qatkit.support.store import Store


class Scorer:
    """The model changes in place, so a scorer is called at each stage, and keeps what it needs to compare them.

    This class itself measures only sizes, and serves the recipes that quantize nothing.

    Attributes:
        is_for_all_ranks: whether they all call ``before_tuning``, and divide its work. Otherwise the first one does.
        store: keeps what a run that is taken up again need not repeat.
        can_time: whether there is memory to time the file in its runtime.
        measured: each stage's scores by name, once they are known.
    """

    is_for_all_ranks = False

    def __init__(self, loaded: LoadedModel, settings: Settings, device: torch.device) -> None:
        self.loaded, self.settings, self.device = loaded, settings, device
        self.store, self.can_time = Store(), True
        self.measured: dict[str, Scores] = {}

    @property
    def last_stage(self) -> str:
        """What the model that is written is called among the scores."""
        return str(as_recipe(self.settings.loaded_recipe or "").float_type)

    def before_preparing(self, example: Any, path_for: Callable[[str], Path]) -> None:
        """See the float model. ``path_for`` gives a place for a stage's file, which is deleted after the run."""

    def before_tuning(self, batches: Batches) -> None:
        """See the calibrated model."""

    def after_tuning(self, weights: WeightSource) -> None:
        """On all ranks, see a language model's tuned weights, before the first rank's model gets them."""

    def quality(self, batches: Batches) -> dict[str, Scores]:
        """Return the scores without sizes and times. For a runtime of language models, they need no export."""
        return self.measured

    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Scores]:
        """Return the scores by stage, from "float" to the model that was written."""
        scores = self.quality(batches)
        sizes = {"float": float_size(self.loaded.model), self.last_stage: export.size}
        return scores | {stage: scores.get(stage, {}) | {"size": size} for stage, size in sizes.items()}

    def conditions(self, dataset: Dataset, *, timed: bool = True) -> str:
        """Say on what data, and in what runtime, the scores were measured. A model card is not ``timed``."""
        return "No weight is quantized, so nothing was tuned or scored."


def float_size(model: nn.Module) -> int:
    """Return the bytes of a prepared model's own parameters, in the type that they have."""
    return sum(parameter.nbytes for parameter in {*model.parameters()} - {*engine_of(model).parameters()})
