"""``compare``: anybody's quantized files of a language model against the float model, each in its own runtime."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from qatkit.jobs.comparing.results import Comparison
from qatkit.jobs.options import Options
from qatkit.support.checks import as_tuple
from qatkit.support.errors import QuantizationError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def compare(
    model: nn.Module | str | os.PathLike[str],
    files: Paths,
    batches: Iterable[Any] | None = None,
    *,
    data: Paths = (),
    max_length: int | Iterable[int] = (),
    eval_samples: int | None = None,
    tokenizer: Any = None,
) -> Comparison:
    """Score quantized files of a causal language model on the same tokens. The model and the files stay as they were.

    Args:
        model: the float model, or its name or folder. A prepared one stands for the model that it was before tuning.
        files: GGUF files, and folders for vLLM, MLX or onnxruntime-genai.
        batches: matrices of token ids, or mappings with ``input_ids`` and perhaps an ``attention_mask``.
        data: files of text in place of ``batches``, each of which is scored apart. Without either, the text is
            Python's manual.
        max_length: the tokens in a row of ``data``, by default 512. Each of several lengths is scored apart.
        eval_samples: the most rows to take of each text. By default those of ``data`` have 8,192 tokens together.
        tokenizer: by default that under the model's name.
    """
    from qatkit.jobs.comparing.run import run_comparison  # It imports all the command's readers.

    paths, sources, lengths = _paths("files", files), _paths("data", data), as_tuple(max_length)
    if batches is not None and (sources or lengths):
        raise QuantizationError("compare: batches have their own text and length, so leave out data and max_length")
    if model is None:
        raise QuantizationError("compare needs the float model, or its name")
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    options, given = Options(model=name, output="", eval_samples=eval_samples), None if name else model
    return run_comparison(options, paths, sources, lengths, model=given, tokenizer=tokenizer, batches=batches)


def _paths(name: str, given: Any) -> list[Path]:
    paths = as_tuple(given)
    if odd := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise QuantizationError(f"compare: {name} must be paths, not {type(odd[0]).__name__}")
    return list(map(Path, paths))
