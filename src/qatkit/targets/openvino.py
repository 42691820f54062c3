"""OpenVINO on a CPU, which fuses the ops that ONNX Runtime does."""

from qatkit.targets.onnxruntime import OPS
from qatkit.targets.target import Target

TARGET = Target(
    name="openvino",
    ops=OPS,
    writer="qatkit.deploy.writers.onnx.writer:OPENVINO",
    runtime="qatkit.deploy.runtimes.openvino:RUNTIME",
    seven_bit_weights=True,
    activation_bits=range(8, 9),  # It computes wider ones wrongly, and fails to compile some narrower ones.
)
