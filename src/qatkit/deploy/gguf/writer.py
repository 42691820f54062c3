"""The writer of GGUF files. llama.cpp builds the graph itself, so a file holds only weights, sizes and a tokenizer."""

import contextlib
import importlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from qatkit import files
from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.gguf import judging, metadata, programs
from qatkit.deploy.gguf.tensors import Stored, stored_tensors
from qatkit.deploy.result import ExportResult
from qatkit.deploy.writer import Writer, Written
from qatkit.errors import explained
from qatkit.pretrained import own_preprocessor, required_tokenizer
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

    def write(self, frozen: FrozenModel, path: Path) -> GgufFile:
        gguf, model = library(), language_model(frozen.model)
        tokenizer = required_tokenizer(model.module, frozen.tokenizer, "a GGUF file")
        tensors, file = stored_tensors(frozen, model), gguf.GGUFWriter(path, model.architecture.name)
        metadata.add_sizes(file, model)
        metadata.add_tokenizer(file, model, tokenizer)
        file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_file_type(frozen, tensors)}"])
        file.add_quantization_version(_QUANTIZATION_VERSION)
        for tensor in tensors:
            kind, size = gguf.GGMLQuantizationType[tensor.type], int(np.prod(tensor.byte_shape))
            file.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, kind)
        with contextlib.closing(file):
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_ti_data_to_file()
            for tensor in tensors:
                file.write_tensor_data(np.ascontiguousarray(tensor.data()))
        return GgufFile([path], {"input_ids": ("batch", "sequence")}, tensors=tensors, tokenizer=tokenizer)

    def judged(self, result: ExportResult, frozen: FrozenModel, written: GgufFile) -> ExportResult:
        model = language_model(frozen.model)
        return judging.judged(result, frozen, model, written.files[0], written.tensors, written.tokenizer)

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        return programs.tokens_per_second(path, count) if programs.installed("bench") else None


def most_header_bytes(root: nn.Module) -> int:
    """Return a bound on the bytes that are not weights, with the model's own tokenizer or else with any."""
    model = language_model(root)
    rows, tensors = model.module.get_input_embeddings().weight.shape[0], 2 * len(list(model.tensors()))
    if (tokenizer := own_preprocessor(model.module)) is None:
        return rows * _TOKEN_BYTES + tensors * _TENSOR_BYTES + _TEMPLATE_BYTES
    with files.scratch() as folder:
        file = library().GGUFWriter(path := Path(folder, "header"), model.architecture.name)
        metadata.add_tokenizer(file, model, tokenizer)
        with contextlib.closing(file):
            file.write_header_to_file()
            file.write_kv_data_to_file()
        return path.stat().st_size + tensors * _TENSOR_BYTES + _KEY_BYTES


def _file_type(frozen: FrozenModel, tensors: list[Stored]) -> str:
    """Name the file after its recipe or, where rules have overridden that, after its commonest type."""
    request = frozen.engine.plan.request
    content = request.get("recipe_content")
    base = (content.get("weight") or {}).get("type") if isinstance(content, dict) and not request["rules"] else None
    base = base or Counter(t.type.lower() for t in tensors if t.sites).most_common(1)[0][0]
    return _FILE_TYPES.get(base, base.upper())


WRITER = GgufWriter()
