"""Qualcomm's NPU, through ONNX Runtime's QNN provider. An op is integer there if it stands between DQ and Q."""

from qatkit.formats.format import Format
from qatkit.recording.calls import ATTENTION
from qatkit.targets.target import NPU_OPS, WEIGHTS_ONLY, Op, Target, only_int8


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    if activation and activation.bits not in (8, 16):
        return f"can't run {activation.bits}-bit activations; use bits=8 or bits=16"
    return only_int8(weight, activation)


TARGET = Target(
    name="qnn",
    ops={
        **NPU_OPS,
        **WEIGHTS_ONLY,
        **dict.fromkeys(("avg_pool", "resize", "maximum", "minimum", "layer_norm"), Op("if_fed", "always")),
        # It would requantize in these, but by several steps too many where the ranges are far apart.
        **dict.fromkeys(("cat", "clamp"), Op("if_fed", "shared")),
    },
    decomposed=("silu", "hardsigmoid", ATTENTION),
    writer="qatkit.deploy.writers.onnx.writer:QNN",
    runtime="qatkit.deploy.runtimes.qnn:RUNTIME",
    recipes=("int8", "w8a16", "w4a8"),
    refusal=_refusal,
    all_integer=True,
    static_shapes=True,
    weight_bits=range(2, 9),
    dynamic=False,
)
