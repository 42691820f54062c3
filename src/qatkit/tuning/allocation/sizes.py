"""What an exported file stores, in bytes: counted from a recording, or measured by writing it."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from qatkit.deploy.exporting import export
from qatkit.deploy.freeze.cutting import PartOnlyError
from qatkit.deploy.writers.writer import writer_of
from qatkit.formats.format import Format, is_searched, searched_type
from qatkit.formats.groups import Groups
from qatkit.recording.calls import output_axis
from qatkit.recording.dataflow import Node, Value
from qatkit.run.engine import Engine
from qatkit.support import files
from qatkit.targets import target_named
from qatkit.targets.target import Target

_FLOAT = 4


def written(engine: Engine, example: Any) -> tuple[int, int]:
    """Return the bytes of a model's file, and those of them that are not the values of tensors."""
    with files.scratch() as folder:
        write = functools.partial(export, engine.root, example, folder / "model", verify=False)
        try:
            result = write()
        except PartOnlyError as error:  # A detector's file ends before its post-processing.
            if not error.outputs:
                raise
            result = write(outputs=error.outputs)
        graphs = result.path.glob("*.onnx") if result.path.is_dir() else [result.path]
        return result.size, sum(map(writer_of(target_named(result.target)).graph_bytes, graphs))


def _batch_norm_after(node: Node) -> Node | None:
    follower = node.outputs[0].only_consumer if node.kind in ("conv", "conv_transpose", "linear") else None
    return follower if follower is not None and "tensors" in follower.options else None


def layer_bytes(target: Target, layers: Iterable[tuple[Node, Format | None, Format | None]]) -> int:
    """Count the weights, grids and biases of ops with these weight and activation formats. Tied ones count once."""
    stored: dict[Any, int] = {}
    for node, weight, activation in layers:
        channels = node.weights[0].shape[output_axis(node.kind)]
        if node.bias is not None or _batch_norm_after(node) or (weight and activation and node.kind == "conv"):
            # An int32 bias has scales of its own, which differ with each call's input.
            is_integer = weight and activation and target.ops[node.kind].integer_bias and weight.granularity != "block"
            stored[node if is_integer else node.bias or node] = channels * _FLOAT * (2 if is_integer else 1)
        for value in node.weights:
            # The parts of a split weight have one path, and the same part may be computed more than once.
            part = value.producer.outputs.index(value) if value.producer else 0
            key = (value.path or value, value.shape, part, weight and (weight, output_axis(node.kind)))
            stored[key] = _weight_bytes(target, node, value, weight)
    return sum(stored.values())


def _weight_bytes(target: Target, node: Node, value: Value, format: Format | None) -> int:
    count = math.prod(value.shape)
    if format is None:
        return count * _FLOAT
    blocked, axis = format.granularity == "block" and not node.kind.startswith("conv"), output_axis(node.kind)
    if is_searched(format) and (blocks := searched_type(format, node.row_length).blocks):
        wider = 2 * (value.dtype.itemsize - 2) if blocks.shifts and target.scales_like_model else 0
        return count // blocks.span * (blocks.stored_bytes + wider)
    groups = (
        Groups(1 - axis, format.block_size) if blocked else Groups(None if format.granularity == "tensor" else axis)
    )
    stored = format if blocked or not format.block_size else replace(format, granularity="channel", block_size=None)
    return writer_of(target).weight_bytes(node.kind, count, math.prod(groups.shape(value.shape)), stored)


def leftover_bytes(nodes: list[Node]) -> int:
    """Count the parameters and buffers that the model reads and ``layer_bytes`` leaves out."""
    layers = [node for node in nodes if node.weights]
    counted = {value.path for node in layers for value in (*node.weights, node.bias) if value is not None}
    folded = {_batch_norm_after(node) for node in layers}
    read = {value for node in nodes if node not in folded for value in node.inputs if value.producer is None}
    return sum(
        math.prod(value.shape) * (_FLOAT if value.dtype.is_floating_point else value.dtype.itemsize)
        for value in read
        if value.path and value.path not in counted
    )
