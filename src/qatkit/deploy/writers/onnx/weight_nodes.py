"""Weights and biases in an ONNX file: their integer initializers, and the nodes that dequantize them."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.runtimes.runtime import WeightNames
from qatkit.deploy.writers.onnx.builder import DQ, DequantizeInputs, OnnxBuilder, OnnxDialect, numpy_type
from qatkit.formats.pieces import in_pieces
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels.rows import pair_sums
from qatkit.passes.freezing import FrozenLayer
from qatkit.recording.calls import CELLS, RECURRENT

_SAFE_PAIR = 128  # 255 × 128 still fits the 16-bit sum of a pair of products.
_SHORTEST_BLOCK = 8  # Below this, float32 scales outweigh their 4-bit codes.


def _may_overflow(weight: QuantizedTensor) -> bool:
    """Whether two signed codes whose products a kernel adds may exceed 16 bits."""
    codes, (axis, block) = weight.codes, weight.groups
    if (axis, block) == (1, codes.shape[-1]):  # A table's rows, which a tied layer has as its channels.
        axis, block = 0, None
    if 2 * max(int(codes.max()), -int(codes.min())) <= _SAFE_PAIR:
        return False
    if axis is None or block is not None or codes.dim() < 2 or (axis and codes.dim() > 2):
        return True
    sums = (pair_sums(piece.float()).abs() for piece in in_pieces(codes.movedim(axis, 0)))
    return any(bool((piece > _SAFE_PAIR).any()) for piece in sums)


class WeightNodes:
    """Writes a frozen model's layers, which it knows by index.

    Attributes:
        names: where each layer's weight has gone.
        in_half: the recurrent layers that QNN runs in float16, which is too coarse to compare their own results.
    """

    def __init__(self, builder: OnnxBuilder, layers: dict[int, FrozenLayer], dialect: OnnxDialect) -> None:
        self.constant, self.emit, self.layers, self.dialect = builder.constant, builder.emit, layers, dialect
        self.numbers = builder.numbers
        self.names: dict[int, WeightNames] = {}
        self.unpacked: dict[tuple[ir.Value, Any], ir.Value] = {}
        self.in_half = {i for i, layer in layers.items() if dialect.is_qnn and layer.site.kind in RECURRENT | CELLS}

    def stored(self, weight: QuantizedTensor, *, packed: bool) -> DequantizeInputs:
        """Return a weight's initializers. Codes of 4 bits or fewer go two to a byte, and stay so if ``packed``."""
        codes = (weight.codes if weight.is_integer else weight.codes.view(torch.uint8)).numpy()
        zero = None if weight.zero_point is None else weight.zero_point.numpy()
        if not weight.is_integer:
            codes, zero = codes.view(numpy_type(weight.codes.dtype)), np.zeros(weight.scale.shape)
        elif weight.bits > 8:
            codes = codes.astype(np.int16 if zero is None else np.uint16)
        elif zero is None and self.dialect.saturates and _may_overflow(weight):
            codes, zero = codes.view(np.uint8) ^ np.uint8(128), np.full(weight.scale.shape, 128)
        if zero is None and weight.groups.block is None:
            zero = np.zeros(weight.scale.shape)
        dtype, nibbles = codes.dtype, _nibble_type(weight)
        if nibbles is not None and packed:
            dtype = nibbles.numpy()
        if nibbles is not None and not packed and self.dialect.nibbles == "cast":
            stored = self.unpacking(weight, codes, nibbles)
        else:
            stored = self.constant(f"{weight.name}.codes", codes.astype(dtype, copy=False))
        scale = self.constant(f"{weight.name}.scale", weight.scale)
        if zero is None:
            return DequantizeInputs(stored, scale, None)
        zero_point = self.constant(f"{weight.name}.zero_point", zero.astype(codes.dtype).astype(dtype))
        return DequantizeInputs(stored, scale, zero_point)

    def unpacking(self, weight: QuantizedTensor, codes: np.ndarray, nibbles: ir.DataType) -> ir.Value:
        """Store nibbles and return the bytes that integer kernels take. The runtime folds these nodes on loading."""
        wide, signs = int(ir.DataType.from_numpy(codes.dtype)), None
        if nibbles == ir.DataType.INT4 and codes.max() > 7:
            # A negative gamma has turned -8 into 8 in some channels, so those are stored negated.
            others = tuple(axis for axis in range(codes.ndim) if axis != weight.groups.axis)
            signs = np.where(codes.max(others, keepdims=True) > 7, -1, 1).astype(np.int32)
        small = self.constant(
            f"{weight.name}.codes", (codes if signs is None else codes * signs).astype(nibbles.numpy())
        )
        factors = None if signs is None else self.constant(f"{weight.name}.signs", signs)
        if (small, factors) not in self.unpacked:
            value = small
            if factors is not None:
                value = self.emit("Cast", f"{small.name}.widened", small, to=int(ir.DataType.INT32))
                value = self.emit("Mul", f"{small.name}.signed", value, factors)
            self.unpacked[small, factors] = self.emit("Cast", f"{small.name}.unpacked", value, to=wide)
        return self.unpacked[small, factors]

    def weight(self, index: int, transposed: bool) -> ir.Value:
        if index in self.in_half:
            return self.float_weight(index)
        weight = self.layers[index].weight
        weight = weight.transposed() if transposed else weight
        shape = weight.codes.shape
        weight = _in_blocks_for(self.dialect, weight)
        layout = {"axis": weight.groups.axis, "block_size": weight.groups.block}
        attributes = {name: value for name, value in layout.items() if value is not None}
        # A negative gamma turns -8 into 8, and such a layer stays in bytes.
        has_nibbles = self.dialect.nibbles == "packed" and int(weight.codes.max()) < 8
        stored = self.stored(weight, packed=weight.groups.block is not None or has_nibbles)
        result = self.emit("DequantizeLinear", f"{weight.name}.values", *stored, **attributes)
        self.names[index] = WeightNames(stored.codes.name or "", result.name or "")
        if weight.codes.shape != shape:
            starts, ends = (self.constant(f"{weight.name}.corner", np.array(corner)) for corner in ((0, 0), shape))
            result = self.emit("Slice", f"{weight.name}.unpadded", result, starts, ends)
        return result

    def float_weight(self, index: int) -> ir.Value:
        """Store codes for an op that QNN runs in float. ONNX Runtime makes floats of them as it loads the file."""
        weight = self.layers[index].weight
        codes = self.constant(f"{weight.name}.codes", weight.codes)
        if (codes, weight.name) not in self.unpacked:
            floats = self.emit("Cast", f"{weight.name}.floats", codes, to=int(ir.DataType.FLOAT))
            scale = self.constant(f"{weight.name}.scale", weight.scale.reshape(-1, 1))
            self.unpacked[codes, weight.name] = self.emit("Mul", f"{weight.name}.values", floats, scale)
        values = self.unpacked[codes, weight.name]
        self.names[index] = WeightNames(codes.name or "", values.name or "")
        return values

    def columns(self, index: int) -> DequantizeInputs:
        """Return a weight with a column for each output.

        It is stored with a row for each, as a tied embedding is. The runtime transposes it when it loads the file.
        """
        layer = self.layers[index]
        stored = self.stored(layer.weight.transposed() if layer.site.axis else layer.weight, packed=False)
        self.names[index] = WeightNames(stored.codes.name or "", "")
        return stored._replace(codes=self.emit("Transpose", f"{layer.weight.name}.columns", stored.codes))

    def bias(self, index: int) -> ir.Value:
        site, _, _, bias, scale, _ = self.layers[index]
        assert bias is not None
        stored = self.constant(f"{site.name}.bias", bias)
        if scale is None:
            return stored
        steps = self.constant(f"{site.name}.bias.scale", scale)
        return self.emit("DequantizeLinear", f"{site.name}.bias.values", stored, steps, axis=0)

    def lookup(self, index: int, ids: Any) -> ir.Value:
        """Gather the rows as integers and scale only those, since a runtime would dequantize the whole table."""
        weight = self.layers[index].weight
        name, (axis, block) = weight.name, weight.groups
        if self.dialect.is_qnn:
            return self.lookup_with_one_scale(index, ids)
        if not self.dialect.computes_on_codes or not weight.is_integer:  # Gather takes no FP8.
            return self.emit("Gather", f"{name}.rows", self.weight(index, transposed=False), ids)
        # A product needs blocks as [inputs, outputs], so a table that is tied to one is stored that way round.
        turned = block is not None and any(
            layer.site.kind == "linear" and layer.weight.name == name for layer in self.layers.values()
        )
        if axis is not None and block is None:
            weight = weight._replace(groups=weight.groups._replace(axis=1, block=weight.codes.shape[1]))
        codes, scale, zero = self.stored(weight.transposed() if turned else weight, packed=False)
        self.names[index] = WeightNames(codes.name or "", "")

        def gather(part: str, table: ir.Value | None) -> ir.Value | None:
            if table is not None and turned:
                table = self.emit("Transpose", f"{name}.table", table, perm=[1, 0])
            return None if table is None else self.emit("Gather", f"{name}.{part}", table, ids)

        rows = gather("rows", codes)
        if axis is None:
            return self.emit("DequantizeLinear", f"{name}.values", rows, scale, zero)
        grid = [gather("row_grid", table) for table in (scale, zero) if table is not None]
        if block is None:
            last = self.constant("last_axis", np.array([-1]))
            grid = [self.emit("Unsqueeze", f"{name}.row_grid", values, last) for values in grid]
        return self.emit("DequantizeLinear", f"{name}.values", rows, *grid, axis=-1, block_size=weight.groups.block)

    def lookup_with_one_scale(self, index: int, ids: Any) -> ir.Value:
        """QNN gathers only from a table with one scale. So the codes get a scale of 1, and each row's own follows."""
        weight = self.layers[index].weight
        name, (codes, scales, _) = weight.name, self.stored(weight, packed=False)
        self.names[index] = WeightNames(codes.name or "", "")
        unit = self.numbers(1, np.float32), self.numbers(0, np.int8)
        rows = self.emit("Gather", f"{name}.rows", self.emit(DQ, f"{name}.table", codes, *unit), ids)
        if weight.scale.numel() > 1:
            scales = self.emit(
                "Gather", f"{name}.row_scales", self.constant(f"{name}.scale", weight.scale.view(-1, 1)), ids
            )
        return self.emit("Mul", f"{name}.values", rows, scales)


