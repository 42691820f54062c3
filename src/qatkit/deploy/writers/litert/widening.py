"""Giving 16 bits to the tensors that the converter has taken for int8. Importing this needs ai-edge-litert."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qatkit.deploy.runtimes.tflite_file import TfliteFile

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_FINER = 128  # With steps so many times finer, int16 holds any int8 grid exactly.


def on_grid(scale: Any) -> Any:
    """Return the quantization with zero points of 0, and one scale or one for each row."""
    scale = np.ravel(scale).astype(np.float32)
    return schema.QuantizationParametersT(scale=scale, zeroPoint=np.zeros(len(scale), np.int64))


def widen(file: TfliteFile, scales: Collection[float]) -> None:
    """Retype the tensors that have these ``scales``. An op that touches one then runs in 16 bits throughout."""
    wide = set(map(np.float32, scales))
    for index, tensor in enumerate(file.graph.tensors):
        scale = getattr(tensor.quantization, "scale", None)
        if file.type(index) == "int8" and scale is not None and len(scale) == 1 and scale[0] in wide:
            codes, tensor.type = file.values(index), schema.TensorType.INT16
            if codes is not None:  # The converter pads a max pool's input with the least code.
                file.store(index, np.where(codes == -128, np.int16(-32768), codes))
    file.graph.operators = [new for op in file.graph.operators for new in _widened(file, op)]


def _widened(file: TfliteFile, op: Any) -> Iterator[Any]:
    name, tensors = file.name(op), file.graph.tensors
    is_wide = any(file.type(index) == "int16" for index in (*op.inputs[:2], *op.outputs) if index >= 0)
    if _is_folded(file, op):
        return
    if not is_wide or name in ("QUANTIZE", "DEQUANTIZE"):
        yield op
        return
    is_product = name == "FULLY_CONNECTED" and op.inputs[2] < 0
    if is_product and (file.type(op.inputs[1]) == "int16" or file.values(op.inputs[1]) is None):
        # So the converter writes some products of two activations, which TFLite Micro does not take in 16 bits.
        options, name = schema.BatchMatMulOptionsT(adjY=True), "BATCH_MATMUL"
        op = file.new_op(name, op.inputs[:2], op.outputs, options, version=3)
    if name in ("ADD", "SUB"):
        op.builtinOptions.potScaleInt16 = False
    if name in _LAYERS and (bias := op.inputs[2]) >= 0:
        finer = _FINER if file.type(op.inputs[0]) == "int8" else 1
        grid = on_grid(tensors[bias].quantization.scale / finer)
        op.inputs[2] = file.new_constant(f"bias{len(tensors)}", np.array(file.values(bias), np.int64) * finer, grid)
    for place, index in enumerate(op.inputs[: 1 if name in _LAYERS else None]):
        if file.type(index) == "int8":
            op.inputs[place] = _finer(file, index)
            yield file.new_op("QUANTIZE", [index], [op.inputs[place]])
    yield op
    if file.type(index := op.outputs[0]) == "int8":
        op.outputs[0] = _finer(file, index)
        yield file.new_op("QUANTIZE", [op.outputs[0]], [index])


def _finer(file: TfliteFile, index: int) -> int:
    tensor = file.graph.tensors[index]
    grid = on_grid(tensor.quantization.scale / _FINER)
    return file.new_tensor(f"widened{len(file.graph.tensors)}", tensor.shape, "int16", grid)


def _is_folded(file: TfliteFile, op: Any) -> bool:
    """Compute an op on a constant that a stand-in has hidden from the converter."""
    name, result = file.name(op), file.graph.tensors[op.outputs[0]]
    if name not in ("QUANTIZE", "TRANSPOSE", "RESHAPE") or op.outputs[0] in file.graph.outputs:
        return False
    if (values := file.values(op.inputs[0])) is None:
        return False
    if name == "QUANTIZE" and (values.dtype, result.type) == (np.float32, schema.TensorType.INT16):
        values = np.rint(values / result.quantization.scale[0]).astype(np.int16)
    elif name == "TRANSPOSE":
        values = values.transpose(file.values(op.inputs[1]))
    elif name != "RESHAPE":
        return False
    file.store(op.outputs[0], values.reshape(result.shape))
    return True
