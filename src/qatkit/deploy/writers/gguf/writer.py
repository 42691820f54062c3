"""The writer of GGUF files. llama.cpp builds the graph itself, so a file holds only weights, sizes and a tokenizer."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.gguf import metadata, vocabulary
from qatkit.deploy.writers.gguf.modelfile import modelfile
from qatkit.deploy.writers.gguf.tensors import Stored, stored_tensors
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.writer import WeightWriter, naming_a_full_disk
from qatkit.deploy.writers.written import StoredWeight, WrittenWeights
from qatkit.formats.types import recipe_name
from qatkit.models.pretrained import own_preprocessor
from qatkit.support import files
from qatkit.support.errors import warn
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.generating import fitting_tokenizer, rows_of
from qatkit.targets.llama_cpp import LLAMA_CPP
from qatkit.targets.matching import find_language_model

_QUANTIZATION_VERSION = 2
_TOKEN_BYTES, _TENSOR_BYTES, _KEY_BYTES, _TEMPLATE_BYTES = 80, 112, 2048, 16384  # Upper bounds.


class GgufWriter(WeightWriter):
    description = "a GGUF file"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        gguf, tensors, file = library(), stored_tensors(layers, model), _with_keys(path, model, tokenizer)
        _warn_of_limits(model, tokenizer)
        file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(layers.frozen, tensors)}"])
        file.add_quantization_version(_QUANTIZATION_VERSION)
        for tensor in tensors:
            kind, size = gguf.GGMLQuantizationType[tensor.type], int(np.prod(tensor.byte_shape))
            file.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, kind)
        with naming_a_full_disk(path.parent), contextlib.closing(file):
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_ti_data_to_file()
            for tensor in tensors:
                file.write_tensor_data(np.ascontiguousarray(tensor.data()))
        written = _described(path, model, tokenizer)
        written.stored = {tensor.name: StoredWeight(tensor.values, tensor.sites) for tensor in tensors}
        written.notes = _for_ollama(path, model, tokenizer)
        return written

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """The header is measured with the model's own tokenizer, or else bounded for any."""
        decoder = find_language_model(model, LLAMA_CPP)
        rest = 2 * len(list(decoder.tensors())) * _TENSOR_BYTES + sum(4 * tensor.numel() for tensor in floats)
        if (tokenizer := own_preprocessor(decoder.module)) is None:
            return rest + rows_of(decoder.module) * _TOKEN_BYTES + _TEMPLATE_BYTES
        with self.without_weights(decoder, fitting_tokenizer(decoder.module, tokenizer, self.description)) as header:
            return rest + header.files[0].stat().st_size + _KEY_BYTES

    @contextlib.contextmanager
    def without_weights(self, model: LanguageModel, tokenizer: Any) -> Iterator[WrittenWeights]:
        with files.writing("a temporary file"), files.scratch() as folder:
            with contextlib.closing(_with_keys(path := folder / "header.gguf", model, tokenizer)) as file:
                file.write_header_to_file()
                file.write_kv_data_to_file()
            yield _described(path, model, tokenizer)


def _described(path: Path, model: LanguageModel, tokenizer: Any) -> WrittenWeights:
    return WrittenWeights(
        [path],
        {"input_ids": ("batch", "sequence")},
        types={"input_ids": "int32"},
        tokenizer=tokenizer,
        longest_run=metadata.context_length(model),
        prompt_prefix=" " * vocabulary.needs_typed_space(tokenizer),
    )


def _with_keys(path: Path, model: LanguageModel, tokenizer: Any) -> Any:
    file = library().GGUFWriter(path, model.architecture.name)
    metadata.add_sizes(file, model)
    metadata.add_sampling(file, model)
    vocabulary.add_tokenizer(file, model, tokenizer)
    return file


def _warn_of_limits(model: LanguageModel, tokenizer: Any) -> None:
    """Say what the model does that no file can make llama.cpp do."""
    if (length := metadata.context_length(model)) < longest_text(model.config):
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
    if lost := vocabulary.ends_by_need(model, tokenizer)[1]:
        warn(f"a GGUF file has room for six end tokens, so llama.cpp will not stop at {', '.join(lost)}")


def _for_ollama(path: Path, model: LanguageModel, tokenizer: Any) -> list[Path]:
    if not path.name.isprintable():
        warn(f"a Modelfile can't name {path.name!r}, so there is none for Ollama; choose a name of printable letters")
        return []
    text, lacks_template = modelfile(path.name, model, tokenizer, metadata.context_length(model))
    (note := path.with_name(f"{path.name}.Modelfile")).write_bytes(files.sealed(text))
    if lacks_template:
        warn(f"the chat template could not be put into Ollama's language; for Ollama, add a TEMPLATE to {note.name}")
    return [note]


def _file_type(frozen: FrozenModel, tensors: list[Stored]) -> str:
    """Name the file after its recipe or, where rules have overridden that, after its commonest type."""
    request = frozen.engine.plan.request
    content = request.get("recipe_content")
    base = (content.get("weight") or {}).get("type") if isinstance(content, dict) and not request["rules"] else None
    base = base or Counter(t.type.lower() for t in tensors if t.sites).most_common(1)[0][0]
    return recipe_name(base).upper()


WRITER = GgufWriter()
