"""Progress bars on standard error, drawn for a person who is watching. Long work also writes lines into a log."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")

_QUIET = 15  # Seconds between two lines.


def is_first_process() -> bool:
    """Whether this process speaks for a run: under torchrun, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def _watched_console() -> "Console | None":
    from rich.console import Console

    console = Console(stderr=True)
    return console if is_first_process() and (console.is_terminal or console.is_jupyter) else None


def waiting(description: str) -> contextlib.AbstractContextManager[object]:
    """Show a spinner during work that has no count."""
    from rich.console import Console

    # A console of its own file, since exporting redirects standard error.
    return Console(file=sys.stderr).status(description) if _watched_console() else contextlib.nullcontext()


def track(
    items: Iterable[T], description: str, total: int | None = None, *, done: int = 0, piped: bool = False
) -> Iterator[T]:
    """Yield ``items`` under a bar that shows the count and the time left. The count starts at ``done``.

    With ``piped``, where no bar can be drawn, a line tells the count now and then.
    """
    from rich import progress

    console = _watched_console()
    writes_lines = piped and console is None and is_first_process()
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has a __len__ that raises.
        total = len(items) if isinstance(items, Sized) else total
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=console is None,
    ) as bar:
        task = bar.add_task(description, total=total, completed=done)
        said = time.monotonic()
        for count, item in enumerate(items, done + 1):
            yield item
            bar.advance(task)
            if writes_lines and (count == total or time.monotonic() > said + _QUIET):
                print(f"{description}: {count} of {total}", file=sys.stderr, flush=True)
                said = time.monotonic()
