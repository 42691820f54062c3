"""A row of chats or instructions as the text that a language model sees."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from qatkit.jobs.reading.columns import plain
from qatkit.jobs.reading.records import cell, parsed
from qatkit.support.errors import QuantizationError

# Column names in their plain spelling. All that ask are joined, in this order, and the first that answers is taken.
CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
ASKING = (
    "instruction", "context", "passage", "prompt", "question", "query", "problem", "user", "human", "input",
    "inputs", "inputtext", "text",
)  # fmt: skip
ANSWERING = (
    "chosen", "completion", "output", "outputs", "outputtext", "response", "assistant", "reply", "solution", "answer",
    "answers", "target", "targets", "targettext", "generation", "generatedtext", "chosenresponse", "gpt", "bot",
    "demonstration", "canonicalsolution",
)  # fmt: skip
_SYSTEM = ("system", "systemprompt", "systemmessage")
_REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "complexcot")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")  # What templates call it.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "functioncall", "toolcall"), "assistant"),
    **dict.fromkeys(("observation", "function", "functionresponse", "toolresponse"), "tool"),
}
_MARK = "QATKIT{}TURN"

Turn = dict[str, Any]


class Template(NamedTuple):
    """A model's chat template. ``render`` takes turns and tools, and returns None for a model that has none."""

    source: str = ""
    render: Callable[[list[Turn], Any], str | None] = lambda turns, tools: None

    def row(self, row: dict[str, Any]) -> str | None:
        """Return the text of a chat, or of a question with its answer. Return None for any other row."""
        values = {plain(name): value for name, value in row.items()}
        turns: list[Turn] | None = next(filter(None, (_turns(values.get(name)) for name in CHATS)), None)
        if not turns:
            turns = _exchange(_with_other_side(values))
        elif turns[-1]["role"] != "assistant":
            turns = _answered(turns, values)
        if turns is None:
            return None
        if (system := cell(_first(values, _SYSTEM))) and turns and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        return self._text(turns, _cleaned(_listed(_first(values, ("tools", "functions")))))

    def value(self, value: Any) -> str:
        """Return a list of turns in the template, and anything else as its words."""
        return self._text(turns, []) if (turns := _turns(value)) else cell(value)

    def _text(self, turns: list[Turn], tools: list[dict[str, Any]]) -> str:
        if not any(map(_spelt_out, turns)):
            return ""
        listed = [{"role": "system", "content": _as_json(tools)}] if tools else []
        takes_tools = tools and "tools" in self.source
        with contextlib.suppress(QuantizationError):  # Not every template has a system, or tools.
            if text := self._whole(*((turns, tools) if takes_tools else (_merged(listed + turns, "system"), None))):
                return text
        sides = [turn if turn["role"] == "assistant" else turn | {"role": "user"} for turn in listed + turns]
        text = self._whole(_merged(_merged(sides, "user"), "assistant"), None)
        return text or "\n".join(filter(None, map(_spelt_out, listed + turns)))

    def _whole(self, turns: list[Turn], tools: Any) -> str | None:
        """Put in what the template leaves out, such as reasoning. Return None if it leaves out a turn."""
        if (text := self.render(turns, tools)) is None:
            return None
        lost, marked = {}, list(turns)
        for index, turn in enumerate(turns):
            said = turn.get("reasoning_content", ""), *re.split("</?think>", turn["content"])
            calls = {"tool_calls": turn["tool_calls"]} if "tool_calls" in turn and "tool_calls" in self.source else {}
            if not all(_is_in(part.strip(), text) for part in said) or ("tool_calls" in turn and not calls):
                lost[mark := _MARK.format(index)] = _spelt_out(turn | dict.fromkeys(calls, ()))
                marked[index] = {key: turn[key] for key in turn.keys() - {*_THOUGHTS, "tool_calls"}} | calls
                marked[index]["content"] = mark
        text = (self.render(marked, tools) or "") if lost else text
        if not all(mark in text for mark in lost):
            return None
        # Some templates give a turn without reasoning an empty block of it.
        return re.sub(rf"(?:<think>\s*</think>\s*)?({'|'.join(lost)})", lambda m: lost[m[1]], text) if lost else text


def _is_in(part: str, text: str) -> bool:
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _spelt_out(turn: Turn) -> str:
    thought = f"<think>\n{turn['reasoning_content']}\n</think>\n" if "reasoning_content" in turn else ""
    calls = (_as_json(call["function"]) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, (thought, turn["content"], *calls)))


def _merged(turns: list[Turn], role: str) -> list[Turn]:
    """Join the turns of a role that follow each other."""
    merged: list[Turn] = []
    for speaker, run in itertools.groupby(turns, lambda turn: turn["role"]):
        some = list(run)
        is_joined = speaker == role and len(some) > 1
        merged += [{"role": role, "content": "\n\n".join(map(_spelt_out, some))}] if is_joined else some
    return merged


