"""The builder of ``quantize_linear`` and ``dequantize_linear`` pairs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer
from qatkit.compat.paddle.layers.threshold import QDQ, StoredInEval, ThresholdQuantizer
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate
from qatkit.compat.paddle.ops.thresholds import INITIAL_SCALE
from qatkit.compat.paddle.passes.scales import checked_scales, starting_at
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
        self._pairs = Pairs(owner, quant_bits, moving_rate, is_test, quant_axis if channel_wise else None)
        self._scales = checked_scales(owner, "scale_dict", scale_dict)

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
        quantizer = scale_var_node or self._pairs.make(f"{name}.quantized", x, self._scales.get(name))
        return _made_by("quantize_linear", x, quantizer), quantizer

    def insert_dequant_op(self, graph: Graph, q: Value, s: ThresholdQuantizer) -> Value:
        """Return the values of the codes ``q``, for ``graph.rewire``."""
        if not isinstance(q, Value) or q.producer is None or q.producer.site.inputs != {0: getattr(s, "name", None)}:
            raise QuantizationError("InsertQuantizeLinear: pass the two results of one insert_quant_op")
        if graph.engine.quantizers.setdefault(s.name, s) is not s:
            raise QuantizationError(f"the graph has a quantizer {s.name} already; give this one another var_name")
        graph.engine.add(s)
        return _made_by("dequantize_linear", q.producer.inputs[0], s)


class Pairs:
    """The settings of quantize and dequantize pairs. ``axis`` is None for one threshold, which is a moving average."""

    def __init__(
        self, owner: str, bits: int, rate: float = 0.9, is_test: bool | None = True, axis: int | None = None
    ) -> None:
        check_bits(owner, "quant_bits", bits)
        check_rate(owner, rate)
        check_bool(owner, "is_test", is_test, optional=True)
        self.bits, self.rate, self.is_test, self.axis = bits, rate, is_test, axis

    def make(self, name: str, x: Value, threshold: Any = None, *, observe_only: bool = False) -> ThresholdQuantizer:
        settings: dict[str, Any] = {"bits": self.bits, "round_type": 0, "observe_only": observe_only}
        if self.axis is None:
            if isinstance(threshold, torch.Tensor):
                raise QuantizationError(f"{x.name} has one threshold, but was given {threshold.numel()}")
            initial = starting_at(threshold, INITIAL_SCALE)
            rule = AbsMaxQuantizer("moving_average_abs_max", rate=self.rate, initial=initial, **settings)
        else:
            check_integer("InsertQuantizeLinear", "quant_axis", self.axis, 0, len(x.shape) - 1)
            rule = StoredInEval("channel_wise_abs_max", axis=self.axis, channels=x.shape[self.axis], **settings)
            if threshold is not None:
                rule.scale.copy_(torch.as_tensor(threshold))
        role: Any = "activation" if x.origin == "activation" else "weight"
        return ThresholdQuantizer(name, role, rule, QDQ, self.is_test)


def _made_by(kind: str, source: Value, quantizer: ThresholdQuantizer) -> Value:
    node = Node(Site(f"{source.name}.{kind}", kind, inputs={0: quantizer.name}), "", "", "", [source])
    node.options["quantizer"] = quantizer
    return dataclasses.replace(source, name=node.name, producer=node, consumers=[], escapes=False)
