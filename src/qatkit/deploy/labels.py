"""What a prepared language model holds: the types of its weights, and a short name for their mix."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from qatkit.formats.format import type_of
from qatkit.formats.types import FLOAT_TYPES
from qatkit.models.reference import plain_name
from qatkit.passes.recipe import RECIPES, as_data, as_recipe
from qatkit.plan import Plan
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.run.engine import engine_of
from qatkit.targets import target_named
from qatkit.targets.matching import find_language_model

_FLOAT_NAMES = {dtype: name.upper() for name, dtype in FLOAT_TYPES.items()} | {torch.float32: "F32"}
_DECIDE_TYPES = ("weight", "activation", "mix", "edge_bits", "rules", "float_type")


class Matrix(NamedTuple):
    """A weight of the text model. ``bits`` is what each of its values takes, with its share of the scales."""

    type: str
    parameters: int
    bits: float
    is_in_block: bool


def matrices(model: nn.Module) -> list[Matrix]:
    """Return those of a prepared language model. Tied ones count once, and a vision tower's not at all."""
    engine, found = engine_of(model), []
    text, narrow = find_language_model(engine.root, engine.plan.target), engine.plan.recipe_field("float_type")
    ours, own = set(engine.parameters()), text.text_paths
    quantizers = {plain_name(name): quantizer for name, quantizer in engine.quantizers.items()}
    for name, weight in engine.root.named_parameters():
        if weight in ours or weight.dim() < 2 or not name.startswith(own) or ".lora_" in name:
            continue
        if (quantizer := quantizers.get(plain_name(name))) is None or not quantizer.enabled:
            dtype = FLOAT_TYPES.get(narrow, weight.dtype)
            type, bits = _FLOAT_NAMES.get(dtype, "float"), 8.0 * dtype.itemsize
        else:
            type, bits = type_of(quantizer.format).label(quantizer.format.bits, True), quantizer.format.bits
            if isinstance(quantizer, BlockQuantizer):
                bits = 8 * quantizer.blocks.stored_bytes / quantizer.blocks.span
        found.append(Matrix(type, weight.numel(), bits, name.startswith(f"{text.prefix}{text.blocks}.")))
    return found


def bits_per_weight(weights: list[Matrix]) -> float:
    return sum(weight.parameters * weight.bits for weight in weights) / sum(weight.parameters for weight in weights)


def by_type(weights: list[Matrix]) -> Counter[str]:
    counts = Counter[str]()
    for weight in weights:
        counts[weight.type] += weight.parameters
    return counts


def main_type(weights: list[Matrix]) -> str:
    """Return the type that holds most of the blocks' weights."""
    return by_type([weight for weight in weights if weight.is_in_block] or weights).most_common(1)[0][0]


def recipe_of(plan: Plan) -> str | None:
    """Return the name of the recipe that gives a plan's types, if there is one and no rule has changed them."""
    target, asked = target_named(plan.target), plan.request.get("recipe")
    if plan.request.get("rules") or plan.recipe_field("rules"):
        return None
    if isinstance(asked, str):
        return asked.lower()
    ours = [plan.recipe_field(field) for field in _DECIDE_TYPES]
    return next((n for n in RECIPES if [*map(as_data(as_recipe(n, target)).get, _DECIDE_TYPES)] == ours), None)


def label_of(model: nn.Module) -> str:
    """Return what a file's name can call a prepared language model: "Q4_K_M", "w4", or else such as "Q5_0-5.31bpw"."""
    plan = engine_of(model).plan
    if name := recipe_of(plan):
        return name.upper() if target_named(plan.target).ggml else name
    weights = matrices(model)
    return f"{main_type(weights)}-{bits_per_weight(weights):.2f}bpw"
