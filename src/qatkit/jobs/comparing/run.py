"""The pipeline behind ``compare``. All that can refuse a file comes before the float model runs."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from qatkit.jobs import devices, loading, shortages
from qatkit.jobs.comparing import figures, texts
from qatkit.jobs.comparing.quantized_files import QuantizedFile, quantized_files
from qatkit.jobs.comparing.reference import Reference, walkable
from qatkit.jobs.comparing.results import Comparison, ScoredFile, ScoredText
from qatkit.jobs.options import Options
from qatkit.jobs.scoring.scorer import float_size
from qatkit.jobs.tasks import Task
from qatkit.models import pretrained
from qatkit.support.checks import check_integer
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.progress import track

_TIMED_TURNS = 3
_UNRELATED = 0.1  # Less agreement than this.
_ONLY_LANGUAGE = "compare takes a causal language model of transformers"


@shortages.named("try a smaller --max-length, or another --device")
def run_comparison(
    options: Options,
    paths: Sequence[Path],
    data: Sequence[Path],
    lengths: Sequence[int],
    *,
    model: Any = None,
    tokenizer: Any = None,
    batches: Iterable[Any] | None = None,
) -> Comparison:
    """``options`` say how to read the data, and how to load the model unless that is given."""
    _check(paths, data, lengths, options.eval_samples)
    device = devices.choose(options.device) if model is None or options.device else None
    files = quantized_files(list(paths))
    if model is None:
        loaded = loading.load(options, "auto", _require_language_model)
        model, tokenizer = loaded.model, loaded.preprocessor if tokenizer is None else tokenizer
    if not isinstance(model, nn.Module) or not pretrained.generates_text(model) or _config(model).is_encoder_decoder:
        raise QuantizationError(f"{_ONLY_LANGUAGE}, or its name, and not a {type(model).__name__}")
    tokenizer = pretrained.own_preprocessor(model) if tokenizer is None else pretrained.as_trained(tokenizer)
    for file in files:
        with file.named():
            file.require_of(model, tokenizer)
    if batches is None:
        chosen = texts.from_data(data, lengths, options.eval_samples, model, tokenizer, options)
    else:
        chosen = [texts.from_batches(batches, options.eval_samples, model, tokenizer)]
    rows, engine = [row for text in chosen for row in text.rows], walkable(model)
    # The files take turns, so that a change in the machine's load hits them alike.
    for turn, file in track([*itertools.product(range(_TIMED_TURNS), files)], "Timing", piped=True):
        with file.named():
            file.time(rows) if turn else file.try_out(rows, tokenizer)
    reference = Reference(engine, rows, device)
    values = [_measured(file, reference, [text.rows for text in chosen]) for file in files]
    scored_texts = [
        ScoredText(text.name, len(text.rows), text.rows.shape[1], losses.size, figures.perplexity(losses))
        for text, (*_, losses) in zip(chosen, values[0], strict=True)
    ]
    scored_files = [_scored(file, own, values[0]) for file, own in zip(files, values, strict=True)]
    return Comparison(options.model or _config(model).name_or_path, float_size(engine.root), scored_texts, scored_files)


def _check(paths: Sequence[Path], data: Sequence[Path], lengths: Sequence[int], count: int | None) -> None:
    if not paths:
        raise QuantizationError("compare needs at least one file")
    if missing := [path for path in data if not path.exists()]:
        raise QuantizationError(f"there is no file of data {missing[0]}")
    for length in lengths:
        check_integer("compare", "max_length", length, texts.SHORTEST)
    if count is not None:
        check_integer("compare", "eval_samples", count, 1)


def _config(model: Any) -> Any:
    return pretrained.pretrained_in(model).config


def _require_language_model(config: Any, task: Task) -> None:
    if task.reads != "passages":
        raise QuantizationError(f"it is a {task.name}, and {_ONLY_LANGUAGE}")


def _measured(file: QuantizedFile, reference: Reference, matrices: list[Tensor]) -> list[np.ndarray]:
    """Return for each text the values of ``Reference.measure``, each as a matrix of rows and places."""
    with file.named(), reference.running():
        session = file.session()
        with contextlib.closing(session.scored_logits(matrices)) as predictions:
            rows = track(predictions, f"Scoring {file.path.name}", len(reference.rows), piped=True)
            values = iter([reference.measure(index, logits, session.depth) for index, logits in enumerate(rows)])
    return [np.stack(list(itertools.islice(values, len(matrix))), 1) for matrix in matrices]


def _scored(file: QuantizedFile, values: list[np.ndarray], first: list[np.ndarray]) -> ScoredFile:
    scores = [figures.scores(own[0], own[1], own[2], other[0]) for own, other in zip(values, first, strict=True)]
    if not all(np.isfinite(score.divergence.value) for score in scores):
        warn(f"{file.path} gives predictions that are not finite")
    elif all(score.agreement.value < _UNRELATED for score in scores):
        warn(f"{file.path} hardly ever predicts what the model does, so it is ruined, or of another model")
    runtime, speed = file.runtime, figures.mean(np.array([file.speeds])) if file.speeds else None
    return ScoredFile(file.path, file.size, file.target, runtime.version(), runtime.stands_in, speed, scores)
