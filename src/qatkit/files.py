"""Writing files so that a failure leaves the old ones as they were, and telling how a text file is encoded."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.errors import QuantizationError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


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


def encoding_of(data: bytes, otherwise: str = "utf-8") -> str:
    """Return the form of Unicode that ``data`` is in, or ``otherwise``.

    There are no further candidates, since in a short text one code page passes for another.
    """
    import chardet  # It takes a tenth of a second, and most programs read no text.

    data = data * 5 if len(data) < 10 else data  # It looks for UTF-16 in no fewer than ten bytes.
    found = chardet.detect(
        data, include_encodings=(*_UNICODE, otherwise), no_match_encoding=otherwise, compat_names=False
    )
    return found["encoding"] or otherwise
