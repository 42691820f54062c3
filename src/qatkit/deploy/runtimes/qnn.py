"""Running a file on Qualcomm's NPU, or on x86 in its emulator, with no op left to the CPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qatkit.deploy.runtimes import ort
from qatkit.deploy.runtimes.float_ops import Step
from qatkit.deploy.writers.onnx import units
from qatkit.deploy.writers.onnx.weight_nodes import WeightNames
from qatkit.support.errors import explained

NAME = "QNN"
# Left to itself, the emulator takes the oldest NPU, which has no float16 and fails to compile some plain graphs.
_EMULATED = {"soc_model": "43", "htp_arch": "73"}
_NO_CPU = "an op may have no form on the NPU; prepare's warning names those that it knows"


@functools.cache
def require() -> tuple[Any, list[Any]]:
    """Return the package, and the devices of its provider."""
    with explained(
        "verifying for qnn needs onnxruntime-qnn; run pip install 'qatkit[qnn]', or pass verify=False", (ImportError,)
    ):
        import onnxruntime_qnn as qnn

    def devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.get_ep_name()]

    if not devices():
        onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    return qnn, devices()


def version() -> str:
    return require()[0].__version__ + " (its emulator of a Snapdragon 8 Gen 2's NPU)" * _is_emulated()


def _is_emulated() -> bool:
    return all(device.device.type != onnxruntime.OrtHardwareDeviceType.NPU for device in require()[1])


def load(path: Path, *, exact: bool) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    (qnn, devices), options = require(), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings | (_EMULATED if _is_emulated() else {}))
    with explained(f"{NAME} could not load the exported model", advice=_NO_CPU):
        session = onnxruntime.InferenceSession(str(path), options, enable_fallback=False)
    return ort.by_name(session, NAME)


first_output = functools.partial(ort.first_output, vnni=True)
"""The emulator is far too slow to score a data set, so ONNX Runtime's CPU does, without saturating on int8."""


def kernels(path: Path, weights: set[WeightNames]) -> tuple[set[WeightNames], list[Step]]:
    """QNN does not say which kernels it picks, but its rule is plain: a unit is integer, and any other op is not."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    in_float = units.in_float(graph)
    unfused = {name for node in in_float for name in node.input}
    steps = [Step(node.op_type, "float", node.input, node.output) for node in in_float]
    return {names for names in weights if names.values not in unfused}, steps
