"""The builder of ``quantize_linear`` and ``dequantize_linear`` pairs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qatkit.compat.paddle.layers.threshold import QDQ, StoredInEval, ThresholdQuantizer
from qatkit.compat.paddle.passes.scales import MovingAverages, checked_scales, role_of
from qatkit.passes.graph import Graph
from qatkit.plan import Site
from qatkit.recording.dataflow import Node, Value
from qatkit.support.checks import check_bool, check_integer
from qatkit.support.errors import QuantizationError


class InsertQuantizeLinear:
    """Makes pairs that round ties to even and use every code. It has no ``apply``: finish with ``graph.rewire``.

    Args:
        quant_axis: the channel axis, with ``channel_wise``.
        is_test: True keeps the threshold still; False updates it on each call; None follows the module's mode.
        scale_dict: first thresholds, by tensor name.
    """

    def __init__(
        self,
        *,
        quant_bits: int = 8,
        quant_axis: int = -1,
        channel_wise: bool = False,
        moving_rate: float = 0.9,
        is_test: bool | None = True,
        scale_dict: Mapping[str, Any] | None = None,
    ) -> None:
        owner = type(self).__name__
        check_bool(owner, "channel_wise", channel_wise)
        check_integer(owner, "quant_axis", quant_axis, 0 if channel_wise else -1)
        self._averages = MovingAverages(owner, quant_bits, moving_rate, is_test)
        self._axis = quant_axis if channel_wise else None
        self._scales = checked_scales(owner, "scale_dict", scale_dict, per_channel=channel_wise)

    def insert_quant_op(
        self,
        graph: Graph,
        x: Value | str,
        var_name: str | None = None,
        scale_var_node: ThresholdQuantizer | None = None,
    ) -> tuple[Value, ThresholdQuantizer]:
        """Return the codes of ``x``, and the quantizer that holds their threshold: ``scale_var_node``, if given."""
        x = x if isinstance(x, Value) else graph.value(x)
        if not x.dtype.is_floating_point:
            raise QuantizationError(f"InsertQuantizeLinear: {x.name} is {x.dtype}, and only floats can be quantized")
        name = var_name or x.name
        make = self._averages.make if self._axis is None else self._per_channel
        quantizer = scale_var_node or make(f"{name}.quantized", x, self._scales.get(name))
        return _made_by("quantize_linear", x, quantizer), quantizer

    def insert_dequant_op(self, graph: Graph, q: Value, s: ThresholdQuantizer) -> Value:
        """Return the values of the codes ``q``, for ``graph.rewire``."""
        if not isinstance(q, Value) or q.producer is None or q.producer.site.inputs != {0: getattr(s, "name", None)}:
            raise QuantizationError("InsertQuantizeLinear: pass the two results of one insert_quant_op")
        if graph.engine.quantizers.setdefault(s.name, s) is not s:
            raise QuantizationError(f"the graph has a quantizer {s.name} already; give this one another var_name")
        graph.engine.add(s)
        return _made_by("dequantize_linear", q.producer.inputs[0], s)

    def _per_channel(self, name: str, x: Value, thresholds: Any) -> ThresholdQuantizer:
        check_integer("InsertQuantizeLinear", "quant_axis", axis := self._axis or 0, 0, len(x.shape) - 1)
        channels, settings = x.shape[axis], self._averages
        rule = StoredInEval("channel_wise_abs_max", bits=settings.bits, round_type=0, axis=axis, channels=channels)
        if thresholds is not None:
            if len(thresholds) not in (1, channels):
                raise QuantizationError(f"{x.name} has {channels} channels, but was given {len(thresholds)} thresholds")
            rule.scale.copy_(thresholds)
        return ThresholdQuantizer(name, role_of(x), rule, QDQ, settings.is_test)


def _made_by(kind: str, source: Value, quantizer: ThresholdQuantizer) -> Value:
    node = Node(Site(f"{source.name}.{kind}", kind, inputs={0: quantizer.name}), "", "", "", [source])
    node.options["quantizer"] = quantizer
    return dataclasses.replace(source, name=node.name, producer=node, consumers=[], escapes=False)
