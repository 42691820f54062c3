"""Writing files so that a failure leaves the old ones as they were, and telling how a text file is encoded."""

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.errors import QuantizationError


def destination(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"path must be a file name, not {type(path).__name__}")
    path = Path(path)
    if path.is_dir():
        raise QuantizationError(f"{path} is a folder; give the name of a file")
    if not path.parent.is_dir():
        raise QuantizationError(f"the folder {path.parent} does not exist; create it first")
    return path


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary folder on the file system of ``path``, from which a rename is atomic."""
    try:
        with tempfile.TemporaryDirectory(prefix=".qatkit-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise QuantizationError(f"could not write {path}: {error.strerror or error}") from error


def publish(written: Path, path: Path) -> None:
    with written.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(written, path)


def write(path: Path, data: bytes) -> None:
    with scratch_beside(path) as scratch:
        (scratch / path.name).write_bytes(data)
        publish(scratch / path.name, path)


def unicode_encoding(start: bytes) -> str:
    """Return the Unicode encoding of a file that starts with these bytes."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # A zero byte beside a first character in ASCII means UTF-16 without a mark.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start[:2].find(0), "utf-8-sig")
