"""Adding nodes and initializers to an ONNX graph."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

CONTRIB = "com.microsoft"
Q, DQ = "QuantizeLinear", "DequantizeLinear"


def numpy_type(dtype: torch.dtype) -> Any:
    """Return the type in which NumPy holds the codes of an 8-bit float."""
    return from_torch_dtype(dtype).numpy()


def made_by(value: ir.Value | None, *ops: str) -> Any:
    """Return the node that makes ``value`` if it is one of these ops, or else None."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in ops else None


class OnnxDialect(NamedTuple):
    """How a runtime wants its ONNX files written.

    Attributes:
        saturates: whether weights that might overflow are stored as uint8. On x86 without VNNI, uint8 × int8 kernels
            add pairs of products in 16 bits, and ONNX Runtime's uint8 × uint8 kernels are exact.
        computes_on_codes: whether Clip, Gather and MatMulInteger may work on integer codes.
        nibbles: how it takes codes of 4 bits without blocks: packed behind a ``"cast"`` to bytes, which it folds;
            ``"packed"`` as they are, except in a table; or only as ``"bytes"``.
        blocks: what becomes of a row that ends in a short block: it stays ``"short"``, is ``"split"`` into smaller
            blocks that fit, or is ``"padded"``.
        longest_block: blocks of a multiple of this length are split.
        shows_codes: whether verification may read an activation's codes, rather than its values.
        barriers: whether it has to be kept from ONNX Runtime's harmful optimizations.
        fuses: whether it has ONNX Runtime's own ops.
        qdq_groups: whether an op is integer only between a DQ and a Q of its own.
        is_qnn: whether the file has to avoid the ops that QNN lacks, or that its compiler gets wrong.
    """

    saturates: bool = False
    computes_on_codes: bool = False
    nibbles: Literal["cast", "packed", "bytes"] = "cast"
    blocks: Literal["short", "split", "padded"] = "short"
    longest_block: int | None = None
    shows_codes: bool = True
    barriers: bool = False
    fuses: bool = False
    qdq_groups: bool = False
    is_qnn: bool = False

    def stored_block(self, block: int) -> int:
        return self.longest_block if self.longest_block and block % self.longest_block == 0 else block


class DequantizeInputs(NamedTuple):
    """The inputs of a DequantizeLinear."""

    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None


class OnnxBuilder:
    """Puts new nodes before ``place``, or at the end, under names that the graph does not have yet."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.names = {value.name for node in self.graph for value in node.outputs} | set(self.graph.initializers)
        self.names |= {value.name for value in self.graph.inputs}
        self.constants: dict[Any, ir.Value] = {}
        self.place: ir.Node | None = None

    def fresh(self, name: str) -> str:
        unique, count = name, 1
        while unique in self.names:
            count += 1
            unique = f"{name}_{count}"
        self.names.add(unique)
        return unique

    def constant(self, name: str, data: Tensor | np.ndarray) -> ir.Value:
        """Return an initializer; equal ones, such as tied weights, are stored once."""
        array = np.asarray(data.numpy() if isinstance(data, Tensor) else data, order="C")
        key = (array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest())
        if key not in self.constants:
            tensor = ir.Tensor(array, name=self.fresh(name))
            self.constants[key] = ir.val(tensor.name, const_value=tensor)
            self.graph.register_initializer(self.constants[key])
        return self.constants[key]

    def emit(self, op: str, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.emit_many(1, op, name, *inputs, **attributes)[0]

    def emit_many(
        self, count: int, op: str, name: str, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node with ``count`` outputs. An op of ONNX Runtime's own is written as ``"ort.Name"``."""
        domain, op = (CONTRIB, op.removeprefix("ort.")) if op.startswith("ort.") else ("", op)
        if domain:
            self.graph.opset_imports[domain] = 1
        last = max((index for index, value in enumerate(inputs) if value is not None), default=-1)
        node = ir.node(op, inputs[: last + 1], attributes, domain=domain, num_outputs=count)
        for output in node.outputs:
            output.name = self.fresh(name)
        node.name = node.outputs[0].name
        if self.place is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.place, node)
        return node.outputs

    def numbers(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        return self.constant("number", np.array(values, dtype))
