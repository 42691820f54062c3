"""Writing a folder whole or not at all, and never over files that are not ours."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.support import files
from qatkit.support.errors import QuantizationError

LISTING = ".qatkit.json"
"""Names the files that were written, so that a later export can tell them from the user's."""

CARD = "README.md"
"""The model card, which is sealed, since users are likely to add to it."""

CARD_BYTES = 4096
"""The most that the card takes, in a folder or as a GGUF file's metadata, so that a size can allow for it."""


def _names(folder: Path) -> Iterator[str]:
    return (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def destination(path: Any) -> Path:
    """Return ``path`` if a folder may be written there: it is new, empty, or as qatkit wrote it."""
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"path must be a folder's name, not {type(path).__name__}")
    path = Path(path)
    real = path.resolve()
    if not real.parent.is_dir():
        raise QuantizationError(f"the folder {path.parent} does not exist; create it first")
    if not real.exists():
        return path
    if not real.is_dir():
        raise QuantizationError(f"{path} is a file, and this export is a folder; choose another name")
    if Path.cwd().resolve().is_relative_to(real) or os.path.ismount(real):
        raise QuantizationError(f"{path} is the current folder or a mount, which can't be replaced; name one inside it")
    try:
        ours = {LISTING, *json.loads((real / LISTING).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if other := next((name for name in _names(real) if name not in ours), None):
        raise QuantizationError(
            f"{path} holds files that qatkit did not write, such as {other}; choose a new or empty folder"
        )
    if (real / CARD).exists() and not files.is_sealed(real / CARD):
        raise QuantizationError(f"{path / CARD} has been edited, and would be lost; move it, or choose another folder")
    return path


def publish(written: Path, path: Path) -> None:
    """Put a finished folder in the place of ``path``, on the same file system."""
    with files.writing(path):
        (written / LISTING).write_text(json.dumps({"files": sorted({*_names(written)} - {LISTING})}), encoding="utf-8")
        for name in _names(written):
            files.sync(written / name)
        real = destination(path).resolve()
        old = Path(tempfile.mkdtemp(dir=written.parent), "replaced")  # It goes with the scratch folder.
        try:
            if real.exists():
                real.rename(old)
            written.rename(real)
        finally:
            if old.exists() and not real.exists():
                old.rename(real)
