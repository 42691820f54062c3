"""The widths that a run may choose, with their bytes and their damage. All its sizes share one measurement."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.deploy import labels
from qatkit.deploy.result import ExportResult
from qatkit.deploy.writers.compressed import carried
from qatkit.formats.format import type_of
from qatkit.jobs.dataset import Batches
from qatkit.jobs.estimate import choosing_batches
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.settings import Settings
from qatkit.models import pretrained, saving
from qatkit.passes.recipe import Rule
from qatkit.run.engine import engine_of
from qatkit.support import files
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError
from qatkit.support.folders import CARD_BYTES
from qatkit.support.torch_internals import full_precision
from qatkit.targets import TARGETS, generating
from qatkit.targets.matching import find_language_model
from qatkit.targets.vllm import VLLM
from qatkit.tuning.allocation.costs import Costs, EstimatedCosts, MeasuredCosts
from qatkit.tuning.allocation.ladder import Damage
from qatkit.tuning.allocation.search import within_sizes
from qatkit.tuning.allocation.stand_ins import StandIns, without_warnings
from qatkit.tuning.batches import first_batches, inputs_of
from qatkit.tuning.training.effort import hidden_size
from qatkit.tuning.training.on_disk import DiskOptions

# Bounds on what quantizing adds to a folder's configs and lists: in all, and for each matrix beside its name.
_CONFIG_BYTES, _LAYER_BYTES = 4096, 96
_MEASURED_BATCHES = 2  # Each runs once for each layer and width. Layers differ by far more than batches do.


class Sizing:
    """Chooses rules for a prepared model that has its float weights."""

    costs: Costs

    def __init__(self, loaded: LoadedModel, example: Any, device: torch.device, batches: Batches | None) -> None:
        """An ordinary model is measured on the first of the ``batches``. A language model may have none as yet."""
        self.loaded, engine = loaded, engine_of(loaded.model)
        (inputs,) = first_batches(engine, [example], 1, "the command")
        with without_warnings():
            if batches is None:
                self.costs = EstimatedCosts(engine, StandIns(engine, [inputs]), device)
            else:
                measured = first_batches(engine, batches, _MEASURED_BATCHES, "the command")
                self.costs = MeasuredCosts(StandIns(engine, measured, inputs))

    def require_sizes(self, outputs: list[Settings]) -> None:
        """Note the size of each output, and refuse one that is out of reach."""
        costs = self.costs
        with without_warnings():
            beside = _beside_weights(self.loaded, outputs[0].target) if outputs[0].is_folder else 0
            least = costs.space.size(costs.space.smallest) + costs.overhead(costs.space.smallest) + beside
        self._budgets = [(settings.most_bytes or 0) - beside for settings in outputs]
        for settings in (settings for settings in outputs if (settings.most_bytes or 0) < least):
            raise QuantizationError(
                f"--size {settings.size} is too small: for {settings.target}, this model takes at least "
                f"{_rounded_up(least)} ({least:,} bytes)"
            )

    def guessed(self) -> list[list[Rule]]:
        """Return rules for each size of a language model that need no text. They tell about what the run will cost."""
        assert isinstance(self.costs, EstimatedCosts)
        return self._rules(self.costs.guessed_damage)

    def measured(self, batches: Batches, on_disk: DiskOptions | None) -> list[list[Rule]]:
        """Return the best rules for each size. All ranks get the same."""
        return from_all_ranks(self._rules(lambda: self.damage(batches, on_disk)))[0]

    @full_precision()
    def damage(self, batches: Batches, on_disk: DiskOptions | None) -> Damage:
        """A language model is measured on the first of each rank's batches."""
        if not isinstance(self.costs, EstimatedCosts) or on_disk is None:
            return self.costs.damage()
        count = choosing_batches([batch["input_ids"].numel() for batch in batches], hidden_size(self.loaded.model))
        return self.costs.damage([*inputs_of(engine_of(self.loaded.model), batches.first(count))], on_disk.side)

    def _rules(self, damage: Callable[[], Damage]) -> list[list[Rule]]:
        with without_warnings():
            return [*map(self.costs.space.rules, within_sizes(self.costs, self._budgets, damage))]


def mix_of(model: nn.Module) -> dict[str, Any]:
    """Return a prepared model's bits per weight, each type's share of its weights, and the types of its activations."""
    counts = labels.by_type(matrices := _matrices(model))
    shares = {type: count / counts.total() for type, count in counts.most_common()}
    formats = Counter(q.format for q in engine_of(model).quantizers.values() if q.role == "activation")
    inputs = (
        type_of(f).label(f.bits, True) + " per token" * (f.granularity == "token") for f, _ in formats.most_common()
    )
    return {
        "bits_per_weight": labels.bits_per_weight(matrices),
        "types": shares,
        "activations": [*dict.fromkeys(inputs)],
    }


def in_words(mix: dict[str, Any]) -> str:
    return f"{mix['bits_per_weight']:.2f} bits a weight, activations in {' and '.join(mix['activations']) or 'float'}"


def label_of(model: nn.Module) -> str:
    """Return what a file's name can call the mix, such as "int4-4.61bpw"."""
    if TARGETS[engine_of(model).plan.target].is_for_language_models:
        return labels.label_of(model)
    return f"{labels.main_type(matrices := _matrices(model))}-{labels.bits_per_weight(matrices):.2f}bpw"


def _matrices(model: nn.Module) -> list[labels.Matrix]:
    """Of an ordinary model's weights, only the codes count, and not their scales."""
    engine = engine_of(model)
    if TARGETS[engine.plan.target].is_for_language_models:
        return labels.matrices(model)
    found, ours = [], set(engine.parameters())
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and weight not in ours:
            format = engine.quantizers[name].format if name in engine.quantizers else None
            type, bits = (type_of(format).label(format.bits, True), format.bits) if format else ("float", 32)
            found.append(labels.Matrix(type, weight.numel(), bits, True))
    return found


def require_within(settings: Settings, export: ExportResult, extras: dict[str, Path]) -> None:
    """Refuse a staged output that is larger than was asked. A folder has yet to get the ``extras``."""
    later = (path for name, path in extras.items() if settings.is_folder and not (export.path / name).exists())
    size = _bytes_in(export.path, *later, export.path.with_name(f"{export.path.name}.data"))
    if settings.most_bytes is not None and size > settings.most_bytes:
        raise QuantizationError(
            f"{settings.output} would take {size:,} bytes, over --size {settings.size}, so it was not written; ask for "
            f"{_rounded_up(size - settings.most_bytes)} less"
        )


def _beside_weights(loaded: LoadedModel, target: str) -> int:
    """Return a bound on the bytes of a folder that its writer does not count: the tokenizer, configs and the like."""
    if not TARGETS[target].is_for_language_models:
        with files.writing("a temporary file"), files.scratch() as folder:
            saving.save_configs(pretrained.pretrained_in(loaded.model), loaded.preprocessor, folder)
            return _bytes_in(folder, *loaded.extras.values()) + CARD_BYTES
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
