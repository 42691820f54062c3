"""Trace a model so that its batch and sequence axes stay dynamic, and give those axes readable names."""

from typing import Any

import onnx_ir as ir
from torch import nn

from qatkit.deploy import signature
from qatkit.deploy.onnx import tracing
from qatkit.deploy.script import Script
from qatkit.errors import QuantizationError
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine


def traced(
    model: nn.Module,
    engine: Engine,
    example: Inputs,
    dynamic_shapes: Any,
    script: Script,
    inputs: list[str],
    outputs: list[str],
) -> ir.Model:
    if dynamic_shapes is None:
        axes = [signature.default_axes(tensor) for tensor in example.tensors()]
    else:
        axes = signature.requested_axes(model, example, dynamic_shapes)
    for grown in signature.roomier(example, axes):
        try:
            attempt = tracing.trace(model, engine, grown, axes, script)
        except QuantizationError:
            continue
        if _accepts(attempt, example):
            program = attempt
            break
    else:
        program = tracing.trace(model, engine, example, axes, script)
    proto = tracing.to_onnx(program, inputs, outputs)
    _name_axes(proto, axes, example)
    return proto


def _accepts(program: Any, example: Inputs) -> bool:
    """Whether a program that was traced on other sizes takes the example's."""
    names = program.graph_signature.user_inputs
    traced = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    sizes = [
        pair
        for fake, real in zip(traced, example.tensors(), strict=True)
        for pair in zip(fake.shape, real.shape, strict=True)
    ]
    return all(str(symbol) == str(size) or not str(symbol).isdigit() for symbol, size in sizes)


def _name_axes(proto: ir.Model, axes: list[signature.Axes], example: Inputs) -> None:
    """Replace the tracer's symbols, such as s77, by the user's names or by "batch" and "sequence".

    A runtime may assume that axes of one name are equal, so only a mask shares those of the input before it.
    """
    names: dict[str, str] = {}
    inputs, shapes = list(proto.graph.inputs), [tensor.shape for tensor in example.tensors()]
    for index, value in enumerate(inputs):
        is_mask = index > 0 and "mask" in (value.name or "") and shapes[index] == shapes[index - 1]
        for axis, size in enumerate(shape_of(value)):
            if isinstance(size, str) and size.isidentifier() and size not in names:
                taken, given = list(names.values()), getattr(axes[index].get(axis), "__name__", None)
                shared = names.get(str(shape_of(inputs[index - 1])[axis])) if is_mask else None
                name = "sequence" if axis else "batch"
                name = signature.distinct([f"{value.name}_{name}" if name in taken else name], taken)[0]
                names[size] = given or shared or name
    for value in (*inputs, *(output for node in proto.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = type(value.shape)([names.get(n) if isinstance(n, str) else n for n in shape_of(value)])


def shape_of(value: ir.Value) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape or ())
