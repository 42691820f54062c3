"""The passages of each row: how each begins, what follows its end, and how they are packed."""

import collections
import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qatkit.support.errors import QuantizationError, explained
from qatkit.targets.generating import as_parts, end_tokens, needs_parts, rows_of
from qatkit.tuning.generation.prompts import CODE, LANGUAGES, MATHEMATICS, PROSE, QUESTIONS

_CHAT_EVERY = 4  # Rows of one length.
_DOCUMENTS = (PROSE, CODE, PROSE, LANGUAGES, PROSE, PROSE, CODE, PROSE, LANGUAGES, PROSE, MATHEMATICS, PROSE, PROSE)
_OPENING_SHARE = 8  # A document's opening is cut off at about one in so many tokens of a passage.
_MARK = "QATKITMESSAGE"


class Passage(NamedTuple):
    """What the model writes in one context.

    Attributes:
        tokens: the opening, to which the rest is appended.
        skipped: how many of the first tokens only start the context, and stay out of the row.
    """

    tokens: list[int]
    is_chat: bool
    skipped: int


class Openings:
    """Deals out openings as tokens, each so that it reads on from the passage before it.

    Attributes:
        start: the token that the tokenizer puts before every text, if any.
        ends: the tokens that end a document or a reply.
    """

    def __init__(self, model: Any, tokenizer: Any, passage: int, seed: int) -> None:
        """``passage`` is the number of tokens in each."""
        self._tokenizer, self._passage, self._known = tokenizer, passage, rows_of(model)
        self._random = random.Random(seed)
        special = {index for index in tokenizer.all_special_ids if index < self._known}
        self.start = [index for index in tokenizer("a").input_ids[:1] if index in special]
        ends = []
        with contextlib.suppress(QuantizationError):  # Without any, the model writes on.
            ends = end_tokens(model, tokenizer)
        # Where tuning for chats has changed the end token, this one still divided the documents in pretraining.
        pretrained = [index for name, index in tokenizer.get_added_vocab().items() if name == "<|endoftext|>"]
        self._separator = [index for index in (*self.start, *pretrained, *ends) if index < self._known][:1]
        self.ends = {*ends, *self._separator}
        self._frame = _chat_frame(tokenizer)
        self._decks: dict[Any, Any] = {texts: self._deck(texts) for texts in (*_DOCUMENTS, QUESTIONS)}
        self._documents = itertools.cycle(_DOCUMENTS)

    def for_rows(self, lengths: Sequence[int]) -> list[list[Passage]]:
        """Return the passages that fill rows of these lengths."""
        counts, rows = collections.Counter[int](), []
        for length in lengths:
            is_chat = bool(self._frame) and counts[length] % _CHAT_EVERY == 1
            counts[length] += 1
            rows.append([self._begin(is_chat, is_first=not place) for place in range(0, length, self._passage)])
        return rows

    def draw(self, is_chat: bool, *, is_first: bool = False) -> list[int]:
        """Return a user's message and the start of the reply, or the start of a document."""
        if not is_chat:
            tokens = self._encode(next(self._decks[next(self._documents)]))[: 1 + self._passage // _OPENING_SHARE]
            return (self.start if is_first else self._separator) + tokens
        head, middle, between = self._frame
        # A long system prompt would leave no room for the reply.
        before = head if is_first and 2 * len(self._encode(head)) <= self._passage else between
        return self._encode(before + next(self._decks[QUESTIONS]) + middle.rstrip(" "))

    def _begin(self, is_chat: bool, *, is_first: bool) -> Passage:
        tokens = self.draw(is_chat, is_first=is_first)[: self._passage * 3 // 4] or [0]
        context = [] if tokens[:1] == self.start else self.start
        return Passage(context + tokens, is_chat, len(context))

    def _deck(self, texts: Sequence[str]) -> Iterator[str]:
        """Yield the texts in a random order without end. Those that the tokenizer can't spell are a last resort."""
        spelled = [text for text in texts if self._tokenizer.unk_token_id not in self._encode(text)] or texts
        while True:
            yield from self._random.sample(spelled, len(spelled))

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return [index for index in ids if index < self._known]


def packed(row: Sequence[Passage], size: int) -> list[int]:
    """Join ``size`` tokens of each passage."""
    return [token for passage in row for token in passage.tokens[passage.skipped :][:size]]


def _chat_frame(tokenizer: Any) -> list[str]:
    """Return what the chat template puts before the first message, before a reply and after a reply, or nothing."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    content = as_parts(_MARK) if needs_parts(tokenizer) else _MARK
    messages = [{"role": role, "content": content} for role in ("user", "assistant", "user")]
    with explained("the tokenizer's chat template failed on a chat of three messages"):
        parts = tokenizer.apply_chat_template(messages, tokenize=False).split(_MARK)
    return parts[:-1] if len(parts) == len(messages) + 1 else []
