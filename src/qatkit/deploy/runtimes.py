"""Running a file in ONNX Runtime, and asking what it made of it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from qatkit.errors import QuantizationError, first_line


def _session(path: Path, options: Any) -> Any:
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run(path: Path, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a file's outputs by name, with the graph optimized as it is by default."""
    try:
        session = _session(path, onnxruntime.SessionOptions())
        results = session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})
    except Exception as error:
        raise QuantizationError(f"ONNX Runtime could not run the exported model ({first_line(error)})") from error
    return {entry.name: result for entry, result in zip(session.get_outputs(), results, strict=True)}


def optimized_graph(path: Path, scratch: Path) -> onnx.GraphProto:
    """Return the graph that ONNX Runtime really runs, without its weights."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    _session(path, options)
    return onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def dequantized_weights(graph: onnx.GraphProto) -> set[str]:
    """Return the initializers that are turned back into floats whole, so that their layers run in float."""
    stored = {initializer.name for initializer in graph.initializer}
    return {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored}
