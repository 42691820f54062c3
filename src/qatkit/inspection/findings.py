"""Everything that is known about a file, and its JSON form."""

from pathlib import Path
from typing import Any

import onnxruntime
from onnx.checker import ValidationError

from qatkit.inspection import kernels, layers, loading, risks
from qatkit.inspection.graph import DEQUANTIZE, QUANTIZE, OnnxGraph
from qatkit.support.errors import explained

_QUANTIZING = (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear", "QLinear", "QGemm", "MatMulInteger", "ConvInteger")
_WEIGHT_KEYS = ("type", "stored", "bits", "granularity", "block_size", "zero_point")
_ACTIVATION_KEYS = ("type", "bits", "scaling")
# For a file that parses, but breaks ONNX's rules: a tensor is shorter than its shape, or a node lacks an input.
_INVALID = (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, ValidationError)


class Findings:
    """Reads a file, and has ONNX Runtime load it."""

    def __init__(self, path: Path) -> None:
        with explained(f"{path} is not a valid ONNX model", _INVALID):
            model = loading.load_onnx(path)
            self.opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
            graph = OnnxGraph(model.graph, path.parent, self.opset)
            self.layers, self.vnni = layers.weighted_nodes(graph), risks.vnni()
            self.other_kernels, self.runtime_error = kernels.assign(model, graph, self.layers, path)
            self.risks = risks.assess(graph, self.layers, self.vnni)
        self.path, self.producer = path, f"{model.producer_name} {model.producer_version}".strip()
        self.size = sum((path.parent / name).stat().st_size for name in (path.name, *loading.external_files(model)))
        self.runtime = f"ONNX Runtime {onnxruntime.__version__}"
        quantizes = any(node.op_type.startswith(_QUANTIZING) for node in graph.nodes)
        self.quantized = quantizes or any(layer.quantized for layer in self.layers)

    def as_data(self) -> dict[str, Any]:
        return {
            "file": str(self.path),
            **_picked(self, ("size", "producer", "opset", "quantized", "runtime", "runtime_error", "vnni")),
            "layers": [
                {
                    "name": layer.name,
                    "op": layer.node.op_type,
                    "parameters": layer.weight.size,
                    "weight": _picked(layer.weight, _WEIGHT_KEYS),
                    "input": _picked(layer.input, _ACTIVATION_KEYS),
                    "output": _picked(layer.output, _ACTIVATION_KEYS),
                    "kernel": layer.kernel and layer.kernel.op,
                    "integer": layer.kernel and layer.kernel.integer,
                }
                for layer in self.layers
            ],
            "other_integer_kernels": dict(self.other_kernels.most_common()),
            "risks": [{**risk._asdict(), "layers": figures} for risk, figures in self.risks.items()],
        }


def _picked(source: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(source, key) for key in keys}
