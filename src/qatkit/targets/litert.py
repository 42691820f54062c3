"""LiteRT. With static scales it is integer throughout, as its delegates for NPUs and Arm's Ethos-U need."""

from qatkit.formats.format import Format
from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.targets.executorch import xnnpack_refusal
from qatkit.targets.target import INTEGER_LAYER, NPU_OPS, WEIGHTS_ONLY, Op, Target, at_most_2d


def _is_plain(node: Node) -> bool:
    return len(node.weights[0].shape) == 4 and node.options["groups"] == 1 and not node.options["dilated"]


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    if activation and activation.bits not in (8, 16):
        return f"can't run {activation.bits}-bit activations; use bits=8 or bits=16"
    return xnnpack_refusal(weight, activation)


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
    refusal=_refusal,
    all_integer=True,
    static_shapes=True,
    weight_bits=range(2, 9),
    token_zero_points=True,
    symmetric_bits=(16,),
    whole_blocks=True,
    block_bits=range(2, 5),
    block_sizes=(32, 64, 128, 256),
)
