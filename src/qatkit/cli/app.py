"""The list of subcommands, and how their errors and warnings reach the user."""

import functools
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from qatkit.cli.compare import compare
from qatkit.cli.demo import demo
from qatkit.cli.inspect import inspect
from qatkit.cli.quantize import Command, quantize
from qatkit.jobs import shortages
from qatkit.support.errors import QuantizationError, QuantizationWarning
from qatkit.support.printing import printable
from qatkit.support.progress import is_first_process

INTERRUPTED = 130
_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it, and its home differs between releases.

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=Command)(quantize)
for command in (compare, inspect, demo):
    app.command()(command)


@app.callback()
def _group() -> None:
    """Quantization-aware training for PyTorch."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand and exit. What the user can put right is one line on standard error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    # LiteRT's converter would log counts and warnings that are untrue of the finished file. Its errors still show.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with warnings.catch_warnings():
        warnings.simplefilter("default", QuantizationWarning)
        warnings.showwarning = functools.partial(_show_warning, set())
        try:
            with shortages.named("close other programs, or use a larger machine"):
                sys.exit(app(args=arguments, prog_name="qatkit", standalone_mode=False) or 0)
        except _UsageError as error:
            _fail(f"{error.format_message()} (see --help)", 2)
        except (QuantizationError, OSError) as error:
            _fail(error, 1)
        except (KeyboardInterrupt, typer.Abort):
            sys.exit(INTERRUPTED)


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))


def _show_warning(shown: set[str], message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Other libraries' warnings are about their Python interfaces, which the user is not calling.

    A run may prepare its model many times, and Python forgets what it has shown whenever a filter changes.
    """
    if issubclass(category, QuantizationWarning) and is_first_process() and str(message) not in shown:
        shown.add(str(message))
        sys.stderr.write(f"warning: {_one_line(message)}\n")  # A progress bar has put its own stream there.


def _fail(message: object, status: int) -> NoReturn:
    typer.echo(f"error: {_one_line(message)}", err=True)
    sys.exit(status)
