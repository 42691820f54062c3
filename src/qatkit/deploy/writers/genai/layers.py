"""The weighted layers of a decoder, on ONNX Runtime's block-quantized and integer ops."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.named_layers import NamedLayer
from qatkit.deploy.writers.onnx.builder import OnnxBuilder
from qatkit.deploy.writers.written import Tap
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import SMALLEST_SCALE

_FLOAT, _MIDDLE = int(ir.DataType.FLOAT), 128
INT8_INPUTS = 4  # The accuracy level at which MatMulNBits and QMoE round their input to int8, block by block.


class Layers(OnnxBuilder):
    """Equal initializers are stored once, and so is a head that is tied to the embedding.

    Attributes:
        taps: by site.
    """

    def __init__(self, graph: ir.Graph, frozen: FrozenModel) -> None:
        super().__init__(graph)
        self.set_aside = frozen.set_aside
        self.taps: dict[str, Tap] = {}

    def floats(self, name: str, tensor: Tensor) -> ir.Value:
        """Store floats in the type that they have. The runtime widens them when it loads the file."""
        tensor = self.set_aside({name: tensor.detach().cpu().contiguous()})[name]
        if tensor.dtype == torch.bfloat16:
            stored = self.constant(name, tensor.view(torch.int16).numpy().view(ir.DataType.BFLOAT16.numpy()))
        else:
            stored = self.constant(name, tensor)
        return stored if tensor.dtype == torch.float32 else self.emit("Cast", f"{name}.wide", stored, to=_FLOAT)

    def lookup(self, name: str, layer: NamedLayer, ids: ir.Value) -> ir.Value:
        if isinstance(layer.weight, Tensor):
            return self.emit("Gather", name, self.floats(f"{name}.weight", layer.weight), ids)
        codes, scales = self.stored(name, [weight := layer.weight])
        if block := weight.groups.block:
            rows = self.emit("Reshape", f"{name}.rows", codes, self.numbers([weight.matrix_shape[0], -1]))
            layout = {"bits": weight.bits, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
            y = self.emit("ort.GatherBlockQuantized", name, rows, ids, scales, **layout)
        else:
            rows = self.emit("Cast", name, self.emit("Gather", name, codes, ids), to=_FLOAT)
            steps = self.emit("Unsqueeze", name, self.emit("Gather", name, scales, ids), self.numbers([-1]))
            y = self.emit("Mul", name, self.emit("Sub", name, rows, self.numbers(_MIDDLE, np.float32)), steps)
        self.taps[layer.site] = Tap(y.name or "")
        return y

    def product(self, name: str, x: ir.Value, layers: list[NamedLayer], biases: list[Tensor | None]) -> ir.Value:
        """Return the layers' results side by side, from one product if their formats agree."""
        if len({_format(layer) for layer in layers}) > 1:
            parts = [self.product(name, x, [layer], [bias]) for layer, bias in zip(layers, biases, strict=True)]
            return self.emit("Concat", name, *parts, axis=-1)
        weights: list[Any] = [layer.weight for layer in layers]
        heights = [len(w) if isinstance(w, Tensor) else w.matrix_shape[0] for w in weights]
        bias = None
        if any(part is not None for part in biases):
            whole = [
                torch.zeros(n, device="cpu") if b is None else b.cpu() for b, n in zip(biases, heights, strict=True)
            ]
            bias = self.floats(f"{name}.bias", torch.cat(whole).float())
        if isinstance(first := weights[0], Tensor):
            matrix = self.floats(f"{name}.weight", torch.cat(weights) if len(weights) > 1 else first)
            y = self.emit("MatMul", name, x, self.emit("Transpose", name, matrix))
        elif first.groups.block:
            sizes = {
                "K": first.matrix_shape[1],
                "N": sum(heights),
                "bits": first.bits,
                "block_size": first.groups.block,
            }
            stored = self.stored(name, weights)
            y = self.emit("ort.MatMulNBits", name, x, *stored, None, None, bias, **sizes, accuracy_level=INT8_INPUTS)
            bias = None
        else:
            y = self._by_channel(name, x, *self.stored(name, weights), rounds=layers[0].input is not None)
        y = y if bias is None else self.emit("Add", name, y, bias)
        for index, layer in enumerate(layers):
            self.taps[layer.site] = Tap(y.name or "", columns=slice(sum(heights[:index]), sum(heights[: index + 1])))
        return y

    def _by_channel(self, name: str, x: ir.Value, codes: ir.Value, scales: ir.Value, *, rounds: bool) -> ir.Value:
        """Both operands are uint8, whose kernels are exact on every CPU."""
        middle, columns = self.numbers(_MIDDLE, np.uint8), self.emit("Transpose", f"{name}.columns", codes)
        if not rounds:
            centered = self.emit(
                "Sub", name, self.emit("Cast", name, columns, to=_FLOAT), self.numbers(_MIDDLE, np.float32)
            )
            return self.emit("MatMul", name, x, self.emit("Mul", name, centered, scales))
        peaks = self.emit("ReduceMax", name, self.emit("Abs", name, x), self.numbers([-1]))
        steps = self.emit("Div", name, peaks, self.numbers(127, np.float32))
        steps = self.emit("Max", f"{name}.steps", steps, self.numbers(SMALLEST_SCALE, np.float32))
        one = self.numbers(1, np.float32)
        ratios = self.emit("QuantizeLinear", name, self.emit("Div", name, x, steps), one, middle)
        y = self.emit("ort.MatMulIntegerToFloat", name, ratios, columns, one, scales, middle, middle)
        return self.emit("Mul", name, y, steps)

    def stored(
        self, name: str, weights: list[QuantizedTensor], stacked: Tensor | None = None
    ) -> tuple[ir.Value, ir.Value]:
        """Return the codes of the weights' rows, and their scales.

        For a stack, ``stacked`` has the indices of each expert's rows.
        """
        order = None if stacked is None else stacked.flatten()
        pieces = [(_packed(rows), rows.scale.half()) for weight in weights for rows in weight.pieces(order)]
        codes, scales = map(torch.cat, zip(*pieces, strict=True))
        if stacked is not None:
            codes, scales = codes.reshape(*stacked.shape, -1), scales.reshape(*stacked.shape, -1)
        codes = self.set_aside({name: codes})[name]
        return self.constant(f"{name}.codes", codes), self.floats(f"{name}.scales", scales)


def _packed(rows: QuantizedTensor) -> Tensor:
    """Return unsigned codes around their middle, two to a byte if they have 4 bits."""
    codes = rows.codes.cpu().view(torch.uint8) + 2 ** (rows.bits - 1)
    codes = codes.unflatten(1, (-1, rows.groups.block)) if rows.groups.block else codes
    return codes[..., ::2] | codes[..., 1::2] << 4 if rows.bits == 4 else codes


def _format(layer: NamedLayer) -> Any:
    weight = layer.weight
    return weight.dtype if isinstance(weight, Tensor) else (weight.bits, weight.groups.block, layer.input is None)
