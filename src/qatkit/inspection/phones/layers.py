"""The weighted layers of a phone's file, each with its formats and its kernel."""

import itertools
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from qatkit.inspection.dtypes import bits_between, is_integer, width
from qatkit.inspection.layers import Activation, Kernel, Layer, Weight, common_zero_point
from qatkit.inspection.phones.graph import Method, Op, Value

_MADE_UP = re.compile(r"|(arith|std|tfl)\..*")  # What converters call the tensors that have no name.
_CLAMPS = ("relu", "hardtanh", "clamp")


class _Positions(NamedTuple):
    """Which input of an op holds what.

    Attributes:
        input: None for a lookup.
        channels: the weight's axis of output channels, if the op always has the same.
        hybrid: how LiteRT's kernel scales an input in float, which it quantizes if the weights are integers.
    """

    weight: int = 1
    input: int | None = 0
    bias: int | None = None
    channels: int | None = 0
    hybrid: Literal["dynamic", "per token"] | None = None


def _recurrent(*weights: int) -> tuple[_Positions, ...]:
    return tuple(_Positions(weight, hybrid="per token") for weight in weights)


_PRODUCT = (_Positions(channels=None), _Positions(0, 1, channels=None))
_TABLE = (_Positions(0, None),)
_OPERATORS: dict[str, tuple[_Positions, ...]] = {
    # LiteRT
    "CONV_2D": (_Positions(bias=2, hybrid="dynamic"),),
    "DEPTHWISE_CONV_2D": (_Positions(bias=2, channels=-1, hybrid="dynamic"),),
    "TRANSPOSE_CONV": (_Positions(input=2, bias=3, hybrid="dynamic"),),
    "CONV_3D": (_Positions(bias=2, channels=-1),),
    "CONV_3D_TRANSPOSE": (_Positions(input=2, bias=3, channels=-2),),
    "FULLY_CONNECTED": (_Positions(bias=2, hybrid="per token"), _PRODUCT[1]),
    "BATCH_MATMUL": (_Positions(channels=None, hybrid="per token"), _PRODUCT[1]),
    "EMBEDDING_LOOKUP": (_Positions(1, None),),
    **dict.fromkeys(("GATHER", "GATHER_ND"), _TABLE),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), _recurrent(1, 2)),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _recurrent(*range(1, 9), 16)),
    "BIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2, 5, 6),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(*range(1, 9), 16, *range(18, 26), 33),
    # XNNPACK
    **dict.fromkeys(("FullyConnected", "Conv2d", "ConvTranspose2d"), (_Positions(bias=2),)),
    "DepthwiseConv2d": (_Positions(bias=2, channels=-1),),
    "BatchMatrixMultiply": _PRODUCT,
    # ExecuTorch's portable kernels
    **dict.fromkeys(("convolution", "linear", "mixed_linear"), (_Positions(),)),
    **dict.fromkeys(("mm", "bmm", "mixed_mm"), _PRODUCT),
    "addmm": (_Positions(2, 1, channels=None),),
    **dict.fromkeys(("embedding", "embedding_byte", "embedding_4bit", "embedding_2bit", "index_select"), _TABLE),
}


@dataclass(kw_only=True)
class PhoneLayer(Layer):
    """A layer with its place in the graph.

    Attributes:
        stored: the constant that holds its weight.
        takes_codes: whether the op gets the weight as codes, and not dequantized.
    """

    call: Op
    stored: Value
    takes_codes: bool

    def as_data(self) -> dict[str, Any]:
        return super().as_data() | {"shape": self.stored.shape, "size": self.stored.size}


def weighted_ops(method: Method) -> list[PhoneLayer]:
    layers: list[PhoneLayer] = []
    scales, results = _plain_scales(method.ops), _quantized_results(method.ops)
    for op in method.ops:
        for where in _OPERATORS.get(op.name, ()):
            if (layer := _layer(op, where, results)) and layer.stored not in scales:
                layer.name = layer.name or f"{op.name} {len(layers) + 1} {layer.stored.shape}"
                layers.append(layer)
    return layers


def _quantized_results(ops: list[Op]) -> dict[Value, Value]:
    """Return the codes that each value becomes, with only moves and clamps on its way there."""
    results: dict[Value, Value] = {}
    for op in reversed(ops):
        if (not op.computes or op.name in _CLAMPS) and (given := op.input(0)) and op.outputs:
            result = op.outputs[0]
            if codes := result if op.converts and result.scale and result.scale.constant else results.get(result):
                results[given] = codes
    return results


