"""``qatkit compare``: its options, and where its output goes."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qatkit.cli.options import AsJson, Encoding, Revision, TrustRemoteCode
from qatkit.jobs.comparing.results import plot_destination
from qatkit.jobs.comparing.run import run_comparison
from qatkit.jobs.comparing.texts import SHORTEST
from qatkit.jobs.options import Options
from qatkit.support.errors import QuantizationError


def compare(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="The float model or a PEFT adapter, by name or as a folder; or file.py:function."
        ),
    ],
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="GGUF files, and folders for vLLM, MLX or onnxruntime-genai.")
    ],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="Text or chats, as CSV, Parquet, JSON or plain text. Several are scored apart.",
            show_default="Python's manual",
        ),
    ] = None,
    max_length: Annotated[
        list[int] | None,
        Option(min=SHORTEST, metavar="N", help="Tokens in a row. Several are scored apart.", show_default="512"),
    ] = None,
    eval_samples: Annotated[
        int | None, Option(min=1, metavar="N", help="The most rows of each text.", show_default="8,192 tokens in all")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw KL divergence against size, as .png or .svg.")
    ] = None,
    as_json: AsJson = False,
    text_column: Annotated[list[str] | None, Option(metavar="NAME", help="The column with the text.")] = None,
    encoding: Encoding = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="For the float model: cpu, cuda, cuda:N or mps. By default cuda, if present."),
    ] = None,
    revision: Revision = None,
) -> None:
    """Score quantized files of a language model against the float model, each in its own runtime."""
    options = Options(
        model=model,
        output="",
        eval_samples=eval_samples,
        text_column=text_column,
        encoding=encoding,
        trust_remote_code=trust_remote_code,
        device=device,
        revision=revision,
    )
    try:
        if plot is not None:
            plot_destination(plot)
        with contextlib.redirect_stdout(sys.stderr):  # What a model prints must not get into the result.
            comparison = run_comparison(options, files, data or (), max_length or ())
    except (QuantizationError, OSError) as error:
        if as_json:
            typer.echo(json.dumps({"error": str(error)}))
        raise
    typer.echo(json.dumps(comparison.as_data(), indent=2) if as_json else str(comparison))
    if plot is not None:
        comparison.plot(plot)
