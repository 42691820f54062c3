"""vLLM, which reads a folder of compressed-tensors. The embedding and the head stay in float."""

import dataclasses
from typing import Any

from torch import nn

from qatkit.formats.format import Format, is_dynamic, resolve, type_of
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import config_has, plain_path
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target, searched

VLLM = "vllm"

_SILU = config_has(hidden_act=("silu",))
_TIED = config_has(tie_word_embeddings=(True,))
_ARCHITECTURES = {
    **dict.fromkeys(
        (
            *("llama", "mistral", "ministral3", "mixtral", "phi3", "glm4", "glm4_moe", "exaone4", "minimax_m2"),
            *("qwen2", "qwen2_moe", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
            *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmoe", "mamba2"),
            *("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"),
        ),
        (_SILU,),
    ),
    **dict.fromkeys(
        (
            *("gemma", "gemma3_text", "gemma4_text", "smollm3", "phi", "gpt_neox", "olmo", "olmo2", "olmo3", "lfm2"),
            *("lfm2_moe", "starcoder2", "stablelm", "arcee", "ernie4_5", "glm", "nemotron", "seed_oss"),
        ),
        (),
    ),
    **dict.fromkeys(("cohere", "cohere2"), (_SILU, _TIED)),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), (config_has(is_decoder=(False, None)),)),
    "gemma2": (_TIED, config_has(hidden_activation=("gelu_pytorch_tanh",))),
    "deepseek_v3": (_SILU, config_has(rope_interleave=(True,))),
    "gpt_oss": (config_has(swiglu_limit=(7.0, None), swiglu_alpha=(1.702, None)),),
}
# vLLM builds a shared expert's gate in float. The decay and the step of linear attention have few rows, on which much
# depends. Latent attention decodes with a float copy of kv_b_proj, and a static input scale would distort that copy.
_IN_FLOAT = frozenset({"shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "kv_b_proj"})
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("experts",),  # Both of their stacks.
)
_MACHETE_BLOCK = 64  # The shortest that Machete, the fastest kernel on Hopper, takes. Marlin takes 32 too.
_MARLIN_WIDTH = 128  # Marlin runs experts only in a model whose width is a multiple of this.


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = find_language_model(root, VLLM)

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        # Only a checkpoint's own codes come as FP8 in blocks, and their inputs never have a static scale.
        in_float = _IN_FLOAT - {"kv_b_proj"} if format.type == "e4m3" and format.block_size else _IN_FLOAT
        if not model.is_in_block(node.module) or plain_path(node.module).rpartition(".")[2] in in_float:
            return None
        if node.kind == STACK:
            return searched(node, _expert_format(node, root.get_submodule(node.module), format, from_recipe))
        if from_recipe and format.block_size == _MACHETE_BLOCK and node.row_length % _MACHETE_BLOCK:
            format = dataclasses.replace(format, block_size=32)
        return searched(node, format)

    return layer_format


def _expert_format(node: Node, experts: Any, format: Format, from_recipe: bool) -> Format:
    """Integer experts get blocks, which all their kernels take, and of a length that fits both stacks."""
    width, inner = experts.down_proj.shape[1:][:: -1 if getattr(experts, "is_transposed", False) else 1]
    takes_biases = {"mxfp4": "mxfp4"} | ({} if width % _MARLIN_WIDTH else {"int": "w4"})
    if getattr(experts, "has_bias", False) and format.type not in takes_biases:
        raise QuantizationError(
            f"{node.module}: vllm can't run these experts, which have biases, with {format.type} weights; use the "
            f"recipe {' or '.join(map(repr, takes_biases.values()))}, or skip '*.experts'"
        )
    is_free = format.block_size is None or (from_recipe and format.block_size == _MACHETE_BLOCK)
    if format.type != "int" or not is_free or format.granularity == "tensor":
        return format
    size = 32 if inner % _MACHETE_BLOCK or width % _MACHETE_BLOCK else _MACHETE_BLOCK
    return dataclasses.replace(format, granularity="block", block_size=size)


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
    takes_embedders=True,
    keeps=("mxfp4", "e4m3"),
    fuses=_JOINED,
    # It has no kernel for FP8 experts on inputs in float, or on inputs with a static scale.
    expert_inputs={"e4m3": resolve(Format(type="e4m3", granularity="token"), "activation")},
    refusal=_refusal,
    warning=_warning,
    named_block_size=_MACHETE_BLOCK,
    signed=True,
    activation_bits=range(8, 9),
    blocks_with_activations=False,
    mixes_types=False,
)
