"""A run's results, for a person."""

import math
import shlex
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from qatkit.deploy.result import ExportResult, format_bytes
from qatkit.jobs.job import Results
from qatkit.jobs.scoring import metrics
from qatkit.jobs.scoring.speed import ratio_in_words
from qatkit.jobs.tasks.measures import Scores
from qatkit.support.printing import counted, printable
from qatkit.targets import TARGETS


def show_all(outputs: list[Results]) -> None:
    """Show each output, and several also side by side."""
    console = Console(highlight=False, markup=False, emoji=False)
    for output in outputs:
        _show(output, console)
    if len(outputs) > 1:
        files = {printable(output.data["output"]): [*output.data["scores"].values()][-1] for output in outputs}
        console.print(_table({"float": outputs[0].data["scores"]["float"]} | files, are_files=True))


def _show(results: Results, console: Console) -> None:
    export, report = results.export, results.report
    if export is None:
        console.print(printable(f"{results.data['output']} was written before the run stopped."), soft_wrap=True)
        return
    lines = [f"Wrote {export.path}, {_evidence(export, [*results.scores][-1])}"]
    if not TARGETS[export.target].is_for_language_models:
        lines.append(f"It takes {export.inputs_in_words()}.")
    if export.arena_size:
        lines.append(f"Its tensor arena needs {export.arena_in_words()}.")
    if mix := results.data.get("mix"):
        shares = ", ".join(f"{share:.1%} {type}" for type, share in mix["types"].items())
        lines.append(f"Its weights take {mix['bits_per_weight']:.2f} bits each: {shares}.")
        lines += [f"Its activations are in {' and '.join(mix['activations'])}."] if mix.get("activations") else []
    if export.kept_layers:
        lines.append(f"The checkpoint's own codes are kept in {counted(len(export.kept_layers), 'layer')}.")
    if export.projector is not None:
        lines.append(f"Wrote {export.projector}, the vision tower. Give it to llama.cpp with --mmproj.")
    if report is not None:
        lines.append(f"Wrote {report.path}. After calibration, {report.layers[0].name} does the most damage.")
    lines.append(results.conditions)
    if (modelfile := export.path.with_name(f"{export.path.name}.Modelfile")).exists():
        lines.append(f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}")
    for line in lines:
        console.print(printable(line), soft_wrap=True)
    console.print(_table(results.scores))
    if loss := results.data.get("loss"):
        console.print(_loss_in_words(loss, results.data["max_loss"], bool(results.data["missed"])), soft_wrap=True)
    if why_slower := results.data["why_slower"]:
        console.print(printable(why_slower), soft_wrap=True)


def _loss_in_words(loss: dict[str, Any], budget: float, is_missed: bool) -> str:
    points, error = (math.nan if loss[key] is None else loss[key] for key in ("points", "standard_error"))
    return (
        f"It loses {points:.3g} ± {error:.2g} {metrics.METRICS[loss['score']].unit} (one standard error), which "
        f"{'misses' if is_missed else 'is within'} --max-loss {budget:g}. The search did not see these samples."
    )


def costs(row: Scores, floats: Scores) -> list[str]:
    """Return a file's size and speed, each with how it compares with the float model's where that is known."""
    size, speed = format_bytes(row["size"]), f"{row['tokens_per_second']:.0f}" if row.get("tokens_per_second") else ""
    if row is not floats:
        size += f"\n{ratio_in_words(row['size'], floats['size'], 'smaller', 'larger', 'as large')}"
    if row.get("latency_ms") and floats.get("latency_ms"):
        speed = f"{row['latency_ms']:,.2f} ms"
        if row is not floats:
            speed += f"\n{ratio_in_words(row['latency_ms'], floats['latency_ms'], 'faster', 'slower', 'as fast')}"
    return [size, speed]


def _evidence(export: ExportResult, stage: str) -> str:
    if not TARGETS[export.target].is_for_language_models:
        words, layers = "verified against the quantized model layer by layer.", export.integer_layers
        return words if layers is None else f"{words} Layers: {len(layers)} integer, {len(export.float_layers)} float."
    stand_in = f"; {export.target} itself was not run" if export.stand_in else ""
    if export.verified:
        return f"verified in {export.runtime} against the {stage} model{stand_in}."
    return f"read back but not run; for {export.untried[0]}{stand_in}."


def _table(scores: dict[str, Scores], *, are_files: bool = False) -> Table:
    """A stage that is not written has no size and no speed."""
    floats, *between, _ = scores.values()
    of_tokens = any(row.get("divergence") is not None for row in scores.values())
    titles = metrics.columns(scores.values(), of_tokens=of_tokens)
    if "snr" in [*titles][2:]:  # It is there for a model with no second measure.
        del titles["snr"]
    speed = ["Latency"] if floats.get("latency_ms") is not None else ["Tokens/s"] * of_tokens
    headings = (*titles.values(), "Size", *speed)
    table = Table(Column("Model", no_wrap=True), *(Column(heading, justify="right") for heading in headings))
    for stage, row in scores.items():
        is_written = are_files or not any(row is other for other in between)
        cells = (metrics.shown(row, name) for name in titles)
        table.add_row(stage, *cells, *(costs(row, floats)[: 1 + len(speed)] if is_written else ()))
    return table
