"""Running a file in ONNX Runtime on the CPU, and asking what it made of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from qatkit.deploy.onnx.weight_nodes import WeightNames
from qatkit.errors import explained

NAME = "ONNX Runtime"


def require() -> None:
    """It is always installed."""


def _session(path: Path, settings: dict[str, str], *, optimizes: bool = True, into: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if into is not None:
        options.optimized_model_filepath = str(into)
    for key, value in settings.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def first_output(path: Path, *, optimizes: bool = True) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """Load a file once, and return the function from its inputs to its first output."""
    # An idle session's threads would keep spinning on the cores that the next one needs.
    session = _session(path, {"force_spinning_stop": "1"}, optimizes=optimizes)
    inputs, first = [entry.name for entry in session.get_inputs()], session.get_outputs()[0].name
    return lambda feeds: session.run([first], {name: feeds[name] for name in inputs})[0]


def run(path: Path, feeds: dict[str, np.ndarray], *, exact: bool, optimizes: bool = True) -> dict[str, np.ndarray]:
    """Return a file's outputs by name. ``exact`` keeps the inputs of weight-only layers from being rounded."""
    with explained("ONNX Runtime could not run the exported model"):
        session = _session(path, {"qdq_matmulnbits_accuracy_level": "1"} if exact else {}, optimizes=optimizes)
        results = session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})
    return {entry.name: result for entry, result in zip(session.get_outputs(), results, strict=True)}


def optimized_graph(path: Path, scratch: Path) -> onnx.GraphProto:
    """Return the graph that ONNX Runtime really runs, without its weights."""
    optimized = scratch / f"optimized.{path.name}"
    _session(path, {"optimized_model_external_initializers_file_name": f"{optimized.name}.data"}, into=optimized)
    return onnx.load(optimized, format="protobuf", load_external_data=False).graph


def integer_weights(path: Path, weights: set[WeightNames]) -> set[WeightNames]:
    """Return the weights that reach their kernels as integers. The others are turned back into floats whole."""
    graph = optimized_graph(path, path.parent)
    stored = {initializer.name for initializer in graph.initializer}
    found = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored}
    return {names for names in weights if not any(name.startswith(names.codes) for name in found)}
