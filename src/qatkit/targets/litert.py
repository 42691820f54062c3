"""LiteRT. With static scales it is integer throughout, as its delegates for NPUs and Arm's Ethos-U need."""

import dataclasses

from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.targets.executorch import xnnpack_refusal
from qatkit.targets.target import (
    INTEGER_LAYER,
    NPU_OPS,
    WEIGHTS_ONLY,
    Op,
    Target,
    at_most_2d,
    only_8_or_16_bits,
    only_int8,
)


def _is_plain(node: Node) -> bool:
    return len(node.weights[0].shape) == 4 and node.options["groups"] == 1 and not node.options["dilated"]


TARGET = Target(
    name="litert",
    ops={
        **NPU_OPS,
        "conv": INTEGER_LAYER._replace(takes=at_most_2d),
        "conv_transpose": INTEGER_LAYER._replace(takes=_is_plain),
        **WEIGHTS_ONLY,
        **dict.fromkeys(("cat", "avg_pool", "resize", "clamp", "maximum", "minimum"), Op("if_fed", "shared")),
    },
    decomposed=("silu", "hardsigmoid", ATTENTION),
    writer="qatkit.deploy.writers.litert.writer:WRITER",
    runtime="qatkit.deploy.runtimes.litert:RUNTIME",
    suffix=".tflite",
    recipes=("int8", "w8a8", "w8a16", "w4"),
    refusal=lambda weight, activation: only_8_or_16_bits(activation) or xnnpack_refusal(weight, activation),
    all_integer=True,
    static_shapes=True,
    weight_bits=range(2, 9),
    token_zero_points=True,
    symmetric_bits=(16,),
    whole_blocks=True,
    block_bits=range(2, 5),
    block_sizes=(32, 64, 128, 256),
)

MICRO = dataclasses.replace(
    TARGET,
    name="litert-micro",
    ops={kind: op for kind, op in TARGET.ops.items() if kind != "gelu"},
    writer="qatkit.deploy.writers.litert.writer:MICRO",
    runtime="qatkit.deploy.runtimes.micro:RUNTIME",
    recipes=("int8", "w8a16", "w4a8"),
    refusal=lambda weight, activation: only_int8(weight, activation) or TARGET.refusal(weight, activation),
    whole_blocks=False,
    dynamic=False,
)
"""TFLite Micro, the runtime for microcontrollers. It reads LiteRT's files, and has only kernels with static scales."""
