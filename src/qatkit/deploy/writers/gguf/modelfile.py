"""The Modelfile for Ollama, which runs no Jinja template, and without this file takes the nearest one of its own.

The Go template is worked out from what the model's template makes of sample chats: the text between two turns of each
pair of roles. It is then tried on longer chats.
"""

import itertools
import re
from typing import Any, NamedTuple

from qatkit.deploy.runtimes.llama_cpp import leading_token
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel

Chat = tuple[str, ...]
"""The roles of its turns."""

_START, _END = "start", "end"
_UP_TO: dict[str, Chat] = {
    _START: (),
    "system": ("system",),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "tool": ("user", "assistant", "tool"),
}
_SAMPLE_CHATS = [(*lead, *("user", "assistant") * turns, "user") for lead in ((), ("system",)) for turns in range(4)]
_THINK, _THOUGHT = "<think>", "</think>"
_SPACES = r'" " "\n" "\t" "\r"'
# Ollama has no function that trims a text.
_TRIM = [
    'define "trimmed"',
    f"if and . (eq (slice . 0 1) {_SPACES})",
    'template "trimmed" (slice . 1)',
    f"else if and . (eq (slice . (len (slice . 1))) {_SPACES})",
    'template "trimmed" (slice . 0 (len (slice . 1)))',
    *("else", ".", "end", "end"),
]


class ChatLayout(NamedTuple):
    """How a chat template lays out a prompt.

    Attributes:
        gaps: the text between two turns, by their roles. A turn that has none before it is left out.
        trimmed: the roles whose texts lose the spaces around them.
        moves_system: whether the system's text goes into the last turn, as in Mistral's.
    """

    gaps: dict[tuple[str, str], str]
    trimmed: list[str]
    moves_system: bool

    def prompt(self, chat: Chat) -> str:
        """Return what the Go template gives for one of the ``_SAMPLE_CHATS``."""
        turns = list(zip(chat, _texts(chat), strict=True))
        if self.moves_system and chat[0] == "system":
            turns = [*turns[1:-1], ("user", turns[0][1] + self.gaps["system", "user"] + turns[-1][1])]
        pairs = itertools.pairwise([(_START, ""), *turns, (_END, "")])
        return "".join(self.gaps.get((before, role), "") + text for (before, _), (role, text) in pairs)


def _texts(chat: Chat) -> list[str]:
    return [f"Qq{place}qQ" for place in range(len(chat))]


def _rendered(tokenizer: Any, chat: Chat, form: str = "{}", **options: Any) -> str:
    """Return the prompt without the first token that Ollama adds by itself, or "" if the template refuses the chat."""
    prompt = generating.rendered(tokenizer, zip(chat, map(form.format, _texts(chat)), strict=True), **options) or ""
    return prompt if (first := leading_token(tokenizer)) is None else prompt.removeprefix(tokenizer.decode([first]))


def _gaps(tokenizer: Any, chat: Chat, **options: Any) -> list[str]:
    """Return the texts around the turns, if all are there once and in their order."""
    parts = re.split(r"(Qq\dqQ)", _rendered(tokenizer, chat, **options))
    return parts[::2] if parts[1::2] == _texts(chat) else []


def _layout(tokenizer: Any) -> ChatLayout | None:
    gaps = {("assistant", _END): ""}  # In Ollama, the model goes on with a last turn of its own.
    for before, chat in _UP_TO.items():
        for role in [*_UP_TO][1:]:
            if found := _gaps(tokenizer, (*chat, role) if role == "user" else (*chat, role, "user")):
                gaps[before, role] = found[len(chat)]
        if chat and (found := _gaps(tokenizer, chat)):
            gaps.setdefault((before, _END), found[-1])
    if (_START, "user") not in gaps:
        return None
    # Where the template refuses a system's turn or drops it, that text opens the user's turn.
    gaps = {(_START, "system"): gaps[_START, "user"], ("system", "user"): "\n\n"} | gaps
    padded = {
        role: _rendered(tokenizer, (*chat, "user")[: len(chat) + (role != "user")], "\t{}\t")
        for role, chat in _UP_TO.items()
    }
    trimmed = [
        role for role, chat in _UP_TO.items() if chat and padded[role] and f"\t{_texts(chat)[-1]}\t" not in padded[role]
    ]
    prompts = {
        chat: prompt for chat in _SAMPLE_CHATS if (prompt := _rendered(tokenizer, chat)) and _texts(chat)[0] in prompt
    }
    layouts = (ChatLayout(gaps, trimmed, moves_system) for moves_system in (False, True))
    return next((layout for layout in layouts if all(layout.prompt(chat) == prompts[chat] for chat in prompts)), None)


