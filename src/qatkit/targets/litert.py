"""LiteRT with int8 throughout, as its delegates for NPUs and Arm's Ethos-U need."""

from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.targets.target import INTEGER_LAYER, MOVES_VALUES, Op, Target, only_int8

_OWN_RANGE = Op("if_fed", "always")


def _is_plain(node: Node) -> bool:
    return len(node.weights[0].shape) == 4 and node.options["groups"] == 1 and not node.options["dilated"]


TARGET = Target(
    name="litert",
    ops={
        "conv": INTEGER_LAYER._replace(takes=lambda node: len(node.weights[0].shape) < 5),
        "conv_transpose": INTEGER_LAYER._replace(takes=_is_plain),
        **dict.fromkeys(("linear", "matmul", "addmm"), INTEGER_LAYER),
        **dict.fromkeys(("add", "sub", "mul", "batch_norm"), _OWN_RANGE._replace(fuses=("relu",))),
        **dict.fromkeys(("relu", "hardswish", "leaky_relu", "gelu", "mean", "activation_product"), _OWN_RANGE),
        **dict.fromkeys(("sigmoid", "softmax"), _OWN_RANGE._replace(fixes="sigmoid")),
        "tanh": _OWN_RANGE._replace(fixes="tanh"),
        **dict.fromkeys(("cat", "avg_pool", "resize", "clamp", "maximum", "minimum"), Op("if_fed", "shared")),
        **MOVES_VALUES,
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
