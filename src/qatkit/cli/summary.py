"""A run's results, for a person."""

import shlex

from rich.console import Console
from rich.table import Column, Table

from qatkit.deploy.result import format_bytes
from qatkit.jobs.job import Job
from qatkit.jobs.language_job import LanguageJob
from qatkit.jobs.scoring.comparison import Score
from qatkit.jobs.scoring.speed import in_words
from qatkit.support.printing import counted, printable

_MEASURES = {
    "accuracy": ("Accuracy", "{:.2%}"),
    "perplexity": ("Perplexity", "{:.2f}"),
    "f1": ("F1", "{:.2%}"),
    "ndcg": ("nDCG@10", "{:.4f}"),
    "bleu": ("BLEU", "{:.1f}"),
    "rouge_l": ("ROUGE-L", "{:.1%}"),
    "wer": ("Word errors", "{:.2%}"),
    "agreement": ("Agreement", "{:.1%}"),
    "cosine": ("Cosine", "{:.4f}"),
    "correlation": ("Correlation", "{:.4f}"),
    "snr": ("SNR", "{:.1f} dB"),
}
_TEXT_TITLES = ("KL divergence", "Same top token", "Perplexity", "Size", "Tokens/s")
_RUNTIMES = {
    "openvino": "OpenVINO",
    "executorch": "ExecuTorch",
    "litert": "LiteRT",
    "qnn": "ONNX Runtime on the CPU, in place of the NPU",
    "tensorrt": "ONNX Runtime without optimizations, in place of TensorRT",
}


def costs(score: Score, floats: Score) -> list[str]:
    """Return a file's size and latency, each with how it compares with the float file's."""
    size, latency = format_bytes(score.size), f"{score.latency_ms:,.2f} ms"
    if score is floats:
        return [size, latency]
    smaller = in_words(score.size, floats.size, "smaller", "larger", "as large")
    return [
        f"{size}\n{smaller}",
        f"{latency}\n{in_words(score.latency_ms, floats.latency_ms, 'faster', 'slower', 'as fast')}",
    ]


def score_table(scores: dict[str, Score], unwritten: str | None = None) -> Table:
    shown = [name for name in _MEASURES if any(getattr(score, name) is not None for score in scores.values())]
    # The SNR is there for a model with no second measure.
    shown = [name for place, name in enumerate(shown) if place < 2 or name != "snr"]
    titles = (*(_MEASURES[name][0] for name in shown), "Size", "Latency")
    table = Table(Column("Model", no_wrap=True), *(Column(title, justify="right") for title in titles))
    for row, score in scores.items():
        values = ((name, getattr(score, name)) for name in shown)
        measures = ("" if value is None else _MEASURES[name][1].format(value) for name, value in values)
        table.add_row(row, *measures, *(() if row == unwritten else costs(score, scores["float"])))
    return table


def show(job: Job) -> None:
    console, result = Console(highlight=False, markup=False, emoji=False), job.export
    lines = [f"Wrote {result.path}, verified against the quantized model layer by layer."]
    if result.integer_layers is not None:
        lines[0] += f" Layers: {len(result.integer_layers)} integer, {len(result.float_layers)} float."
    if job.report is not None:
        worst = job.report.layers[0]
        lines.append(f"Wrote {job.report.path}. After calibration, {worst.name} does the most damage.")
    samples = counted(len(job.dataset.scoring.samples), "sample")
    runtime = _RUNTIMES.get(job.options.target, "ONNX Runtime")
    lines.append(f"Scores are on {samples} {job.dataset.origin}, and latency is for one, in {runtime}.")
    lines[-1] += " Agreement, cosine, correlation and SNR compare with the float model."
    lines[-1] += " The calibrated model ran in PyTorch." * ("trained" in job.scores)
    for line in lines:
        console.print(printable(line), soft_wrap=True)
    console.print(score_table(job.scores, unwritten="calibrated" if "trained" in job.scores else None))
    if job.slowness:
        console.print(printable(job.slowness), soft_wrap=True)


def show_language_model(job: LanguageJob) -> None:
    console, result = Console(highlight=False, markup=False, emoji=False), job.export
    table = Table("Model", *(Column(title, justify="right") for title in _TEXT_TITLES))
    for row, score in job.scores.items():
        size, speed = score.size and format_bytes(score.size), score.tokens_per_second
        measures = f"{score.divergence:.4f}", f"{score.agreement:.1%}", f"{score.perplexity:.2f}"
        table.add_row(row, *measures, size or "", f"{speed:.0f}" if speed else "")
    verdict = (
        f"verified in {result.runtime} against the tuned model"
        if result.verified
        else f"read back but not run; for {result.untried[0]}"
    )
    verdict += f"; {result.target} itself was not run" if result.stand_in else ""
    tokens = sum(int(batch["attention_mask"].sum()) for batch in job.scored)
    lines: tuple[str, ...] = (
        f"Wrote {result.path}, {verdict}.",
        f"Scores are from PyTorch, on {tokens:,} tokens {job.origin}, and compare with the float model.",
    )
    if (modelfile := result.path.with_name(f"{result.path.name}.Modelfile")).exists():
        lines += (f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}",)
    for line in lines:
        console.print(printable(line), soft_wrap=True)
    console.print(table)
