"""Finding a layer's weight: where it is stored, its codes and its grid."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from qatkit.inspection.dtypes import bits_between, is_integer, type_name, unpack, width
from qatkit.inspection.layers import Weight, common_zero_point
from qatkit.inspection.onnx.graph import DEQUANTIZE, QUANTIZE, OnnxGraph, attribute, operand, with_grid
from qatkit.inspection.onnx.operators import PACKED, RAW_SUMS, TAKING_CODES, Positions

_REGROUPING = ("Concat", "Gather", "Pad")  # Exporters reorder the gates of recurrent layers with these.
TO_STORAGE = (*_REGROUPING, DEQUANTIZE, QUANTIZE, "Mul", "Sub", "Div", "Clip", "Round")


@dataclass(kw_only=True)
class OnnxWeight(Weight):
    """``rows`` has a row of codes for each output channel, in the order in which kernels sum them."""

    rows: np.ndarray | None = None
    dequantize: NodeProto | None = None


class _Source(NamedTuple):
    """The names of a weight's parts. ``values`` is its dequantized form, if the file computes that before the op."""

    codes: str
    scale: str = ""
    zero: str = ""
    block: int | None = None
    values: str = ""


def read_weight(graph: OnnxGraph, node: NodeProto, where: Positions) -> OnnxWeight | None:
    """Return the weight at this position, or None if what is there is no weight."""
    name = operand(node, where.weight)
    if name not in graph.constants or (node.op_type == "Gather" and _gathers_a_grid(graph, node)):
        return None
    tensor = graph.stored.get(graph.lineage(name, TO_STORAGE)[-1])
    stored = type_name(tensor.data_type if tensor else TensorProto.FLOAT)
    if node.op_type in PACKED:
        return _packed(graph, node, where)
    source = _source(graph, node, where, stored)
    if source is None:
        is_table = tensor is not None and len(tensor.dims) == 2
        if tensor is None or "float" not in stored or (where.family == "lookup" and not is_table):
            return None
        return OnnxWeight(type=stored, stored=stored, bits=width(stored), size=int(np.prod(tensor.dims)))
    codes = graph.value(source.codes)
    if codes is None or not codes.size or (where.family == "lookup" and codes.ndim < 2):
        return None
    kind, scale, zero = type_name(codes.dtype), graph.value(source.scale), graph.value(source.zero)
    weight = OnnxWeight(type=kind, stored=stored, bits=width(kind), size=codes.size, scale=scale)
    if is_integer(kind):
        codes = codes.astype(np.int16 if weight.bits <= 8 else np.int64)
        weight.bits, weight.zero_point = bits_between(int(codes.min()), int(codes.max())), common_zero_point(zero, 0)
        arranged = graph.value(name, {source.values: codes}) if source.values else codes
        if arranged is not None and arranged.size:
            weight.rows, weight.size = _as_rows(arranged.astype(codes.dtype, copy=False), node, where), arranged.size
    weight.bits, weight.dequantize = min(weight.bits, width(stored)), graph.made_by(source.values, DEQUANTIZE)
    weight.granularity, weight.block_size = _granularity(codes, zero if scale is None else scale, source.block, where)
    return weight


def _source(graph: OnnxGraph, node: NodeProto, where: Positions, stored: str) -> _Source | None:
    name = operand(node, where.weight)
    if where.weight_grid is not None:
        scale, zero = (operand(node, index) for index in where.weight_grid)
        return _Source(name, _later_factor(graph, node) if node.op_type in RAW_SUMS else scale, zero)
    values = graph.lineage(name, _REGROUPING)[-1]
    if dequantize := graph.made_by(values, DEQUANTIZE):
        return _Source(*with_grid(dequantize), attribute(dequantize, "block_size") or None, values)
    if width(stored) > 16 or "float" in stored or stored == "bool":
        return None
    if product := graph.made_by(values, "Mul"):  # (Cast(codes) - zero) * scale
        lineage = graph.lineage(values, TO_STORAGE)
        offsets = (operand(offset, 1) for step in lineage if (offset := graph.made_by(step, "Sub")))
        scale = product.input[product.input[0] == lineage[1]]
        return _Source(lineage[-1], scale, next(offsets, ""), values=values)
    return _rows_source(graph, node) if where.family == "lookup" else None


