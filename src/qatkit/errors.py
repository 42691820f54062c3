"""What qatkit raises and warns with."""

import contextlib
from collections.abc import Iterator


class QuantizationError(ValueError):
    """qatkit refused a call. The message names the site or argument and says what to do."""


class QuantizationWarning(UserWarning):
    """The call went through, but its result may not be what the user expects."""


def first_line(error: BaseException) -> str:
    """Describe another library's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextlib.contextmanager
def explained(
    message: str, kinds: tuple[type[Exception], ...] = (Exception,), *, advice: str | None = None
) -> Iterator[None]:
    """Raise other libraries' exceptions as ``message``, with their first line in brackets. Ours pass as they are."""
    try:
        yield
    except (QuantizationError, MemoryError):
        raise
    except kinds as error:
        raise QuantizationError(f"{message} ({first_line(error)})" + (f"; {advice}" if advice else "")) from error
