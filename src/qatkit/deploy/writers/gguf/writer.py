"""The writer of GGUF files. llama.cpp builds the graph itself, so a file holds only weights, sizes and a tokenizer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy import labels
from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.gguf import metadata, vocabulary
from qatkit.deploy.writers.gguf.container import FileTensor, fields_of, write_file
from qatkit.deploy.writers.gguf.modelfile import modelfile
from qatkit.deploy.writers.gguf.projector import add_projector
from qatkit.deploy.writers.gguf.tensors import Stored, stored_tensors
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.writer import WeightWriter
from qatkit.deploy.writers.written import StoredWeight, WrittenWeights
from qatkit.formats.types import FLOAT_TYPES, GGML_TYPES
from qatkit.models.pretrained import own_preprocessor, source_file
from qatkit.plan import Plan
from qatkit.run.engine import engine_of
from qatkit.support import files
from qatkit.support.errors import warn
from qatkit.support.folders import CARD_BYTES
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.generating import fitting_tokenizer, rows_of
from qatkit.targets.gguf import mix, pooling
from qatkit.targets.gguf.header import Header
from qatkit.targets.gguf.keys import context_length
from qatkit.targets.gguf.origins import Layout
from qatkit.targets.llama_cpp import LLAMA_CPP, layout_of
from qatkit.targets.matching import find_language_model

_TOKEN_BYTES, _TENSOR_BYTES, _KEY_BYTES, _TEMPLATE_BYTES = 80, 112, 2048, 16384  # Upper bounds.
_ROUNDED_RAMP = (
    "llama.cpp rounds the ends of YaRN's ramp, which this model does not (truncate=False). Some frequencies differ a "
    "little there, and verification compares the file with a model that has llama.cpp's"
)
_ONE_TOKEN_TYPE = (
    "llama.cpp gives all tokens the first token type, and this model expects the second on the second text of a pair. "
    "The file scores a pair as the model does without token_type_ids, which can rank far worse; vLLM and ONNX keep them"
)


class GgufWriter(WeightWriter):
    description = "a GGUF file"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        layout, plan = layout_of(model), layers.frozen.engine.plan
        tensors = stored_tensors(layers, model, layout, FLOAT_TYPES.get(plan.recipe_field("float_type")))
        keys: dict[str, str | int] = {
            "general.file_type": library().LlamaFileType[_file_type(layers.frozen.engine.root)],
            "general.quantization_version": library().GGML_QUANT_VERSION,
        }
        if model.template is None:
            _warn_of_limits(model, tokenizer)
            fields = _fields(model, layout, tokenizer, keys | metadata.card_keys(model))
            write_file(path, fields, [FileTensor(t.name, t.shape, t.type, t.data()) for t in tensors])
        else:
            header = model.template.header()
            fields = _fields(model, layout, tokenizer, keys | metadata.card_keys(model, header.fields))
            tensors = _in_types_of(header, tensors, plan)
            write_file(path, fields, _with_the_rest_of(header, tensors), header.alignment)
        written = _described(path, model, layout, tokenizer)
        written.stored = {t.name: StoredWeight(t.values, t.sites, len(t.shape) == 2) for t in tensors}
        if not pooling.is_classifier(model):  # Ollama runs none.
            written.notes = _for_ollama(path, model, tokenizer, written.longest_run)
        written.warnings += [_ROUNDED_RAMP] * model.has_exact_ramp
        add_projector(written, model, path)
        return written

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """The header is measured with the model's own tokenizer, or else bounded for any."""
        decoder = find_language_model(model, LLAMA_CPP)
        layout, weights = layout_of(decoder), {id(weight) for weight in quantized}
        paths = {origin.name: [decoder.tensor(part.path) for part in origin.parts] for origin in layout.origins}
        rest = (len(layout.names) + 2) * _TENSOR_BYTES + CARD_BYTES
        if decoder.template is not None:
            header = decoder.template.header()
            others = (e for e in header.entries.values() if not any(id(t) in weights for t in paths.get(e.name, ())))
            return rest + sum(map(len, header.fields.values())) + sum(e.size for e in others) + _KEY_BYTES
        ours = {id(tensor) for tensors in paths.values() for tensor in tensors}
        rest += sum(
            4 * tensor.numel() for tensor in floats if id(tensor) in ours or decoder.config is decoder.whole_config
        )
        if (tokenizer := own_preprocessor(decoder.module)) is None:
            return rest + rows_of(decoder.module) * _TOKEN_BYTES + _TEMPLATE_BYTES
        with self.without_weights(decoder, fitting_tokenizer(decoder.module, tokenizer, self.description)) as written:
            return rest + written.files[0].stat().st_size + _KEY_BYTES

    @contextlib.contextmanager
    def without_weights(self, model: LanguageModel, tokenizer: Any) -> Iterator[WrittenWeights]:
        with files.writing("a temporary file"), files.scratch() as folder:
            layout, path = layout_of(model), folder / "header.gguf"
            write_file(path, _fields(model, layout, tokenizer, {}), [])
            yield _described(path, model, layout, tokenizer)


