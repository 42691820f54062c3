"""Reading a ``.pte`` file. Importing this needs ExecuTorch."""

from typing import Any

import numpy as np
from executorch.exir import schema
from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program
from executorch.exir._serialize._program import _get_extended_header

from qatkit.inspection.phones import xnnpack
from qatkit.inspection.phones.graph import VIEW, Method, Op, Value

_TYPES = {
    "BYTE": "uint8", "CHAR": "int8", "SHORT": "int16", "INT": "int32", "LONG": "int64", "HALF": "float16",
    "FLOAT": "float32", "DOUBLE": "float64", "FLOAT8E5M2": "float8_e5m2", "FLOAT8E4M3FN": "float8_e4m3fn",
}  # fmt: skip
_PACKED_TABLES = {"embedding_4bit": 4, "embedding_2bit": 2}


def read(content: bytes) -> tuple[str, list[Method]]:
    """Return the file's producer, which it does not name, and its methods."""
    program = _Program(content)
    methods = [_PlanReader(program, plan).method() for plan in program.tables.execution_plan]
    # Other delegates keep their weights by name too, and only they know which.
    known = {value.place for method in methods for value in method.constants}
    others = {data.ctypes.data: len(data) for data in program.named.values() if data.ctypes.data not in known}
    methods[0].ops += [Op("named data", [], [], unread=size) for size in others.values()]
    return "", methods


class _Program:
    """The program's tables and the bytes that they point to. ``deserialize_pte_binary`` would hide which overlap."""

    def __init__(self, content: bytes) -> None:
        self.tables, header = _flatbuffer_to_program(content), _get_extended_header(content)
        data = np.frombuffer(content, np.uint8)[header.segment_base_offset if header else 0 :]
        segments = self.tables.segments or ()
        if any(segment.size and segment.offset + segment.size > len(data) for segment in segments):
            raise ValueError("its weights end early")
        self.segments = [data[segment.offset :][: segment.size] for segment in segments]
        self.named = {entry.key: self.segments[entry.segment_index] for entry in self.tables.named_data or ()}

    def constant(self, index: int) -> np.ndarray:
        """Return bytes that start with a constant's. Early releases kept those among the tables."""
        if (places := self.tables.constant_segment) and places.offsets:
            return self.segments[places.segment_index][places.offsets[index] :]
        return np.frombuffer(self.tables.constant_buffer[index].storage, np.uint8)

    def blob(self, delegate: Any) -> np.ndarray:
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            return self.segments[delegate.processed.index]
        return np.frombuffer(self.tables.backend_delegate_data[delegate.processed.index].data, np.uint8)


