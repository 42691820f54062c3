"""The list of subcommands, and how their errors reach the user."""

import sys
from collections.abc import Sequence

import typer

from qatkit.cli.demo import demo
from qatkit.errors import QuantizationError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def _group() -> None:
    """Quantization-aware training for PyTorch."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand and exit. What the user can put right is one line on standard error, with status 1."""
    try:
        app(args=arguments, prog_name="qatkit")
    except (QuantizationError, OSError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        sys.exit(1)
