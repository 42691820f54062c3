"""Running a ``.tflite`` file in LiteRT's interpreter."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy.runtimes.runtime import KernelChoice, Session, Tensors, VendorRuntime, WeightNames, by_place

_CONVERSIONS = frozenset({"QUANTIZE", "DEQUANTIZE"})


class LiteRT(VendorRuntime):
    name, extra, distribution = "LiteRT", "litert", "ai-edge-litert"
    modules = ("litert_torch", "ai_edge_litert.interpreter")
    layers = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED"})

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        """The session takes and gives floats, even where the file has codes."""
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
        signature = interpreter.get_signature_runner()
        takes, gives = signature.get_input_details(), signature.get_output_details()

        names = {details["index"]: name for name, details in gives.items()}
        outputs = [names[details["index"]] for details in interpreter.get_output_details()]

        def run(inputs: Tensors) -> Tensors:
            found = signature(**{name: _codes(x, takes[name]) for name, x in inputs.items() if name in takes})
            return by_place(_values(found[name], gives[name]) for name in outputs)

        return run

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice:
        return self.kernels_from(_float_ops(path))


def _codes(x: Tensor, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        return (torch.round(x / scale) + zero).clamp(limits.min, limits.max).numpy().astype(limits.dtype)
    return x.numpy()


def _values(found: np.ndarray, details: dict[str, Any]) -> Tensor:
    scale, zero = details["quantization"]
    return (torch.tensor(found).float() - zero) * scale if scale else torch.tensor(found)


def _float_ops(path: Path) -> dict[str, int]:
    """Count the ops with a result in float, other than the conversions themselves."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(path.read_bytes())
    graph, names = model.Subgraphs(0), {code: name for name, code in vars(schema.BuiltinOperator).items()}
    found: Counter[str] = Counter()
    for op in map(graph.Operators, range(graph.OperatorsLength())):
        code = model.OperatorCodes(op.OpcodeIndex())
        name = names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        if name not in _CONVERSIONS and graph.Tensors(op.Outputs(0)).Type() == schema.TensorType.FLOAT32:
            found[name] += 1
    return dict(found)


RUNTIME = LiteRT()
