"""Everything that is known about an ONNX file."""

from pathlib import Path
from typing import Any

import onnxruntime
from onnx.checker import ValidationError

from qatkit.inspection.findings import Findings
from qatkit.inspection.layers import fields_of
from qatkit.inspection.onnx import kernels, layers, loading, risks
from qatkit.inspection.onnx.graph import DEQUANTIZE, QUANTIZE, OnnxGraph
from qatkit.inspection.risks import vnni
from qatkit.support.errors import explained

_QUANTIZING = (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear", "QLinear", "QGemm", "MatMulInteger", "ConvInteger")
_CPUS = {"yes": "x86 with VNNI", "no": "x86 without VNNI", "not x86": "not x86", "unknown": "VNNI unknown"}
# For a file that parses, but breaks ONNX's rules: a tensor is shorter than its shape, or a node lacks an input.
_INVALID = (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, ValidationError)


class OnnxFindings(Findings):
    """Reads a file, and has ONNX Runtime load it."""

    format = "onnx"

    def __init__(self, path: Path) -> None:
        with explained(f"{path} is not a valid ONNX model", _INVALID):
            model = loading.load_onnx(path)
            self.opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
            graph = OnnxGraph(model.graph, path.parent, self.opset)
            nodes = layers.weighted_nodes(graph)
            self.layers, self.vnni = nodes, vnni()
            self.other_kernels, self.runtime_error = kernels.assign(model, graph, nodes, path)
            self.risks = risks.assess(graph, nodes, self.vnni)
        self.path, self.producer = path, f"{model.producer_name} {model.producer_version}".strip()
        self.size = sum((path.parent / name).stat().st_size for name in (path.name, *loading.external_files(model)))
        self.edition, self.runtime = f"opset {self.opset}", f"ONNX Runtime {onnxruntime.__version__}"
        quantizes = any(node.op_type.startswith(_QUANTIZING) for node in graph.nodes)
        self.quantized = quantizes or any(layer.quantized for layer in self.layers)

    def facts(self) -> list[tuple[str, str]]:
        return [*super().facts(), ("runtime", f"{self.runtime} on this CPU ({_CPUS[self.vnni]})")]

    def as_data(self) -> dict[str, Any]:
        return super().as_data() | fields_of(self, ("opset", "runtime_error", "vnni"))
