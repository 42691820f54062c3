"""ONNX Runtime on a CPU."""

import dataclasses

from qatkit.recording.calls import STACK
from qatkit.targets.target import INTEGER_LAYER, MOVES_VALUES, WEIGHTS_ONLY, Op, Target, over_an_image

OPS = {
    "conv": INTEGER_LAYER,
    # Matrix products have integer kernels with float outputs, which are more accurate.
    **dict.fromkeys(("conv_transpose", "linear"), Op("always", fuses=("batch_norm",), integer_bias=True)),
    **dict.fromkeys(("matmul", "addmm"), Op("always", integer_bias=True)),
    "add": Op("if_quantized", "always", fuses=("relu",)),
    **dict.fromkeys(("relu", "cat", "avg_pool"), Op(output="if_wanted")),
    STACK: Op(),
    **WEIGHTS_ONLY,
    **MOVES_VALUES,
    "mean": Op(output="if_wanted", takes=lambda node: node.kind == "avg_pool"),
}

# Between two convolutions these spare a trip through floats, in another order of axes.
_GATES = {
    **dict.fromkeys(("sigmoid", "mul", "leaky_relu"), Op("between", "always")),
    **dict.fromkeys(("hardswish", "hardsigmoid"), Op("between", "always", in_float=True)),
    "mean": Op("between", "always", takes=over_an_image),
}

TARGET = Target(
    name="onnxruntime",
    ops=OPS | _GATES,
    decomposed=("silu",),
    paired_weights=True,
    writer="qatkit.deploy.writers.onnx.writer:ONNXRUNTIME",
)
SEVEN_BIT = dataclasses.replace(TARGET, name="onnxruntime-7bit", paired_weights=False, seven_bit_weights=True)
VNNI = dataclasses.replace(
    TARGET,
    name="onnxruntime-vnni",
    paired_weights=False,
    writer="qatkit.deploy.writers.onnx.writer:VNNI",
    runtime="qatkit.deploy.runtimes.ort:VNNI",
)
