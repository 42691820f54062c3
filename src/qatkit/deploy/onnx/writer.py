"""The writer of ONNX files with Q/DQ nodes, in the dialect of each runtime that reads them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.onnx import lowering, openvino_runtime, runtimes, tensorrt_rules
from qatkit.deploy.onnx.builder import Dialect
from qatkit.deploy.onnx.lowering import Tap
from qatkit.deploy.onnx.markers import marked_graph
from qatkit.deploy.onnx.weight_nodes import WeightNames
from qatkit.deploy.writer import Outputs, Writer, Written
from qatkit.formats.format import Format
from qatkit.kernels import Grid
from qatkit.recording.calls import ROLES

EXTERNAL_DATA_FROM = 2**31 - 2**26
"""Protobuf holds 2 GiB at most. From this many bytes of weights on they go into ``<file>.data``."""


@dataclass
class OnnxFile(Written):
    """Where it holds each activation and each weight, by index."""

    taps: dict[int, Tap] = field(default_factory=dict)
    weights: dict[int, WeightNames] = field(default_factory=dict)


@dataclass
class OnnxWriter(Writer):
    """One runtime's writer.

    Attributes:
        runtime: the module that runs a file. A ``stand_in`` runs it with its graph optimizations off.
        violations: yields each node of a file that breaks one of the runtime's rules, with a sentence on that.
    """

    dialect: Dialect
    runtime: Any = runtimes
    stand_in: str | None = None
    violations: Callable[[Path], Iterator[tuple[str, str]]] = lambda path: iter(())

    @property
    def _options(self) -> dict[str, bool]:
        return {"optimizes": False} if self.stand_in else {}

    def require_runtime(self) -> None:
        self.runtime.require()

    def write(self, frozen: FrozenModel, path: Path) -> OnnxFile:
        model = marked_graph(frozen, self.dialect)
        taps, weights = lowering.lower(model, frozen, self.dialect)
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        data = f"{path.name}.data" if size >= EXTERNAL_DATA_FROM else None
        ir.save(model, path, format="protobuf", external_data=data)
        inputs = {name: lowering.shape_of(value) for name, value in zip(frozen.inputs, model.graph.inputs, strict=True)}
        files = [path] if data is None else [path.with_name(data), path]
        return OnnxFile(files, inputs, next(self.violations(path), None), taps, weights)

    def run(self, frozen: FrozenModel, written: OnnxFile, inputs: dict[str, Tensor]) -> Outputs:
        path, feeds = written.files[-1], {name: tensor.clone().numpy() for name, tensor in inputs.items()}
        plain = self.runtime.run(path, feeds, exact=False, **self._options)
        tapped = self.runtime.run(_with_taps(path, written.taps), feeds, exact=True, **self._options)
        shipped, probed = (
            {name: torch.from_numpy(np.asarray(run[name])) for name in frozen.outputs} for run in (plain, tapped)
        )
        uses = frozen.activations
        return Outputs(shipped, probed, {i: _values(tapped, tap, uses[i].grid) for i, tap in written.taps.items()})

    def first_output(self, path: Path) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        return self.runtime.first_output(path, **self._options)

    def float_kernels(self, frozen: FrozenModel, written: OnnxFile) -> dict[int, str | None] | None:
        if self.stand_in:
            return None
        name, fused = self.runtime.NAME, self.runtime.integer_weights(written.files[-1], set(written.weights.values()))
        layers, reasons = frozen.layers, dict[int, str | None]()
        for index, names in written.weights.items():
            site = layers[index].site
            if not layers[index].weight.is_integer:
                reasons[index] = f"its weights are stored as FP8, which {name} computes in float on the CPU"
            elif site.kind == "embedding" or names in fused:
                reasons[index] = None
            elif site.kind in ROLES and not site.inputs:
                reasons[index] = "its weights are stored as integers, but its input is not quantized"
            else:
                reasons[index] = (
                    f"its weights are stored as integers, but {name} has no integer kernel for this {site.kind}"
                )
        return reasons

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        dialect, blocked = self.dialect, format.granularity == "block"
        packs = dialect.unpacks or (blocked and (kind != "embedding" or not dialect.computes_on_codes))
        width = 0.5 if format.bits <= 4 and packs else math.ceil(format.bits / 8)
        has_zero_points = not blocked or not format.symmetric or (dialect.saturates and format.bits == 8)
        return math.ceil(count * width) + scales * 4 + has_zero_points * math.ceil(scales * max(width, 1 - blocked))

    def graph_bytes(self, path: Path) -> int:
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
        return path.stat().st_size - sum(len(tensor.raw_data) for tensor in tensors)


def _with_taps(path: Path, taps: dict[int, Tap]) -> Path:
    """Write, beside the file and its external data, a copy that also returns the codes of its activations."""
    if not taps:
        return path
    model = onnx.load(path, format="protobuf", load_external_data=False)
    outputs = {output.name for output in model.graph.output}
    wanted = {tap.value: tap.dtype for tap in taps.values()}
    wanted |= {tap.scale: onnx.TensorProto.FLOAT for tap in taps.values() if tap.scale}
    for name, dtype in wanted.items():
        if name not in outputs:
            model.graph.output.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    copy = path.with_name(f"tapped.{path.name}")
    copy.write_bytes(model.SerializeToString())
    return copy


def _values(tapped: dict[str, np.ndarray], tap: Tap, grid: Grid) -> Tensor:
    found = torch.from_numpy(np.array(tapped[tap.value], np.float32))
    if tap.zero_point is None:
        return found
    return (found - tap.zero_point) * (torch.tensor(tapped[tap.scale]) if tap.scale else grid.scale.reshape(()))


ONNXRUNTIME = OnnxWriter(Dialect(saturates=True, computes_on_codes=True, barriers=True))
# A second reader of an activation's codes would keep OpenVINO from fusing Q/DQ, and so from its integer kernels.
OPENVINO = OnnxWriter(Dialect(short_blocks=False, shows_codes=False), openvino_runtime)
TENSORRT = OnnxWriter(Dialect(unpacks=False), stand_in=runtimes.NAME, violations=tensorrt_rules.sentences)
