"""The writer of ONNX files with Q/DQ nodes, in the dialect of each runtime that reads them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenActivation, FrozenModel
from qatkit.deploy.runtimes import openvino, ort, qnn
from qatkit.deploy.runtimes.float_ops import Step, between_integers
from qatkit.deploy.writers.onnx import lowering, tensorrt_rules
from qatkit.deploy.writers.onnx.builder import Dialect
from qatkit.deploy.writers.onnx.lowering import Tap
from qatkit.deploy.writers.onnx.markers import marked_graph, marker
from qatkit.deploy.writers.onnx.weight_nodes import WeightNames
from qatkit.deploy.writers.shared_data import SharedData
from qatkit.deploy.writers.writer import Outputs, Writer, Written
from qatkit.formats.format import Format
from qatkit.recording.calls import ROLES

EXTERNAL_DATA_FROM = 2**31 - 2**26
"""Protobuf holds 2 GiB at most. From this many bytes of weights on they go into ``<file>.data``."""
_SHARED_FROM = 1024  # Bytes. A runtime has to find shapes in the graph itself.


@dataclass
class OnnxFile(Written):
    """Where it holds each result and each weight, by index. ``float_kernels`` notes the runtime's steps."""

    taps: dict[int, Tap] = field(default_factory=dict)
    weights: dict[int, WeightNames] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


@dataclass
class OnnxWriter(Writer):
    """One runtime's writer.

    Attributes:
        runtime: the module that runs a file.
        options: for the runtime, whenever it runs a file.
        violations: yields each node of a file that breaks one of the runtime's rules, with a sentence on that.
    """

    dialect: Dialect
    runtime: Any = ort
    stand_in: str | None = None
    violations: Callable[[Path], Iterator[tuple[str, str]]] = lambda path: iter(())
    options: dict[str, bool] = field(default_factory=dict)
    slack: int = 0

    def require_runtime(self) -> None:
        self.runtime.require()

    def runtime_name(self) -> str:
        return f"{self.runtime.NAME} {self.runtime.version()}"

    def probe(self, index: int, result: Tensor) -> Tensor:
        return marker("Probe", (result,), result.shape, use=index)

    def write(self, frozen: FrozenModel, path: Path) -> OnnxFile:
        model = marked_graph(frozen, self.dialect)
        shown_by, taps, weights = lowering.lower(model, frozen, self.dialect)
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        data = f"{path.name}.data" if size >= EXTERNAL_DATA_FROM and frozen.shared_data is None else None
        if frozen.shared_data is not None:
            _move_weights(model, frozen.shared_data)
        ir.save(model, path, format="protobuf", external_data=data)
        inputs = {name: lowering.shape_of(value) for name, value in zip(frozen.inputs, model.graph.inputs, strict=True)}
        files = [path] if data is None else [path.with_name(data), path]
        return OnnxFile(files, inputs, next(self.violations(path), None), shown_by, taps, weights)

    def runner(self, frozen: FrozenModel, written: OnnxFile) -> Callable[[dict[str, Tensor]], Outputs]:
        path, uses = written.files[-1], frozen.activations
        plain = self.runtime.load(path, exact=False, **self.options)
        tapped = self.runtime.load(_with_taps(path, written.taps), exact=True, **self.options)

        def run(inputs: dict[str, Tensor]) -> Outputs:
            feeds = {name: tensor.clone().numpy() for name, tensor in inputs.items()}
            runs = plain(feeds), tapped(feeds)
            shipped, probed = ({name: torch.tensor(found[name]) for name in frozen.outputs} for found in runs)
            return Outputs(shipped, probed, {i: _values(runs[1], tap, uses.get(i)) for i, tap in written.taps.items()})

        return run

    def first_output(self, path: Path) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        return self.runtime.first_output(path, **self.options)

    def all_outputs(self, path: Path) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
        return self.runtime.load(path, exact=False, **self.options)

    def float_kernels(self, frozen: FrozenModel, written: OnnxFile) -> dict[int, str | None] | None:
        if self.stand_in:
            return None
        fused, written.steps = self.runtime.kernels(written.files[-1], set(written.weights.values()))
        name, layers, reasons = self.runtime.NAME, frozen.layers, dict[int, str | None]()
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

    def float_ops(self, written: OnnxFile) -> dict[str, int]:
        if self.dialect.units:  # On an NPU those at the edges count as well.
            return dict(Counter(step.op for step in written.steps))
        return between_integers(written.steps)

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        dialect, blocked = self.dialect, format.granularity == "block"
        if format.block_size and kind != "embedding":
            scales *= format.block_size // dialect.stored_block(format.block_size)
        packs = dialect.unpacks or (blocked and (kind != "embedding" or not dialect.computes_on_codes))
        width = 0.5 if format.bits <= 4 and packs else math.ceil(format.bits / 8)
        has_zero_points = not blocked or not format.symmetric or (dialect.saturates and format.bits == 8)
        return math.ceil(count * width) + scales * 4 + has_zero_points * math.ceil(scales * max(width, 1 - blocked))

    def graph_bytes(self, path: Path) -> int:
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
        return path.stat().st_size - sum(len(tensor.raw_data) for tensor in tensors)


def _move_weights(model: ir.Model, data: SharedData) -> None:
    for name, value in model.graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.nbytes >= _SHARED_FROM:
            place = data.path.name, data.offset_of(tensor.tobytes()), tensor.nbytes, tensor.dtype
            value.const_value = ir.ExternalTensor(
                *place, shape=ir.Shape(tensor.shape.numpy()), name=name, base_dir=data.path.parent
            )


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


def _values(tapped: dict[str, np.ndarray], tap: Tap, use: FrozenActivation | None) -> Tensor:
    found = torch.from_numpy(np.array(tapped[tap.value], np.float32))
    if tap.zero_point is None or use is None:
        return found
    return (found - tap.zero_point) * (torch.tensor(tapped[tap.scale]) if tap.scale else use.grid.scale.reshape(()))


# ONNX Runtime 1.23 makes a MatMulNBits of blocks of 512, and has no kernel for that.
ONNXRUNTIME = OnnxWriter(Dialect(saturates=True, computes_on_codes=True, longest_block=256, barriers=True, fuses=True))
VNNI = OnnxWriter(ONNXRUNTIME.dialect._replace(saturates=False), options={"vnni": True})
# A second reader of an activation's codes would keep OpenVINO from fusing Q/DQ, and so from its integer kernels.
OPENVINO = OnnxWriter(Dialect(blocks="split", shows_codes=False), openvino)
# The NPU's resizing is off by up to two steps at 8 bits, and at 16 bits its products keep about 10.
QNN = OnnxWriter(Dialect(unpacks=False, units=True), qnn, slack=2)
TENSORRT = OnnxWriter(
    Dialect(unpacks=False, blocks="padded"),
    stand_in=ort.NAME,
    violations=tensorrt_rules.sentences,
    options={"optimizes": False},
)