def _first(values: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((values[name] for name in names if values.get(name) not in (None, "", [])), None)


def _cleaned(value: Any) -> Any:
    """Leave out the nulls by which Parquet gives each object all keys, and make numbers that templates can write."""
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if item is not None}
    return [_cleaned(item) for item in value] if isinstance(value, list) else value


def _turns(value: Any) -> list[Turn]:
    """Return a list of messages as transformers has them, and nothing for any other value."""
    listed = parsed(value)
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        return []
    turns = [_turn({plain(str(key)): part for key, part in turn.items()}) for turn in _cleaned(listed)]
    return turns if all(turn["role"] for turn in turns) else []


def _turn(given: dict[str, Any]) -> Turn:
    role = cell(_first(given, ("role", "from"))).lower()
    content = _first(given, ("content", "text", "value", "message", "parts"))
    thoughts, calls = [_first(given, _REASONING)], _listed(_first(given, ("toolcalls", "functioncall")))
    if isinstance(content, list):
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        parts = list(zip(kinds, content, strict=True))
        thoughts += [_first(part, (*_REASONING, "text")) for kind, part in parts if kind in _REASONING]
        calls += [part for kind, part in parts if kind in ("tool_use", "tool_call")]
        content = [part for kind, part in parts if kind not in _REASONING]
    elif plain(role) in ("functioncall", "toolcall") and (called := _listed(content)):
        content, calls = "", called
    turn: Turn = {"role": _ROLES.get(plain(role), role), "content": _words(content)}
    turn |= {name: given[plain(name)] for name in ("name", "tool_call_id") if plain(name) in given}
    turn |= dict.fromkeys(_THOUGHTS, cell(thoughts)) if cell(thoughts) else {}
    return turn | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _words(value: Any) -> str:
    """An object without words of its own, such as a tool's result, is given as JSON."""
    return cell(value) or (_as_json(value) if value and isinstance(value, dict) else "")


def _listed(value: Any) -> list[dict[str, Any]]:
    whole = parsed(value)
    items = map(parsed, whole if isinstance(whole, list) else [whole])
    return [item for item in items if isinstance(item, dict)]


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are JSON in a string, and templates take an object."""
    inner = next(iter(_listed(call.get("function"))), call)
    arguments = parsed(_first(inner, ("arguments", "input", "parameters")) or {})
    function = {"name": inner.get("name", ""), "arguments": arguments}
    return ({"id": call["id"]} if "id" in call else {}) | {"type": "function", "function": function}


def _with_other_side(values: dict[str, Any]) -> dict[str, Any]:
    """Where only the question or only the answer has a usual name, take the prose in other columns for the other."""
    asks, answers = values.keys() & ASKING, values.keys() & ANSWERING
    known = {*asks, *answers, *_SYSTEM, *_REASONING, "history", "tools", "functions", "rejected"}
    others = "\n\n".join(value for name, value in values.items() if name not in known and _is_prose(value))
    if others and asks and "text" not in asks and not answers:
        return values | {"response": others}
    if others and not asks and _is_prose(_first(values, ANSWERING)):
        return values | {"prompt": others}
    return values


def _is_prose(value: Any) -> bool:
    """Names, dates and categories have fewer words, and scripts without spaces are not ASCII."""
    return isinstance(value, str) and (len(value.split()) > 2 or (not value.isascii() and len(value) > 5))


def _exchange(values: dict[str, Any]) -> list[Turn] | None:
    """Return the turns of a row that has a question and its answer in columns, each as a text or as messages."""
    asking, answer = [values[name] for name in ASKING if name in values], _first(values, ANSWERING)
    before, after = [turn for value in asking for turn in _turns(value)], _turns(answer)
    if not (before or after):
        if not (asking and values.keys() & ANSWERING):
            return [{"role": "user", "content": cell(asking)}] if "instruction" in values else None
        text, question = cell(values.get("text")), cell(asking[:-1] if "text" in values else None)
        if question and all(part in text for part in (question.partition("\n")[0], cell(answer))):
            return None  # The text has both, already formatted.
        if text and not question and not any(map(str.isalpha, cell(answer))):
            return None  # It has only a label.
    if not before and cell(asking) and not (after and after[0]["role"] in ("system", "user")):
        history = parsed(values.get("history"))
        pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
        sides = (side for pair in pairs for side in zip(("user", "assistant"), map(cell, pair), strict=False))
        question = "\n\n".join(dict.fromkeys(filter(None, map(cell, asking))))
        before = _turns(history) or [{"role": role, "content": words} for role, words in sides]
        before.append({"role": "user", "content": question})
    return _answered(before, values)


def _answered(before: list[Turn], values: dict[str, Any]) -> list[Turn]:
    """Add the answer that is in a column of its own, as a text, a message, or messages that may repeat ``before``."""
    answer = _first(values, ANSWERING)
    is_message = isinstance(answer, dict) and {"role", "content"} <= answer.keys()
    after = _turns([answer] if is_message else answer)
    if not after and _words(answer):
        after = [_turn({"role": "assistant", "content": answer, "reasoning": _first(values, _REASONING)})]
    return after if after[: len(before)] == before else before + after
