"""What is known about any file that holds a graph, and its JSON form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from qatkit.deploy.result import format_bytes
from qatkit.inspection.layers import Layer, fields_of
from qatkit.inspection.risks import Risks


class Findings:
    """Each format has a subclass, which reads the file.

    Attributes:
        edition: the format in words, such as ``opset 21``.
        quantized: None if the answer lies in parts that can't be read.
        other_kernels: how often each op without weights runs on integers.
        float_ops: how often each op computes in float, where the file itself tells that.
        runtime_error: why the runtime could not load the file, if it was asked to.
    """

    path: Path
    format: str
    edition: str
    size: int
    producer: str
    runtime: str
    quantized: bool | None
    layers: Sequence[Layer]
    other_kernels: Counter[str]
    risks: Risks
    float_ops: Mapping[str, int] = MappingProxyType({})
    runtime_error: str | None = None

    def facts(self) -> list[tuple[str, str]]:
        """Return what is to be said about the file before its layers, as labels and texts."""
        origin = f", written by {self.producer}" if self.producer else ""
        return [("file", f"{format_bytes(self.size)}, {self.edition}{origin}")]

    def as_data(self) -> dict[str, Any]:
        return {
            "file": str(self.path),
            **fields_of(self, ("size", "format", "producer", "quantized", "runtime")),
            "layers": [layer.as_data() for layer in self.layers],
            "other_integer_kernels": dict(self.other_kernels.most_common()),
            "risks": [{**risk._asdict(), "layers": figures} for risk, figures in self.risks.items()],
        }
