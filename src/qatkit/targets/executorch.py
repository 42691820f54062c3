"""ExecuTorch with its XNNPACK backend, which runs on the CPUs of phones. It has float kernels for what is not here."""

import dataclasses

from qatkit.formats.format import Format
from qatkit.recording.calls import REARRANGES, SELECTS
from qatkit.targets.target import INTEGER_LAYER, WEIGHTS_ONLY, Op, Target, at_most_2d, only_int8, over_an_image


def xnnpack_refusal(weight: Format | None, activation: Format | None) -> str | None:
    """LiteRT has the same kernels for the scales that are computed at run time."""
    if activation and activation.granularity == "token":
        if activation.symmetric or activation.bits != 8:
            return "gives each token a zero point and 8 bits; leave symmetric, range and bits out"
        if weight and weight.granularity == "tensor":
            return "needs a scale per channel for weights that meet a scale per token; leave granularity out"
        weight = weight and dataclasses.replace(weight, granularity="channel", block_size=None)
    elif activation and activation.range == "abs_max":
        return "computes scales at run time only per token; use granularity='token', or another range"
    elif weight and weight.block_size:
        return "runs weights in blocks only on inputs with granularity='token'; use the recipe 'w4'"
    return only_int8(weight, activation)


TARGET = Target(
    name="executorch",
    ops={
        **dict.fromkeys(("conv", "conv_transpose"), INTEGER_LAYER._replace(takes=at_most_2d)),
        **dict.fromkeys(("linear", "matmul", "addmm"), INTEGER_LAYER),
        **WEIGHTS_ONLY,
        "add": Op("if_quantized", "always", fuses=("relu",)),
        **dict.fromkeys(("sub", "mul", "relu"), Op("if_quantized", "always")),
        "mean": Op("if_quantized", "always", takes=over_an_image),
        "cat": Op("if_quantized", "shared"),
        **dict.fromkeys((*REARRANGES, *SELECTS), Op(output="shared")),
    },
    writer="qatkit.deploy.writers.executorch.writer:WRITER",
    runtime="qatkit.deploy.runtimes.executorch:RUNTIME",
    suffix=".pte",
    recipes=("int8", "w8a8", "w4"),
    refusal=xnnpack_refusal,
    all_integer=True,
    static_shapes=True,
    token_zero_points=True,
    weight_bits=range(2, 9),
    whole_blocks=True,
    block_bits=range(2, 5),
    block_sizes=(32, 64, 128, 256),
    activation_bits=range(8, 9),
)
