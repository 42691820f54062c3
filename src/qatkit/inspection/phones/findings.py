"""Everything that is known about a ``.tflite`` or a ``.pte`` file."""

import importlib
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from qatkit.deploy.quiet import silenced
from qatkit.deploy.result import format_bytes
from qatkit.inspection.findings import Findings
from qatkit.inspection.layers import fields_of, number_uses
from qatkit.inspection.phones import risks
from qatkit.inspection.phones.graph import Method, Value
from qatkit.inspection.phones.layers import weighted_ops
from qatkit.inspection.tensors import StoredTensor, by_type
from qatkit.support.errors import explained, import_extra
from qatkit.support.printing import counted

# For each format: its runtime, the module with its schema, and the extra that installs that.
_RUNTIMES = {
    "tflite": ("LiteRT", "ai_edge_litert.schema_py_generated", "litert"),
    "pte": ("ExecuTorch", "executorch.exir", "executorch"),
}


class Port(NamedTuple):
    """An input or an output. It has a scale and a zero point if it is codes with one static, finite scale."""

    name: str
    type: str
    shape: list[int | None]
    scale: float | None
    zero_point: int | None
    form: str | None

    def __str__(self) -> str:
        shape = ", ".join("?" if length is None else str(length) for length in self.shape)
        grid = "" if self.scale is None else f", scale {self.scale:.8g}, zero point {self.zero_point}"
        return f"{self.name} [{shape}] {self.type}{grid}" + f" ({self.form})" * bool(self.form)


class EntryPoint(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: list[Port]


class PhoneFindings(Findings):
    """Reads a file by its schema. Its runtime never sees it, since the file itself says what each op computes on.

    Attributes:
        types: the count, the numbers and the bytes of the constants of each type.
        external_size: how many of those bytes are in other files, which are not read.
        unread: the count and the bytes of each kind of delegate or custom op whose inside can't be read.
    """

    def __init__(self, path: Path, format: str) -> None:
        self.runtime, schema, extra = _RUNTIMES[format]
        self.path, self.format, self.size = path, format, path.stat().st_size
        self.edition = f"for {self.runtime}"
        with silenced():
            import_extra(schema, extra, f"reading a .{format} file")
            reader = importlib.import_module(f"{__package__}.{format}")
        content = path.read_bytes()
        advice = f"export or download it again, or update {self.runtime} if a later one wrote it"
        with explained(f"{path} is a damaged .{format} file, or is cut short", advice=advice):
            self.producer, methods = reader.read(content)
            self._examine(methods)

    def _examine(self, methods: list[Method]) -> None:
        self.entry_points = [EntryPoint(m.name, _ports(m.inputs), _ports(m.outputs)) for m in methods if m.outputs]
        by_method = [(method, own) for method in methods if (own := weighted_ops(method))]
        for method, own in by_method if len(by_method) > 1 else ():
            for layer in own:
                layer.name = f"{method.name}: {layer.name}"
        self.layers = layers = [layer for _, own in by_method for layer in own]
        number_uses(layers)

        ops = [op for method in methods for op in method.ops]
        weighted = {layer.call for layer in layers}
        integer = {layer.call for layer in layers if layer.kernel and layer.kernel.integer}
        working = [op for op in ops if op.backend and op.computes and op.unread is None and op not in integer]
        in_float = [op for op in working if op.gives_floats]
        self.float_ops = dict(Counter(op.name for op in in_float).most_common())
        self.other_kernels = Counter(op.name for op in working if op.gives_codes and op not in weighted)
        self.unread: dict[str, Counter[str]] = {}
        for op in ops:
            if op.unread is not None:
                self.unread.setdefault(op.name, Counter()).update(count=1, size=op.unread)
        has_scales = any(value and value.scale for op in ops for value in (*op.inputs, *op.outputs))
        self.quantized = has_scales or (None if self.unread else False)

        constants = {value.place: value for method in methods for value in method.constants}.values()
        self.types = by_type(StoredTensor(x.name, x.type, x.dims, x.count, x.size) for x in constants)
        self.external_size = sum(value.size for value in constants if value.data is None)
        self.risks = risks.assess(ops, layers, in_float)

    def facts(self) -> list[tuple[str, str]]:
        facts = super().facts()
        if stored := ", ".join(f"{format_bytes(total['size'])} {type}" for type, total in self.types.items()):
            elsewhere = f"; {format_bytes(self.external_size)} of that is in another file, whose values are not checked"
            facts.append(("tensors", stored + elsewhere * bool(self.external_size)))
        for name, total in self.unread.items():
            facts.append(("not read", f"{name}: {counted(total['count'], 'part')}, {format_bytes(total['size'])}"))
        for name, inputs, outputs in self.entry_points:
            facts += [("method", name)] * (len(self.entry_points) > 1)
            facts += [("input", str(port)) for port in inputs] + [("output", str(port)) for port in outputs]
        return facts

    def as_data(self) -> dict[str, Any]:
        methods = [
            {"name": name, "inputs": [x._asdict() for x in inputs], "outputs": [y._asdict() for y in outputs]}
            for name, inputs, outputs in self.entry_points
        ]
        own = fields_of(self, ("types", "external_size", "float_ops", "unread"))
        return super().as_data() | {"methods": methods} | own


def _ports(values: dict[str, Value]) -> list[Port]:
    ports = []
    for name, value in values.items():
        scale, zero = (part.numbers() if part else None for part in (value.scale, value.zero))
        port = Port(name, value.type, value.shape, None, None, value.form)
        if scale is not None and scale.size == 1 and math.isfinite(scale.item()):
            port = port._replace(scale=scale.item(), zero_point=int(zero[0]) if zero is not None and zero.size else 0)
        ports.append(port)
    return ports
