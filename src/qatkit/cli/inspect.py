"""``qatkit inspect``. Names are never cut or wrapped, so that they can be searched for."""

import json
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len
from rich.console import Console

from qatkit.deploy.result import format_bytes
from qatkit.printing import counted, printable

if TYPE_CHECKING:
    from qatkit.inspection.findings import Findings
    from qatkit.inspection.kernels import Kernel
    from qatkit.inspection.layers import WeightedNode
    from qatkit.inspection.risks import Risk

_TITLES = ("Layer", "Op", "Weights", "Input", "Output", "Kernel")
_CPUS = {"yes": "x86 with VNNI", "no": "x86 without VNNI", "not x86": "not x86", "unknown": "VNNI unknown"}
_LABEL_WIDTH = 11
_WIDEST_PROSE = 100
_LAYERS_PER_RISK = 8


class _Page:
    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def line(self, text: str = "", style: str | None = None) -> None:
        encoding = self.console.encoding
        text = printable(text)
        if not encoding.startswith("utf"):
            text = text.replace("×", "x").replace("±", "+-")
        self.console.print(text.encode(encoding, "backslashreplace").decode(encoding), style=style)

    def prose(self, label: str, text: str) -> None:
        room = max(min(self.console.width, _WIDEST_PROSE) - _LABEL_WIDTH, 20)
        self.listing(label, textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False))

    def listing(self, label: str, lines: list[str]) -> None:
        for index, text in enumerate(lines):
            self.line(f"  {'' if index else label}".ljust(_LABEL_WIDTH) + text)


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="An ONNX file, from qatkit or any other tool.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON, and nothing else.")] = False,
) -> None:
    """Show an ONNX file's formats, integer kernels and risks, layer by layer."""
    from qatkit.inspection import findings  # It imports onnx and onnxruntime, which --help does not need.

    found = findings.examine(file)
    if as_json:
        typer.echo(json.dumps(findings.as_data(found), indent=2))
    else:
        _show(found)


def _show(found: "Findings") -> None:
    page = _Page()
    page.line(str(found.path), "bold")
    origin = f", written by {found.producer}" if found.producer else ""
    page.prose("file", f"{format_bytes(found.size)}, opset {found.opset}{origin}")
    page.prose("runtime", f"{found.runtime} on this CPU ({_CPUS[found.vnni]})")
    if found.quantized:
        _show_layers(page, found)
        for risk in found.risks:
            _show_risk(page, risk)
        page.line()
        page.line("Summary", "bold")
        _show_summary(page, found)
    else:
        page.prose("layers", f"{len(found.layers)} with weights, all float: this file is not quantized")
        if found.kernels.error:
            page.prose("warning", f"ONNX Runtime can't load the file: {found.kernels.error}")


def _kernel_text(kernel: "Kernel | None") -> str:
    return "unknown" if kernel is None else f"{kernel.op} ({'integer' if kernel.integer else 'float'})"


def _row(layer: "WeightedNode", kernel: "Kernel | None") -> tuple[str, ...]:
    formats = (layer.weight, layer.input.format, layer.output.format)
    return tuple(map(printable, (layer.name, layer.node.op_type, *formats, _kernel_text(kernel))))


def _show_layers(page: _Page, found: "Findings") -> None:
    """Show a table if one fits, and else the layers in groups that are alike."""
    rows = list(map(_row, found.layers, found.kernels.of_layers))
    widths = [max(map(cell_len, column)) for column in zip(_TITLES, *rows, strict=True)]
    if rows and sum(widths) + 2 * (len(widths) - 1) <= page.console.width:
        page.line()
        for row in (_TITLES, *rows):
            cells = (cell + " " * (room - cell_len(cell)) for cell, room in zip(row, widths, strict=True))
            page.line("  ".join(cells).rstrip(), "bold" if row is _TITLES else None)
        return
    groups = defaultdict(list)
    for name, *alike in rows:
        groups[tuple(alike)].append(name)
    for (op, weight, given, result, kernel), names in groups.items():
        page.line()
        page.line(f"{counted(len(names), f'{op} layer')}, kernel {kernel}", "bold")
        page.prose("weights", weight)
        page.prose("input", given)
        page.prose("output", result)
        page.listing("layers", names)


def _show_risk(page: _Page, risk: "Risk") -> None:
    problem = risk.problem
    page.line()
    style = "bold red" if problem.affects == "results" else "bold yellow"
    page.line(f"Risk to {problem.affects}: {problem.kind.replace('_', ' ')}", style)
    page.prose("what", problem.summary)
    page.prose("to do", problem.advice)
    lines = []
    for name, detail in list(risk.layers.items())[:_LAYERS_PER_RISK]:
        together = f"{name}: {detail}" if detail else name
        fits = not detail or _LABEL_WIDTH + cell_len(together) <= page.console.width
        lines += [together] if fits else [f"{name}:", f"  {detail}"]
    if (more := len(risk.layers) - _LAYERS_PER_RISK) > 0:
        lines.append(f"and {more} more, which --json lists")
    page.listing("layers", lines)


def _show_summary(page: _Page, found: "Findings") -> None:
    pairs = list(zip(found.layers, found.kernels.of_layers, strict=True))
    quantized = sum(layer.quantized for layer in found.layers)
    page.prose("layers", f"{len(pairs)} with weights, {quantized} of them quantized")
    if found.kernels.error:
        page.prose("kernels", f"unknown, since ONNX Runtime can't load the file: {found.kernels.error}")
    elif pairs:
        integer = [layer.size for layer, kernel in pairs if kernel and kernel.integer]
        unknown = sum(kernel is None for _, kernel in pairs)
        share = sum(integer) / max(sum(layer.size for layer in found.layers), 1)
        text = f"{len(integer)} integer ({share:.0%} of the weights), {len(pairs) - len(integer) - unknown} float"
        page.prose("kernels", text + f", {unknown} unknown (merged into other ops, or removed)" * bool(unknown))
    if found.kernels.others:
        others = ", ".join(f"{count} {op}" for op, count in found.kernels.others.items())
        page.prose("also", f"integer ops without weights: {others}")
    kinds = dict.fromkeys(risk.problem.kind.replace("_", " ") for risk in found.risks)
    page.prose("risks", ", ".join(kinds) or "none found")
