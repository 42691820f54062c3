"""Scoring and timing ONNX files."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.cli.timing import median_seconds
from qatkit.deploy import openvino_runtime

Batch = Mapping[str, Tensor]
Session = Callable[[dict[str, Any]], Any]


def open_session(path: Path, runtime: str = "onnxruntime") -> Session:
    """Return the function from a file's inputs to its first output, on as many threads as PyTorch uses."""
    if runtime == "openvino":
        return openvino_runtime.first_output(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # An idle session's threads would keep spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if runtime == "reference":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs, first = [entry.name for entry in session.get_inputs()], session.get_outputs()[0].name
    return lambda feeds: session.run([first], {name: feeds[name] for name in inputs})[0]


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
