"""The command's arguments."""

import json
from pathlib import Path
from typing import Annotated

import typer


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="An ONNX file, from qatkit or any other tool.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON, and nothing else.")] = False,
) -> None:
    """Show an ONNX file's formats, integer kernels and risks, layer by layer."""
    # These import onnx and onnxruntime, which --help does not need.
    from qatkit.cli.inspection import display, findings

    found = findings.examine(file)
    if as_json:
        typer.echo(json.dumps(findings.as_data(found), indent=2))
    else:
        display.show(found)
