"""Anybody's GGUF file of a language model, in one part or several. Nothing here writes to it or beside it."""

import re
import shutil
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.support import files
from qatkit.support.errors import QuantizationError, explained, import_extra
from qatkit.targets.gguf.header import reader_of

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_TOKENS = "tokenizer.ggml.tokens"
_STRING, _ARRAY = 8, 9  # Types of metadata.


def library() -> Any:
    return import_extra("gguf", "gguf", "a GGUF file")


def parts_of(path: Path) -> list[Path]:
    """Return all parts of a split file, given any of them. llama.cpp also finds them by their names."""
    if not (found := _PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{found[1]}-{part + 1:05}-of-{found[3]}.gguf") for part in range(max(int(found[3]), 1))]


def numbered_text(ids: list[int]) -> str:
    """Return the text that gives these ids in a ``numbered_copy``."""
    return "".join(f"{index}," for index in ids)


class GgufFile:
    """Reads the headers, and raises if a part is missing or cut short."""

    def __init__(self, path: Path) -> None:
        self.parts, self._readers = parts_of(path), []
        for part in self.parts:
            if not part.is_file():
                raise QuantizationError(f"its part {part.name} is missing")
            advice = "download it again, or upgrade the gguf package if its types are new"
            with explained(f"{part.name} is no GGUF file, or is cut short", advice=advice):
                self._readers.append(reader_of(library(), part))
        self._first = self._readers[0]
        if (count := self.value("split.count") or 1) != len(self.parts):
            raise QuantizationError(f"it has {count} parts, and its name must end as in -00001-of-{count:05}.gguf")
        is_decoder = self.setting("attention.causal") is not False
        if _TOKENS not in self._first.fields or not is_decoder or self._first.byte_order != "I":
            raise QuantizationError("it holds no language model for this kind of machine")

    def value(self, key: str) -> Any:
        return self._first.fields[key].contents() if key in self._first.fields else None

    def setting(self, key: str) -> Any:
        """Return one of the values that are named after the architecture."""
        return self.value(f"{self.value('general.architecture')}.{key}")

    def tokens(self) -> list[str]:
        data, found = self._bytes(self._first.fields[_TOKENS]), []
        end = len(_string(_TOKENS)) + struct.calcsize("=IIQ")
        while end < len(data):
            start, end = end + 8, end + 8 + struct.unpack_from("=Q", data, end)[0]
            found.append(data[start:end].decode(errors="replace"))
        return found

    def embeddings(self, ids: list[int]) -> Tensor | None:
        """Return those of some tokens, or None if the gguf package can't decode them."""
        table = next((t for reader in self._readers for t in reader.tensors if t.name == "token_embd.weight"), None)
        try:
            return table and torch.tensor(library().quants.dequantize(table.data[ids], table.tensor_type), device="cpu")
        except NotImplementedError:
            return None

    def numbered_copy(self, folder: Path) -> Path:
        """Write a copy with the same tensors and settings, in which each token's text is its id.

        llama-perplexity takes only text, and reads a chat's special tokens in it as plain words. This copy can be given
        any ids. RWKV's kind of tokenizer has no rule but to take the longest token that fits.
        """
        reader, path, count = self._first, folder / self.parts[0].name, len(self.tokens())
        texts = b"".join(_string(numbered_text([index])) for index in range(count))
        dropped = ("GGUF.", "tokenizer.", "general.name")  # By some names, llama.cpp looks for certain tokens.
        fields = [self._bytes(field) for key, field in reader.fields.items() if not key.startswith(dropped)]
        fields.append(_string("tokenizer.ggml.model") + struct.pack("=I", _STRING) + _string("rwkv"))
        fields.append(_string(_TOKENS) + struct.pack("=IIQ", _ARRAY, _STRING, count) + texts)
        start = bytes(reader.data[:16]) + struct.pack("=Q", len(fields))
        header = b"".join([start, *fields, *(self._bytes(tensor.field) for tensor in reader.tensors)])
        with files.writing(f"{path}, in the folder that TMPDIR sets"):
            with self.parts[0].open("rb") as source, path.open("wb") as copy:
                copy.write(header + bytes(-len(header) % int(reader.alignment)))
                source.seek(int(reader.data_offset))
                shutil.copyfileobj(source, copy, 1 << 24)
            for part in self.parts[1:]:
                try:
                    (folder / part.name).symlink_to(part.absolute())
                except OSError:  # On Windows, a link takes a privilege.
                    shutil.copyfile(part, folder / part.name)
        return path

    def _bytes(self, field: Any) -> bytes:
        return bytes(self._first.data[field.offset : field.offset + sum(part.nbytes for part in field.parts)])


def _string(text: str) -> bytes:
    return struct.pack("=Q", len(text.encode())) + text.encode()
