"""A text file as lines, in the encoding that it was saved in."""

import codecs
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import chain, dropwhile, starmap
from pathlib import Path

from qatkit import files
from qatkit.errors import QuantizationError
from qatkit.jobs.reading.samples import warn

LONGEST_LINE = 10_000_000
_BLOCK = 64  # Bytes. So few that a stray byte further on is named by its line, and does not change the encoding.
_LONGEST_CHARACTER = 4
_NO_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"\x1f\x8b": "compressed",
    b"\xff\xd8\xff": "an image",
    b"\x89PNG": "an image",
}


class TextFile:
    """Yields its lines, each with "\\n" at its end, as often as it is read."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            raise QuantizationError(f"{path} is not a regular file; it is read more than once, so save it first")
        with path.open("rb") as file:
            blocks = chain([start := file.read(_BLOCK)], () if encoding else iter(partial(file.read, _BLOCK), b""))
            telling = dropwhile(_is_plain, blocks)
            sample = next(telling, b"")
            sample += next(telling, b"")[: _BLOCK if 0 in sample else _LONGEST_CHARACTER]
        if kind := next((kind for magic, kind in _NO_TEXT.items() if start.startswith(magic)), None):
            raise QuantizationError(f"{path} is {kind}; this model takes CSV, TSV, JSON Lines or plain text")
        self.path, self.encoding = (
            path,
            encoding or files.encoding_of(sample, "utf-8" if sample.isascii() else "cp1252"),
        )
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise QuantizationError(f"--encoding {encoding} is unknown; try utf-8, cp1251 or shift_jis") from error
        if encoding is None and self.encoding == "cp1252":
            warn(f"{path} is not UTF-8, and is read as Windows-1252; pass --encoding if it is something else")

    def __iter__(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding, errors="qatkit-nul") as file:
                yield from starmap(self._checked, enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1))
        except UnicodeError as error:
            advice = "pass --encoding utf-16-le or the like"
            raise QuantizationError(f"{self.path} has no byte-order mark; {advice}") from error

    def _checked(self, number: int, line: str) -> str:
        if "\0" in line:
            raise QuantizationError(
                f"{self.path}, line {number}: this is not text in {self.encoding.removesuffix('-sig')}, or holds a "
                "NUL; save the file as UTF-8, or pass --encoding"
            )
        if len(line.removesuffix("\n")) > LONGEST_LINE:
            raise QuantizationError(
                f"{self.path}, line {number}: it has over {LONGEST_LINE:,} characters, the limit; break it up"
            )
        # Files that were joined have a byte-order mark at each seam, and DOS ends one with Ctrl-Z.
        return unicodedata.normalize("NFC", line.lstrip("\ufeff").rstrip("\n\x1a")) + "\n"


# Files are decoded ahead of the line that is read, so an exception could not name the line. No text holds a NUL.
codecs.register_error("qatkit-nul", lambda error: ("\0", getattr(error, "end", 0)))


def _is_plain(block: bytes) -> bool:
    """Whether it says nothing of the encoding. In a huge file, what does may come anywhere."""
    return block.isascii() and 0 not in block
