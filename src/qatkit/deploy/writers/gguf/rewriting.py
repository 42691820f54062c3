"""Writing a template again, with some of its tensors replaced. All else is copied byte for byte."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.gguf.metadata import OWN_PREFIX
from qatkit.deploy.writers.gguf.tensors import Stored
from qatkit.targets.gguf.header import Header


def rewrite(header: Header, path: Path, tensors: list[Stored], keys: dict[str, str | int]) -> None:
    """Write one tensor at a time. ``keys`` are added, or get other values."""
    gguf, ours = library(), {tensor.name: tensor for tensor in tensors}
    with path.open("wb") as file:
        _write_keys(file, header, keys, len(header.entries))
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


def _write_keys(file: BinaryIO, header: Header, keys: dict[str, str | int], tensors: int) -> None:
    """If qatkit wrote the template, its own keys tell of that file, and are dropped."""
    gguf = library()
    fields = {key: field for key, field in header.fields.items() if not key.startswith(OWN_PREFIX)}
    for key, value in keys.items():
        kind = gguf.GGUFValueType.STRING if isinstance(value, str) else gguf.GGUFValueType.UINT32
        data = _string(value) if isinstance(value, str) else struct.pack("<I", value)
        fields[key] = _string(key) + struct.pack("<I", kind) + data
    file.write(struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, tensors, len(fields)))
    file.writelines(fields.values())


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
