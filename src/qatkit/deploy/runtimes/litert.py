"""Running a ``.tflite`` file in LiteRT's interpreter."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy.runtimes.runtime import KernelChoice, Session, Tensors, VendorRuntime, WeightNames, by_place

if TYPE_CHECKING:
    from qatkit.deploy.runtimes.tflite_file import TfliteFile

_CONVERSIONS = frozenset({"QUANTIZE", "DEQUANTIZE"})


class LiteRT(VendorRuntime):
    name, extra, distribution = "LiteRT", "litert", "ai-edge-litert"
    modules: tuple[str, ...] = ("litert_torch", "ai_edge_litert.interpreter")
    layers = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED"})
    wide_slack = 8

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        """The session takes and gives floats, even where the file has codes."""
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
        signature = interpreter.get_signature_runner()
        takes, gives = signature.get_input_details(), signature.get_output_details()

        names = {details["index"]: name for name, details in gives.items()}
        outputs = [names[details["index"]] for details in interpreter.get_output_details()]

        def run(inputs: Tensors) -> Tensors:
            found = signature(**{name: as_codes(x, takes[name]) for name, x in inputs.items() if name in takes})
            return by_place(as_values(found[name], gives[name]) for name in outputs)

        return run

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice:
        return self.kernels_from(_float_ops(path))


def signature_inputs(file: "TfliteFile") -> dict[str, int]:
    """Return the indices of the input tensors by name."""
    return {entry.name.decode(): entry.tensorIndex for entry in file.model.signatureDefs[0].inputs}


def details_of(file: "TfliteFile", index: int) -> dict[str, Any]:
    """Describe a tensor as LiteRT's interpreter does. The scale is 0 unless it holds codes."""
    grid = file.graph.tensors[index].quantization
    is_coded = grid is not None and grid.scale is not None
    scale, zero = (float(grid.scale[0]), int(grid.zeroPoint[0])) if is_coded else (0.0, 0)
    return {"dtype": file.type(index), "quantization": (scale, zero)}


def as_codes(x: Tensor, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    if scale and x.is_floating_point():
        limits = np.iinfo(details["dtype"])
        return (torch.round(x / scale) + zero).clamp(limits.min, limits.max).numpy().astype(limits.dtype)
    return x.numpy()


def as_values(found: np.ndarray, details: dict[str, Any]) -> Tensor:
    scale, zero = details["quantization"]
    return (torch.tensor(found).float() - zero) * scale if scale else torch.tensor(found)


def _float_ops(path: Path) -> dict[str, int]:
    """Count the ops with a result in float, other than the conversions and the kernels for integer weights."""
    from qatkit.deploy.runtimes.tflite_file import TfliteFile

    file = TfliteFile(path.read_bytes())
    found: Counter[str] = Counter()
    for op in file.graph.operators:
        name = file.name(op)
        has_codes = name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP") and file.type(op.inputs[1]) in ("int8", "int4")
        if name not in _CONVERSIONS and not has_codes and file.type(op.outputs[0]) == "float32":
            found[name] += 1
    return dict(found)


RUNTIME = LiteRT()
