"""A recipe's TOML file: its version, and frozen dataclasses as tables, by their fields and annotations.

TOML has no null, so None is a word: "float" in place of a ``Format``, and "none" elsewhere.
"""

import dataclasses
import difflib
import json
import os
import reprlib
import tomllib
import typing
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import tomli_w

from qatkit.formats.format import Format
from qatkit.support import files
from qatkit.support.errors import QuantizationError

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
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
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


_SCALARS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def _choices(hint: Any) -> tuple[Any, ...]:
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(choice for choice in choices if choice is not EllipsisType)


def _null(hint: Any) -> str:
    return "float" if Format in _choices(hint) else "none"


def encode(value: Any, hint: Any = None) -> Any:
    """Return ``value`` as TOML data. Fields at their defaults are left out, but for formats and their widths."""
    if dataclasses.is_dataclass(value):
        hints = typing.get_type_hints(type(value))
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: encode(given, hints[field.name])
            for field, given in fields
            if given != field.default or isinstance(given, Format) or field.name == "bits"
        }
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return _null(hint) if value is None else value


def decode(kind: Any, table: Mapping[str, Any], where: str = "", base: Any = None, also: Iterable[str] = ()) -> Any:
    """Return the dataclass ``kind`` that ``table`` describes.

    Args:
        where: the table's place in the file, for messages.
        base: gives the fields that the table leaves out. Its lists come before the table's.
        also: keys that the caller has taken out of the table, to suggest for a misspelt one.
    """
    fields, hints = {field.name: field for field in dataclasses.fields(kind)}, typing.get_type_hints(kind)
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in fields:
            closest = difflib.get_close_matches(key, [*fields, *also], n=1, cutoff=0)[0]
            raise QuantizationError(f"unknown key {reprlib.repr(prefix + key)}; the closest is {closest!r}")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise QuantizationError(f"{prefix}{name} is missing")
    values = {key: _value(hints[key], data, prefix + key, getattr(base, key, None)) for key, data in table.items()}
    try:
        return kind(**values) if base is None else dataclasses.replace(base, **values)
    except QuantizationError as error:
        raise QuantizationError(f"{where}: {error}" if where else str(error)) from error


def _value(hint: Any, data: Any, where: str, base: Any) -> Any:
    choices, wanted = _choices(hint), []
    if NoneType in choices and data == _null(hint) and not any(data in get_args(choice) for choice in choices):
        return None
    for choice in choices:
        origin = get_origin(choice)
        if choice is NoneType:
            wanted.append(f'"{_null(hint)}"')
        elif dataclasses.is_dataclass(choice):
            if isinstance(data, dict):
                return decode(choice, data, where, base)
            wanted.append("a table")
        elif origin in (Sequence, tuple):
            if isinstance(data, list):
                items = (_value(get_args(choice)[0], item, f"{where}[{i}]", None) for i, item in enumerate(data))
                return (*(base or ()), *items) if origin is Sequence else tuple(items)
            wanted.append("an array")
        else:
            # Which strings are allowed is for the dataclass to say.
            scalar = type(get_args(choice)[0]) if origin is Literal else choice
            if type(data) is scalar or (scalar is float and type(data) is int):
                return data
            wanted.append(_SCALARS[scalar])
    raise QuantizationError(f"{where} must be {' or '.join(wanted)}, not {reprlib.repr(data)}")
