"""vLLM, which reads a folder of compressed-tensors. The embedding and the head stay in float."""

import dataclasses

from torch import nn

from qatkit.formats.format import Format, is_dynamic, type_of
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.targets.decoders import config_has
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target, searched

VLLM = "vllm"

_SILU = config_has(hidden_act=("silu",))
_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), (_SILU,)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "smollm3", "phi", "granite", "olmo2", "cohere"), ()),
    **dict.fromkeys(("starcoder2", "stablelm"), ()),
}
_MACHETE_BLOCK = 64  # The shortest that Machete, the fastest kernel on Hopper, takes. Marlin takes 32 too.


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = find_language_model(root, VLLM)

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        if from_recipe and format.block_size == _MACHETE_BLOCK and node.row_length % _MACHETE_BLOCK:
            format = dataclasses.replace(format, block_size=32)
        return searched(node, format) if model.is_in_block(node.module) else None

    return layer_format


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    has_free_blocks = weight and weight.block_size and type_of(weight).blocks is None
    if weight and has_free_blocks and (weight.type != "int" or weight.block_size not in (32, 64, 128)):
        return "takes blocks only of 32, 64 or 128 integers; use such a block_size, or none"
    if weight and weight.bits not in ((8,) if activation else (4, 8)):
        return "takes weights of 8 bits, or of 4 with activation=None; use a recipe such as 'w4' or 'fp8'"
    if activation and is_dynamic(activation) and activation.granularity != "token":
        return "computes scales at run time only per token; use granularity='token'"
    return None


def _warning(weight: Format | None, activation: Format | None) -> str | None:
    """Return a warning of what goes wrong on some GPUs. Which one will serve the model is not known here."""
    if activation and activation.type == "int":
        return (
            "vLLM runs int8 activations up to Hopper, and fails on them on Blackwell GPUs; there, use the recipe 'fp8'"
        )
    if weight and weight.type == "mxfp4":
        return "on Blackwell GPUs vLLM rounds the inputs of MXFP4 layers to FP4, unlike training; there, use 'nvfp4'"
    return None


TARGET = Target(
    name=VLLM,
    ops={"linear": Op("always"), "embedding": Op(), STACK: Op()},
    writer="qatkit.deploy.writers.compressed.writer:WRITER",
    runtime="qatkit.deploy.runtimes.vllm:RUNTIME",
    suffix="",
    types=("int", "e4m3", "mxfp4", "nvfp4"),
    recipes=("w4", "fp8", "w8a8", "mxfp4", "nvfp4"),
    architectures=_ARCHITECTURES,
    layer_formats=_layer_formats,
    fuses=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    refusal=_refusal,
    warning=_warning,
    named_block_size=_MACHETE_BLOCK,
    signed=True,
    activation_bits=range(8, 9),
    blocks_with_activations=False,
    mixes_types=False,
)
