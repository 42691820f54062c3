"""Scoring and timing ONNX files."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.cli.timing import median_seconds

Batch = Mapping[str, Tensor]
Session = Callable[[dict[str, Any]], Any]


def open_session(path: Path, runtime: str = "onnxruntime") -> Session:
    """Return the function from a file's inputs to its first output, on as many threads as PyTorch uses."""
    from qatkit.deploy.onnx import runtimes  # It imports ONNX Runtime, which --help does not need.

    return runtimes.first_output(path, runtime)


def run(session: Session, batch: Batch) -> Tensor:
    return torch.from_numpy(session(_feeds(batch)))


def predict(path: Path, batches: Iterable[Batch]) -> Tensor:
    """Return a file's first output for all ``batches``, from ONNX Runtime."""
    session = open_session(path)
    return torch.cat([run(session, batch) for batch in batches])


def latencies(files: Mapping[str, Path | Session], batch: Batch, *, rounds: int) -> dict[str, float]:
    """Return the median seconds that each file takes for ``batch``."""
    sessions = {name: open_session(file) if isinstance(file, Path) else file for name, file in files.items()}
    return median_seconds({name: partial(session, _feeds(batch)) for name, session in sessions.items()}, rounds=rounds)


def _feeds(batch: Batch) -> dict[str, Any]:
    return {name: tensor.contiguous().numpy() for name, tensor in batch.items()}
