"""The lines that the benchmarks print."""

import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import onnx
import torch

from benchmarks.running import NamedTensors, latencies
from qatkit.deploy.result import format_bytes
from qatkit.deploy.runtimes.ort import optimized_graph

INTEGER_OPS = {
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulIntegerToFloat",
    "MatMulInteger",
    "ConvInteger",
    "MatMulNBits",
}
FLOAT_OPS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
_START = time.monotonic()


def show(label: str, value: object) -> None:
    print(f"{label:<38}{value}", flush=True)


def show_elapsed() -> None:
    show("whole run", f"{(time.monotonic() - _START) / 60:.1f} minutes")


def show_setup(*packages: str) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    show("setup", f"{versions}; {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")


def show_size(files: Mapping[str, Path]) -> None:
    before, after = (files[name].stat().st_size for name in ("float", "int8"))
    show("size", f"float {format_bytes(before)}, int8 {format_bytes(after)}: {after / before:.3f}")


def show_speed(label: str, files: Mapping[str, Path], batch: NamedTensors, *, rounds: int) -> None:
    seconds = latencies(files, batch, rounds=rounds)
    before, after = seconds["float"], seconds["int8"]
    show(label, f"float {before * 1e3:.1f} ms, int8 {after * 1e3:.1f} ms: {before / after:.2f}x")


def show_kernels(path: Path) -> None:
    """Count the products and lookups in ONNX Runtime's optimized graph, without relying on what ``export`` says."""
    with tempfile.TemporaryDirectory() as scratch:
        graph = optimized_graph(path, Path(scratch))
    stored = {tensor.name: tensor for tensor in graph.initializer}
    constant = set(stored)
    groups: dict[str, Counter[str]] = {
        title: Counter()
        for title in ("integer kernels", "float kernels with weights", "float products of activations", "lookup tables")
    }
    for node in graph.node:
        if all(name in constant for name in node.input if name):
            constant.update(node.output)
        if node.op_type in INTEGER_OPS:
            groups["integer kernels"][node.op_type] += 1
        elif node.op_type in FLOAT_OPS:
            weighted = constant.intersection(node.input[:2])
            groups["float kernels with weights" if weighted else "float products of activations"][node.op_type] += 1
        elif node.op_type == "Gather" and node.input[0] in stored and len(stored[node.input[0]].dims) == 2:
            table = stored[node.input[0]]
            groups["lookup tables"][f"{onnx.TensorProto.DataType.Name(table.data_type).lower()} {table.dims}"] += 1
    for title, counts in groups.items():
        show(title, ", ".join(f"{count} {name}" for name, count in counts.items()) or "none")
