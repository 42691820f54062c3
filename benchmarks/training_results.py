"""The results of the training benchmark, as a Markdown table and as a plot."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

METRICS = {"seconds": "step time", "saved_bytes": "saved for backward", "peak_bytes": "peak memory"}


@dataclass
class Result:
    """One rival on one model: its measurements, or the ``failure`` that left it without any."""

    model: str
    rival: str
    failure: str | None = None
    detail: str | None = None
    samples: list[float] = field(default_factory=list)
    saved_bytes: int = 0
    peak_bytes: int = 0
    ratios: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def compare(self, baseline: "Result") -> None:
        self.ratios = {metric: getattr(self, metric) / getattr(baseline, metric) for metric in METRICS}


def table(results: Sequence[Result]) -> str:
    lines = ["| model | rival | " + " | ".join(f"{title} | / float" for title in METRICS.values()) + " |"]
    lines.append("|---|---|" + "--:|" * 2 * len(METRICS))
    for result in results:
        if result.failure:
            cells = [result.failure, *[""] * (2 * len(METRICS) - 1)]
        else:
            values = (
                f"{result.seconds * 1e3:.1f} ms",
                *(f"{n / 1e6:.0f} MB" for n in (result.saved_bytes, result.peak_bytes)),
            )
            cells = [f"{value} | {result.ratios[metric]:.2f}" for value, metric in zip(values, METRICS, strict=True)]
        lines.append(f"| {' | '.join([result.model, result.rival, *cells])} |")
    notes = [f"- {result.rival} on {result.model}: `{result.detail}`" for result in results if result.detail]
    return "\n".join([*lines, "", *notes] if notes else lines)


def plot(results: Sequence[Result], caption: str, path: Path) -> None:
    """Draw one row of panels per model and one column per metric, each with a bar per rival."""
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(result.model for result in results))
    figure = Figure(figsize=(11, 1 + 0.4 * len(models) + 0.27 * len(results)), layout="constrained")
    figure.suptitle(f"One training step, relative to float (lower is better)\n{caption}", fontsize=11)
    for model, panels in zip(models, figure.subplots(len(models), len(METRICS), squeeze=False), strict=True):
        rows = [result for result in results if result.model == model]
        for (metric, title), panel in zip(METRICS.items(), panels, strict=True):
            panel.axvline(1, color="0.3", linewidth=0.8, linestyle=":", zorder=0)
            for position, row in enumerate(rows):
                ratio = row.ratios.get(metric, 0)
                color = "#1769aa" if row.rival.startswith("qatkit") else "0.45" if row.rival == "float" else "#e0a458"
                bar = panel.barh(position, ratio, color=color)
                backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
                panel.bar_label(bar, [row.failure or f"{ratio:.2f}"], padding=3, fontsize=9, bbox=backing)
            panel.set_xlim(0, 1.15 * max(result.ratios.get(metric, 1) for result in results))
            panel.set_ylim(len(rows) - 0.4, -0.6)
            panel.set_xticks([])
            panel.set_yticks(range(len(rows)), [row.rival if panel is panels[0] else "" for row in rows])
            panel.tick_params(length=0)
            panel.set_title(f"{model}: {title}", loc="left", fontsize=10, fontweight="bold")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
