"""``qatkit inspect``. Names are never cut or wrapped, so that they can be searched for."""

import json
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len
from rich.console import Console

from qatkit.deploy.result import format_bytes
from qatkit.inspection.gguf_file import GgufFindings
from qatkit.inspection.tensors import by_type
from qatkit.support.printing import counted, printable

if TYPE_CHECKING:
    from qatkit.inspection.findings import Findings
    from qatkit.inspection.risks import Risk

_TITLES = ("Layer", "Op", "Weights", "Input", "Output", "Kernel")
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

    def heading(self, text: str, style: str = "bold") -> None:
        self.line()
        self.line(text, style)

    def prose(self, label: str, text: str) -> None:
        room = max(min(self.console.width, _WIDEST_PROSE) - _LABEL_WIDTH, 20)
        self.listing(label, textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False))

    def listing(self, label: str, lines: list[str]) -> None:
        for index, text in enumerate(lines):
            self.line(f"  {'' if index else label}".ljust(_LABEL_WIDTH) + text)


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An ONNX, GGUF, .tflite or .pte file, from qatkit or any other tool.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON, and nothing else.")] = False,
) -> None:
    """Show a file's formats, integer kernels and risks, layer by layer."""
    from qatkit.inspection.reading import read  # It imports onnx and onnxruntime, which --help does not need.

    found = read(file)
    if as_json:
        typer.echo(json.dumps(found.as_data(), indent=2))
    elif isinstance(found, GgufFindings):
        _show_gguf(found)
    else:
        _show(found)


def _show_gguf(found: GgufFindings) -> None:
    page, facts = _Page(), found.facts
    page.line(str(found.path), "bold")
    parameters = sum(tensor.parameters for tensor in found.tensors)
    bits = 8 * sum(tensor.size for tensor in found.tensors) / max(parameters, 1)
    page.prose("file", f"{format_bytes(found.size)}, GGUF, {facts['recipe'] or 'no recipe'}, {bits:.2f} bits a weight")
    sizes = (
        (facts["block_count"], "{} blocks"),
        (facts["embedding_length"], "width {}"),
        (facts["context_length"], "context {}"),
    )
    known = "".join(f", {text.format(size)}" for size, text in sizes if size)
    page.prose("model", f"{facts['name'] or 'unnamed'}: {facts['architecture']}, {parameters:,} parameters{known}")
    if facts["tokens"]:
        template = "with" if facts["chat_template"] else "no"
        kind = f"{facts['tokenizer']}, split as {facts['pre_tokenizer']}"
        page.prose("tokens", f"{facts['tokens']:,}, {kind}; {template} chat template")
    for type, total in by_type(found.tensors).items():
        page.heading(f"{type}: {counted(total['tensors'], 'tensor')}, {format_bytes(total['size'])}")
        blocks: dict[str, list[str]] = defaultdict(list)
        for tensor in (tensor for tensor in found.tensors if tensor.type == type):
            place = re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name)
            blocks[f"blk.*.{place[2]}" if place else tensor.name] += place.groups()[:1] if place else ()
        some = {name: own and len(own) != facts["block_count"] for name, own in blocks.items()}
        page.listing("tensors", [name + f" in {', '.join(own)}" * bool(some[name]) for name, own in blocks.items()])
    for risk in found.risks:
        page.heading(f"Risk: {risk['kind'].replace('_', ' ')}", "bold yellow")
        page.prose("what", risk["summary"])
        page.prose("to do", risk["advice"])


def _show(found: "Findings") -> None:
    page = _Page()
    page.line(str(found.path), "bold")
    for label, text in found.facts():
        page.prose(label, text)
    if found.quantized:
        _show_layers(page, found)
    else:
        types = " or ".join(sorted({layer.weight.stored for layer in found.layers})) or "float"
        verdict = "what is not read may be quantized" if found.quantized is None else "this file is not quantized"
        page.prose("layers", f"{len(found.layers)} with weights, all {types}: {verdict}")
        if found.runtime_error:
            page.prose("warning", f"ONNX Runtime can't load the file: {found.runtime_error}")
    for risk, layers in found.risks.items():
        _show_risk(page, risk, layers)
    if found.quantized:
        _show_summary(page, found)


def _show_layers(page: _Page, found: "Findings") -> None:
    """Show a table if one fits, and else the layers in groups that are alike."""
    rows = []
    for layer in found.layers:
        runs = f"{layer.kernel.op} ({'integer' if layer.kernel.integer else 'float'})" if layer.kernel else "unknown"
        cells = (layer.name, layer.op, layer.weight, layer.input, layer.output, runs)
        rows.append(tuple(map(printable, cells)))
    widths = [max(map(cell_len, column)) for column in zip(_TITLES, *rows, strict=True)]
    if rows and sum(widths) + 2 * (len(widths) - 1) <= page.console.width:
        page.line()
        for row in (_TITLES, *rows):
            padded = (cell + " " * (room - cell_len(cell)) for cell, room in zip(row, widths, strict=True))
            page.line("  ".join(padded).rstrip(), "bold" if row is _TITLES else None)
        return
    groups = defaultdict(list)
    for name, *alike in rows:
        groups[tuple(alike)].append(name)
    for (op, weight, given, result, kernel), names in groups.items():
        page.heading(f"{counted(len(names), f'{op} layer')}, kernel {kernel}")
        page.prose("weights", weight)
        page.prose("input", given)
        page.prose("output", result)
        page.listing("layers", names)


def _show_risk(page: _Page, risk: "Risk", layers: dict[str, str]) -> None:
    style = "bold red" if risk.affects == "results" else "bold yellow"
    page.heading(f"Risk to {risk.affects}: {risk.kind.replace('_', ' ')}", style)
    page.prose("what", risk.summary)
    page.prose("to do", risk.advice)
    lines = []
    for name, detail in list(layers.items())[:_LAYERS_PER_RISK]:
        together = f"{name}: {detail}" if detail else name
        fits = not detail or _LABEL_WIDTH + cell_len(together) <= page.console.width
        lines += [together] if fits else [f"{name}:", f"  {detail}"]
    if (more := len(layers) - _LAYERS_PER_RISK) > 0:
        lines.append(f"and {more} more, which --json lists")
    page.listing("where", lines)


def _show_summary(page: _Page, found: "Findings") -> None:
    layers = found.layers
    page.heading("Summary")
    page.prose("layers", f"{len(layers)} with weights, {sum(layer.quantized for layer in layers)} of them quantized")
    if found.runtime_error:
        page.prose("kernels", f"unknown, since ONNX Runtime can't load the file: {found.runtime_error}")
    elif layers:
        integer = [layer.weight.size for layer in layers if layer.kernel and layer.kernel.integer]
        unknown = sum(layer.kernel is None for layer in layers)
        share = sum(integer) / max(sum(layer.weight.size for layer in layers), 1)
        text = f"{len(integer)} integer ({share:.0%} of the weights), {len(layers) - len(integer) - unknown} float"
        page.prose("kernels", text + f", {unknown} unknown (merged into other ops, or removed)" * bool(unknown))
    if others := ", ".join(f"{count} {op}" for op, count in found.other_kernels.most_common()):
        page.prose("also", f"integer ops without weights: {others}")
    if floats := ", ".join(f"{count} {op}" for op, count in found.float_ops.items()):
        page.prose("in float", floats)
    kinds = dict.fromkeys(risk.kind.replace("_", " ") for risk in found.risks)
    page.prose("risks", ", ".join(kinds) or "none found")
