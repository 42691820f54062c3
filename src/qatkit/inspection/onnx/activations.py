"""Reading the format of a layer's input and output from the nodes around it."""

import numpy as np
from onnx import NodeProto, TensorProto

from qatkit.inspection.dtypes import bits_between, is_integer, limits, type_name, width
from qatkit.inspection.layers import Activation
from qatkit.inspection.onnx.graph import (
    DEQUANTIZE,
    QUANTIZE,
    OnnxGraph,
    attribute,
    only_moves_values,
    operand,
    with_grid,
)
from qatkit.inspection.onnx.operators import RAW_SUMS, TAKING_CODES, Positions
from qatkit.kernels.grid import FLOAT_LEVELS

_ROUNDING = ("Round", "Min", "Max", "Add", "Clip", QUANTIZE, DEQUANTIZE)
_SCALE_ARITHMETIC = frozenset({"Max", "Min", "Div", "Mul", "Sub", "Neg", "Abs", "Clip", "Cast", "Add"})
_FP8_BY_LARGEST: dict[float, str] = {
    levels.largest: f"fp8 {name}" for name, levels in FLOAT_LEVELS.items() if levels.largest > 255
}
_DYNAMIC_BYTES = Activation("uint8", 8, "dynamic")


def read_input(graph: OnnxGraph, node: NodeProto, where: Positions) -> Activation:
    if where.input is None:
        return Activation("indices")
    if where.quantizes_input:
        return _DYNAMIC_BYTES
    name = operand(node, where.input)
    if where.input_grid is not None:
        return _of_codes(graph, name, *(operand(node, index) for index in where.input_grid))
    source = graph.lineage(name)[-1]
    if dequantize := graph.made_by(source, DEQUANTIZE):
        if graph.made_by(graph.lineage(operand(dequantize, 1))[-1], "Gather"):
            return Activation()  # Rows of a table, with their own scales: that is the format of its weight.
        return _of_codes(graph, *with_grid(dequantize))
    if product := graph.made_by(source, "Mul"):
        for steps in product.input:
            if graph.made_by(steps, *_ROUNDING) and (found := _computed_grid(graph, steps, among=list(product.input))):
                return found
    return Activation()


def read_output(graph: OnnxGraph, node: NodeProto, where: Positions) -> Activation:
    if node.op_type in RAW_SUMS:
        return Activation("int32")
    result = next((name for name in node.output if name), "")
    if where.output_grid is not None and operand(node, where.output_grid[0]):
        return _of_codes(graph, _clipped(graph, result), *(operand(node, index) for index in where.output_grid))
    for name, reader in graph.readers(result) if where.family == "lookup" else ():
        if reader.op_type.startswith(TAKING_CODES):
            return _of_codes(graph, *with_grid(reader, name))
    for name, reader in graph.followers(result):
        if reader.op_type == QUANTIZE:
            return _of_codes(graph, _clipped(graph, reader.output[0]), operand(reader, 1), operand(reader, 2))
        # A bias, a norm or a clamp counts as part of the layer, and so does the dequantizing of looked-up rows.
        constant = all(other in graph.constants for other in reader.input if other and other != name)
        part = constant and reader.op_type in ("Add", "BatchNormalization", "Relu", "Clip")
        if not (part or only_moves_values(reader) or reader.op_type == DEQUANTIZE):
            break
    return Activation()


def _clipped(graph: OnnxGraph, codes: str) -> str:
    return next((reader.output[0] for _, reader in graph.followers(codes, 1) if reader.op_type == "Clip"), codes)


def _of_codes(graph: OnnxGraph, codes: str, scale_name: str, zero_name: str) -> Activation:
    lineage = graph.lineage(codes, also=("Clip", "MaxPool"))
    if graph.made_by(lineage[-1], "DynamicQuantizeLinear"):
        return _DYNAMIC_BYTES
    quantize = graph.made_by(lineage[-1], QUANTIZE)
    if quantize is not None:
        scale_name, zero_name = scale_name or operand(quantize, 1), zero_name or operand(quantize, 2)
    scale, zero = graph.value(scale_name), graph.value(zero_name)
    declared = attribute(quantize, "output_dtype") if quantize else graph.types.get(codes)
    kind = type_name(zero.dtype if zero is not None else declared or TensorProto.UINT8)
    if quantize and scale is not None and (scale == 1).all() and (found := _computed_grid(graph, quantize.input[0])):
        return Activation(kind, found.bits, found.scaling)
    if scale_name and scale_name not in graph.constants:
        found = _scale_rule(graph, scale_name)
        return Activation(kind, width(kind), found.scaling if found else "dynamic")
    if not is_integer(kind):
        return Activation(kind, width(kind), "static", scale)
    low, high = _code_range(graph, lineage, kind, scale, zero)
    return Activation(kind, bits_between(low, high), "static", scale, high - limits(kind)[0])


def _code_range(
    graph: OnnxGraph, lineage: list[str], kind: str, scale: np.ndarray | None, zero: np.ndarray | None
) -> tuple[int, int]:
    """Return the least and the greatest code that a Clip, of the codes or just before them, lets through."""
    low, high = limits(kind)
    clips = [(graph.made_by(name, "Clip"), 1.0, 0.0) for name in lineage]
    quantize = graph.made_by(lineage[-1], QUANTIZE)
    if quantize and scale is not None and scale.size == 1 and scale.item() > 0:
        offset = 0.0 if zero is None else float(zero.flat[0])
        clips.append((graph.made_by(quantize.input[0], "Clip"), float(scale.item()), offset))
    for clip, step, offset in clips:
        if clip is None:
            continue
        for index in (1, 2):
            end = graph.value(operand(clip, index))
            if end is not None and np.isfinite(code := float(end.flat[0]) / step + offset):
                low, high = (max(low, round(code)), high) if index == 1 else (low, min(high, round(code)))
    return low, high


def _computed_grid(graph: OnnxGraph, steps: str, among: list[str] | None = None) -> Activation | None:
    """Recognize ``round(x / scale)`` with a scale computed from the extremes of x, which must be ``among`` these."""
    division = graph.made_by(graph.lineage(steps, also=_ROUNDING)[-1], "Div")
    if division is None or (among is not None and division.input[1] not in among):
        return None
    return _scale_rule(graph, division.input[1])


def _scale_rule(graph: OnnxGraph, scale: str) -> Activation | None:
    """Follow a scale back to the reduction that it comes from. What it is divided by is the greatest code."""
    level, top, signed = [scale], 127.0, True
    for _ in range(8):
        nodes = [graph.producers[name] for name in level if name in graph.producers and name not in graph.constants]
        for node in nodes:
            divisor = graph.value(operand(node, 1)) if node.op_type == "Div" else None
            if divisor is not None and divisor.size == 1 and np.isfinite(divisor.item()):
                top, signed = float(divisor.item()), not graph.made_by(node.input[0], "Sub")
            if node.op_type in ("ReduceMax", "ReduceMin"):
                bits = 8 if top in _FP8_BY_LARGEST else bits_between(-top * signed, top)
                kind = _FP8_BY_LARGEST.get(top, f"{'int' if signed else 'uint'}{bits}")
                rows = operand(node, 1) or attribute(node, "axes")
                return Activation(kind, bits, "per token" if rows else "dynamic")
        level = [
            name
            for node in nodes
            if node.op_type in _SCALE_ARITHMETIC or only_moves_values(node)
            for name in node.input
        ]
    return None
