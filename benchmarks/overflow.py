"""What each way to keep a kernel's 16-bit sums from overflowing costs, in accuracy and in speed."""

from collections.abc import Sequence
from typing import Any

import qatkit
from benchmarks import report
from benchmarks.running import NamedTensors, latencies
from qatkit.jobs.scoring.sessions import open_session

TARGETS = ("onnxruntime-vnni", "onnxruntime-7bit", "onnxruntime")


def compare(bench: Any, batches: Sequence[Any], timed: NamedTensors) -> None:
    """Score each target's file, calibrated and then refined on ``batches``, and time them all on ``timed``."""
    files = {"float": bench.files["float"]}
    for target in TARGETS:
        bench.score(f"{target}, calibrated", model := bench.calibrated("int8", target), target)
        qatkit.refine(model, batches)
        bench.score(f"{target}, refined", model, target)
        files[target] = bench.files["int8"].replace(files["float"].with_name(f"{target}.onnx"))
    sessions = {name: open_session(path, name if name in TARGETS else "onnxruntime") for name, path in files.items()}
    for name, seconds in latencies(sessions, timed, rounds=30).items():
        report.show(f"latency, {name}", f"{seconds * 1e3:.1f} ms")
