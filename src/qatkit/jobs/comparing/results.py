"""What a comparison has found, as data, as a table and as a plot."""

import io
import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qatkit.deploy.result import format_bytes
from qatkit.jobs.comparing.figures import Figure, Scores
from qatkit.support import files
from qatkit.support.errors import QuantizationError, import_extra
from qatkit.support.printing import counted, printable

_HEADINGS = ("File", "Size", "KL divergence", "99th percentile", "Same top token", "Perplexity", "Tokens/s")
_PANELS_IN_A_ROW = 4
_LINEAR_SPAN = 30  # Divergences that differ by a greater factor get a logarithmic axis.


class ScoredText(NamedTuple):
    """``rows`` of ``length`` tokens, of which ``tokens`` in all are scored. The ``perplexity`` is the float model's."""

    name: str
    rows: int
    length: int
    tokens: int
    perplexity: Figure


class ScoredFile(NamedTuple):
    """``scores`` has one item for each text. With ``stand_in``, the ``runtime`` ran in place of the ``target``."""

    path: Path
    size: int
    target: str
    runtime: str
    stand_in: bool
    tokens_per_second: Figure | None
    scores: list[Scores]


@dataclass(frozen=True)
class Comparison:
    """What ``compare`` returns. It prints as one Markdown table for each text.

    Attributes:
        float_size: the bytes of the float model's parameters, in the type that they are stored in.
        files: in the order in which they were given.
    """

    model: str
    float_size: int
    texts: list[ScoredText]
    files: list[ScoredFile]

    def as_data(self) -> dict[str, Any]:
        """Return what ``--json`` prints."""
        return {name: _as_data(value) for name, value in vars(self).items()}

    def __str__(self) -> str:
        parts = [self._table(index, text) for index, text in enumerate(self.texts)]
        runs = (f"{f.runtime}{f' (in place of {f.target}, which was not run)' * f.stand_in}" for f in self.files)
        return "\n\n".join([*parts, f"Run in {' and '.join(dict.fromkeys(runs))}. After ± comes the standard error."])

    def _table(self, index: int, text: ScoredText) -> str:
        rows = [_HEADINGS, ("float", format_bytes(self.float_size), "", "", "", _shown(text.perplexity, ".2f"), "")]
        for label, file in zip(self._labels(), self.files, strict=True):
            own, speed = file.scores[index], _shown(file.tokens_per_second, ".1f") if file.tokens_per_second else ""
            figures = _shown(own.divergence, ".4f"), _shown(own.divergence_99, ".3f"), _shown(own.agreement, ".1%")
            name, size = label.replace("|", r"\|"), format_bytes(file.size)
            rows.append((name, size, *figures, _shown(own.perplexity, ".2f"), speed))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        cells = [[name.ljust(first), *map(str.rjust, others, widths)] for name, *others in rows]
        cells.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
        title = f"{printable(text.name)}: {counted(text.rows, 'row')} of {text.length:,} tokens, {text.tokens:,} scored"
        return "\n".join([title, "", *(f"| {' | '.join(row)} |" for row in cells)])

    def _labels(self) -> list[str]:
        names = [file.path.absolute().name for file in self.files]
        return [printable(n if names.count(n) == 1 else f.path) for n, f in zip(names, self.files, strict=True)]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw KL divergence against size, with a panel for each text, into a .png or .svg file."""
        path, drawing = plot_destination(path), io.BytesIO()
        import matplotlib.figure

        columns = min(len(self.texts), _PANELS_IN_A_ROW)
        rows, legend_columns = math.ceil(len(self.texts) / columns), max(1, columns - 1)
        height = 3 * rows + 0.4 + 0.22 * math.ceil(len(self.files) / legend_columns)
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
            figure = matplotlib.figure.Figure(figsize=(max(6, 3.2 * columns), height), layout="constrained")
            for index in range(len(self.texts)):
                marks = self._draw(figure.add_subplot(rows, columns, index + 1), index)
            figure.legend(marks, self._labels(), loc="outside lower center", ncols=legend_columns, frameon=False)
            figure.suptitle(printable(self.model))
            figure.savefig(drawing, format=path.suffix[1:].lower(), dpi=130)
        files.write(path, drawing.getvalue())

    def _draw(self, panel: Any, index: int) -> list[Any]:
        """Draw one text's panel, and return each file's mark."""
        from matplotlib import ticker

        text, figures = self.texts[index], [file.scores[index].divergence for file in self.files]
        unit, scale = ("GB", 1e9) if max(file.size for file in self.files) >= 1e9 else ("MB", 1e6)
        marks = [
            panel.errorbar(file.size / scale, *figure, marker=marker, linestyle="", fillstyle="none", capsize=2)
            for file, figure, marker in zip(self.files, figures, itertools.cycle("os^Dv<>"))
        ]
        panel.set(title=f"{printable(Path(text.name).name)}, {text.length:,} tokens", xlabel=f"size, {unit}")
        panel.set(ylabel="KL divergence")
        panel.margins(0.15)
        panel.spines[["top", "right"]].set_visible(False)
        (left, right), sizes = panel.get_xlim(), [file.size / scale for file in self.files]
        panel.set_xlim(min(left, 0.97 * min(sizes)), max(right, 1.03 * max(sizes)))  # Like sizes must look alike.
        values = [own.divergence.value for file in self.files for own in file.scores if own.divergence.value > 0]
        if values and _LINEAR_SPAN * min(values) < max(values):  # All panels get the same kind of axis.
            panel.set_yscale("log")
            low, high = panel.get_ylim()
            panel.set_ylim(low / 1.5, high * 1.5)
            panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
            panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        else:
            panel.set_ylim(bottom=0)
        return marks


def plot_destination(path: str | os.PathLike[str]) -> Path:
    """Return the path, or raise if no plot could be written there."""
    if (found := files.destination(path)).suffix.lower() not in (".png", ".svg"):
        raise QuantizationError(f"a plot's name must end in .png or .svg, and {found} does not")
    import_extra("matplotlib", "plot", "a plot")
    return found


def _shown(figure: Figure, form: str) -> str:
    form = ".1e" if 0 < figure.value < 1e-3 and form.endswith("f") else form
    return f"{figure.value:{form}} ± {figure.error:{form}}"


def _as_data(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if hasattr(value, "_asdict"):
        return {name: _as_data(item) for name, item in value._asdict().items()}
    if isinstance(value, list):
        return list(map(_as_data, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
