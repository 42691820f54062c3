"""A run's results, for a person."""

from rich.console import Console
from rich.table import Column, Table

from qatkit.deploy.result import format_bytes
from qatkit.jobs.job import Job
from qatkit.jobs.scoring import Score
from qatkit.printing import counted, printable

_MEASURES = {
    "accuracy": ("Accuracy", "{:.2%}"),
    "perplexity": ("Perplexity", "{:.2f}"),
    "agreement": ("Agreement", "{:.1%}"),
    "cosine": ("Cosine", "{:.4f}"),
    "snr": ("SNR", "{:.1f} dB"),
}
_RUNTIMES = {"openvino": "OpenVINO", "tensorrt": "ONNX Runtime without optimizations, in place of TensorRT"}


def score_table(scores: dict[str, Score], size_title: str = "Size") -> Table:
    shown = [name for name in _MEASURES if any(getattr(score, name) is not None for score in scores.values())]
    shown = shown[:2]  # The SNR is there for a model with no second measure.
    titles = (*(_MEASURES[name][0] for name in shown), size_title, "Latency")
    table = Table(Column("Model", no_wrap=True), *(Column(title, justify="right") for title in titles))
    for row, score in scores.items():
        values = ((name, getattr(score, name)) for name in shown)
        costs = (
            f"{format_bytes(score.size)} ({score.size / scores['float'].size:.2f}×)",
            f"{score.latency_ms:,.2f} ms ({score.latency_ms / scores['float'].latency_ms:.2f}×)",
        )
        measures = ("" if value is None else _MEASURES[name][1].format(value) for name, value in values)
        table.add_row(row, *measures, *(costs if score.size else ()))
    return table


def show(job: Job) -> None:
    console, result = Console(highlight=False, markup=False, emoji=False), job.export
    lines = [f"Wrote {result.path}, verified layer by layer."]
    if result.integer_layers is not None:
        lines[0] += f" Layers: {len(result.integer_layers)} integer, {len(result.float_layers)} float."
    if job.report is not None:
        worst = job.report.layers[0]
        lines.append(f"Wrote {job.report.path}. After calibration, {worst.name} does the most damage.")
    samples = counted(len(job.dataset.scoring.samples), "sample")
    runtime = _RUNTIMES.get(job.options.target, "ONNX Runtime")
    lines.append(f"Scores are on {samples} {job.dataset.origin}, and latency is for one, in {runtime}.")
    for line in lines:
        console.print(printable(line), soft_wrap=True)
    console.print(score_table(job.scores))
