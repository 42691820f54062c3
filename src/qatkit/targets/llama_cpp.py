"""llama.cpp, and with it Ollama and LM Studio: weights in ggml's types, mixed as ``llama-quantize`` mixes them."""

import dataclasses
import functools

from torch import nn

from qatkit.formats.format import Format
from qatkit.formats.types import GGML_TYPES
from qatkit.models.pretrained import own_preprocessor
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.targets.architectures import ARCHITECTURES
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.gguf import mix, naming
from qatkit.targets.gguf.origins import Layout, Origin
from qatkit.targets.gguf.template import Template
from qatkit.targets.gguf.tokenizers import tokenization
from qatkit.targets.matching import any_language_model, find_language_model
from qatkit.targets.target import LayerFormat, Op, Target

LLAMA_CPP = "llama.cpp"


def layout_of(model: LanguageModel) -> Layout:
    return naming.layout_of_row(model) if model.template is None else model.template.layout


def with_template(template: Template) -> Target:
    """Return the target as it is for the one model that a template has been matched to."""
    names = ({part.path.split(".")[-2] for part in origin.parts} for origin in template.layout.origins)
    fuses = tuple({tuple(sorted(layers)) for layers in names if len(layers) > 1})
    return dataclasses.replace(TARGET, layer_formats=functools.partial(_layer_formats, template=template), fuses=fuses)


def _layer_formats(root: nn.Module, template: Template | None = None, variant: str | None = None) -> LayerFormat:
    if template is not None:
        model = any_language_model(root, LLAMA_CPP)._replace(template=template)
    elif tokenizer := own_preprocessor((model := find_language_model(root, LLAMA_CPP)).module, downloads=False):
        # This refuses a tokenizer that llama.cpp lacks, before any tuning.
        tokenization(getattr(tokenizer, "tokenizer", tokenizer))
    layout, text = layout_of(model), model.text_paths
    ends = [f"{model.embedding_path}.weight", f"{model.head_path}.weight"] if model.is_tied else []
    types, sharing = mix.Mix(layout, is_tied=model.is_tied or not model.head_path), _sharing_a_type(layout, ends)
    unused = f"{model.prefix}{model.tower}pooler."  # BERT's, which only a classifier needs.

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        path = naming.weight_path(node)
        if path not in sharing and template is None and path.startswith(text) and not path.startswith(unused):
            raise naming.no_layer(node.name, model, LLAMA_CPP)
        if path not in sharing or (template is not None and path in template.fixed):
            return None
        if format.type not in GGML_TYPES and (from_recipe or format.type not in TARGET.keeps):
            return format  # ``Target.formats`` refuses it, with advice.
        origins, is_turned = sharing[path], node.summed_axis < len(node.weights[0].shape) - 1
        if any(part.turned != is_turned for origin in origins for part in origin.parts if part.path == path):
            return None  # Its blocks would run across the file's rows.
        name = mix.mix_named(format.type, variant) if from_recipe else None
        type = mix.fitting_type(types.widest(name, origins) if name else format.type, origins)
        return None if type is None else Format(type=type)

    return layer_format


def _sharing_a_type(layout: Layout, tied: list[str]) -> dict[str, list[Origin]]:
    """Return, by a weight's path, the tensors that must all have its type: its own, and those joined to them."""
    groups: dict[str, list[Origin]] = {}
    for origin in layout.origins:
        paths = {part.path for part in origin.parts}
        paths |= {*tied} if paths & {*tied} else set()
        group = [origin, *{each.name: each for path in paths for each in groups.get(path, ())}.values()]
        groups |= dict.fromkeys(paths.union(part.path for each in group for part in each.parts), group)
    return groups


TARGET = Target(
    name=LLAMA_CPP,
    ops=dict.fromkeys(("linear", "addmm", "embedding", STACK), Op()),
    writer="qatkit.deploy.writers.gguf.writer:WRITER",
    runtime="qatkit.deploy.runtimes.llama_cpp:RUNTIME",
    suffix=".gguf",
    types=GGML_TYPES,
    recipes=("q4_k_m", "q8_0"),
    keeps=("mxfp4",),
    refusal=lambda weight, activation: "rounds activations by itself; use activation=None" if activation else None,
    architectures={model_type: row.requirements for model_type, row in ARCHITECTURES.items()},
    layer_formats=_layer_formats,
    takes_embedders=True,
)
