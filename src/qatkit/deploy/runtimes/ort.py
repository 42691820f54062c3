"""Running a file in ONNX Runtime on the CPU, and asking what it made of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from qatkit.deploy.runtimes.float_ops import RuntimeNode, between_integers
from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime, Session, WeightNames, on_arrays
from qatkit.support.errors import QuantizationError, explained

_LAYERS = ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul")
_MOVES = frozenset({
    "QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
    "Slice", "Split", "Gather", "Expand", "ReorderInput", "ReorderOutput",
})  # fmt: skip


@dataclass
class OnnxRuntime(Runtime):
    """It is always installed.

    Attributes:
        vnni: whether the files have int8 weights, which become uint8 on a CPU that would saturate.
        stands_in: whether the files are for another runtime. They then run as they are written, without optimization.
    """

    name: str = "ONNX Runtime"
    vnni: bool = False
    stands_in: bool = False

    def version(self) -> str:
        return f"{self.name} {onnxruntime.__version__}"

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        settings = {"qdq_matmulnbits_accuracy_level": "1"} if float_inputs else {}
        return as_session(_session(path, settings, optimizes=not self.stands_in, vnni=self.vnni))

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice | None:
        if self.stands_in:
            return None
        # It has loaded this file before, so only the writing is new.
        with explained(f"{self.name} could not write its optimized copy of the file", advice="free some disk space"):
            graph = optimized_graph(path, path.parent)
        stored = {initializer.name for initializer in graph.initializer}
        dequantized = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"} & stored
        in_float = (key for key, names in weights.items() if any(name.startswith(names.codes) for name in dequantized))
        return KernelChoice(between_integers(_nodes(graph)), frozenset(in_float))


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


def _session(
    path: Path | bytes,
    settings: dict[str, str],
    *,
    optimizes: bool = True,
    vnni: bool = False,
    into: Path | None = None,
) -> Any:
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


def as_session(session: Any) -> Session:
    """Wrap an ``InferenceSession``."""
    inputs, outputs = ([entry.name for entry in ends] for ends in (session.get_inputs(), session.get_outputs()))

    def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if missing := [name for name in inputs if name not in feeds]:
            raise QuantizationError(f"the file keeps state in {missing[0]}, so it can't be scored; use qatkit.export")
        return dict(zip(outputs, session.run(None, {name: feeds[name] for name in inputs}), strict=True))

    return on_arrays(run)


def unshare(graph: ir.Graph, part: str = "") -> None:
    """Give each reader its own copy of the int8 initializers with ``part`` in their names.

    Under ``session.x64quantprecision``, ONNX Runtime 1.32 fails to load a file in which two layers share one.
    """
    for name, value in list(graph.initializers.items()):
        if value.dtype == ir.DataType.INT8 and part in name:
            for count, (node, index) in enumerate(list(value.uses())[1:]):
                copy = ir.val(f"{name}.{count}", const_value=value.const_value)
                graph.register_initializer(copy)
                node.replace_input_with(index, copy)


def optimized_graph(path: Path, scratch: Path) -> onnx.GraphProto:
    """Return the graph that ONNX Runtime really runs, without its weights."""
    optimized = scratch / f"optimized.{path.name}"
    _session(path, {"optimized_model_external_initializers_file_name": f"{optimized.name}.data"}, into=optimized)
    return onnx.load(optimized, format="protobuf", load_external_data=False).graph


def _nodes(graph: onnx.GraphProto) -> list[RuntimeNode]:
    """The graph has few types, so a value counts as codes from a quantizer on, until something dequantizes it."""
    nodes, codes = [], set[str]()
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
        nodes.append(RuntimeNode(op, role, inputs, list(node.output)))
    return nodes


RUNTIME, VNNI, FOR_TENSORRT = OnnxRuntime(), OnnxRuntime(vnni=True), OnnxRuntime(stands_in=True)
