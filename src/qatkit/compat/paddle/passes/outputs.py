"""The passes that record the ranges of ops' outputs, and hand them to a backend."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qatkit.compat.paddle.layers.threshold import OBSERVER
from qatkit.compat.paddle.passes import op_types
from qatkit.compat.paddle.passes.scales import MovingAverages, check_names, checked_scales, quantizers_on, threshold_of
from qatkit.passes import flow
from qatkit.passes.base import Pass
from qatkit.passes.graph import Graph
from qatkit.recording.dataflow import Node, Value
from qatkit.support.checks import check_bool
from qatkit.support.errors import QuantizationError, warn

_ALL = op_types.kinds_of("", op_types.ALL_TYPES, op_types.ALL_TYPES)


def _outputs(graph: Graph, kinds: frozenset[str] = _ALL) -> Iterator[tuple[Node, int, Value]]:
    """Yield the float activations that ops of these kinds make, but for those that hold an attention mask."""
    masked = flow.masked_values(graph.nodes)
    for node in graph.nodes:
        if op_types.is_among(node, kinds):
            for index, value in enumerate(node.outputs):
                if value.is_float_activation and value not in masked:
                    yield node, index, value


class OutScaleForTrainingPass(Pass):
    """Track the moving average of the greatest magnitude of each op's outputs. Results do not change.

    A tensor that has a threshold already keeps that one.
    """

    def __init__(
        self, *, moving_rate: float = 0.9, is_test: bool | None = None, scale_dict: Mapping[str, Any] | None = None
    ) -> None:
        self._averages = MovingAverages(self._name, rate=moving_rate, is_test=is_test, spelling=OBSERVER)
        self._scales = checked_scales(self._name, "scale_dict", scale_dict)

    def _run(self, graph: Graph) -> None:
        check_names(graph, self._scales)
        for node, index, value in _outputs(graph):
            if not any(getattr(quantizer, "has_threshold", True) for quantizer in quantizers_on(graph, value)):
                threshold = self._scales.get(value.name)
                observer = self._averages.make(f"{value.name}.observer", value, threshold, observes=True)
                node.site.observers[index] = graph.engine.add(observer)


class OutScaleForInferencePass(Pass):
    """Note each output's threshold in its node's ``attributes``, for ``graph.output_ranges``."""

    def _run(self, graph: Graph) -> None:
        found = [(node, index, value, threshold_of(graph, value)) for node, index, value in _outputs(graph)]
        for _, _, value, threshold in found:
            if threshold is None:
                raise QuantizationError(f"{value.name} has no range; apply OutScaleForTrainingPass and train first")
        for node, index, _, threshold in found:
            node.attributes |= {"out_threshold": threshold, f"Out{index}_threshold": threshold}


class AddQuantDequantForInferencePass(Pass):
    """Replace the observers by quantize and dequantize pairs on the ops that read each output.

    What the model returns stays in float.

    Args:
        quantizable_op_type: the ops whose outputs get a pair. Empty means all.
        calibration_range_dict: thresholds for the tensors that have none, by name.
        only_observer: make each pair an identity that only carries its threshold.
    """

    def __init__(
        self,
        *,
        quant_bits: int = 8,
        quantizable_op_type: Iterable[str] = (),
        calibration_range_dict: Mapping[str, Any] | None = None,
        only_observer: bool = True,
    ) -> None:
        check_bool(self._name, "only_observer", only_observer)
        self._kinds = op_types.kinds_of(self._name, quantizable_op_type or op_types.ALL_TYPES, op_types.ALL_TYPES)
        self._scales = checked_scales(self._name, "calibration_range_dict", calibration_range_dict)
        self._averages, self._only_observer = MovingAverages(self._name, quant_bits), only_observer

    def _run(self, graph: Graph) -> None:
        check_names(graph, self._scales)
        found = [(value, threshold_of(graph, value)) for _, _, value in _outputs(graph, self._kinds)]
        missing = [value.name for value, threshold in found if threshold is None and value.name not in self._scales]
        if missing:
            warn(f"{self._name} skips {len(missing)} tensors that have no range: {', '.join(missing[:5])}")
        quantizers: Any = graph.engine.quantizers
        for node in graph.nodes:
            node.site.observers = {i: name for i, name in node.site.observers.items() if not quantizers[name].observes}
        for value, threshold in found:
            threshold = self._scales.get(value.name) if threshold is None else threshold
            if threshold is None:
                continue
            pair = self._averages.make(f"{value.name}.quantized", value, threshold, observes=self._only_observer)
            for user in (user for user in value.consumers if op_types.is_among(user, _ALL)):
                for index in op_types.data_inputs(user):
                    if user.inputs[index] is value and index not in user.site.inputs:
                        user.site.inputs[index] = graph.engine.add(pair)
