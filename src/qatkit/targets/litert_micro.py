"""TFLite Micro, the runtime for microcontrollers. It reads LiteRT's files, and has only kernels with static scales."""

import dataclasses

from qatkit.targets import litert
from qatkit.targets.target import only_int8

TARGET = dataclasses.replace(
    litert.TARGET,
    name="litert-micro",
    ops={kind: op for kind, op in litert.TARGET.ops.items() if kind != "gelu"},
    writer="qatkit.deploy.writers.litert.writer:MICRO",
    runtime="qatkit.deploy.runtimes.micro:RUNTIME",
    recipes=("int8", "w8a16", "w4a8"),
    refusal=lambda weight, activation: only_int8(weight, activation) or litert.TARGET.refusal(weight, activation),
    whole_blocks=False,
    dynamic=False,
)
