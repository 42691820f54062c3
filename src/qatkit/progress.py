"""Progress bars on standard error, drawn only for a person who is watching."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")


def is_first_process() -> bool:
    """Whether this process speaks for a run: under torchrun, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield ``items`` under a bar that shows the count and the time left."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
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
        disable=not (is_first_process() and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        task = bar.add_task(description, total=total)
        for item in items:
            yield item
            bar.advance(task)
