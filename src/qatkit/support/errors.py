"""What qatkit raises and warns with."""

import contextlib
import errno
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

# How the allocators of PyTorch (CPU, CUDA, MPS), of C++ and of the runtimes say it. Most have no type for it.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|(can't|cannot|failed to) allocate|bad[_ ]alloc|_ALLOC_FAILED|Invalid buffer size"
    r"|MemoryError",  # A library may quote the error that it caught.
    re.IGNORECASE,
)
_NOT_THE_CALLER = ("qatkit", "torch", "contextlib")


class QuantizationError(ValueError):
    """qatkit refused a call. The message names the site or argument and says what to do."""


class QuantizationWarning(UserWarning):
    """The call went through, but its result may not be what the user expects."""


def warn(message: str, category: type[Warning] = QuantizationWarning) -> None:
    """Warn at the line of the user's program that led here: the nearest one outside qatkit and PyTorch."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Describe another library's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the errors of other libraries that led to this one."""
    while error is not None:
        if not isinstance(error, QuantizationError):
            yield error
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, on any device, in ``error`` or in what it was raised from."""
    if error is None or isinstance(error, QuantizationError):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    said = error.errno == errno.ENOMEM if isinstance(error, OSError) else _NO_MEMORY.search(str(error))
    return bool(said) or is_out_of_memory(error.__cause__)


@contextlib.contextmanager
def explained(
    message: str, kinds: tuple[type[Exception], ...] = (Exception,), *, advice: str | None = None
) -> Iterator[None]:
    """Raise other libraries' exceptions as ``message``, with their first line in brackets.

    Ours pass as they are, and so does running out of memory.
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, QuantizationError) or is_out_of_memory(error):
            raise
        raise QuantizationError(f"{message} ({first_line(error)})" + (f"; {advice}" if advice else "")) from error


def import_extra(module: str, extra: str, purpose: str = "this") -> Any:
    """Import a module that comes with one of qatkit's extras, or say how to install it."""
    with explained(f"{purpose} needs {module}; run pip install 'qatkit[{extra}]'", (ImportError,)):
        return importlib.import_module(module)