def _in_blocks_for(dialect: OnnxDialect, weight: QuantizedTensor) -> QuantizedTensor:
    """Return the weight in blocks that a runtime takes: shorter ones with their scales repeated, or padded rows."""
    axis, block = weight.groups
    if axis is None or block is None:
        return weight
    length = weight.codes.shape[axis]
    shorter = math.gcd(block, length) if dialect.blocks == "split" else dialect.stored_block(block)
    if length % block and (dialect.blocks == "padded" or (dialect.blocks == "split" and shorter < _SHORTEST_BLOCK)):
        filler = weight.codes.narrow(axis, -1, 1)
        return weight._replace(codes=torch.cat([weight.codes, *[filler] * (-length % block)], axis))
    count = math.ceil(length / shorter)

    def repeated(table: Tensor) -> Tensor:
        return table.repeat_interleave(block // shorter, axis).narrow(axis, 0, count)

    zero = None if weight.zero_point is None else repeated(weight.zero_point)
    return weight._replace(scale=repeated(weight.scale), zero_point=zero, groups=weight.groups._replace(block=shorter))


def _nibble_type(weight: QuantizedTensor) -> ir.DataType | None:
    """Return the 4-bit type that holds a weight's codes, if one does."""
    if weight.bits > 4:
        return None
    return ir.DataType.INT4 if weight.zero_point is None else ir.DataType.UINT4
