"""A language model's rows: windows of tokens over the whole of each text.

Tokenizing all of a corpus would take long. So long texts are cut into passages, and only those drawn are tokenized.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from qatkit.jobs.reading.samples import Sample, hashed, random_subset

PASSAGE_PER_TOKEN = 32  # Characters, so that a passage has several windows.
_TOKENIZED_AT_ONCE = 64
_OPENING = 64  # Characters that hold the first token.
_CONTEXT = 4  # Of a start that another text has too, a window keeps as much as fills one part in this many.


def passages(documents: Iterable[str], size: int) -> Iterator[Sample]:
    """Cut each text between words, into parts of up to ``size`` characters. Each comes after the text's own start."""
    for text in documents:
        start, name = 0, hashed(text).hex()
        while start < len(text):
            end = start + size
            if end < len(text) and (space := max(text.rfind(gap, end - size // 2, end) for gap in " \n")) > start:
                end = space
            yield Sample((text[:_OPENING], text[start:end]), None, text[start:end], document=name)
            start = end


def cut(drawn: list[Sample], tokenizer: Any, length: int) -> list[Sample]:
    """Return the distinct windows of up to ``length`` tokens, in random order.

    Each starts as its text does, if that is with a special token. What a long text has in common with the start of
    another, such as a system prompt, comes once.
    """
    special = {*tokenizer.all_special_ids, *(i for i, t in tokenizer.added_tokens_decoder.items() if t.special)}
    distinct = {ids.tobytes(): (ids, sample) for ids, sample in reversed([*_tokenized(drawn, tokenizer, special)])}
    windows: dict[bytes, Sample] = {}
    before = array("i")
    for _, (ids, sample) in sorted(distinct.items()):
        opening = ids[:1] if ids[0] in special else ids[:0]
        shared = next((i for i, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before))
        kept = length // _CONTEXT
        body = ids[max(len(opening), shared - kept if len(ids) > length or shared > length - kept else 0) :]
        # The last window takes some tokens from the one before it, if it would be very short.
        before, ends = ids, range(step := length - len(opening), len(body), step)
        for start, end in itertools.pairwise([0, *(min(end, len(body) - kept) for end in ends), len(body)]):
            row = opening + body[start:end]
            identity = sample.identity if row == ids else hashed(" ".join(map(str, row))).hex()
            windows.setdefault(row.tobytes(), Sample((), None, identity, document=sample.document, tokens=row))
    # Were a text that is most of the data held out, too little would be left. So its windows go their own ways.
    sizes = Counter(sample.document for sample in windows.values())
    found = (s._replace(document="") if 2 * sizes[s.document] > len(windows) else s for s in windows.values())
    return random_subset(found, len(windows)).samples


def _tokenized(drawn: list[Sample], tokenizer: Any, special: set[int]) -> Iterator[tuple["array[int]", Sample]]:
    """Leave out what has no token to predict."""
    for start in range(0, len(drawn), _TOKENIZED_AT_ONCE):
        some: list[Any] = drawn[start : start + _TOKENIZED_AT_ONCE]
        starts, rows = (tokenizer([s.content[part] for s in some], verbose=False).input_ids for part in (0, 1))
        for sample, first, ids in zip(some, starts, rows, strict=True):
            if first and first[0] in special:  # Once, also where both the text and the tokenizer bring it.
                ids = [first[0], *itertools.dropwhile(first[0].__eq__, ids)]
            if len(ids) > 1:
                yield array("i", ids), sample
