"""The bytes of a GGUF file: its keys, the list of its tensors, and their data.

The gguf package's writer only collects the keys. It takes neither a tensor in pieces nor a template's keys as they are.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.writer import naming_a_full_disk


class FileTensor(NamedTuple):
    """Its ``type`` is ggml's, in capitals. ``data`` yields its bytes in pieces, and is read only in its turn."""

    name: str
    shape: Sequence[int]
    type: str
    data: Iterable[Any]


def fields_of(file: Any) -> dict[str, bytes]:
    """Return, by key, the bytes of each item of metadata that a ``GGUFWriter`` has been given."""
    pack, items = file._pack_val, file.kv_data[0].items()  # noqa: SLF001
    return {key: _string(key) + pack(item.value, item.type, True, item.sub_type) for key, item in items}


def write_file(path: Path, fields: dict[str, bytes], tensors: Sequence[FileTensor], alignment: int = 32) -> None:
    gguf, offset = library(), 0
    with naming_a_full_disk(path.parent), path.open("wb") as file:
        file.write(struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(tensors), len(fields)))
        file.writelines(fields.values())
        for name, shape, type, _ in tensors:
            kind = gguf.GGMLQuantizationType[type]
            file.write(_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset))
            span, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            offset += gguf.GGUFWriter.ggml_pad(math.prod(shape) // span * block_bytes, alignment)
        for tensor in tensors:
            file.write(bytes(-file.tell() % alignment))
            file.writelines(tensor.data)
            file.write(bytes(-file.tell() % alignment))


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
