"""A file of data as lines, unpacked, and in the encoding that it was saved in."""

import codecs
import gzip
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from qatkit.support.errors import QuantizationError, explained, warn

LONGEST_LINE = 10_000_000
_MAGIC, _DETECTED = 8, 4_000_000  # Bytes that tell the format, and the encoding.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MOST_PACKED, _ALWAYS_UNPACKED = 300, 20_000_000
_NO_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF": "a PDF file",
    b"\x1f\x8b": "compressed twice",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\xff\xd8\xff": "an image",
    b"\x89PNG": "an image",
}

# Files are decoded ahead of the line that is read, so an exception could not name the line. No text holds a NUL.
codecs.register_error("qatkit-nul", lambda error: ("\0", getattr(error, "end", 0)))


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TextFile:
    """Yields its lines, each with "\\n" at its end, as often as it is read. A Parquet file has none."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            raise QuantizationError(f"{path} is not a regular file; it is read more than once, so save it first")
        with path.open("rb") as raw, explained(f"{path} is damaged", (gzip.BadGzipFile, EOFError, zlib.error)):
            self.path, self.suffix, self.is_packed = path, suffix_of(path), raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if self.is_packed else raw
            start = file.read(_MAGIC)
            self.is_parquet = start.startswith(b"PAR1") or self.suffix == ".parquet"
            start += file.read(0 if encoding or self.is_parquet else _DETECTED - _MAGIC)
            while self.is_packed and file.read(1 << 20):
                self.check_packing(raw.tell(), file.tell())
        if kind := next((kind for magic, kind in _NO_TEXT.items() if start.startswith(magic)), None):
            raise QuantizationError(f"{path} is {kind}; this model takes CSV, TSV, JSON, Parquet or plain text")
        self.encoding = "utf-8" if self.is_parquet else encoding or _detected(start)
        with explained(f"--encoding {encoding} is unknown", (LookupError,), advice="try utf-8, cp1251 or shift_jis"):
            "".encode(self.encoding)
        if encoding is None and self.encoding == "cp1252":
            warn(
                f"{path} is not UTF-8, and is read as Windows-1252; pass --encoding if it is something else, or "
                "--encoding utf-8 to find the line that is not"
            )

    def error(self, problem: object, place: str = "") -> QuantizationError:
        """Return the error for a problem in this file, at a place such as "line 3"."""
        return QuantizationError(f"{self.path}, {place}: {problem}" if place else f"{self.path}: {problem}")

    def check_packing(self, packed: int, unpacked: int) -> None:
        if unpacked > max(_ALWAYS_UNPACKED, _MOST_PACKED * packed):
            raise QuantizationError(
                f"{self.path} unpacks to over {_MOST_PACKED} times its size, the limit; save it without compression"
            )

    def __iter__(self) -> Iterator[str]:
        for number, line in self.parts(LONGEST_LINE + 1):
            if len(line.removesuffix("\n")) > LONGEST_LINE:
                raise self.error(f"it has over {LONGEST_LINE:,} characters, the limit; break it up", f"line {number}")
            yield unicodedata.normalize("NFC", line.rstrip("\n\x1a")) + "\n"  # DOS ends a file with Ctrl-Z.

    def parts(self, size: int) -> Iterator[tuple[int, str]]:
        """Yield the lines with their numbers, in parts of up to ``size`` characters."""
        number, advice = 1, "pass --encoding utf-16-le or the like"
        with (
            explained(f"{self.path} has no byte-order mark", (UnicodeError,), advice=advice),
            (gzip.open if self.is_packed else open)(
                self.path, "rt", encoding=self.encoding, errors="qatkit-nul"
            ) as file,
        ):
            for part in iter(partial(file.readline, size), ""):
                if "\0" in part:
                    raise self.error(
                        f"this is not text in {self.encoding.removesuffix('-sig')}, or holds a NUL; save the file as "
                        "UTF-8, or pass --encoding, such as cp1252 for a file from Excel",
                        f"line {number}",
                    )
                yield number, part.lstrip("\ufeff")  # Files that were joined have a byte-order mark at each seam.
                number += part.endswith("\n")


def _detected(data: bytes) -> str:
    """Other code pages are no candidates, since in a short text one passes for another."""
    import chardet  # It takes a tenth of a second, and most programs read no text.

    found = chardet.detect(
        data, max_bytes=_DETECTED, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )
    return (found["encoding"] or "ascii").replace("ascii", "utf-8")
