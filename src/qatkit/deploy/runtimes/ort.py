"""Running a file in ONNX Runtime on the CPU, and asking what it made of it."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from qatkit.deploy.runtimes.float_ops import Step
from qatkit.deploy.writers.onnx.barriers import unshare
from qatkit.deploy.writers.onnx.weight_nodes import WeightNames
from qatkit.support.errors import QuantizationError, explained

NAME = "ONNX Runtime"
_LAYERS = ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul")
_MOVES = frozenset({
    "QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
    "Slice", "Split", "Gather", "Expand", "ReorderInput", "ReorderOutput",
})  # fmt: skip


def require() -> None:
    """It is always installed."""


def version() -> str:
    return onnxruntime.__version__


@functools.cache
def saturates() -> bool:
    """Whether this CPU's uint8 × int8 kernels overflow, as those of x86 without VNNI do."""
    make, types = onnx.helper, onnx.TensorProto
    graph = make.make_graph(
        [make.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "pairs",
        [make.make_tensor_value_info("x", types.UINT8, (8, 64))],
        [make.make_tensor_value_info("y", types.INT32, None)],
        [onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w")],
    )
    model = make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", 21)])
    sums = _session(model.SerializeToString(), {}).run(None, {"x": np.full((8, 64), 255, np.uint8)})[0]
    return bool((sums != 64 * 255 * 127).any())


def has_vnni() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and not saturates()


def _session(
    path: Path | bytes,
    settings: dict[str, str],
    *,
    optimizes: bool = True,
    vnni: bool = False,
    into: Path | None = None,
) -> Any:
    """A file for ``vnni`` gets its weights turned into uint8 on a CPU that would saturate."""
    # An idle session's threads would keep spinning on the cores that the next one needs.
    settings = settings | {"force_spinning_stop": "1"}
    if vnni and isinstance(path, Path) and saturates():
        settings |= {"x64quantprecision": "1", "model_external_initializers_file_folder_path": str(path.parent)}
        unshare((model := ir.load(path, format="protobuf")).graph)
        path = ir.to_proto(model).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if into is not None:
        options.optimized_model_filepath = str(into)
    for key, value in settings.items():
        options.add_session_config_entry(f"session.{key}", value)
    source = path if isinstance(path, bytes) else str(path)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def first_output(path: Path, **options: Any) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """Load a file once, and return the function from its inputs to its first output."""
    session = _session(path, {}, **options)
    inputs, first = [entry.name for entry in session.get_inputs()], session.get_outputs()[0].name

    def run(feeds: dict[str, np.ndarray]) -> np.ndarray:
        if missing := [name for name in inputs if name not in feeds]:
            raise QuantizationError(f"the file keeps state in {missing[0]}, so it can't be scored; use qatkit.export")
        return session.run([first], {name: feeds[name] for name in inputs})[0]

    return run


def load(path: Path, *, exact: bool, **options: Any) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    """Return the function to a file's outputs by name. ``exact`` keeps weight-only layers from rounding inputs."""
    with explained(f"{NAME} could not load the exported model"):
        session = _session(path, {"qdq_matmulnbits_accuracy_level": "1"} if exact else {}, **options)
    return by_name(session, NAME)


def by_name(session: Any, runtime: str) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with explained(f"{runtime} could not run the exported model"):
            results = session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})
        return {entry.name: result for entry, result in zip(session.get_outputs(), results, strict=True)}

    return run


def optimized_graph(path: Path, scratch: Path) -> onnx.GraphProto:
    """Return the graph that ONNX Runtime really runs, without its weights."""
    optimized = scratch / f"optimized.{path.name}"
    _session(path, {"optimized_model_external_initializers_file_name": f"{optimized.name}.data"}, into=optimized)
    return onnx.load(optimized, format="protobuf", load_external_data=False).graph


def kernels(path: Path, weights: set[WeightNames]) -> tuple[set[WeightNames], list[Step]]:
    """Return the weights that reach their kernels as integers, and the steps that the runtime takes."""
    # It has loaded this file before, so only the writing is new.
    with explained(f"{NAME} could not write its optimized copy of the file", advice="free some disk space"):
        graph = optimized_graph(path, path.parent)
    stored = {initializer.name for initializer in graph.initializer}
    found = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored}
    return {names for names in weights if not any(name.startswith(names.codes) for name in found)}, _steps(graph)


def _steps(graph: onnx.GraphProto) -> list[Step]:
    """The graph has few types, so a value counts as codes from a quantizer on, until something dequantizes it."""
    steps, codes = [], set[str]()
    role: Any
    for node in graph.node:
        op, inputs = node.op_type, [name for name in node.input if name]
        keeps_codes = bool(inputs) and inputs[0] in codes and op not in ("DequantizeLinear", "Cast")
        if op.startswith(_LAYERS) or (op == "Gather" and ".codes" in inputs[0]):
            role, keeps_codes = "integer", op.startswith(("QLinear", "MatMulInteger")) or len(node.input) > 7
            keeps_codes &= op != "MatMulIntegerToFloat"
        elif op in ("Shape", "Size"):
            role = "shape"
        else:
            keeps_codes |= op == "QuantizeLinear" or op.startswith("QLinear")
            role = "other" if keeps_codes or op in _MOVES or (op == "Sum" and len(inputs) == 1) else "float"
        codes.update(node.output if keeps_codes else ())
        steps.append(Step(op, role, inputs, list(node.output)))
    return steps
