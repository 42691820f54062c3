"""Writing a template again, with some of its tensors replaced. All else is copied byte for byte."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.gguf.tensors import Stored
from qatkit.targets.gguf.header import Header


def rewrite(header: Header, path: Path, tensors: list[Stored], numbers: dict[str, int]) -> None:
    """Write one tensor at a time. ``numbers`` are the keys that get other values."""
    gguf, ours = library(), {tensor.name: tensor for tensor in tensors}
    with path.open("wb") as file:
        _write_keys(file, header, numbers, len(header.entries))
        offset = 0
        for name, entry in header.entries.items():
            tensor: Any = ours.get(name, entry)
            layout = len(entry.shape), *reversed(entry.shape), gguf.GGMLQuantizationType[tensor.type], offset
            file.write(_string(name) + struct.pack(f"<I{len(entry.shape)}QIQ", *layout))
            offset += tensor.size + -tensor.size % header.alignment
        for name, entry in header.entries.items():
            file.write(bytes(-file.tell() % header.alignment))
            file.writelines(ours[name].data() if name in ours else [header.data(entry)])
        file.write(bytes(-file.tell() % header.alignment))


def write_without_tensors(header: Header, path: Path) -> None:
    with path.open("wb") as file:
        _write_keys(file, header, {}, 0)
        file.write(bytes(-file.tell() % header.alignment))


def _write_keys(file: BinaryIO, header: Header, numbers: dict[str, int], tensors: int) -> None:
    gguf = library()
    changed = {
        key: _string(key) + struct.pack("<II", gguf.GGUFValueType.UINT32, value) for key, value in numbers.items()
    }
    fields = header.fields | changed
    file.write(struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, tensors, len(fields)))
    file.writelines(fields.values())


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
