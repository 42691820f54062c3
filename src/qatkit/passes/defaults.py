"""The recipe that a model gets when its user names none."""

import dataclasses
import glob
from collections.abc import Callable

from torch import nn

from qatkit.formats.format import Format
from qatkit.models.pretrained import generates_text
from qatkit.models.shipped import shipped_of
from qatkit.passes import flow
from qatkit.passes.graph import Graph
from qatkit.passes.recipe import Recipe, Rule, as_recipe
from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.target import Target

_FOR_OUTLIERS = ("w8a8", "w8a16", "fp8")  # A scale per token, or else a number type with room for them.
# A vision transformer's outliers lie on one side of zero, so a zero point per token quarters their error.
_FOR_VISION = Recipe(activation=Format(granularity="token", symmetric=False))
_SMALLEST_VOCABULARY = 256  # Bytes. With fewer rows, a table may match a layer's width by chance.


def default_recipe(model: nn.Module, target: Target, recorded: Callable[[], Graph]) -> tuple[str, Recipe]:
    """Return the named recipe that keeps a model's accuracy on a target, and its content for this model.

    ``recorded`` gives the model's graph, which a runtime of language models does not need.
    """
    if target.is_for_language_models:
        shipped = shipped_of(model)
        keeps_codes = "e4m3" in target.keeps and shipped and "e4m3" in shipped.types
        return (name := "fp8" if keeps_codes else target.recipes[0]), as_recipe(name, target)
    graph = recorded()
    # A phone's runtime also rounds each layer's result, and there even a text encoder's outliers do harm.
    if has_outliers(graph) or (target.all_integer and is_transformer(graph)):
        name = outlier_recipe(target) or target.recipes[0]
        waveform = _waveform_convolutions(graph) if name == "w8a8" else []
        return name, _with_float_inputs(as_recipe(name, target), waveform, target)
    if is_transformer(graph) and not _token_tables(graph) and takes(target, _FOR_VISION):
        return "w8a8", _with_float_inputs(_FOR_VISION, _fragile_convolutions(graph), target)
    return target.recipes[0], as_recipe(target.recipes[0], target)


def _with_float_inputs(recipe: Recipe, convolutions: list[Node], target: Target) -> Recipe:
    """A convolution has static scales even where linear layers have one per token, and some can't bear those."""
    if not takes(target, dataclasses.replace(recipe, activation=None)):
        return recipe
    paths = dict.fromkeys(node.module for node in convolutions)
    return dataclasses.replace(recipe, rules=[Rule(glob.escape(path), activation=None) for path in paths])


def outlier_recipe(target: Target) -> str | None:
    """Return the target's best 8-bit recipe for activations with outliers, if it has one."""
    return next((name for name in _FOR_OUTLIERS if takes(target, as_recipe(name, target))), None)


def takes(target: Target, recipe: Recipe) -> bool:
    """Whether a target runs a recipe's formats."""
    try:
        target.formats(recipe.weight, recipe.activation, "")
    except QuantizationError:
        return False
    return True


def is_transformer(graph: Graph) -> bool:
    """Whether the model has attention, and norms that no layer can absorb."""
    kinds = {flow.table_kind(node) for node in graph.nodes}
    attends = ATTENTION in kinds or ("softmax" in kinds and bool(kinds & {"activation_product", "einsum"}))
    return attends and bool(kinds & {*flow.NORMS, "rsqrt", "sqrt"})


def has_outliers(graph: Graph) -> bool:
    """Whether the model is one whose activations have outliers that ruin a static 8-bit scale.

    Those are transformers for speech, and language models with any head or none. The weights and the example may be
    random, so this goes by the ops that ran, and by what a model of transformers says of itself.
    """
    modules, nodes = list(graph.engine.root.modules()), graph.nodes
    if generates_text(graph.engine.root):
        return True
    kinds = {node.kind for node in nodes}
    if not kinds & {ATTENTION, "softmax"}:
        return False
    if any(getattr(module, "main_input_name", None) in ("input_values", "input_features") for module in modules):
        return True
    tables = _token_tables(graph)
    sizes = {size for node in tables if (size := node.weights[0].shape[0]) >= _SMALLEST_VOCABULARY}
    last = [node for node in nodes if node.weights][-1:]
    predicts_tokens = any(node.outputs[0].shape[-1] in sizes for node in last)
    is_causal = any(getattr(module, "is_causal", False) is True for module in modules)
    return predicts_tokens or (bool(tables) and (is_causal or bool(kinds & {"rms_norm", "rsqrt"})))


def _token_tables(graph: Graph) -> list[Node]:
    tables = (node for node in graph.nodes if node.kind == "embedding" and node.weights)
    return [node for node in tables if node.inputs[node.data].origin == "activation"]


def _fragile_convolutions(graph: Graph) -> list[Node]:
    """Return the convolutions of a vision transformer that can't bear static scales.

    A lone one makes the patches, with which the residual stream starts. In a detector such as DETR, the noise of a
    whole backbone makes the queries trade their objects, and some get lost.
    """
    found = [node for node in graph.nodes if node.kind == "conv" and node.weights]
    has_queries = any(hasattr(getattr(m, "config", None), "num_queries") for m in graph.engine.root.modules())
    return found if len(found) == 1 or has_queries else []


def _waveform_convolutions(graph: Graph) -> list[Node]:
    """Return the convolutions over time of a model whose first one takes a single channel, a raw waveform."""
    found = [node for node in graph.nodes if node.kind == "conv" and node.weights and len(node.weights[0].shape) == 3]
    first = found[0].inputs[found[0].data] if found else None
    return found if first and first.shape[-2] == 1 and not first.depth else []
