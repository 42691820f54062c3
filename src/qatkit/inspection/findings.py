"""Everything that is known about a file, and its JSON form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnxruntime
from onnx.checker import ValidationError

from qatkit.errors import QuantizationError, first_line
from qatkit.inspection import cpu, kernels, layers, loading, risks
from qatkit.inspection.graph import DEQUANTIZE, QUANTIZE, Graph

_QUANTIZING = (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear", "QLinear", "QGemm", "MatMulInteger", "ConvInteger")


@dataclass(frozen=True, kw_only=True)
class Findings:
    path: Path
    size: int
    producer: str
    opset: int
    quantized: bool
    runtime: str
    vnni: cpu.Vnni
    layers: list[layers.WeightedNode]
    kernels: kernels.Kernels
    risks: list[risks.Risk]


def examine(path: Path) -> Findings:
    try:
        return _examine(path)
    except QuantizationError:
        raise
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, ValidationError) as error:
        # The file parses, but breaks ONNX's rules: a tensor is shorter than its shape, or a node lacks an input.
        raise QuantizationError(f"{path} is not a valid ONNX model ({first_line(error)})") from error


def _examine(path: Path) -> Findings:
    model = loading.load(path)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    files = [path, *(path.parent / name for name in loading.external_files(model))]
    graph = Graph(model.graph, path.parent, opset)
    found, vnni = layers.find(graph), cpu.vnni()
    chosen = kernels.find(model, graph, found, path)
    return Findings(
        path=path,
        size=sum(file.stat().st_size for file in files),
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        opset=opset,
        quantized=any(layer.quantized for layer in found)
        or any(n.op_type.startswith(_QUANTIZING) for n in graph.nodes),
        runtime=f"ONNX Runtime {onnxruntime.__version__}",
        vnni=vnni,
        layers=found,
        kernels=chosen,
        risks=risks.assess(graph, found, chosen.of_layers, vnni),
    )


def as_data(found: Findings) -> dict[str, Any]:
    return {
        "file": str(found.path),
        "size": found.size,
        "producer": found.producer,
        "opset": found.opset,
        "quantized": found.quantized,
        "runtime": found.runtime,
        "runtime_error": found.kernels.error,
        "vnni": found.vnni,
        "layers": [
            {
                "name": layer.name,
                "op": layer.node.op_type,
                "parameters": layer.size,
                "weight": asdict(layer.weight),
                "input": asdict(layer.input.format),
                "output": asdict(layer.output.format),
                "kernel": kernel.op if kernel else None,
                "integer": kernel.integer if kernel else None,
            }
            for layer, kernel in zip(found.layers, found.kernels.of_layers, strict=True)
        ],
        "other_integer_kernels": found.kernels.others,
        "risks": [{**asdict(risk.problem), "layers": risk.layers} for risk in found.risks],
    }
