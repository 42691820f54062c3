"""The files that a job compares: writing the float one, running them, and timing them against each other."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from qatkit.deploy.freeze import layouts
from qatkit.deploy.freeze.freezing import freeze
from qatkit.deploy.runtimes.runtime import Session, runtime_of
from qatkit.deploy.writers.writer import writer_of
from qatkit.support import files
from qatkit.targets import target_named


def export_float(model: nn.Module, example_inputs: Any, path: Path, target: str = "onnxruntime") -> list[Path]:
    """Write an unprepared model as ``export`` would, with the same names and dynamic axes, and return its files."""
    graphs = (
        layouts.graphs(model, example_inputs) if path.is_dir() else [layouts.GraphSource("", model, example_inputs)]
    )
    with files.writing(path):
        shared = layouts.SharedData(path / layouts.SHARED_DATA) if len(graphs) > 1 else None
        written = [shared.path] if shared else []
        for graph in graphs:
            with freeze(*graph[1:]) as frozen:
                frozen.shared_data = shared
                if target_named(target).suffix != frozen.target.suffix:
                    frozen.target = target_named(target)
                written += writer_of(frozen.target).write(frozen, path / graph.file).files
    return written


def open_session(path: Path, target: str = "onnxruntime") -> Session:
    """Return the function from a file's inputs to its outputs, on as many threads as PyTorch uses."""
    return runtime_of(target_named(target)).load_for_scoring(path)


def median_seconds(rivals: Mapping[str, Callable[[], object]], *, rounds: int, calls: int = 3) -> dict[str, float]:
    """Return the median time of one call of each rival.

    The rivals take turns, so that a change in the machine's load hits them alike. A turn is ``calls`` timed calls after
    an untimed one, which pays for compilation and for the caches and threads that the rival before left behind.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            samples[name] += timeit.repeat(rival, number=1, repeat=1 + calls)[1:]
    return {name: statistics.median(times) for name, times in samples.items()}