def _plain_scales(ops: list[Op]) -> set[Value]:
    """Give codes the scales that they, or rows looked up in them, are simply multiplied by. Return those scales."""
    found = set()
    for op in (op for op in ops if op.name in ("MUL", "Multiply", "mul")):
        for factors in itertools.permutations(filter(None, op.inputs[:2]), 2):
            codes, scale = map(_table, factors)
            is_bytes = codes.constant and codes.type == "int8" and len(codes.shape) > 1
            if is_bytes and codes.scale in (None, scale) and scale.constant and scale.is_float:
                codes.scale, codes.blocks = scale, scale.count not in (1, *codes.dims)
                op.inputs[:2], op.scales_codes = factors, True
                found.add(scale)
    return found


def _table(value: Value) -> Value:
    """Return the value's origin or, if that is a lookup's result, its table."""
    op = value.origin.source
    tables = (op.input(where.weight) for where in _OPERATORS.get(op.name, ()) if where.input is None) if op else ()
    return next(filter(None, tables), value).origin


def _layer(op: Op, where: _Positions, results: dict[Value, Value]) -> PhoneLayer | None:
    """Return the layer whose weight is at this position, or None if what is there is no weight."""
    if (operand := op.input(where.weight)) is None:
        return None
    stored = operand.origin
    codes, given, result = _codes(operand), op.input(where.input), op.outputs[0]
    if not (stored.constant and stored.count and (codes or stored.is_float)):
        return None
    if where.input is None and len(stored.shape) < 2:
        return None  # That is no table.
    if where.weight == 0 and given and given.origin.constant:
        return None  # Of two constants, the other is the weight.

    numbers = stored.numbers() if codes is stored and is_integer(stored.type) else None
    takes_codes = codes is not None and not operand.is_float
    hybrid = where.hybrid if takes_codes and given and given.is_float else None
    integer = takes_codes and is_integer(operand.type) and (given is None or not given.is_float or hybrid is not None)
    names = [stored.name, result.name if "/" in result.name else ""]  # A result may have its module's path.
    layer = PhoneLayer(
        name=next((name for name in names if not _MADE_UP.fullmatch(name)), ""),
        op=op.name,
        weight=_weight(stored, codes, numbers),
        input=Activation("int8", 8, hybrid) if hybrid else _activation(given and _codes(given), given),
        output=_activation(result if result.scale else results.get(result), result),
        kernel=Kernel(op.backend or "", integer),
        call=op,
        stored=stored,
        takes_codes=takes_codes,
    )
    if (bias := op.input(where.bias)) and bias.scale and not hybrid:
        layer.bias, layer.bias_scale = bias.numbers(), bias.scale.numbers()
    if numbers is not None and where.channels is not None and layer.weight.granularity == "tensor":
        rows = np.moveaxis(numbers.reshape(stored.dims), where.channels, 0)
        layer.note_peaks(rows.reshape(len(rows), -1))
    return layer


def _codes(value: Value) -> Value | None:
    """Return the value if it has a scale, or else the one that it was dequantized from."""
    return next((step for step in value.lineage() if step.scale), None)


def _weight(stored: Value, codes: Value | None, numbers: np.ndarray | None) -> Weight:
    type = (codes or stored).type
    weight = Weight(type=type, stored=stored.type, bits=width(type), size=stored.count)
    if codes is None or codes.scale is None:
        return weight
    weight.scale, scales = codes.scale.numbers(), codes.scale.count
    weight.granularity = "block" if codes.blocks else "channel" if scales > 1 else "tensor"
    weight.block_size = codes.count // scales if codes.blocks else None
    if is_integer(type) and (codes.zero is None or codes.zero.data is not None):
        weight.zero_point = common_zero_point(codes.zero.numbers() if codes.zero else None, 0)
    if numbers is not None:
        weight.bits = bits_between(int(numbers.min()), int(numbers.max()))
    return weight


def _activation(codes: Value | None, value: Value | None) -> Activation:
    if codes is None or codes.scale is None:
        return Activation("indices" if value is None else "float" if value.is_float else value.type)
    if codes.scale.constant:
        return Activation(codes.type, width(codes.type), "static", codes.scale.numbers())
    return Activation(codes.type, width(codes.type), "dynamic" if codes.scale.shape in ([], [1]) else "per token")
