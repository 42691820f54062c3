"""vLLM, which reads a folder of compressed-tensors. The embedding and the head stay in float."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from qatkit.formats.format import Format, is_dynamic, type_of
from qatkit.recording.dataflow import Node
from qatkit.targets.decoders import RUNTIMES, Condition, Runtime
from qatkit.targets.target import LayerFormat, Op, Target, searched

_FAMILIES = (
    "Llama", "Mistral", "SmolLM3", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi", "Phi3", "Granite", "Olmo2",
    "Cohere", "Starcoder2", "StableLm",
)  # fmt: skip
CLASSES = tuple(f"{family}ForCausalLM" for family in _FAMILIES)
_ONLY_SILU = tuple(f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3"))
_MACHETE_BLOCK = 64  # The shortest that Machete, the fastest kernel on Hopper, takes. Marlin takes 32 too.


def _conditions(config: Any, kind: str) -> Iterator[Condition]:
    if kind in _ONLY_SILU:
        yield "hidden_act", config.hidden_act, ("silu",)


RUNTIMES.append(_RUNTIME := Runtime("vllm", "a folder", CLASSES, _conditions))
require_architecture = _RUNTIME.require


def language_model(root: nn.Module) -> tuple[Any, str, str]:
    """Return the model, its path within ``root``, and the name by which vLLM knows its class."""
    return _RUNTIME.find(root)


def _layer_formats(root: nn.Module) -> LayerFormat:
    language_model(root)

    def layer_format(node: Node, format: Format, is_recipes: bool) -> Format | None:
        if is_recipes and format.block_size == _MACHETE_BLOCK and node.weights[0].shape[1] % _MACHETE_BLOCK:
            format = dataclasses.replace(format, block_size=32)
        return searched(node, format) if ".layers." in node.module else None

    return layer_format


def _objection(weight: Format | None, activation: Format | None) -> str | None:
    has_free_blocks = weight and weight.block_size and type_of(weight).blocks is None
    if weight and has_free_blocks and (weight.type != "int" or weight.block_size not in (32, 64, 128)):
        return "takes blocks only of 32, 64 or 128 integers; use such a block_size, or none"
    if weight and weight.bits not in ((8,) if activation else (4, 8)):
        return "takes weights of 8 bits, or of 4 with activation=None; use a recipe such as 'w4' or 'fp8'"
    if activation and is_dynamic(activation) and activation.granularity != "token":
        return "computes scales at run time only per token; use granularity='token'"
    return None


def _caution(weight: Format | None, activation: Format | None) -> str | None:
    """Say what goes wrong on some GPUs. Which one will serve the model is not known here."""
    if activation and activation.type == "int":
        return (
            "vLLM runs int8 activations up to Hopper, and fails on them on Blackwell GPUs; there, use the recipe 'fp8'"
        )
    if weight and weight.type == "mxfp4":
        return "on Blackwell GPUs vLLM rounds the inputs of MXFP4 layers to FP4, unlike training; there, use 'nvfp4'"
    return None


TARGET = Target(
    name="vllm",
    ops={"linear": Op("always"), "embedding": Op()},
    writer="qatkit.deploy.writers.compressed.writer:WRITER",
    suffix="",
    types=("int", "e4m3", "mxfp4", "nvfp4"),
    recipes=("w4", "fp8", "w8a8", "mxfp4", "nvfp4"),
    layer_formats=_layer_formats,
    require_architecture=require_architecture,
    fuses=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    objection=_objection,
    caution=_caution,
    named_block_size=_MACHETE_BLOCK,
    signed=True,
    activation_bits=range(8, 9),
    blocks_with_activations=False,
    mixes_types=False,
)
