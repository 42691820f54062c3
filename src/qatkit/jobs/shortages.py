"""Running out of memory or disk, which each library says in its own way, and often inside another error."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from qatkit.support import files
from qatkit.support.errors import QuantizationError, causes, first_line

_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|(can't|cannot|failed to) allocate|not enough memory|bad.alloc|_ALLOC_FAILED", re.I
)


@contextlib.contextmanager
def named(less_memory: str) -> Iterator[None]:
    """Raise a shortage as what it is. ``less_memory`` says how to get by with less."""
    try:
        yield
    except Exception as error:
        if isinstance(error, QuantizationError) and str(error).startswith("out of memory"):
            raise
        for cause in causes(error):
            words, number = first_line(cause), getattr(cause, "errno", None)
            if number == errno.ENOMEM or (number is None and _NO_MEMORY.search(words)):
                raise QuantizationError(f"out of memory ({words[:200]}); {less_memory}") from error
            if "No usable temporary directory" in words:
                raise QuantizationError("could not write a temporary file; free some space, or set TMPDIR") from error
            for full, advice in files.NO_ROOM.items():
                if (number == full or os.strerror(full) in words) and advice not in str(error):
                    what = re.match(r"could not write .*?(?=: )", str(error))
                    start = what[0] if what else f"could not write {getattr(cause, 'filename', None) or 'a file'}"
                    raise QuantizationError(f"{start}: {os.strerror(full)}; {advice}") from error
        raise
