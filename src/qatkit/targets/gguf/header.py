"""Reading a template: a GGUF file in float, as llama.cpp's converter writes it."""

import functools
import hashlib
import os
import struct
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.support.errors import QuantizationError, first_line, import_extra

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SIZES = {
    "block_count": "block_count",
    "context_length": "context_length",
    "expert_count": "expert_count",
    "head_count": "attention.head_count",
    "head_count_kv": "attention.head_count_kv",
}
_ARRAY = struct.Struct("=IQ")  # The type of its items, and their number.
_LONG_ARRAY = 512  # More items than a model has layers.
_SAMPLED_BYTES = 4096
_ADVICE = "make it with llama.cpp's convert_hf_to_gguf.py and --outtype bf16, f16 or f32"


class Entry(NamedTuple):
    """Where a tensor lies in the file. Its ``shape`` is in PyTorch's order of axes, and its ``type`` in capitals."""

    name: str
    shape: tuple[int, ...]
    type: str
    offset: int
    size: int


class Header(NamedTuple):
    """What a template holds.

    Attributes:
        fields: by key, the bytes of each item of metadata.
        keys: the few sizes that qatkit reads, named as in a ``Layout``.
        digest: of the metadata and the start of each tensor, to know the file by.
    """

    path: Path
    fields: dict[str, bytes]
    keys: dict[str, Any]
    entries: dict[str, Entry]
    alignment: int
    digest: str

    def data(self, entry: Entry) -> Any:
        """Return a tensor's bytes, which are read only as they are used."""
        return np.memmap(self.path, np.uint8, "c", entry.offset, entry.size)

    def values(self, entry: Entry) -> Tensor:
        return torch.from_numpy(self.data(entry)).view(FLOATS[entry.type]).view(entry.shape)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Return a template's header, or raise if the file can be no model's template."""
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"template must be the path of a GGUF file, not {type(path).__name__}")
    try:
        with (path := Path(path).expanduser().absolute()).open("rb") as file:
            start, status = file.read(4), os.fstat(file.fileno())
    except OSError as error:
        raise QuantizationError(f"could not read the template {path} ({error.strerror})") from error
    if start != b"GGUF":
        raise QuantizationError(f"the template {path} is no GGUF file; {_ADVICE}")
    return _parsed(path, status.st_size, status.st_mtime_ns)


def reader_of(gguf: Any, path: Path) -> Any:
    """Return the gguf package's reader, with each long array left as its bytes.

    By itself it makes several objects for each token of a vocabulary, which takes seconds and much memory.
    """

    def parts(reader: Any, start: int, kind: int) -> Any:
        kinds, data, end = gguf.GGUFValueType, memoryview(reader.data), start + _ARRAY.size
        is_array = kind == kinds.ARRAY and reader.byte_order == "I" and end <= len(data)
        item, count = _ARRAY.unpack_from(data, start) if is_array else (0, 0)
        if count < _LONG_ARRAY or item == kinds.ARRAY:
            return gguf.GGUFReader._get_field_parts(reader, start, kind)  # noqa: SLF001
        if item != kinds.STRING:
            end += count * np.dtype(reader.gguf_scalar_to_np[item]).itemsize
        for _ in range(count if item == kinds.STRING else 0):
            end += 8 + int.from_bytes(data[end : end + 8], sys.byteorder)
            if end > len(data):
                raise ValueError("a list of strings goes beyond the end of the file")
        return end - start, [reader.data[start:end]], [], [kinds.ARRAY]

    return type("Reader", (gguf.GGUFReader,), {"_get_field_parts": parts})(path)


@functools.lru_cache(1)
def _parsed(path: Path, size: int, modified: int) -> Header:
    gguf = import_extra("gguf", "gguf", "a template")
    try:
        reader = reader_of(gguf, path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise QuantizationError(
            f"the template {path} is truncated or damaged ({first_line(error)}); convert or copy it again"
        ) from error

    def value(key: str) -> Any:
        return reader.fields[key].contents() if key in reader.fields else None

    keys = {name: value(f"{value('general.architecture')}.{key}") for name, key in _SIZES.items()}
    if (value("split.count") or 1) > 1:
        raise QuantizationError(
            f"the template {path} is one part of a split file; join them with llama-gguf-split --merge"
        )
    if keys["block_count"] is None or value("general.type") in ("mmproj", "adapter") or reader.byte_order != "I":
        raise QuantizationError(f"the template {path} holds no language model for this kind of machine; {_ADVICE}")
    entries, digest = {}, hashlib.sha256(reader.data[: reader.data_offset])
    for tensor in reader.tensors:
        if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
            raise QuantizationError(
                f"the template {path} is quantized already ({tensor.name} is {tensor.tensor_type.name}); {_ADVICE}"
            )
        shape, offset = tuple(reversed(tensor.shape.tolist())), tensor.data_offset
        entries[tensor.name] = Entry(tensor.name, shape, tensor.tensor_type.name, offset, tensor.n_bytes)
        digest.update(reader.data[offset : offset + min(tensor.n_bytes, _SAMPLED_BYTES)])
    fields = {
        key: bytes(reader.data[field.offset : field.offset + sum(part.nbytes for part in field.parts)])
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    keys = {name: size for name, size in keys.items() if size is not None}
    return Header(path, fields, keys, entries, int(reader.alignment), digest.hexdigest()[:16])
