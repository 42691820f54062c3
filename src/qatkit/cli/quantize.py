"""``qatkit quantize``: its options, and where its output goes."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from qatkit.cli import summary
from qatkit.cli.options import AsJson, Encoding, Revision, TrustRemoteCode
from qatkit.jobs.job import Results, run_job
from qatkit.jobs.options import Options
from qatkit.passes.recipe import RECIPES
from qatkit.support.errors import QuantizationError
from qatkit.support.printing import printable
from qatkit.support.progress import is_first_process
from qatkit.targets import TARGETS
from qatkit.tuning.training.effort import DEFAULT_EFFORT, EFFORTS

RUINED = 3
_GIVEN_ONCE = ("output", "data", "eval", "recipe", "size", "target", "template", "report", "revision")


class Command(TyperCommand):
    """Refuses a second output, recipe or source of data. Otherwise the last would count, and the rest be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and option.name in _GIVEN_ONCE:
                takes = "one list, with commas" if option.name in ("recipe", "size") else "one"
                raise typer.BadParameter(
                    f"it is given {count} times, and one run takes {takes}", param_hint=option.opts
                )
        return super().parse_args(ctx, args)


def quantize(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A model or a PEFT adapter, by name or as a folder; or file.py:function."),
    ],
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="To write: .onnx; .gguf for llama.cpp; .pte or .tflite for phones; or a folder, for a server or MLX.",
        ),
    ],
    data: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A folder of images or recordings; CSV, Parquet, JSON or text; or arrays, as .npy or .npz. A language "
            "model needs none, nor does an embedder for GGUF or vLLM.",
        ),
    ] = None,
    eval: Annotated[
        Path | None, Option(metavar="PATH", help="Data to score on. By default a fifth of --data is held out.")
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help=f"{', '.join(RECIPES)}, or a TOML file. For several, put commas between them and {{recipe}} in -o.",
            show_default="what suits the model",
        ),
    ] = None,
    size: Annotated[
        str | None,
        Option(
            "--size",
            metavar="SIZE",
            help="Such as 4.5GB: the best mix of types that fits. For several, put commas between them and "
            "{size} in -o.",
        ),
    ] = None,
    max_loss: Annotated[
        float | None,
        Option(metavar="POINTS", help="Write the smallest file whose score is within so many points of float's."),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(TARGETS)}.", show_default="what suits the output")
    ] = None,
    template: Annotated[
        Path | None,
        Option(metavar="FILE.gguf", help="A float GGUF file of the model, for an architecture that qatkit lacks."),
    ] = None,
    layout: Annotated[
        str | None, Option(metavar="nchw|nhwc", help="The order of axes in which the file takes an image.")
    ] = None,
    input_type: Annotated[
        str | None,
        Option(metavar="float32|uint8", help="With uint8, the file takes a camera's bytes and normalizes them itself."),
    ] = None,
    effort: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"{', '.join(EFFORTS)}. It sets the steps, and how much text a language model is tuned on.",
            show_default=DEFAULT_EFFORT,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Of fine-tuning. 0 rounds without training.", show_default="by --effort"),
    ] = None,
    minutes: Annotated[
        float | None, Option(metavar="N", help="End in about so many, with as thorough an effort as fits.")
    ] = None,
    max_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="Such as 8GB, for a language model's .gguf or folder.", show_default="what is free"
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Stop after printing the memory, disk and time that the run should take.")
    ] = False,
    report: Annotated[
        Path | None, Option(metavar="PAGE.html", help="Also write a page that shows where the error comes from.")
    ] = None,
    as_json: AsJson = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint that Ctrl-C left.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="For each rank: 16, or fewer for some kinds of model.")
    ] = None,
    max_length: Annotated[
        int | None,
        Option(
            min=4,
            metavar="N",
            help="Tokens of a text or of a language model's window, samples of a recording, or the side of a "
            "detector's photos. For a phone, inputs are padded to it.",
        ),
    ] = None,
    eval_samples: Annotated[
        int | None, Option(min=1, metavar="N", help="The most to score: 1000, or fewer for some kinds of model.")
    ] = None,
    text_column: Annotated[
        list[str] | None, Option(metavar="NAME", help="The column with the text. Give it twice for pairs.")
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The column with the label, or its key in an .npz file.")
    ] = None,
    encoding: Encoding = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Annotated[
        str | None, Option(metavar="NAME", help="To train on: cpu, cuda, cuda:N or mps. By default cuda, if present.")
    ] = None,
    revision: Revision = None,
) -> None:
    """Calibrate, fine-tune, export and verify a model, and compare it with the float one."""
    # Each parameter but --json is the field of that name in Options.
    options = Options(**{name: value for name, value in locals().items() if name != "as_json"})
    done: list[Results] = []
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What a model prints must not get into the result.
            estimate = run_job(options, _say, done)
    except (QuantizationError, OSError) as error:
        if as_json and is_first_process():
            finished = {"outputs": [results.data for results in done]} if done else {}
            typer.echo(json.dumps({"verified": False, "error": str(error)} | finished))
        elif done:
            summary.show_all(done)
        raise
    if estimate is not None and as_json:  # Otherwise the job has said it.
        typer.echo(json.dumps({"model": model, "dry_run": True, "estimate": estimate.as_data()}, indent=2))
    if dry_run or not done:
        return
    outputs = [results.data for results in done]
    if as_json:
        together = {"model": model, "verified": all(data["verified"] for data in outputs), "outputs": outputs}
        typer.echo(json.dumps(together if len(done) > 1 else outputs[0], indent=2))
    else:
        summary.show_all(done)
    faults = [data[key] for data in outputs for key in ("ruined", "missed") if data.get(key)]
    for message in faults:
        _say(f"error: {message}")
    if faults:
        raise typer.Exit(RUINED)


def _say(message: str) -> None:
    if is_first_process():
        typer.echo(printable(message), err=True)
