"""Running a file in OpenVINO on the CPU, and asking what it made of it."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qatkit.deploy.runtimes.float_ops import RuntimeNode, between_integers
from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime, Session, WeightNames, on_arrays
from qatkit.support.errors import explained

_CONVERTER = "openvino.tools.ovc"
_PRODUCTS = frozenset(
    {"Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData", "MatMul"}
)
_KERNELS = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul"})
_MOVES = frozenset({"Reorder", "Convert", "FakeQuantize", "Reshape", "Transpose", "StridedSlice", "Split", "Gather"})


class OpenVINO(Runtime):
    name = "OpenVINO"

    def require(self) -> None:
        library()

    def version(self) -> str:
        return f"{self.name} {library().__version__.partition('-')[0]}"

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        core = library().Core()
        with _whole_message():
            compiled = _compile(core, core.read_model(path), float_inputs)

        def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            with _whole_message():
                results = compiled({port: feeds[min(port.names & feeds.keys())] for port in compiled.inputs})
            return {name: results[port] for port in compiled.outputs for name in port.names}

        return on_arrays(run)

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice:
        core = library().Core()
        model = core.read_model(path)
        kernels, nodes = _compiled_graph(_compile(core, model))
        ports = {name: port for op in model.get_ops() for port in op.outputs() for name in port.names}
        users = {key: _products(ports[names.values]) for key, names in weights.items() if names.values in ports}
        integer = {key for key, ops in users.items() if ops and all(_is_integer(op, kernels) for op in ops)}
        return KernelChoice(between_integers(nodes), frozenset(weights.keys() - integer))


def library() -> Any:
    """Import OpenVINO without its model converter, whose import reports usage over the network."""
    hidden = "openvino" not in sys.modules and _CONVERTER not in sys.modules
    if hidden:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    advice = "run pip install openvino, or pass verify=False to write the file without running it"
    try:
        with explained(f"verifying a file for target='openvino' needs OpenVINO; {advice}", (ImportError,)):
            openvino = importlib.import_module("openvino")
    finally:
        if hidden:
            del sys.modules[_CONVERTER]
    if hidden:
        vars(openvino).setdefault("__getattr__", _converter_on_demand)
    return openvino


def _converter_on_demand(name: str) -> Any:
    """Keep ``openvino.convert_model`` working for a program that uses it after an export."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


def _compile(core: Any, model: Any, float_inputs: bool = False) -> Any:
    # Otherwise a CPU with bfloat16 computes the float layers in that.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return core.compile_model(model, "CPU", config | ({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if float_inputs else {}))


@contextlib.contextmanager
def _whole_message() -> Iterator[None]:
    """Put an error on one line, since its first holds only a place in OpenVINO's source."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(" ".join(str(error).split())[:400]) from error


def _compiled_graph(compiled: Any) -> tuple[dict[str, bool], list[RuntimeNode]]:
    """Return whether each kernel takes integer weights, by the names of the ops that it computes, and all nodes."""
    kernels, nodes = dict[str, bool](), []
    for op in compiled.get_runtime_model().get_ordered_ops():
        info = op.get_rt_info()
        kind, precision = (info[key].astype(str) for key in ("layerType", "runtimePrecision"))
        role: Any = "shape" if kind == "ShapeOf" else "float" if "f" in precision and kind not in _MOVES else "other"
        if kind in _KERNELS:
            is_integer = op.get_input_element_type(1).is_integral()
            kernels |= dict.fromkeys(map(_stem, info["originalLayersNames"].astype(str).split(",")), is_integer)
            role = "integer" if is_integer else role
        inputs = [port.get_node().get_name() for port in op.input_values()]
        nodes.append(RuntimeNode(kind, role, inputs, [op.get_name()]))
    return kernels, nodes


def _stem(name: str) -> str:
    """Drop what OpenVINO appends to the name of a node that it splits."""
    return name.partition("/")[0]


def _users(port: Any) -> list[Any]:
    return [entry.get_node() for entry in port.get_target_inputs()]


def _products(port: Any) -> list[Any]:
    """Return the ops that multiply by a weight, past those that only rearrange it."""
    found = []
    for user in _users(port):
        if user.get_type_name() in _PRODUCTS:
            found.append(user)
        elif user.get_type_name() in ("Reshape", "Transpose"):
            found += _products(user.output(0))
    return found


def _is_integer(op: Any, kernels: dict[str, bool]) -> bool:
    """Find a product's kernel, which may bear only the name of a later op that was fused into it."""
    while (name := _stem(op.get_friendly_name())) not in kernels:
        users = _users(op.output(0)) if op.get_output_size() else []
        if len(users) != 1 or users[0].get_type_name() in _PRODUCTS:
            return False
        op = users[0]
    return kernels[name]


RUNTIME = OpenVINO()
