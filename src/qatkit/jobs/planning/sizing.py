"""``--size``: the types with the least divergence that fit. All sizes of a run share one measurement."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.deploy import labels
from qatkit.deploy.writers.compressed import carried
from qatkit.jobs.dataset import Batches
from qatkit.jobs.estimate import choosing_batches
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.settings import Settings
from qatkit.passes.recipe import Rule
from qatkit.run.engine import engine_of
from qatkit.support import files
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import full_precision
from qatkit.targets import generating
from qatkit.targets.matching import find_language_model
from qatkit.targets.vllm import VLLM
from qatkit.tuning.allocation.costs import EstimatedCosts
from qatkit.tuning.allocation.search import within_sizes
from qatkit.tuning.allocation.stand_ins import StandIns, without_warnings
from qatkit.tuning.batches import first_batches, inputs_of
from qatkit.tuning.training.effort import hidden_size

# Bounds on what quantizing adds to a folder's configs and lists: in all, and for each matrix beside its name.
_CONFIG_BYTES, _LAYER_BYTES = 4096, 96


class Sizing:
    """Chooses rules for a prepared model that has its float weights. It refuses at once a size that is out of reach."""

    def __init__(self, loaded: LoadedModel, example: Any, outputs: list[Settings], device: torch.device) -> None:
        self.engine = engine = engine_of(loaded.model)
        with without_warnings():
            stand_ins = StandIns(engine, first_batches(engine, [example], 1, "--size"))
            self.costs = costs = EstimatedCosts(engine, stand_ins, device)
            beside = _beside_weights(loaded, outputs[0].target) if outputs[0].is_folder else 0
            least = costs.space.size(costs.space.smallest) + costs.overhead(costs.space.smallest) + beside
        self._budgets = [(settings.most_bytes or 0) - beside for settings in outputs]
        for settings in (settings for settings in outputs if (settings.most_bytes or 0) < least):
            raise QuantizationError(
                f"--size {settings.size} is too small: for {settings.target}, this model takes at least "
                f"{_rounded_up(least)} ({least:,} bytes)"
            )

    def guessed(self) -> list[list[Rule]]:
        """Return rules for each size that need no text. They tell about what the run will cost."""
        return self._rules(self.costs.guessed_damage)

    def measured(self, batches: Batches, side: int) -> list[list[Rule]]:
        """Return the best rules for each size, from the first of each rank's batches. All ranks get the same."""
        count = choosing_batches([batch["input_ids"].numel() for batch in batches], hidden_size(self.engine.root))
        with full_precision():
            rules = self._rules(lambda: self.costs.damage([*inputs_of(self.engine, batches.first(count))], side))
        return from_all_ranks(rules)[0]

    def _rules(self, damage: Callable[[], list[list[float]]]) -> list[list[Rule]]:
        return [self.costs.space.rules(allocation) for allocation in within_sizes(self.costs, self._budgets, damage)]


def mix_of(model: nn.Module) -> dict[str, Any]:
    """Return a prepared model's bits per weight, and the share of its weights in each type, the greatest first."""
    counts = labels.by_type(matrices := labels.matrices(model))
    shares = {type: count / counts.total() for type, count in counts.most_common()}
    return {"bits_per_weight": labels.bits_per_weight(matrices), "types": shares}


def require_within(settings: Settings, written: Path, extras: dict[str, Path]) -> None:
    """Refuse a staged output that is larger than was asked. A folder has yet to get the ``extras``."""
    size = _bytes_in(
        written, *(path for name, path in extras.items() if settings.is_folder and not (written / name).exists())
    )
    if settings.most_bytes is not None and size > settings.most_bytes:
        raise QuantizationError(
            f"{settings.output} would take {size:,} bytes, over --size {settings.size}, so it was not written; ask for "
            f"{_rounded_up(size - settings.most_bytes)} less"
        )


def _beside_weights(loaded: LoadedModel, target: str) -> int:
    """Return a bound on the bytes of a folder that its writer does not count: the tokenizer, configs and the like."""
    model = find_language_model(loaded.model, target)
    with files.writing("a temporary file"), files.scratch() as folder:
        tokenizer = generating.fitting_tokenizer(model.module, loaded.preprocessor, "a folder")
        generating.save(model.module, tokenizer, folder)
        size = _CONFIG_BYTES
        if target == VLLM:
            carried.copy_processing(model, folder)
            size += sum(tensor.nbytes + 3 * _LAYER_BYTES for tensor in carried.draft_tensors(model).values())
        size += _bytes_in(folder, *(path for name, path in loaded.extras.items() if not (folder / name).exists()))
    ours, weights = set(engine_of(loaded.model).parameters()), [*model.module.named_parameters()]
    names = ((name, len(w) if w.dim() == 3 else 1) for name, w in weights if w.dim() > 1 and w not in ours)
    # A folder of several shards lists each tensor, and a matrix may become four.
    tensors = 4 if sum(weight.numel() for _, weight in weights) > 1e9 else 0
    return size + sum((len(name) + _LAYER_BYTES) * (2 + 2 * tensors * count) for name, count in names)


def _bytes_in(*paths: Path) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def _rounded_up(size: int) -> str:
    """Write a size as ``--size`` takes it."""
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{math.ceil(100 * size / unit) / 100:g}{name}"
