"""The writer of ONNX files with Q/DQ nodes, in the dialect of each runtime that reads them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch.export import ExportedProgram

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.freeze.layouts import SharedData
from qatkit.deploy.writers.byte_inputs import folds_bytes
from qatkit.deploy.writers.onnx import tensorrt_rules
from qatkit.deploy.writers.onnx.builder import OnnxDialect
from qatkit.deploy.writers.onnx.lowering import lower, shape_of
from qatkit.deploy.writers.onnx.markers import OnnxMarkers
from qatkit.deploy.writers.onnx.repeats import tracing_repeats_once
from qatkit.deploy.writers.onnx.taps import tapped_copy
from qatkit.deploy.writers.onnx.translating import to_onnx
from qatkit.deploy.writers.tracing import trace
from qatkit.deploy.writers.writer import GraphWriter
from qatkit.deploy.writers.written import Written
from qatkit.formats.format import Format
from qatkit.recording.calls import ROLES
from qatkit.support.errors import QuantizationError

EXTERNAL_DATA_FROM = 2**31 - 2**26
"""Protobuf holds 2 GiB at most. From this many bytes of weights on they go into ``<file>.data``."""
_SHARED_FROM = 1024  # Bytes. A runtime has to find shapes in the graph itself.


@dataclass
class OnnxWriter(GraphWriter):
    """The writer for one runtime.

    Attributes:
        violations: yields each node of a file that breaks one of the runtime's rules, with a sentence on that.
    """

    dialect: OnnxDialect
    violations: Callable[[Path], Iterator[tuple[str, str]]] = lambda path: iter(())
    transposes_bytes: bool = False

    def lowering(self, frozen: FrozenModel) -> OnnxMarkers:
        lowering = OnnxMarkers(frozen, self.dialect)
        lowering.shortcut = None if folds_bytes(frozen) else tracing_repeats_once(frozen)
        return lowering

    def write_trace(self, frozen: FrozenModel, program: ExportedProgram, lowering: Any, path: Path) -> Written:
        try:
            model = to_onnx(frozen, program)
        except QuantizationError:
            if lowering.shortcut is None:
                raise
            lowering.shortcut = None
            model = to_onnx(frozen, trace(frozen, lowering))
        shown_by, taps, weight_names = lower(model, frozen, self.dialect)
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        data = f"{path.name}.data" if size >= EXTERNAL_DATA_FROM and frozen.shared_data is None else None
        if frozen.shared_data is not None:
            _move_weights(model, frozen.shared_data)
        ir.save(model, path, format="protobuf", external_data=data)
        inputs = {name: shape_of(value) for name, value in zip(frozen.inputs, model.graph.inputs, strict=True)}
        return Written(
            [path] if data is None else [path.with_name(data), path],
            inputs,
            violation=next(self.violations(path), None),
            tapped=functools.partial(tapped_copy, path, taps),
            shown_by=shown_by,
            weight_names=weight_names,
        )

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        dialect, blocked = self.dialect, format.granularity == "block"
        if format.block_size and kind != "embedding":
            scales *= format.block_size // dialect.stored_block(format.block_size)
        is_product = kind in ROLES and kind != "embedding"
        packs = blocked or dialect.nibbles == "cast" or (dialect.nibbles == "packed" and is_product)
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


# ONNX Runtime 1.23 makes a MatMulNBits of blocks of 512, and has no kernel for that.
ONNXRUNTIME = OnnxWriter(
    OnnxDialect(saturates=True, computes_on_codes=True, longest_block=256, barriers=True, fuses=True)
)
VNNI = OnnxWriter(ONNXRUNTIME.dialect._replace(saturates=False))
# A second reader of an activation's codes would keep OpenVINO from fusing Q/DQ, and so from its integer kernels.
OPENVINO = OnnxWriter(OnnxDialect(blocks="split", shows_codes=False))
QNN = OnnxWriter(OnnxDialect(nibbles="packed", qdq_groups=True, is_qnn=True), transposes_bytes=True)
TENSORRT = OnnxWriter(OnnxDialect(nibbles="bytes", blocks="padded"), tensorrt_rules.sentences)
