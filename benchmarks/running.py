"""Running and timing exported files."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qatkit.deploy.runtimes.runtime import Session
from qatkit.jobs.scoring.sessions import median_seconds, open_session

NamedTensors = Mapping[str, Tensor]


def first_output(session: Session, batch: NamedTensors) -> Tensor:
    return next(iter(session(dict(batch)).values()))


def predict(path: Path, batches: Iterable[NamedTensors], target: str = "onnxruntime") -> Tensor:
    """Return a file's first output for all ``batches``, from ONNX Runtime."""
    session = open_session(path, target)
    return torch.cat([first_output(session, batch) for batch in batches])


def latencies(rivals: Mapping[str, Path | Session], batch: NamedTensors, *, rounds: int) -> dict[str, float]:
    """Return the median seconds that each file takes for ``batch``."""
    sessions = {name: open_session(file) if isinstance(file, Path) else file for name, file in rivals.items()}
    return median_seconds({name: partial(session, dict(batch)) for name, session in sessions.items()}, rounds=rounds)