def _fields(model: LanguageModel, layout: Layout, tokenizer: Any, keys: dict[str, str | int]) -> dict[str, bytes]:
    """Return the metadata of a model's row or of its template. ``keys`` are added, or get other values."""
    file, copied = library().GGUFWriter(None, model.architecture.name), {}
    if model.template is None:
        metadata.add_keys(file, layout.keys)
        if model.module.can_generate():
            metadata.add_sampling(file, model)
        vocabulary.add_tokenizer(file, model, tokenizer)
    else:  # If qatkit wrote the template, its own keys tell of that file, and are dropped.
        fields = model.template.header().fields
        copied = {key: field for key, field in fields.items() if not key.startswith(metadata.OWN_PREFIX)}
    for key, value in keys.items():
        (file.add_string if isinstance(value, str) else file.add_uint32)(key, value)
    return copied | fields_of(file)


def _with_the_rest_of(header: Header, tensors: list[Stored]) -> list[FileTensor]:
    """Return a template's tensors in its order. Those that the model does not give are copied byte for byte."""
    copied = {name: FileTensor(name, e.shape, e.type, map(header.data, [e])) for name, e in header.entries.items()}
    return list((copied | {t.name: FileTensor(t.name, t.shape, t.type, t.data()) for t in tensors}).values())


def _in_types_of(header: Header, tensors: list[Stored], plan: Plan) -> list[Stored]:
    """Give the tensors in float the types that they have in the template, unless the recipe names one for matrices."""
    keeps = (lambda tensor: tensor.type == "F32") if plan.recipe_field("float_type") else (lambda tensor: True)
    return [t._replace(type=header.entries[t.name].type) if not t.sites and keeps(t) else t for t in tensors]


def _described(path: Path, model: LanguageModel, layout: Layout, tokenizer: Any) -> WrittenWeights:
    pooled = pooling.pooling_of(model)
    return WrittenWeights(
        [path],
        {"input_ids": ("batch", "sequence")},
        outputs=("embedding",) if pooled not in (None, pooling.RANK) else None,
        runtime_options={"pooling": pooled} if pooled else {},
        types={"input_ids": "int32"},
        tokenizer=tokenizer,
        longest_run=layout.keys.get("context_length") or longest_text(model.config),
        prompt_prefix=" " * (model.template is None and vocabulary.needs_typed_space(tokenizer)),
        embedding_gain_type=torch.float32,
    )


def _warn_of_limits(model: LanguageModel, tokenizer: Any) -> None:
    """Say what the model does that no file can make llama.cpp do."""
    if (length := context_length(model)) < longest_text(model.config):
        warn(
            f"llama.cpp ignores this model's sliding window, so the file's context length is {length} tokens, up to "
            "which the two agree"
        )
    if (turn := model.longrope_switch) and turn < length:
        warn(
            f"llama.cpp picks LongRoPE's factors by its context size, and the model by the text's length; for texts of "
            f"up to {turn} tokens, run it with -c {turn}"
        )
    if vocabulary.needs_typed_space(tokenizer):
        warn(
            "llama.cpp puts SentencePiece's leading space after each special token too, or nowhere. The file has none, "
            "which gives a chat the right token ids; start a plain prompt with a space"
        )
    if pooling.is_classifier(model) and any(tokenizer("a", "b").get("token_type_ids", ())):
        warn(_ONE_TOKEN_TYPE)
    is_bare, name = model.module.base_model is model.module and not model.steps, model.config.name_or_path
    if is_bare and not Path(name).is_dir() and not source_file(model.module, "modules.json"):  # It may be offline.
        warn(f"{name} gave no modules.json that names a pooling, so the file has the mean of the tokens")
    if lost := vocabulary.ends_by_need(model, tokenizer)[1]:
        warn(f"a GGUF file has room for six end tokens, so llama.cpp will not stop at {', '.join(lost)}")


def _for_ollama(path: Path, model: LanguageModel, tokenizer: Any, length: int) -> list[Path]:
    if not path.name.isprintable():
        warn(f"a Modelfile can't name {path.name!r}, so there is none for Ollama; choose a name of printable letters")
        return []
    text, lacks_template = modelfile(path.name, model, tokenizer, length)
    (note := path.with_name(f"{path.name}.Modelfile")).write_bytes(files.sealed(text))
    if lacks_template:
        warn(f"the chat template could not be put into Ollama's language; for Ollama, add a TEMPLATE to {note.name}")
    return [note]


def _file_type(model: nn.Module) -> str:
    """Name the file after its recipe or, where rules have overridden that, after the mix that is nearest to it."""
    if (name := labels.recipe_of(engine_of(model).plan)) is None:
        blocks = [weight for weight in labels.matrices(model) if weight.is_in_block]
        name = labels.main_type(blocks).lower()
        name = mix.nearest_mix(name, labels.bits_per_weight(blocks)) if name in GGML_TYPES else name
    return {"f32": "ALL_F32", "float": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}.get(name, f"MOSTLY_{name.upper()}")


WRITER = GgufWriter()
