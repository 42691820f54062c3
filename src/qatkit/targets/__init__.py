"""The runtimes that a model can be trained for: a file for each, and a line here."""

from qatkit.formats.format import Format
from qatkit.support.checks import check_choice
from qatkit.targets import executorch, genai, litert, llama_cpp, mlx, onnxruntime, openvino, qnn, tensorrt, vllm
from qatkit.targets.target import TARGETS as TARGETS
from qatkit.targets.target import Target


class _Unspecified(str):
    """A default that can be told from the same name given on purpose."""


USUAL = _Unspecified(onnxruntime.TARGET.name)


def register(*targets: Target) -> None:
    TARGETS.update({target.name: target for target in targets})


def target_for(name: str, weight: Format | None) -> str:
    """Return the target that was asked for or, if none was, the usual one for a recipe's weights."""
    if name is not USUAL or weight is None:
        return str(name) if name is USUAL else name
    return next((target.name for target in TARGETS.values() if target.runs(weight)), str(name))


def target_named(name: str) -> Target:
    check_choice("prepare", "target", name, TARGETS)
    return TARGETS[name]


register(onnxruntime.TARGET, onnxruntime.SEVEN_BIT, onnxruntime.VNNI)
register(openvino.TARGET)
register(tensorrt.TARGET)
register(llama_cpp.TARGET)
register(genai.TARGET)
register(vllm.TARGET)
register(mlx.TARGET)
register(executorch.TARGET)
register(litert.TARGET, litert.MICRO)
register(qnn.TARGET)
