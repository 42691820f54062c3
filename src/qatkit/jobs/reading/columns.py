"""Which columns of a table, or keys of a JSON object, hold the text and the label."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from qatkit.support.errors import QuantizationError, warn

HEAD_ROWS, HEAD_CHARACTERS = 100, 1000  # How much of a column is looked at.
_TEXTS = (
    "text", "sentence", "review", "reviewtext", "content", "body", "message", "comment", "commenttext", "tweet",
    "phrase", "utterance", "document", "input", "prompt", "question", "query", "description", "headline", "title",
)  # fmt: skip
_PAIRS = (
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"),
    ("texta", "textb"), ("text", "textpair"), ("question", "sentence"), ("query", "passage"),
)  # fmt: skip
_LABELS = ("label", "goldlabel", "class", "target", "category", "sentiment", "polarity", "intent", "y", "labeltext")


class ColumnNames(NamedTuple):
    """The columns that the user has named.

    Attributes:
        usual: the names that the texts have for this kind of model, which come before those of any other.
        usual_labels: likewise. A label that is a text is never guessed.
    """

    texts: Sequence[str] = ()
    label: str | None = None
    usual: Sequence[Sequence[str]] = ()
    usual_labels: Sequence[str] = ()

    def text_names(self) -> list[Sequence[str]]:
        """Return what the text, or a pair of texts, may be called: in plain spelling, and with the likeliest first."""
        return [[*map(plain, self.texts)]] if self.texts else [*self.usual, *_PAIRS, *zip(_TEXTS)]

    def label_names(self) -> list[str]:
        return [plain(self.label)] if self.label else [*self.usual_labels, *_LABELS]


class Column(NamedTuple):
    """A name, and the first values under it. Each of those stands for ``weight`` in the file."""

    name: str
    values: list[str]
    weight: float = 1


@lru_cache(256)
def plain(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def first_of(names: Collection[str], known: Sequence[str]) -> str | None:
    """Return the name that is the first of the ``known`` ones, in any spelling and also in the plural."""
    spelt = {plain(name[:100]): name for name in reversed([*names])}
    return next((spelt[form] for name in known for form in (name, f"{name}s") if form in spelt), None)


def find(names: Collection[str], name: str) -> str | None:
    """Return the one that is ``name``, in any spelling."""
    return name if name in names else first_of(names, [plain(name)])


def _named(names: Sequence[str], name: str, option: str) -> str:
    if (found := find(names, name)) is None:
        raise QuantizationError(f"{option}: there is no column {name!r}, only {quoted(names, 12)}")
    return found


def quoted(names: Sequence[str], most: int = 4) -> str:
    """List the first few names for a message."""
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", …" if len(names) > most else "")


def choose(columns: Sequence[Column], wanted: ColumnNames, *, labelled: bool) -> tuple[list[str], str | None]:
    """Find the texts and the label by the user's names, then the usual ones, then what the columns hold."""
    names = [column.name for column in columns]
    label = _named(names, wanted.label, "--label-column") if wanted.label else first_of(names, wanted.label_names())
    texts = [_named(names, name, "--text-column") for name in wanted.texts] or usual_texts(names, wanted)
    letters = {name: weight * sum(map(str.isalpha, "".join(values))) for name, values, weight in columns}
    best = sorted((name for name in names if name != label and letters[name]), key=lambda name: -letters[name])
    if texts and not wanted.texts and not wanted.usual and best and letters[best[0]] > max(letters[t] for t in texts):
        warn(
            f"taking the column {texts[0][:40]!r} as the text, though {best[0][:40]!r} holds more; pass --text-column "
            "to choose"
        )
    if not texts:
        if not best:
            raise QuantizationError(f"no column holds text; there is only {quoted(names, 12)}")
        if len(best) > 1 and letters[best[0]] < 1.5 * letters[best[1]]:
            raise QuantizationError(f"it is unclear which of {quoted(names, 12)} is the text; pass --text-column")
        texts = best[:1]
        if len(best) > 1:
            warn(f"taking the column {best[0][:40]!r} as the text; pass --text-column for another")
    if labelled and label is None and not wanted.usual_labels:
        # Labels repeat, unlike numbers of rows. Whether they are the model's classes is checked later.
        repeating = [name for name, values, _ in columns if name not in texts and len(set(values)) < len(values)]
        if len(repeating) == 1:
            label = repeating[0]
            warn(f"taking the column {label[:40]!r} as the label; pass --label-column for another")
    return texts, label if labelled else None


def usual_texts(names: Collection[str], wanted: ColumnNames) -> list[str]:
    for together in wanted.text_names():
        found = [column for name in together if (column := first_of(names, [name])) is not None]
        if len(found) == len(together):
            return found
    return []
