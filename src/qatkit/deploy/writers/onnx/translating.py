"""Translating a trace into a flat ONNX graph. A block that was traced once is also translated and optimized once.

Such a block lies between a ``Begin`` and an ``End`` marker, and reads its tensors through ``Input`` markers, which keep
the optimizer from using what holds for only one of its calls. Each ``Repeat`` marker then becomes a copy of its nodes.
"""

import itertools
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as onnx_passes

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.quiet import silenced
from qatkit.deploy.writers.onnx.builder import OnnxBuilder
from qatkit.deploy.writers.onnx.markers import DOMAIN, OPSET, USE_ATTRIBUTES
from qatkit.deploy.writers.onnx.shortcuts import indexed_rules, without_decomposing
from qatkit.support.errors import QuantizationError, first_line, is_out_of_memory
from qatkit.support.torch_internals import onnx_exporter_without_rework

_SUBGRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def to_onnx(frozen: FrozenModel, program: torch.export.ExportedProgram) -> ir.Model:
    """Return the trace as an ONNX model that still has the markers of its activations and weights."""
    names: dict[str, Any] = {"input_names": list(frozen.inputs), "output_names": list(frozen.outputs)}
    try:
        with silenced(), indexed_rules(), onnx_exporter_without_rework():
            exported = torch.onnx.export(
                without_decomposing(program), **names, opset_version=OPSET, dynamo=True, optimize=False, verbose=False
            )
            assert exported is not None
            model = exported.model
            onnx_passes.RemoveUnusedNodesPass()(model)  # The markers of a block that did not recur go too.
            for end in _markers(model, "End"):
                _isolate(end)
            exported.optimize()
            if _markers(model, "End"):
                _unroll(model)
                # This folds each block's own weights, and shares what several compute alike. The shapes are known.
                onnxscript.optimizer.optimize(model, onnx_shape_inference=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model uses an op that has no ONNX form ({first_line(cause)})") from error
    for value, name in zip(model.graph.outputs, frozen.outputs, strict=True):
        value.name = name  # The exporter gives a tensor that is returned twice only its last name.
    return model


def _markers(model: ir.Model, *kinds: str) -> list[Any]:
    return [node for node in model.graph if node.domain == DOMAIN and node.op_type in kinds]


def _parts(end: Any) -> tuple[list[Any], list[ir.Node], list[Any]]:
    """Return a block's inputs, its nodes and its outputs."""
    begin, *values = end.inputs
    count, first = end.attributes["input_count"].as_int(), begin.producer()
    after = itertools.dropwhile(lambda node: node is not first, end.graph)
    between = itertools.takewhile(lambda node: node is not end, after)
    nodes = [node for node in between if node.domain != DOMAIN or node.op_type not in ("Begin", "Input")]
    if any(attribute.type in _SUBGRAPHS for node in nodes for attribute in node.attributes.values()):
        raise NotImplementedError("a repeated block has a branch or a loop")
    return values[:count], nodes, values[count:]


def _isolate(end: ir.Node) -> None:
    """Have a block read the results of its ``Input`` markers, in place of the values that they have marked."""
    inputs, nodes, _ = _parts(end)
    marked = {value.producer().inputs[0]: value for value in inputs}
    if len(marked) < len(inputs):
        raise NotImplementedError("two inputs of a repeated block have become one")
    for outside, value in marked.items():
        value.type, value.shape = outside.type, outside.shape
    for node in nodes:
        for index, outside in enumerate(node.inputs):
            node.replace_input_with(index, marked.get(outside, outside))


def _unroll(model: ir.Model) -> None:
    """Replace each ``Repeat`` marker by its block's nodes. The markers that are left have no reader."""
    blocks, builder = {end.outputs[0]: _parts(end) for end in _markers(model, "End")}, OnnxBuilder(model.graph)
    for repeat in _markers(model, "Repeat"):
        inputs, nodes, outputs = blocks[repeat.inputs[0]]
        values, shift = dict(zip(inputs, repeat.inputs[1:], strict=True)), repeat.attributes["shift"].as_int()
        for node in nodes:
            copy = _copy(node, [values.get(value, value) for value in node.inputs], shift, builder)
            model.graph.insert_before(repeat, copy)
            values.update(zip(node.outputs, copy.outputs, strict=True))
        for reader in repeat.outputs[0].consumers():
            output = outputs[reader.attributes.pop("place").as_int()]
            # The optimizer removes an Identity with due regard to the names of the graph's outputs.
            reader.domain, reader.op_type = "", "Identity"
            reader.replace_input_with(0, values.get(output, output))
    for node in _markers(model, "Input"):
        node.outputs[0].replace_all_uses_with(node.inputs[0])
    onnx_passes.RemoveUnusedNodesPass()(model)


def _copy(node: ir.Node, inputs: list[Any], shift: int, builder: OnnxBuilder) -> ir.Node:
    """Return a node like ``node``. If it is a marker, it stands for the use that comes ``shift`` places later."""
    attributes = [
        ir.AttrInt64(name, attribute.as_int() + shift)
        if node.domain == DOMAIN and name in USE_ATTRIBUTES
        else attribute
        for name, attribute in node.attributes.items()
    ]
    outputs = [
        ir.Value(name=builder.fresh(value.name or "value"), type=value.type, shape=value.shape and value.shape.copy())
        for value in node.outputs
    ]
    name = f"node_{outputs[0].name}"
    return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, version=node.version, name=name)
