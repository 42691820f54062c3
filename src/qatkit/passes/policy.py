"""The formats that a recipe, its rules and a target give to each recorded op."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from qatkit.formats.format import Format, Role, resolve, type_of
from qatkit.models.shipped import KeptScales, Shipped, kept_scales, shipped_of
from qatkit.passes.flow import is_edge, is_router
from qatkit.passes.recipe import Recipe, Rule, matches
from qatkit.recording.calls import CELLS, RECURRENT, STACK
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import plain_path
from qatkit.targets.target import WEIGHTS_ONLY, Target

_WITHOUT_PAIRS = {*WEIGHTS_ONLY, "conv_transpose"}


class Policy:
    """Combines a recipe, its rules and a target into the format, if any, of each op's weight and input.

    Attributes:
        kept: the layers that keep the codes of their checkpoint, with the scales of those.
    """

    def __init__(
        self, recipe: Recipe, target: Target, rules: Sequence[Rule] = (), *, model: nn.Module | None = None
    ) -> None:
        if target.is_for_language_models and model is None:
            raise QuantizationError(f"no pass places quantizers for {target.name}; use qatkit.prepare")
        mix = {"variant": recipe.mix} if target.ggml else {}
        self.layer_format = target.layer_formats(model, **mix) if target.layer_formats and model is not None else None
        self.recipe, self.target, self.rules = recipe, target, (*recipe.rules, *rules)
        self._answers: dict[Node, dict[Role, Format | None]] = {}
        self._model, self.kept = model, dict[Node, KeptScales]()

    def keep_codes(self, nodes: list[Node]) -> None:
        """Choose the layers that keep their codes. Those that the target joins into one matrix do so all or none."""
        if not self.target.keeps or self._model is None:
            return
        parameters, shipped = dict(self._model.named_parameters(remove_duplicate=False)), shipped_of(self._model)
        for layers in _siblings([node for node in nodes if node not in self._answers], self.target):
            found = {node: self._kept(node, parameters.get(node.weights[0].path or ""), shipped) for node in layers}
            if len({scales and scales.format for scales in found.values()}) == 1:
                self.kept |= {node: scales for node, scales in found.items() if scales}

    def _kept(self, node: Node, parameter: Tensor | None, shipped: Shipped | None) -> KeptScales | None:
        """MXFP4 stays under any recipe of four bits or more, and FP8 under its own."""
        weight, _, from_recipe = self._asked(node)
        if not (weight and from_recipe and self.layer_format and self.target.has_layer(node)) or is_router(node):
            return None
        has_adapter = ".base_layer." in f".{node.weights[0].path}"
        if parameter is None or parameter.is_meta or has_adapter or resolve(weight, "weight").bits < 4:
            return None
        found = kept_scales(parameter, node.summed_axis, shipped)
        if found is None or found.type not in self.target.keeps:
            return None
        return found if found.type in ("mxfp4", weight.type) and self.layer_format(node, found.format, False) else None

    def _kept_formats(self, node: Node) -> dict[Role, Format | None]:
        """FP4 takes inputs in float. FP8 gets a scale per token, unless a rule says otherwise and blocks allow that."""
        kept, activation = self.kept[node], self._asked(node)[1]
        if kept.type == "mxfp4" or node.kind == STACK:
            activation = None
        elif activation and (activation is self.recipe.activation or kept.block_height > 1):
            activation = Format(type=activation.type, granularity="token")
        activation = activation and self.target.formats(Format(type=kept.type), activation, node.name)["activation"]
        return {"weight": resolve(kept.format, "weight"), "activation": activation}

    def _asked(self, node: Node) -> tuple[Format | None, Format | None, bool]:
        """Return the two formats that the recipe and the rules give, and whether the weight's is the recipe's own."""
        weight, activation = self.recipe.weight, self.recipe.activation
        if self.recipe.edge_bits and node.weights and node.kind != STACK and is_edge(node):
            weight, activation = (_widened(format, self.recipe.edge_bits) for format in (weight, activation))
        from_recipe = True
        for rule in self.rules:
            if any(matches(rule.pattern, path) for path in _paths(node)):
                from_recipe &= rule.weight is ...
                weight = weight if rule.weight is ... else rule.weight
                activation = activation if rule.activation is ... else rule.activation
        return weight, activation, from_recipe

    def is_per_token(self, node: Node) -> bool:
        """Whether the op was asked for a scale per token, although only a linear layer gets one."""
        activation = self._asked(node)[1]
        return activation is not None and activation.granularity == "token"

    def format(self, node: Node, role: Role) -> Format | None:
        if node not in self._answers:
            self._answers[node] = self._kept_formats(node) if node in self.kept else self._formats(node)
        return self._answers[node][role]

    def _formats(self, node: Node) -> dict[Role, Format | None]:
        """Return the formats that were asked for, fitted to what the target can run at this op."""
        (weight, activation, from_recipe), target = self._asked(node), self.target
        if node.weights and not target.has_layer(node):
            weight = activation = None
        if self.layer_format and weight and node.weights:
            weight = None if is_router(node) else self.layer_format(node, weight, from_recipe)
        if (self.layer_format or (target.all_integer and node.weights)) and weight is None:
            # These runtimes quantize an input only for a quantized weight.
            activation = None
        activation = None if node.kind == STACK else activation
        has_tokens = node.weights and not node.kind.startswith("conv")
        if activation and activation.granularity == "token" and not has_tokens:
            # A convolution sums over its last axis among others, so a scale per row would not factor out.
            activation = dataclasses.replace(activation, granularity="tensor", range=None)
        if target.all_integer and node.kind in RECURRENT | CELLS and weight:
            # A phone's file has a byte for each of these codes, and at most a scale for each row.
            weight = _widened(weight, 8) if from_recipe else weight
            if weight and weight.block_size:
                weight = dataclasses.replace(weight, granularity="channel", block_size=None)
        if target.whole_blocks and node.weights and weight and not _has_whole_blocks(node, weight):
            weight = dataclasses.replace(weight, granularity="channel", block_size=None)
        formats = target.formats(weight if node.weights else None, activation, node.name)
        weight, activation = formats["weight"], formats["activation"]
        if target.paired_weights and weight and activation and _can_be_paired(node, weight, activation):
            formats["weight"] = dataclasses.replace(weight, range="paired")
        return formats


def _has_whole_blocks(node: Node, weight: Format) -> bool:
    if weight.type != "int" or not weight.block_size:
        return True
    return not node.kind.startswith("conv") and node.row_length % weight.block_size == 0


def _can_be_paired(node: Node, weight: Format, activation: Format) -> bool:
    """Whether a weight meets a kernel for uint8 × int8, and has a scale for each channel that follows its extremes.

    A table that is tied to a layer counts as that layer's weight, so that the file holds it once.
    """
    users = (user.kind for value in node.weights for user in value.consumers)
    meets_bytes = (
        any(kind not in _WITHOUT_PAIRS for kind in users) and activation.type == "int" and activation.bits <= 8
    )
    is_usual = (weight.type, weight.bits, weight.granularity, weight.range) == ("int", 8, "channel", "minmax")
    return meets_bytes and is_usual and bool(weight.symmetric)


def _widened(format: Format | None, bits: int) -> Format | None:
    if format is None or not type_of(format).is_integer:
        return format
    return dataclasses.replace(format, bits=max(format.bits, bits))


def _paths(node: Node) -> list[str]:
    """Return the paths that a pattern can name an op by: its module's, and its weight's if that lies inside."""
    inside = f"{node.module}." if node.module else ""
    return [node.module, *(weight.path for weight in node.weights if weight.path and weight.path.startswith(inside))]


def _address(node: Node) -> str:
    return (node.weights[0].path if node.kind == STACK else None) or node.module


def _siblings(nodes: list[Node], target: Target) -> list[list[Node]]:
    found: dict[tuple[str, ...], list[Node]] = {}
    for node in (node for node in nodes if node.weights):
        parent, _, name = plain_path(node.module).rpartition(".")
        siblings = next((names for names in target.fuses if name in names), (node.name,))
        found.setdefault((parent, *siblings), []).append(node)
    return list(found.values())


def joined_layers(nodes: list[Node], policy: Policy) -> list[list[Node]]:
    """Group the quantized layers that the target joins into one matrix. Raise if a group's formats differ."""
    policy.keep_codes(nodes)
    found = _siblings(nodes, policy.target)
    for layers in found:
        if len({(policy.format(node, "weight"), policy.format(node, "activation")) for node in layers}) > 1:
            raise QuantizationError(
                f"{policy.target.name} runs {', '.join(map(_address, layers))} as one matrix, and your rules "
                "or skip give them different formats; treat them all alike"
            )
    return [layers for layers in found if policy.format(layers[0], "weight")]
