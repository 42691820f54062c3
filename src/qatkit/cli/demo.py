"""``qatkit demo``: the whole job on a small network, offline."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from qatkit.cli.summary import score_table
from qatkit.jobs.demo import TIMED_BATCH, run


def demo(
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Keep float.onnx and int8.onnx in this folder.")
    ] = None,
) -> None:
    """Train a digit classifier, quantize it to int8, and compare the two in ONNX Runtime."""
    console = Console(highlight=False, markup=False)
    scores, samples, export = run(output, console.print)
    console.print(score_table(scores, size_title="File size"))
    console.print(
        f"Accuracy is on {samples} held-out digits, and latency is for a batch of {TIMED_BATCH}.\n"
        "The files ran in ONNX Runtime, and the calibrated model in PyTorch.\n"
        f"int8.onnx matches the trained model layer by layer: {len(export.integer_layers or ())} integer layers, "
        f"{len(export.float_layers)} float."
    )
    console.print(f"The files are in {output}" if output else "Pass --output DIR to keep the files.", soft_wrap=True)
