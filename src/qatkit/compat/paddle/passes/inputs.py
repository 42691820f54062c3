"""The passes that quantize the inputs of ops without weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from qatkit.compat.paddle.layers.threshold import FUSED, QDQ, ThresholdQuantizer
from qatkit.compat.paddle.passes import op_types
from qatkit.compat.paddle.passes.scales import MovingAverages, check_names, checked_scales, quantizers_on
from qatkit.compat.paddle.passes.transform import WITH_WEIGHT, WITHOUT_WEIGHT
from qatkit.passes import flow
from qatkit.passes.base import SKIP, Pass, as_strings, is_skipped
from qatkit.passes.graph import Graph
from qatkit.passes.placement import Placement
from qatkit.passes.policy import Policy
from qatkit.passes.recipe import Recipe, as_recipe
from qatkit.recording.dataflow import Node, Value
from qatkit.targets import target_named


class AddQuantDequantPassV2(Pass):
    """``op(a, b) → op(quantize(a), quantize(b))`` by moving average, with ties to even.

    Weights, integers, attention masks and inputs that are quantized already are passed over, each by itself.

    Args:
        scale_dict: first thresholds, by tensor name.
    """

    _spelling = QDQ

    def __init__(
        self,
        *,
        moving_rate: float = 0.9,
        quant_bits: int = 8,
        skip_pattern: str | Iterable[str] = SKIP,
        quantizable_op_type: Iterable[str] = ("elementwise_add", "pool2d"),
        is_test: bool | None = None,
        scale_dict: Mapping[str, Any] | None = None,
    ) -> None:
        self._averages = MovingAverages(self._name, quant_bits, moving_rate, is_test, self._spelling)
        self._skip = as_strings(self._name, "skip_pattern", skip_pattern)
        self._kinds = op_types.kinds_of(self._name, quantizable_op_type, op_types.ACTIVATION_TYPES)
        self._scales = checked_scales(self._name, "scale_dict", scale_dict)

    def _run(self, graph: Graph) -> None:
        check_names(graph, self._scales)
        made: dict[Value, str] = {}
        masked = flow.masked_values(graph.nodes)
        for node in graph.nodes:
            if not op_types.is_among(node, self._kinds) or is_skipped(node, self._skip) or not self._selects(node):
                continue
            for index in op_types.data_inputs(node):
                value = node.inputs[index]
                if _is_open(node, index) and value not in masked and not flow.applies_mask(node):
                    if value not in made:
                        made[value] = graph.engine.add(self._make(graph, flow.input_name(node, index), value))
                    node.site.inputs[index] = made[value]
            if self._spelling == FUSED and node.site.inputs:  # Only the legacy pass marks the ops that it quantized.
                node.attributes["quantization_type"] = WITHOUT_WEIGHT

    def _selects(self, node: Node) -> bool:
        return node.attributes.get("quantization_type") != WITH_WEIGHT

    def _make(self, graph: Graph, name: str, value: Value) -> ThresholdQuantizer:
        quantizer = self._averages.make(name, value, self._scales.get(value.name))
        earlier = [q for q in quantizers_on(graph, value) if isinstance(q, ThresholdQuantizer) and q.calibrates]
        if value.name not in self._scales and earlier and not earlier[0].observes:
            for key, state in earlier[0].rule.named_buffers():
                if earlier[0].rule.rule == quantizer.rule.rule or key == "scale":
                    getattr(quantizer.rule, key).copy_(state)
        return quantizer


class AddQuantDequantPass(AddQuantDequantPassV2):
    """Like ``AddQuantDequantPassV2``, with ties away from zero. It skips ops that take a weight, such as a bias add."""

    _spelling = FUSED

    def _selects(self, node: Node) -> bool:
        inputs = [node.inputs[index] for index in op_types.data_inputs(node)]
        has_weight = any(value.origin != "activation" and value.dtype.is_floating_point for value in inputs)
        return not has_weight and super()._selects(node)


def _is_open(node: Node, index: int) -> bool:
    value = node.inputs[index]
    return value.is_float_activation and not value.is_quantized and index not in node.site.inputs


class AddQuantDequantForResidual(Pass):
    """``add(main, shortcut) → add(main, quantize(shortcut))``, with a threshold of its own for each sum.

    Args:
        recipe: place what the graph's target needs to run the sums of quantized layers as integers, in their formats.
            For ONNX Runtime that is both operands and the result.
    """

    def __init__(
        self,
        *,
        quant_bits: int = 8,
        is_test: bool | None = True,
        skip_pattern: str | Iterable[str] = SKIP,
        recipe: str | Recipe | None = None,
    ) -> None:
        self._averages = MovingAverages(self._name, quant_bits, is_test=is_test)
        self._skip = as_strings(self._name, "skip_pattern", skip_pattern)
        self._recipe = None if recipe is None else as_recipe(recipe)

    def _visit(self, graph: Graph, node: Node) -> None:
        if node.kind != "add" or len(node.inputs) != 2 or not all(value.is_float_activation for value in node.inputs):
            return
        if is_skipped(node, self._skip) or flow.applies_mask(node):
            return
        if self._recipe is not None:
            Placement(graph).quantize_op(node, Policy(self._recipe, target_named(graph.engine.plan.target)))
        elif _is_open(node, index := flow.shortcut(node)):
            quantizer = self._averages.make(flow.input_name(node, index), node.inputs[index])
            node.site.inputs[index] = graph.engine.add(quantizer)
