"""``qatkit demo``: the whole job on a small network, offline."""

import statistics
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from qatkit.cli.summary import costs
from qatkit.jobs.demo import FILES, FLOAT, SEEDS, TIMED_BATCH, TRAINED, run


def demo(
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help=f"Keep {', '.join(FILES.values())} in this folder."),
    ] = None,
) -> None:
    """Train digit classifiers, and show what rounding to 2 bits loses and what training wins back."""
    console = Console(highlight=False, markup=False)
    accuracies, files, samples, export = run(output, console.print)
    titles = "Accuracy", "By seed", "File size", "Latency"
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column("Model", no_wrap=True), *columns, show_edge=False, pad_edge=False)
    for name, values in accuracies.items():
        seeds = " ".join(f"{100 * value:.1f}" for value in values)
        table.add_row(
            name, f"{statistics.mean(values):.1%}", seeds, *(costs(files[name], files[FLOAT]) if name in files else ())
        )
    console.print(table)
    console.print(
        f"Accuracy is the mean of all {SEEDS} seeds on {samples} held-out digits. "
        f"Latency is for a batch of {TIMED_BATCH} in ONNX Runtime, which stores 2-bit weights in 4 bits. "
        f"{FILES[TRAINED]} matches its model layer by layer: {len(export.integer_layers or ())} integer layers, "
        f"{len(export.float_layers)} float."
    )
    console.print(f"The files are in {output}" if output else "Pass --output DIR to keep the files.", soft_wrap=True)
