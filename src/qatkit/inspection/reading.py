"""Telling what kind of file a path names, and reading it."""

import re
from pathlib import Path

from qatkit.inspection.findings import Findings
from qatkit.inspection.gguf_file import GgufFindings
from qatkit.inspection.onnx.findings import OnnxFindings
from qatkit.inspection.phones.findings import PhoneFindings
from qatkit.support.errors import QuantizationError

# How each format starts. ONNX has no mark, but its first field is nearly always its version.
_STARTS = {"gguf": rb"GGUF", "tflite": rb"....TFL3", "pte": rb"....ET\d\d", "ptd": rb"....FT\d\d", "onnx": rb"\x08"}


def read(path: Path) -> Findings | GgufFindings:
    """The content decides. A file that starts like no format goes by its name, so that the error names its format."""
    if path.is_dir():
        raise QuantizationError(f"{path} is a folder; name the model's file in it")
    if not path.is_file():
        raise QuantizationError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise QuantizationError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    marked = next((format for format, mark in _STARTS.items() if re.match(mark, start, re.DOTALL)), None)
    if marked == "ptd":
        raise QuantizationError(f"{path} holds only the weights of an ExecuTorch program; name its .pte file")
    format = marked or path.suffix.lower().removeprefix(".")
    if format not in ("tflite", "pte"):
        return GgufFindings(path) if format == "gguf" else OnnxFindings(path)
    if not marked:
        raise QuantizationError(f"{path} is not a .{format} file, or is cut short; export or download it again")
    return PhoneFindings(path, format)
