"""Progress bars on standard error, drawn only for a person who is watching."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")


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


def track(items: Iterable[T], description: str, total: int | None = None, *, done: int = 0) -> Iterator[T]:
    """Yield ``items`` under a bar that shows the count and the time left. The count starts at ``done``."""
    from rich import progress

    console = _watched_console()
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
        for item in items:
            yield item
            bar.advance(task)
