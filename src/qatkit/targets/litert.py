"""LiteRT with int8 throughout, as its delegates for NPUs and Arm's Ethos-U need."""

from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.targets.target import INTEGER_LAYER, NPU_OPS, Op, Target, at_most_2d, only_int8


def _is_plain(node: Node) -> bool:
    return len(node.weights[0].shape) == 4 and node.options["groups"] == 1 and not node.options["dilated"]


TARGET = Target(
    name="litert",
    ops={
        **NPU_OPS,
        "conv": INTEGER_LAYER._replace(takes=at_most_2d),
        "conv_transpose": INTEGER_LAYER._replace(takes=_is_plain),
        **dict.fromkeys(("cat", "avg_pool", "resize", "clamp", "maximum", "minimum"), Op("if_fed", "shared")),
    },
    decomposed=("silu", "hardsigmoid", ATTENTION),
    writer="qatkit.deploy.writers.litert.writer:WRITER",
    runtime="qatkit.deploy.runtimes.litert:RUNTIME",
    suffix=".tflite",
    recipes=("int8",),
    refusal=only_int8,
    all_integer=True,
    static_shapes=True,
    weight_bits=range(2, 9),
    activation_bits=range(8, 9),
    dynamic=False,
)
