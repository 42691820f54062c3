"""vLLM, which reads a folder of compressed-tensors. The embedding and the head stay in float."""

from typing import Any

from torch import nn

from qatkit.formats.format import Format, is_dynamic, type_of
from qatkit.recording.dataflow import Node
from qatkit.targets.decoders import unwrapped
from qatkit.targets.target import Fit, Op, Target, searched

_FAMILIES = (
    "Llama", "Mistral", "SmolLM3", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi", "Phi3", "Granite", "Olmo2",
    "Cohere", "Starcoder2", "StableLm",
)  # fmt: skip
CLASSES = tuple(f"{family}ForCausalLM" for family in _FAMILIES)


def language_model(root: nn.Module) -> tuple[Any, str, str]:
    """Return the model, its path within ``root``, and the name by which vLLM knows its class."""
    return unwrapped(root, CLASSES, "vllm")


def _fitter(root: nn.Module) -> Fit:
    language_model(root)

    def fit(node: Node, format: Format, is_recipes: bool) -> Format | None:
        return searched(node, format) if ".layers." in node.module else None

    return fit


def _objection(weight: Format | None, activation: Format | None) -> str | None:
    has_free_blocks = weight and weight.block_size and type_of(weight).blocks is None
    if weight and has_free_blocks and (weight.type != "int" or weight.block_size not in (32, 64, 128)):
        return "takes blocks only of 32, 64 or 128 integers; use such a block_size, or none"
    if weight and weight.bits not in ((8,) if activation else (4, 8)):
        return "takes weights of 8 bits, or of 4 with activation=None; use a recipe such as 'w4' or 'w8a8'"
    if activation and is_dynamic(activation) and activation.granularity != "token":
        return "computes scales at run time only per token; use granularity='token'"
    return None


def _slow_shape(rows: int, columns: int, weight: Format, activation: Format | None) -> str | None:
    height, width = (16, 16) if activation else (64, 128)  # CUTLASS's kernels, and Marlin's.
    return f"a multiple of {height} outputs and of {width} inputs" if rows % height or columns % width else None


TARGET = Target(
    name="vllm",
    ops={"linear": Op("always"), "embedding": Op()},
    writer="qatkit.deploy.compressed.writer:WRITER",
    suffix="",
    types=("int", "e4m3", "mxfp4", "nvfp4"),
    recipes=("w4", "w8a8", "fp8", "mxfp4", "nvfp4"),
    fitter=_fitter,
    fuses=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    objection=_objection,
    slow_shape=_slow_shape,
    signed=True,
    activation_bits=range(8, 9),
    blocks_with_activations=False,
    mixes_types=False,
)
