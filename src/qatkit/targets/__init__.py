"""The runtimes that a model can be trained for: a file for each, and a line here."""

from qatkit.checks import check_choice
from qatkit.targets import onnxruntime, openvino, tensorrt
from qatkit.targets.target import Target

TARGETS: dict[str, Target] = {}


def register(*targets: Target) -> None:
    TARGETS.update({target.name: target for target in targets})


def target_named(name: str) -> Target:
    check_choice("prepare", "target", name, TARGETS)
    return TARGETS[name]


register(onnxruntime.TARGET, onnxruntime.SEVEN_BIT, onnxruntime.VNNI)
register(openvino.TARGET)
register(tensorrt.TARGET)
