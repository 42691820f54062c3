"""Qualcomm's NPU, through ONNX Runtime's QNN provider. An op is integer there if it stands between DQ and Q."""

from qatkit.recording.calls import ATTENTION
from qatkit.targets.target import NPU_OPS, WEIGHTS_ONLY, Op, Target, only_8_or_16_bits, only_int8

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
    refusal=lambda weight, activation: only_8_or_16_bits(activation) or only_int8(weight, activation),
    all_integer=True,
    static_shapes=True,
    weight_bits=range(2, 9),
    dynamic=False,
)
