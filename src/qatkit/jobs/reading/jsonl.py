"""JSON Lines, in which any line may bring a key that no earlier one had."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from qatkit.errors import QuantizationError
from qatkit.jobs.reading import columns
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Record, warn

_MOST_KEYS = 200  # Of those with no usual name. A file may have a new one on every line.
_CHAT_KEYS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}

Chat = Callable[[list[dict[str, Any]]], str | None]
"""Returns the text of a conversation, or None for a model with no template."""


def read(file: TextFile, wanted: columns.ColumnNames, chat: Chat) -> Iterator[Record]:
    """Go through the file twice: to choose among all of its keys, and then for their values."""
    keys, found = _survey(file, wanted)
    if not keys:
        return
    chats = [found[keys.index(key)].name for key in _CHAT_KEYS if key in keys]
    has_template = bool(chats) and not wanted.texts and chat([{"role": "user", "content": "a"}]) is not None
    texts, label = columns.choose(found, wanted._replace(texts=chats[:1]) if has_template else wanted)
    first, lacking = 0, 0
    for number, record in _objects(file):
        values = {columns.plain(key): value for key, value in record.items()}
        if any(parts := [_as_chat(values.get(keys[index]), chat, number) for index in texts]):
            yield parts, None if label is None else _cell(values.get(keys[label]))
        elif not any(keys[index] in values for index in texts):
            first, lacking = first or number, lacking + 1
    if lacking:
        warn(
            f"{file.path}: skipping the lines that have no key {found[texts[0]].name[:40]!r}: {lacking:,}, from line "
            f"{first} on; give the text one key throughout, or choose another with --text-column"
        )


def _survey(file: TextFile, wanted: columns.ColumnNames) -> tuple[list[str], list[columns.Column]]:
    """Return the keys, in their plain spelling and as columns."""
    found: dict[str, columns.Column] = {}
    counts, known = Counter[str](), columns.all_names(wanted)
    for _, record in _objects(file):
        for name, value in record.items():
            if (key := columns.plain(name)) not in found:
                if len(found) >= _MOST_KEYS and key not in known:
                    continue
                found[key] = columns.Column(name, [])
            counts[key] += value not in (None, "")
            if len(found[key].values) < columns.HEAD_ROWS and (cell := _cell(value)):
                found[key].values.append(cell[: columns.HEAD_CHARACTERS])
    return list(found), [columns.Column(c.name, c.values, counts[k] / (len(c.values) or 1)) for k, c in found.items()]


def _objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((number, _object(number, line)) for number, line in enumerate(file, 1) if line.strip())


def _object(number: int, line: str) -> dict[str, Any]:
    hint = "JSON Lines has one object on each line, with no brackets around them all"
    try:
        value = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"line {number}: it is not JSON ({getattr(error, 'msg', error)}); {hint}") from error
    if not isinstance(value, dict | str):
        raise QuantizationError(f"line {number}: it is no object; {hint}")
    return value if isinstance(value, dict) else {"text": value}


def _as_chat(value: Any, chat: Chat, number: int) -> str:
    """Return a list of turns in the model's template, and anything else as its words."""
    if not (_cell(value) and isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return _cell(value)
    turns = [{columns.plain(key): part for key, part in turn.items()} for turn in value]
    roles = [_cell(turn.get("role", turn.get("from"))).lower() for turn in turns]
    if not all(roles):
        return _cell(value)
    try:
        text = chat([{"role": _ROLES.get(r, r), "content": _cell(turn)} for r, turn in zip(roles, turns, strict=True)])
    except QuantizationError as error:
        raise QuantizationError(f"line {number}: {error}") from error
    return _cell(value) if text is None else text


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):  # Such as the turns of a chat, of which only the words count.
        parts = value if isinstance(value, list) else [value.get(key) for key in ("content", "text", "value")]
        return "\n".join(filter(None, map(_cell, parts)))
    text = str(value).encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")).strip()
