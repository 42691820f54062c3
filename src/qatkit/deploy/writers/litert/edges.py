"""Edits of a converted file where its inputs enter. Importing this needs ai-edge-litert."""

from collections.abc import Iterable

import numpy as np
from ai_edge_litert.schema_py_generated import QuantizationParametersT

from qatkit.deploy.runtimes.litert import signature_inputs
from qatkit.deploy.runtimes.tflite_file import TfliteFile


def simplify_inputs(file: TfliteFile, names: Iterable[str]) -> None:
    """They also get the order of these names, since TFLite Micro knows only their places."""
    tensors = signature_inputs(file)
    file.graph.inputs = [tensors[name] for name in names if name in tensors]
    for index in file.graph.inputs:
        if file.type(index) == "uint8":
            _take_as_codes(file, index)
    _pad_channels_last(file)


def _take_as_codes(file: TfliteFile, index: int) -> None:
    """Have bytes that are only cast to floats be codes with a scale of 1. TFLite Micro has no such cast."""
    ops = file.graph.operators
    casts = [op for op in ops if index in op.inputs]
    if not all(file.name(op) == "CAST" and file.type(op.outputs[0]) == "float32" for op in casts):
        return
    file.graph.tensors[index].quantization = QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    for cast in casts:
        ops[ops.index(cast)] = file.new_op("DEQUANTIZE", [index], cast.outputs)
        for op in ops:
            if file.name(op) == "QUANTIZE" and op.inputs == cast.outputs and file.type(op.outputs[0]) == "int8":
                op.inputs = [index]


def _pad_channels_last(file: TfliteFile) -> None:
    """The converter pads with channels first, between two transposes. Pad without those."""
    ops = file.graph.operators
    makers = {index: op for op in ops for index in op.outputs}
    for place, last in enumerate(ops):
        pad = makers.get(last.inputs[0]) if file.name(last) == "TRANSPOSE" else None
        first = makers.get(pad.inputs[0]) if pad and file.name(pad) == "PAD" else None
        if pad and first and file.name(first) == "TRANSPOSE":
            there, margins, back = (np.asarray(file.values(op.inputs[1])) for op in (first, pad, last))
            if np.array_equal(np.argsort(there), back):
                inputs = [first.inputs[0], file.new_constant("margins", margins[back])]
                ops[place] = type(pad)(pad.opcodeIndex, inputs, last.outputs)
