"""TensorRT with explicit quantization, which wants quantizers on the inputs of layers and on skip branches alone."""

from qatkit.targets.target import MOVES_VALUES, WEIGHTS_ONLY, Op, Target

TARGET = Target(
    name="tensorrt",
    ops={
        **dict.fromkeys(("conv", "conv_transpose", "linear"), Op("always", fuses=("batch_norm",))),
        **dict.fromkeys(("matmul", "addmm"), Op("always")),
        "add": Op("shortcut"),
        **WEIGHTS_ONLY,
        **MOVES_VALUES,
    },
    writer="qatkit.deploy.writers.onnx.writer:TENSORRT",
    runtime="qatkit.deploy.runtimes.ort:FOR_TENSORRT",
    signed=True,
    weight_bits=range(2, 9),
    activation_bits=range(8, 9),
    block_bits=range(2, 5),
    block_sizes=(64, 128),
    blocks_with_activations=False,
    dynamic=False,
    mixes_types=False,
)
