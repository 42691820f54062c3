"""Running a file on Qualcomm's NPU, or on x86 in its emulator, with no op left to the CPU."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from qatkit.deploy.runtimes import ort
from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime, Session, WeightNames
from qatkit.support.errors import QuantizationError, explained

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
# Left to itself, the emulator takes the oldest NPU, which has no float16 and fails to compile some plain graphs.
_EMULATED = {"soc_model": "43", "htp_arch": "73"}


class QNN(Runtime):
    name = "QNN"
    slack = 2  # The NPU's resizing is off by up to two steps at 8 bits, and at 16 bits its products keep about 10.

    def require(self) -> None:
        library()

    def version(self) -> str:
        return (
            f"{self.name} {library()[0].__version__}" + " (its emulator of a Snapdragon 8 Gen 2's NPU)" * _is_emulated()
        )

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        (qnn, devices), options = library(), onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(devices, settings | (_EMULATED if _is_emulated() else {}))
        with explained(f"{self.name} could not load the exported model"):
            session = onnxruntime.InferenceSession(str(path), options, enable_fallback=False)
        parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != qnn.get_ep_name())
        if left := Counter(node.op_type for part in parts for node in part.get_nodes()):
            named = ", ".join(f"{count} {op}" for op, count in left.items())
            raise QuantizationError(f"{self.name} has no form on the NPU for some of the model's ops ({named})")
        return ort.as_session(session)

    def load_for_scoring(self, path: Path) -> Session:
        """The emulator is far too slow to score a data set, so ONNX Runtime's CPU does, without saturating on int8."""
        return ort.VNNI.load(path)

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice:
        """QNN does not say which kernels it picks, but its rule is simple. On an NPU the ops at the edges count too."""
        nodes = float_nodes(onnx.load(path, format="protobuf", load_external_data=False).graph)
        taken = {name for node in nodes for name in node.input}
        in_float = frozenset(key for key, names in weights.items() if names.values in taken)
        return KernelChoice(dict(Counter(node.op_type for node in nodes)), in_float)


@functools.cache
def library() -> tuple[Any, list[Any]]:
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


def _is_emulated() -> bool:
    return all(device.device.type != onnxruntime.OrtHardwareDeviceType.NPU for device in library()[1])


def float_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that compute with activations, and do not stand between DQ and Q nodes of their own."""
    made = {name: node.op_type for node in graph.node for name in node.output}
    users: dict[str, set[str]] = {output.name: {"output"} for output in graph.output}
    for node in graph.node:
        for name in node.input:
            users.setdefault(name, set()).add(node.op_type)

    def is_integer(node: onnx.NodeProto) -> bool:
        takes = [made[name] for name in node.input if name in made and made[name] != "Constant"]
        return set(takes) == {_DQ} and all(users.get(name, {_Q}) == {_Q} for name in node.output)

    return [node for node in graph.node if node.op_type not in (_Q, _DQ, "Constant") and not is_integer(node)]


RUNTIME = QNN()
