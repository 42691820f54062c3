"""onnxruntime-genai: a decoder on ONNX Runtime's fused ops, with a key/value cache."""

from collections.abc import Iterator

from torch import nn

from qatkit.formats.format import Format
from qatkit.recording.dataflow import Node
from qatkit.targets.architectures import GEMMA_CONFIG, GPT2_CONFIG, NO_ATTENTION_BIAS, SILU
from qatkit.targets.decoders import Condition, LanguageModel
from qatkit.targets.gguf.naming import tensor_namer
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target, searched

GENAI = "onnxruntime-genai"


def _fused_attention(model: LanguageModel) -> Iterator[Condition]:
    """These are the head sizes and the kinds of rope that ONNX Runtime's GroupQueryAttention takes."""
    multiple = 16 if model.architecture.ropes else 8
    yield f"head size % {multiple}", model.head_size % multiple, (0,)
    rotated = int(model.head_size * (model.rope().get("partial_rotary_factor") or 1))
    yield f"rotated features % {multiple}", rotated % multiple, (0,)
    for layers in ("full_attention", "sliding_attention"):
        kind = model.rope(layers).get("rope_type", "default")
        yield "rope_type", kind, ("default", "linear", "yarn", "llama3", "longrope")


_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3"), (SILU, _fused_attention)),
    "qwen3": (SILU, NO_ATTENTION_BIAS, _fused_attention),
    "gemma3_text": (GEMMA_CONFIG, _fused_attention),
    "gpt2": (GPT2_CONFIG, _fused_attention),
}


def _layer_formats(root: nn.Module) -> LayerFormat:
    tensor_name = tensor_namer(find_language_model(root, GENAI), GENAI)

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
    architectures=_ARCHITECTURES,
    layer_formats=_layer_formats,
    refusal=_refusal,
    signed=True,
    block_sizes=(16, 32, 64, 128, 256),
    blocks_with_activations=False,
)
