"""The passes that quantize the inputs and weights of weighted ops."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qatkit.compat.paddle.layers.absmax import RULES, AbsMaxQuantizer
from qatkit.compat.paddle.layers.threshold import LEGACY, QDQ, ThresholdQuantizer
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate
from qatkit.compat.paddle.passes import op_types
from qatkit.formats.format import Role
from qatkit.passes import flow
from qatkit.passes.base import SKIP, Pass, as_strings, is_skipped
from qatkit.passes.graph import Graph
from qatkit.passes.placement import Placement, adopt_policy
from qatkit.passes.policy import Policy
from qatkit.passes.recipe import Recipe, as_recipe
from qatkit.recording.calls import output_axis
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import lookup
from qatkit.support.checks import check_bool, check_choice, check_integer
from qatkit.support.errors import QuantizationError
from qatkit.targets import target_named

UserFunction = Callable[..., Any] | None
WITH_WEIGHT, WITHOUT_WEIGHT = "qat_with_weight", "qat_without_weight"


class QuantizationTransformPass(Pass):
    """``op(x, W) → op(fake_quantize(x), fake_quantize(W))``, with ties away from zero and codes within ±Q.

    Applying it again keeps the thresholds, and only takes over ``is_test``.

    Args:
        skip_pattern: ops are left alone if their module's path contains one of these strings.
        weight_quantize_func, act_quantize_func: run in place of the quantizer.
        weight_preprocess_func, act_preprocess_func: run before it. Each is a function, or a module or its class, of
            which every tensor gets a copy to train.
        is_test: True keeps the thresholds still; False updates them on each call; None follows the module's mode.
    """

    _round_type, _spelling = 1, LEGACY

    def __init__(
        self,
        *,
        weight_bits: int = 8,
        activation_bits: int = 8,
        activation_quantize_type: str = "abs_max",
        weight_quantize_type: str = "abs_max",
        window_size: int = 10000,
        moving_rate: float = 0.9,
        skip_pattern: str | Iterable[str] = SKIP,
        quantizable_op_type: Iterable[str] = ("conv2d", "depthwise_conv2d", "mul"),
        weight_quantize_func: UserFunction = None,
        act_quantize_func: UserFunction = None,
        weight_preprocess_func: UserFunction = None,
        act_preprocess_func: UserFunction = None,
        is_test: bool | None = None,
    ) -> None:
        owner = self._name
        check_bits(owner, "weight_bits", weight_bits)
        check_bits(owner, "activation_bits", activation_bits)
        check_choice(owner, "weight_quantize_type", weight_quantize_type, RULES)
        per_tensor = [rule for rule in RULES if not rule.startswith("channel")]
        check_choice(owner, "activation_quantize_type", activation_quantize_type, per_tensor)
        check_integer(owner, "window_size", window_size, 1)
        check_rate(owner, moving_rate)
        check_bool(owner, "is_test", is_test, optional=True)
        for name, function in (
            ("weight_quantize_func", weight_quantize_func),
            ("act_quantize_func", act_quantize_func),
            ("weight_preprocess_func", weight_preprocess_func),
            ("act_preprocess_func", act_preprocess_func),
        ):
            if function is not None and not callable(function):
                raise QuantizationError(
                    f"{owner}: {name} must be a function, a module or a module's class, not {function!r}"
                )
        self._settings = {
            "weight": (weight_quantize_type, weight_bits, weight_preprocess_func, weight_quantize_func),
            "activation": (activation_quantize_type, activation_bits, act_preprocess_func, act_quantize_func),
        }
        self._window, self._rate, self._is_test = window_size, moving_rate, is_test
        self._skip = as_strings(owner, "skip_pattern", skip_pattern)
        self._kinds = op_types.kinds_of(owner, quantizable_op_type, op_types.WEIGHT_TYPES)

    def _run(self, graph: Graph) -> None:
        made: dict[tuple[Value, int | None], str] = {}
        for node in graph.nodes:
            tag = node.attributes.get("quantization_type")
            if not node.weights or is_skipped(node, self._skip) or tag == WITHOUT_WEIGHT or not self._selects(node):
                continue
            node.site.axis = output_axis(node.kind)
            self._quantize(graph, node, made)
            if node.site.quantizers():
                node.attributes["quantization_type"] = WITH_WEIGHT

    def _selects(self, node: Node) -> bool:
        return op_types.is_among(node, self._kinds)

    def _quantize(self, graph: Graph, node: Node, made: dict[tuple[Value, int | None], str]) -> None:
        if node.site.weights:
            for name in (*node.site.weights, *node.site.inputs.values()):
                if isinstance(earlier := graph.engine.quantizers.get(name or ""), ThresholdQuantizer):
                    earlier.is_test = self._is_test
                    earlier.train(graph.engine.root.training)
            return
        x, weight = node.inputs[node.data], node.weights[0]
        axis = node.site.axis if self._settings["weight"][0].startswith("channel") else None
        if (x, None) not in made:
            made[x, None] = self._add(graph, flow.input_name(node, node.data), x, "activation", None)
        if (weight, axis) not in made:
            name = flow.weight_name(node, weight)
            name = flow.own_weight_name(node, weight) if name in graph.engine.quantizers else name
            made[weight, axis] = self._add(graph, name, weight, "weight", axis)
        node.site.inputs[node.data], node.site.weights = made[x, None], [made[weight, axis]]

    def _add(self, graph: Graph, name: str, value: Value, role: Role, axis: int | None) -> str:
        kind, bits, preprocess, replacement = self._settings[role]
        rule = AbsMaxQuantizer(
            kind,
            bits=bits,
            round_type=self._round_type,
            axis=axis or 0,
            channels=None if axis is None else value.shape[axis],
            rate=self._rate,
            window=self._window,
        )
        quantizer = ThresholdQuantizer(name, role, rule, self._spelling, self._is_test)
        if replacement is not None:
            quantizer.replace_rule(_instance(replacement))
            quantizer.spelling = "custom({})"
        quantizer.preprocess = None if preprocess is None else _instance(preprocess)
        graph.engine.add(quantizer)
        stored = lookup(graph.engine.root, value.path) if value.producer is None and value.path else None
        if rule.dynamic and isinstance(stored, Tensor):
            rule.to(stored.device).update(stored)
        return name


class QuantizationTransformPassV2(QuantizationTransformPass):
    """Like ``QuantizationTransformPass``, but with ties to even and every code in use, as in ONNX.

    Args:
        recipe: gives the formats, as in ``prepare``, to every kind of weighted op. Only ``skip_pattern`` and
            ``target`` may come with it.
    """

    _round_type, _spelling = 0, QDQ

    def __init__(self, *, recipe: str | Recipe | None = None, target: str = "onnxruntime", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._policy = None if recipe is None else Policy(as_recipe(recipe, target_named(target)), target_named(target))
        if recipe is not None and (extra := sorted(arguments.keys() - {"skip_pattern"})):
            raise QuantizationError(f"{self._name}: a recipe decides {extra[0]}; give one or the other")

    def _run(self, graph: Graph) -> None:
        if self._policy is not None:
            adopt_policy(graph, self._policy)
        super()._run(graph)

    def _selects(self, node: Node) -> bool:
        return self._policy is not None or super()._selects(node)

    def _quantize(self, graph: Graph, node: Node, made: dict[tuple[Value, int | None], str]) -> None:
        if self._policy is None:
            super()._quantize(graph, node, made)
        else:
            Placement(graph).quantize_layer(node, self._policy)


def _instance(function: Callable[..., Any]) -> Any:
    """Return one tensor's own copy of a user's function: a module is copied, and a class or a factory is called."""
    if isinstance(function, nn.Module):
        return copy.deepcopy(function)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return function
    return function()
