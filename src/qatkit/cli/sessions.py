"""Scoring and timing ONNX files in ONNX Runtime."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.cli.timing import median_seconds

Batch = Mapping[str, Tensor]


def predict(path: Path, batches: Iterable[Batch]) -> Tensor:
    """Return a file's first output for all ``batches``, from a session with default options."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return torch.cat([torch.from_numpy(session.run(None, _feeds(batch))[0]) for batch in batches])


def latencies(files: Mapping[str, Path], batch: Batch, *, rounds: int) -> dict[str, float]:
    """Return the median seconds that each file takes for ``batch``, on as many threads as PyTorch uses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would keep spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {
        name: onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        for name, path in files.items()
    }
    rivals = {name: partial(session.run, None, _feeds(batch)) for name, session in sessions.items()}
    return median_seconds(rivals, rounds=rounds)


def _feeds(batch: Batch) -> dict[str, Any]:
    return {name: tensor.contiguous().numpy() for name, tensor in batch.items()}
