"""onnxruntime-genai: a decoder on ONNX Runtime's fused ops, with a key/value cache."""

from collections.abc import Iterator

from torch import nn

from qatkit.formats.format import Format
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import RUNTIMES, Condition, LanguageModel, find_decoder, plain_path, table_runtime
from qatkit.targets.target import LayerFormat, Op, Target, searched

NAME = "onnxruntime-genai"


def _conditions(model: LanguageModel) -> Iterator[Condition]:
    multiple = 16 if model.architecture.ropes else 8  # What GroupQueryAttention takes.
    yield f"head size % {multiple}", model.head_size % multiple, (0,)
    rotated = int(model.head_size * (model.rope().get("partial_rotary_factor") or 1))
    yield f"rotated features % {multiple}", rotated % multiple, (0,)
    for layers in ("full_attention", "sliding_attention"):
        yield (
            "rope_type",
            model.rope(layers).get("rope_type", "default"),
            ("default", "linear", "yarn", "llama3", "longrope"),
        )


RUNTIMES.append(_RUNTIME := table_runtime(NAME, "a folder", _conditions))
require_architecture = _RUNTIME.require


def language_model(root: nn.Module) -> LanguageModel:
    return find_decoder(root, _RUNTIME)


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = language_model(root)
    names = {path: name for name, path in model.tensors()}

    def layer_format(node: Node, format: Format, is_recipes: bool) -> Format | None:
        if (name := names.get(plain_path(node.module))) is None:
            raise QuantizationError(f"{node.name} is no layer of {model.architecture.name} as {NAME} runs it")
        rule = "searched_signed" if format.block_size else "searched"
        return None if name == "position_embd" else searched(node, format, rule)

    return layer_format


def _objection(weight: Format | None, activation: Format | None) -> str | None:
    if activation and (activation.granularity, activation.bits, activation.type) != ("token", 8, "int"):
        return "takes activations only as int8 with a scale per token; use the recipe 'w8a8' or 'w4'"
    if weight and weight.bits not in ((4, 8) if weight.block_size else (8,)):
        return "takes weights of 4 or 8 bits in blocks, or of 8 bits per channel; use the recipe 'w4' or 'w8a8'"
    return None


TARGET = Target(
    name=NAME,
    ops={"linear": Op("always"), "addmm": Op("always"), "embedding": Op()},
    writer="qatkit.deploy.writers.genai.writer:WRITER",
    suffix="",
    types=("int",),
    recipes=("w4", "w8a8"),
    layer_formats=_layer_formats,
    require_architecture=require_architecture,
    objection=_objection,
    signed=True,
    block_sizes=(16, 32, 64, 128, 256),
    blocks_with_activations=False,
)