def _quoted(text: str) -> str:
    """Return a string of Go with no quote or brace in it, so that none of it can pass for code."""

    def escaped(found: re.Match[str]) -> str:
        code = ord(found[0])
        return r"\n" if found[0] == "\n" else rf"\u{code:04x}" if code < 1 << 16 else rf"\U{code:08x}"

    return '"' + re.sub(r'[^ -~]|["\\{}]', escaped, text) + '"'


def _go_template(tokenizer: Any, layout: ChatLayout) -> str:
    def content(role: str, value: str) -> str:
        return f'template "trimmed" {value}' if role in layout.trimmed else value

    actions = [*_TRIM * bool(layout.trimmed), f'$before := "{_START}"', "range $index, $_ := .Messages", "if false"]
    for (before, role), gap in layout.gaps.items():
        if role != _END and not (layout.moves_system and "system" in (before, role)):
            actions += [f'else if and (eq $before "{before}") (eq .Role "{role}")', _quoted(gap)]
            if layout.moves_system and role == "user":
                actions += ["if and $.System (eq (len (slice $.Messages $index)) 1)", content("system", "$.System")]
                actions += [_quoted(layout.gaps["system", "user"]), "end"]
            actions += [content(role, ".Content"), "$before = .Role"]
    actions += ["end"]
    thinking = _rendered(tokenizer, _SAMPLE_CHATS[1], f"{_THINK}?{_THOUGHT}{{}}")
    if "Qq1qQ" in thinking and thinking.count("?" + _THOUGHT) < 3:
        # The template drops earlier thoughts. Ollama keeps them out of a turn's text if it finds their tags like this.
        actions += [f"if false }}}}{_THINK}{{{{ .Thinking }}}}{_THOUGHT}{{{{ end"]
    actions += ["end"]
    for (before, role), gap in layout.gaps.items():
        if role == _END and gap:
            unthinking = (_gaps(tokenizer, _UP_TO[before], enable_thinking=False) or [gap])[-1]
            choice = ["if and .IsThinkSet (not .Think)", _quoted(unthinking), "else", _quoted(gap), "end"]
            actions += [f'if eq $before "{before}"', *([_quoted(gap)] if unthinking == gap else choice), "end"]
    return "\n".join(f"{{{{- {action} -}}}}" for action in actions)


def modelfile(name: str, model: LanguageModel, tokenizer: Any, length: int) -> tuple[str, bool]:
    """Return the text for the GGUF file ``name``, and whether it lacks the chat template that the tokenizer has."""
    source = f'FROM "./{name}"'
    if not model.module.can_generate():
        return f"{source}\n", False
    settings, added = generating.sampling(model.module), tokenizer.added_tokens_decoder
    settings |= {"repeat_penalty": (penalty := settings.pop("repetition_penalty"))}
    settings |= {"repeat_last_n": length} if penalty != 1 else {}
    lines = [source, *(f"PARAMETER {key} {value}" for key, value in settings.items())]
    # An ordinary token's text would also stop it within other tokens. The GGUF file has the ids of all.
    stops = [added[end].content for end in generating.end_tokens(model.module, tokenizer) if end in added]
    strings = model.module.generation_config.stop_strings or []
    stops += [strings] if isinstance(strings, str) else strings
    # A Modelfile has no escapes.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.replace("\n", "").isprintable() and '"' not in stop]
    if layout := _layout(tokenizer):
        lines.append(f'TEMPLATE """{_go_template(tokenizer, layout)}"""')
    return "\n".join(lines) + "\n", bool(tokenizer.chat_template) and not layout
