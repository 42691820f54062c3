"""onnxruntime-genai: a decoder on ONNX Runtime's fused ops, with a key/value cache."""

from torch import nn

from qatkit.formats.format import Format
from qatkit.recording.dataflow import Node
from qatkit.targets.architectures import GENAI, find_language_model
from qatkit.targets.target import LayerFormat, Op, Target, searched


def _layer_formats(root: nn.Module) -> LayerFormat:
    tensor_name = find_language_model(root, GENAI).tensor_namer(GENAI)

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        rule = "searched_signed" if format.block_size else "searched"
        return None if tensor_name(node) == "position_embd" else searched(node, format, rule)

    return layer_format


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    if activation and (activation.granularity, activation.bits, activation.type) != ("token", 8, "int"):
        return "takes activations only as int8 with a scale per token; use the recipe 'w8a8' or 'w4'"
    if weight and weight.bits not in ((4, 8) if weight.block_size else (8,)):
        return "takes weights of 4 or 8 bits in blocks, or of 8 bits per channel; use the recipe 'w4' or 'w8a8'"
    return None


TARGET = Target(
    name=GENAI,
    ops={"linear": Op("always"), "addmm": Op("always"), "embedding": Op()},
    writer="qatkit.deploy.writers.genai.writer:WRITER",
    runtime="qatkit.deploy.runtimes.genai:RUNTIME",
    suffix="",
    types=("int",),
    recipes=("w4", "w8a8"),
    layer_formats=_layer_formats,
    refusal=_refusal,
    signed=True,
    block_sizes=(16, 32, 64, 128, 256),
    blocks_with_activations=False,
)
