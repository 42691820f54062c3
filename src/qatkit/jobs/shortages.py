"""Running out of memory or disk, which each library says in its own way, and often inside another error."""

import contextlib
import os
import re
from collections.abc import Iterator

from qatkit.support import files
from qatkit.support.errors import QuantizationError, causes, first_line, is_out_of_memory


class OutOfMemory(QuantizationError):
    """Running out of memory, with advice. The innermost ``named`` gives that, since it knows most of the work."""


@contextlib.contextmanager
def named(less_memory: str) -> Iterator[None]:
    """Raise a shortage as what it is. ``less_memory`` says how to get by with less."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        for cause in causes(error):
            words, number = first_line(cause), getattr(cause, "errno", None)
            if is_out_of_memory(cause):
                raise OutOfMemory(f"out of memory ({words[:200]}); {less_memory}") from error
            if isinstance(cause, FileNotFoundError) and "No usable temporary directory" in words:  # From tempfile.
                raise QuantizationError("could not write a temporary file; free some space, or set TMPDIR") from error
            for full, advice in files.NO_ROOM.items():
                # Libraries in C++ and Rust give only the system's words, and no number.
                if (number == full or os.strerror(full) in words) and advice not in str(error):
                    what = re.match(r"could not write .*?(?=: )", str(error))
                    start = what[0] if what else f"could not write {getattr(cause, 'filename', None) or 'a file'}"
                    raise QuantizationError(f"{start}: {os.strerror(full)}; {advice}") from error
        raise
