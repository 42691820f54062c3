"""Reading and writing a recipe's TOML file: its bytes, its syntax and its version."""

import os
import tomllib
from typing import Any

import tomli_w

from qatkit import files
from qatkit.errors import QuantizationError

VERSION = 1
_LARGEST = 1_000_000


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's table without its version. The caller adds the file's name to errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        raise QuantizationError(f"could not read it ({getattr(error, 'strerror', None) or error})") from error
    if len(data) > _LARGEST:
        raise QuantizationError("it is over 1 MB, which no recipe is; check the path")
    try:
        table = tomllib.loads(data.decode(files.encoding_of(data)))
    except UnicodeError as error:
        raise QuantizationError("it is not text in UTF-8 or UTF-16; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"it is not valid TOML ({error})") from error
    version = table.pop("version", None)
    if type(version) is not int or version < 1:
        raise QuantizationError(f"it needs the line version = {VERSION}, before any table")
    if version > VERSION:
        raise QuantizationError(f"its version is newer than {VERSION}, the last that this qatkit reads; upgrade qatkit")
    return table


def write(table: dict[str, Any], path: str | os.PathLike[str]) -> None:
    target = files.destination(path)
    try:
        data = tomli_w.dumps({"version": VERSION, **table}).encode()
    except UnicodeError as error:
        raise QuantizationError(f"could not write {target}: a pattern is not valid Unicode") from error
    files.write(target, data)