def _rows_source(graph: OnnxGraph, gather: NodeProto) -> _Source | None:
    """A table of codes has its grid on whatever reads the rows, and the grid may be looked up too."""

    def table(name: str) -> str:
        rows = graph.made_by(graph.lineage(name)[-1], "Gather")
        return rows.input[0] if rows else name

    for name, reader in graph.readers(gather.output[0]):
        if reader.op_type == DEQUANTIZE or reader.op_type.startswith(TAKING_CODES):
            _, scale, zero = with_grid(reader, name)
            return _Source(gather.input[0], table(scale), table(zero), attribute(reader, "block_size") or None)
        if reader.op_type == "MatMulInteger" and name == reader.input[0]:
            return _Source(gather.input[0], zero=operand(reader, 2))
        if reader.op_type == "Mul" and graph.made_by(name, "Cast"):
            return _Source(gather.input[0], table(reader.input[reader.input[0] == name]))
    return None


def _gathers_a_grid(graph: OnnxGraph, gather: NodeProto) -> bool:
    """Whether the rows are the scales or the zero points of another table."""
    return any(node.op_type == DEQUANTIZE and name != node.input[0] for name, node in graph.readers(gather.output[0]))


def _later_factor(graph: OnnxGraph, node: NodeProto) -> str:
    """Return the constant by which int32 sums are later scaled, alone or times the input's scale."""
    for name, reader in graph.followers(node.output[0], 5):
        if reader.op_type == "Mul":
            other = reader.input[reader.input[0] == name]
            both = graph.made_by(other, "Mul")
            for factor in (other, *(both.input if both else ())):
                if factor in graph.constants:
                    return factor
        elif reader.op_type not in ("Cast", "Sub", "Add"):
            break
    return ""


def _granularity(
    codes: np.ndarray, grid: np.ndarray | None, block: int | None, where: Positions
) -> tuple[Literal["tensor", "channel", "block"], int | None]:
    if grid is None or grid.size <= 1 or (where.family == "recurrent" and grid.shape == codes.shape[:-2]):
        return "tensor", None
    if where.family == "lookup" and grid.size == len(codes):
        return "channel", None
    if block is None and where.weight_grid is None and sum(length > 1 for length in grid.shape) > 1:
        block = codes.size // grid.size
    return ("block", block) if block else ("channel", None)


def _as_rows(codes: np.ndarray, node: NodeProto, where: Positions) -> np.ndarray:
    if codes.ndim < 2:
        return codes.reshape(1, -1)
    if where.family == "conv":
        codes = codes.swapaxes(0, 1) if "Transpose" in node.op_type else codes
        # QLinearConv runs with the channels last.
        return (codes if node.op_type == "ConvInteger" else np.moveaxis(codes, 1, -1)).reshape(len(codes), -1)
    if where.family == "product":
        turned = bool(attribute(node, "transA")) if where.weight == 0 else not attribute(node, "transB")
    else:
        turned = node.op_type == "DynamicQuantizeLSTM"
    codes = codes.swapaxes(-1, -2) if turned else codes
    return codes.reshape(-1, codes.shape[-1])


def _packed(graph: OnnxGraph, node: NodeProto, where: Positions) -> OnnxWeight | None:
    """Read the weight of an op that takes blocks of codes, several to a byte."""
    assert where.weight_grid is not None
    codes, scale, zero = (graph.value(operand(node, index)) for index in (where.weight, *where.weight_grid))
    if codes is None or not codes.size:
        return None
    bits, block, middle = attribute(node, "bits", 4), attribute(node, "block_size", 128), 0
    kind, size = type_name(codes.dtype), codes.size
    if kind == "uint8":
        kind, middle = f"uint{bits}", 2 ** (bits - 1)
        size = attribute(node, "K", 0) * attribute(node, "N", 0) or size * 8 // bits
        codes = unpack(np.flatnonzero(np.bincount(codes.reshape(-1), minlength=1)), bits)
        if zero is not None and zero.dtype == np.uint8 and scale is not None and zero.size:
            count = len(scale) if node.op_type != "MatMulNBits" else attribute(node, "N", 1)
            zero = unpack(zero, bits).reshape(count, -1)[:, : scale.size // count]  # Rows are padded to whole bytes.
    if node.op_type == "MatMulBnb4":
        kind = "nf4" if attribute(node, "quant_type") else "fp4"
    weight = OnnxWeight(
        type=kind, stored=kind, bits=bits, size=size, granularity="block", block_size=block, scale=scale
    )
    if is_integer(kind):
        codes = codes.astype(np.int16)
        weight.bits, weight.zero_point = (
            bits_between(int(codes.min()), int(codes.max())),
            common_zero_point(zero, middle),
        )
    return weight