class _PlanReader:
    """Follows a method's instructions.

    Attributes:
        places: where in the planned memory each activation lies.
        written: the value that was last written to each such place.
    """

    def __init__(self, program: _Program, plan: Any) -> None:
        self.program, self.plan = program, plan
        self.ops: list[Op] = []
        self.places: dict[Value, tuple[int, int]] = {}
        self.written: dict[tuple[int, int], Value] = {}
        self.values = [self._value(entry.val) for entry in plan.values]
        self.constants = [value for value in self.values if value and value.constant and value.shape]

    def method(self) -> Method:
        inputs = self._ports("input", self.plan.inputs)
        self._note_writes(list(inputs.values()))
        for call in (instruction.instr_args for chain in self.plan.chains for instruction in chain.instructions):
            if isinstance(call, schema.KernelCall):
                self._kernel(self.plan.operators[call.op_index].name, call.args)
            elif isinstance(call, schema.DelegateCall):
                self._delegate(self.plan.delegates[call.delegate_index], call.args)
        outputs = self._ports("output", self.plan.outputs)
        self._note_views(list(outputs.values()))
        return Method(self.plan.name, self.ops, inputs, outputs, self.constants)

    def _ports(self, role: str, indices: list[int]) -> dict[str, Value]:
        return {f"{role}_{place}": value for place, index in enumerate(indices) if (value := self.values[index])}

    def _value(self, held: Any) -> Value | None:
        if isinstance(held, schema.Int | schema.Double):
            return Value.of(held.int_val if isinstance(held, schema.Int) else float(held.double_val))
        if not isinstance(held, schema.Tensor):
            return None
        notes, type = held.extra_tensor_info or schema.ExtraTensorInfo(), held.scalar_type.name
        value = Value(notes.fully_qualified_name or "", _TYPES.get(type, type.lower()), list(held.sizes))
        forms = {
            "at most this shape": held.shape_dynamism != schema.TensorShapeDynamism.STATIC,
            "channels last in memory": held.dim_order == [0, 2, 3, 1],
        }
        value.form = ", ".join(filter(forms.get, forms)) or None
        if memory := held.allocation_info:
            self.places[value] = memory.memory_id, memory.memory_offset
        elif notes.location == schema.TensorDataLocation.EXTERNAL:
            value.constant = True
        elif held.data_buffer_idx:
            value.constant, value.data = True, self.program.constant(held.data_buffer_idx)
        return value

    def _arguments(self, indices: list[int]) -> list[Value | None]:
        """Return the values, with the tensors of a list in its place."""
        lists = ((index, self.plan.values[index].val) for index in indices)
        groups = (held.items if isinstance(held, schema.TensorList) else [index] for index, held in lists)
        return [self.values[index] for group in groups for index in group]

    def _note_writes(self, values: list[Value]) -> None:
        self.written |= {self.places[value]: value for value in values if value in self.places}

    def _note_views(self, values: list[Value]) -> None:
        """A view has no instruction. It is a tensor that nothing wrote, in the place of one that something did."""
        for value in values:
            base = self.written.get(self.places[value], value) if value in self.places else value
            if value.source is None and base is not value and base.count == value.count:
                self.ops.append(Op(VIEW, [base], [value]))

    def _kernel(self, full_name: str, indices: list[int]) -> None:
        """A call's arguments are its inputs, its outputs, and then its outputs once more as its result."""
        namespace, _, name = full_name.rpartition("::")
        outputs = list(filter(None, self._arguments(indices[-1:])))
        inputs = self._arguments(indices[:-1])
        self._note_views([value for value in inputs if value and value not in outputs])
        is_kernel = namespace != "executorch_prim" and name != "sym_size"  # The others compute shapes and views.
        op = Op(name, inputs, outputs, "portable" if is_kernel else None)
        if name.startswith(("quantize_", "dequantize_", "embedding_", "mixed_")) and namespace != "aten":
            _note_grid(op)
        self._note_writes(outputs)
        self.ops.append(op)

    def _delegate(self, delegate: Any, indices: list[int]) -> None:
        """A call's arguments are its inputs and then its outputs, and only the delegate knows where those start."""
        blob, arguments = self.program.blob(delegate), self._arguments(indices)
        tensors = list(filter(None, arguments))
        if delegate.id == "XnnpackBackend":
            ops, constants = xnnpack.read(blob, self.program.named, arguments)
            self.constants += constants
        else:
            fresh = [x for x in tensors if not (x.source or x.constant or x in self.written.values())]
            ops = [Op(delegate.id, arguments, fresh, delegate.id, len(blob))]
        self._note_views(tensors)
        self._note_writes(tensors)
        self.ops += ops


def _note_grid(op: Op) -> None:
    """Give the codes that a portable op takes or makes their scale and zero point, which are its arguments."""
    place = 1 if op.name.startswith("mixed_") else 0
    codes = op.outputs[0] if op.name.startswith("quantize_") else op.inputs[place]
    place += op.name.endswith("_affine")  # The size of a block comes first.
    if codes is None or (scale := op.input(place + 1)) is None:
        return
    codes.scale, codes.zero = scale, op.input(place + 2)
    codes.blocks = sum(length > 1 for length in scale.dims) > 1
    if (bits := _PACKED_TABLES.get(op.name)) and codes.encoding != "offset":
        rows, row_bytes = codes.dims
        codes.type, codes.shape, codes.encoding = f"int{bits}", [rows, row_bytes * 8 // bits], "offset"
