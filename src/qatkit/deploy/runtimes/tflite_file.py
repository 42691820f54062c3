"""A ``.tflite`` file as the objects of LiteRT's schema, to read or to edit. Importing this needs ai-edge-litert."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_ALIGNMENT = 16


class TfliteFile:
    """Tensors go by their indices in the first subgraph, where -1 is an input that an op goes without.

    Attributes:
        model: the schema's ``ModelT``.
        graph: its first subgraph.
    """

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.graph = self.model.subgraphs[0]

    def name(self, op: Any) -> str:
        """Return an operator's name in the schema, such as ``"CONV_2D"``."""
        return flatbuffer_utils.opcode_to_name(self.model, op.opcodeIndex)

    def type(self, index: int) -> str:
        """Return a tensor's type as NumPy would name it, such as ``"int8"``."""
        return flatbuffer_utils.type_to_name(self.graph.tensors[index].type).lower()

    def values(self, index: int) -> np.ndarray | None:
        """Return what a constant stores, or None for any other tensor. Codes of 4 bits come as int8."""
        tensor = self.graph.tensors[index]
        if (data := self.model.buffers[tensor.buffer].data) is None:
            return None
        if self.type(index) != "int4":
            return np.frombuffer(data, self.type(index)).reshape(tensor.shape)
        pairs = np.frombuffer(data, np.int8)
        return (np.stack([pairs << 4, pairs], 1) >> 4).ravel()[: np.prod(tensor.shape)].reshape(tensor.shape)

    def blocks(self, index: int) -> Any:
        """Return the ``BlockwiseQuantizationT`` of a weight whose scales are another tensor, or else None."""
        details = getattr(self.graph.tensors[index].quantization, "details", None)
        return details if isinstance(details, schema.BlockwiseQuantizationT) else None

    def store(self, index: int, values: np.ndarray, type: str | None = None) -> None:
        """Make a tensor a constant with a buffer of its own. With the ``type`` ``"int4"``, two codes share a byte."""
        tensor = self.graph.tensors[index]
        data: np.ndarray = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if type == "int4":
            data = np.pad(data & 15, (0, len(data) % 2))
            data = data[::2] | data[1::2] << 4
        tensor.type = getattr(schema.TensorType, (type or values.dtype.name).upper())
        tensor.shape, tensor.buffer = list(values.shape), len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data))

    def new_tensor(self, name: str, shape: Any = (), type: str = "float32", quantization: Any = None) -> int:
        code = getattr(schema.TensorType, type.upper())
        self.graph.tensors.append(schema.TensorT(list(shape), code, name=name, quantization=quantization, hasRank=True))
        return len(self.graph.tensors) - 1

    def new_constant(self, name: str, values: np.ndarray, quantization: Any = None) -> int:
        self.store(index := self.new_tensor(name, quantization=quantization), values)
        return index

    def new_op(self, name: str, inputs: list[int], outputs: list[int], options: Any = None, version: int = 1) -> Any:
        """Return an operator for the caller to put into ``graph.operators``, with such options as ``AddOptionsT``."""
        code = getattr(schema.BuiltinOperator, name)
        short_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        self.model.operatorCodes.append(schema.OperatorCodeT(short_code, None, version, code))
        kind = 0 if options is None else getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs, kind, options)

    def packed(self) -> bytes:
        """Return the file's bytes, without the ops, tensors and buffers that nothing reads. Indices change."""
        self._drop_idle_ops()
        self._drop_idle_tensors()
        self._merge_buffers_and_codes()
        builder = _AligningBuilder(sum(len(buffer.data) for buffer in self.model.buffers[1:]))
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _drop_idle_ops(self) -> None:
        needed, kept = set(self.graph.outputs), []
        for op in reversed(self.graph.operators):
            if not op.outputs or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.graph.operators = kept[::-1]

    def _drop_idle_tensors(self) -> None:
        graph = self.graph
        lists = [graph.inputs, graph.outputs]
        lists += [indices or [] for op in graph.operators for indices in (op.inputs, op.outputs, op.intermediates)]
        used = {index for indices in lists for index in indices} - {-1}
        blocks = list(filter(None, map(self.blocks, used)))
        used |= {index for block in blocks for index in (block.scales, block.zeroPoints)} - {-1}
        places = {index: place for place, index in enumerate(sorted(used))} | {-1: -1}
        graph.tensors = [graph.tensors[index] for index in sorted(used)]
        for block in blocks:
            block.scales, block.zeroPoints = places[block.scales], places[block.zeroPoints]
        for indices in {id(indices): indices for indices in lists}.values():
            indices[:] = [places[index] for index in indices]
        for signature in self.model.signatureDefs or ():
            for entry in (*signature.inputs, *signature.outputs) if signature.subgraphIndex == 0 else ():
                entry.tensorIndex = places[entry.tensorIndex]

    def _merge_buffers_and_codes(self) -> None:
        """Keep one of each that is in use. Buffer 0 is the empty one."""
        model, buffers, codes = self.model, {b"": 0}, dict[Any, int]()
        for holder in (*(tensor for graph in model.subgraphs for tensor in graph.tensors), *(model.metadata or ())):
            data = model.buffers[holder.buffer].data
            holder.buffer = buffers.setdefault(b"" if data is None else bytes(data), len(buffers))
        model.buffers = [schema.BufferT(np.frombuffer(data, np.uint8) if data else None) for data in buffers]
        for op in (op for graph in model.subgraphs for op in graph.operators):
            code = model.operatorCodes[op.opcodeIndex]
            key = code.deprecatedBuiltinCode, code.customCode, code.version, code.builtinCode
            op.opcodeIndex = codes.setdefault(key, len(codes))
        model.operatorCodes = [schema.OperatorCodeT(*key) for key in codes]


class _AligningBuilder(flatbuffers.Builder):
    """The schema aligns buffers, which kernels read in place, but the Python that is generated from it does not."""

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        self.Prep(_ALIGNMENT, x.nbytes)
        return super().CreateNumpyVector(x)
