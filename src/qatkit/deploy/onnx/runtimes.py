"""Running a file in its target's runtime, and asking what the runtime made of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from qatkit.deploy.onnx import openvino_runtime
from qatkit.deploy.onnx.weight_nodes import WeightNames
from qatkit.deploy.script import Script
from qatkit.errors import QuantizationError, first_line
from qatkit.recording.calls import ROLES
from qatkit.targets import Target


def _session(path: Path, options: Any) -> Any:
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _options(runtime: str) -> Any:
    options = onnxruntime.SessionOptions()
    if runtime == "reference":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def first_output(path: Path, runtime: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """Load a file once, and return the function from its inputs to its first output."""
    if runtime == "openvino":
        return openvino_runtime.first_output(path)
    options = _options(runtime)
    # An idle session's threads would keep spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = _session(path, options)
    inputs, first = [entry.name for entry in session.get_inputs()], session.get_outputs()[0].name
    return lambda feeds: session.run([first], {name: feeds[name] for name in inputs})[0]


def require(target: Target) -> None:
    """Raise if the runtime that verifies the target's files is not installed."""
    if target.runtime == "openvino":
        openvino_runtime.load()


def run(path: Path, feeds: dict[str, np.ndarray], target: Target, *, exact: bool = False) -> dict[str, np.ndarray]:
    """Return a file's outputs by name.

    Runtimes round the float inputs of weight-only layers to int8 by default. ``exact`` turns that off.
    """
    if target.runtime == "openvino":
        return openvino_runtime.run(path, feeds, exact=exact)
    options = _options(target.runtime)
    if exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    try:
        session = _session(path, options)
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


def kernels(
    path: Path, scratch: Path, script: Script, weights: dict[int, WeightNames], target: Target
) -> tuple[tuple[str, ...] | None, dict[str, str]]:
    """Return the layers that run on integer kernels, None if the runtime can't be asked, and the others with why."""
    if target.runtime == "reference":
        return None, {}
    if target.runtime == "openvino":
        runtime, found = "OpenVINO", openvino_runtime.integer_weights(path, {w.values for w in weights.values()})
        fused = {use for use, names in weights.items() if names.values in found}
    else:
        runtime, found = "ONNX Runtime", dequantized_weights(optimized_graph(path, scratch))
        fused = {use for use, names in weights.items() if not any(name.startswith(names.codes) for name in found)}
    integer: dict[str, None] = {}
    floats = {}
    for use in weights:
        site = script.layers[use].site
        if script.layers[use].frozen.weight.is_fp8:
            floats[site.name] = f"its weights are stored as FP8, which {runtime} computes in float on the CPU"
        elif site.kind == "embedding" or use in fused:
            integer[site.name] = None
        elif site.kind in ROLES and not site.inputs:
            floats[site.name] = "its weights are stored as integers, but its input is not quantized"
        else:
            floats[site.name] = (
                f"its weights are stored as integers, but {runtime} has no integer kernel for this {site.kind}"
            )
    return tuple(integer), floats
