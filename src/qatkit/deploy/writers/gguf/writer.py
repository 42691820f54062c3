"""The writer of GGUF files. llama.cpp builds the graph itself, so a file holds only weights, sizes and a tokenizer."""

import contextlib
import importlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify.predictions import naming_a_full_disk, warn, warn_of_rowless_tokens
from qatkit.deploy.writers.gguf import judging, metadata, vocabulary
from qatkit.deploy.writers.gguf.modelfile import modelfile
from qatkit.deploy.writers.gguf.tensors import Stored, stored_tensors
from qatkit.deploy.writers.writer import Writer, Written
from qatkit.models.pretrained import own_preprocessor
from qatkit.support import files
from qatkit.support.errors import explained
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.generating import fitting_tokenizer, rows_of
from qatkit.targets.ggml_models import language_model

_FILE_TYPES = {"q3_k": "Q3_K_M", "q4_k": "Q4_K_M", "q5_k": "Q5_K_M"}
_QUANTIZATION_VERSION = 2
_TOKEN_BYTES, _TENSOR_BYTES, _KEY_BYTES, _TEMPLATE_BYTES = 80, 112, 2048, 16384  # Upper bounds.


def library() -> Any:
    with explained("a GGUF file needs the gguf package; run pip install 'qatkit[gguf]'", (ImportError,)):
        return importlib.import_module("gguf")


@dataclass
class GgufFile(Written):
    tensors: list[Stored] = field(default_factory=list)
    tokenizer: Any = None


class GgufWriter(Writer):
    traces = False

    def require_runtime(self) -> None:
        library()

    def check(self, model: nn.Module, tokenizer: Any) -> None:
        decoder = language_model(model)
        tokenizer = fitting_tokenizer(decoder.module, tokenizer, "a GGUF file")
        with _header(decoder, tokenizer) as path:
            if llama_cpp.installed("tokenize") and (at := judging.token_fault(path, tokenizer)):
                raise VerificationError(f"llama.cpp gives other token ids than this tokenizer on plain text, at {at}")

    def write(self, frozen: FrozenModel, path: Path) -> GgufFile:
        gguf, model = library(), language_model(frozen.model)
        tokenizer = fitting_tokenizer(model.module, frozen.tokenizer, "a GGUF file")
        tensors, file = stored_tensors(frozen, model), _with_keys(path, model, tokenizer)
        _warn_of_limits(model, tokenizer)
        file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(frozen, tensors)}"])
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
        inputs: Any = {"input_ids": ("batch", "sequence")}
        notes = _for_ollama(path, model, tokenizer)
        return GgufFile([path], inputs, types={"input_ids": "int32"}, notes=notes, tensors=tensors, tokenizer=tokenizer)

    def judged(self, result: ExportResult, frozen: FrozenModel, written: GgufFile) -> ExportResult:
        model, path = language_model(frozen.model), written.files[0]
        with naming_a_full_disk(path.parent):
            return judging.judged(result, frozen, model, path, written.tensors, written.tokenizer)

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        return llama_cpp.tokens_per_second(path, count) if llama_cpp.installed("bench") else None


def _with_keys(path: Path, model: LanguageModel, tokenizer: Any) -> Any:
    file = library().GGUFWriter(path, model.architecture.name)
    metadata.add_sizes(file, model)
    metadata.add_sampling(file, model)
    vocabulary.add_tokenizer(file, model, tokenizer)
    return file


@contextlib.contextmanager
def _header(model: LanguageModel, tokenizer: Any) -> Iterator[Path]:
    """Yield a temporary file with the keys and no tensors."""
    with files.writing("a temporary file"), files.scratch() as folder:
        with contextlib.closing(_with_keys(path := folder / "header.gguf", model, tokenizer)) as file:
            file.write_header_to_file()
            file.write_kv_data_to_file()
        yield path


def _warn_of_limits(model: LanguageModel, tokenizer: Any) -> None:
    """Say what the model does that no file can make llama.cpp do."""
    warn_of_rowless_tokens(model.module, tokenizer)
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


def most_header_bytes(root: nn.Module) -> int:
    """Return a bound on the bytes that are not weights, with the model's own tokenizer or else with any."""
    model = language_model(root)
    rows, tensors = rows_of(model.module), 2 * len(list(model.tensors()))
    if (tokenizer := own_preprocessor(model.module)) is None:
        return rows * _TOKEN_BYTES + tensors * _TENSOR_BYTES + _TEMPLATE_BYTES
    with _header(model, fitting_tokenizer(model.module, tokenizer, "a GGUF file")) as path:
        return path.stat().st_size + tensors * _TENSOR_BYTES + _KEY_BYTES


def _file_type(frozen: FrozenModel, tensors: list[Stored]) -> str:
    """Name the file after its recipe or, where rules have overridden that, after its commonest type."""
    request = frozen.engine.plan.request
    content = request.get("recipe_content")
    base = (content.get("weight") or {}).get("type") if isinstance(content, dict) and not request["rules"] else None
    base = base or Counter(t.type.lower() for t in tensors if t.sites).most_common(1)[0][0]
    return _FILE_TYPES.get(base, base.upper())


WRITER = GgufWriter()
