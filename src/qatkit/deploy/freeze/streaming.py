"""Running a language model's layers on their frozen weights, of which only a piece is in memory at a time."""

import torch
from torch import Tensor

from qatkit.formats.pieces import row_pieces
from qatkit.formats.tensor import QuantizedTensor
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call, output_axis
from qatkit.support import scratch

PRODUCTS = ("linear", "addmm", "matmul")
RESIDENT_STACK = 1 << 26  # The weights of a stack that may be in memory although its model is not.


class StreamedLayers:
    """Serves one run of a model.

    Attributes:
        is_mapped: whether the model's weights lie in files.
        device: where products are computed, if not where their inputs are.
    """

    def __init__(self, is_mapped: bool, device: torch.device | None = None) -> None:
        self.is_mapped, self.device = is_mapped, device
        self._stacks: dict[str, Tensor] = {}

    def layer(self, site: Site, call: Call, weight: QuantizedTensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a weighted op's result for the input ``x``, with the weight's values in ``dtype``."""
        bias = call.get(ROLES[site.kind].bias)
        has_rows = weight.codes.dim() == 2 and weight.groups.axis is not None and weight.zero_point is None
        if has_rows and site.kind == "embedding":
            return weight.rows(x.flatten()).dequantize().to(dtype).unflatten(0, x.shape)
        if not has_rows or site.kind not in PRODUCTS:
            return call.run_on(x, weight.dequantize().to(dtype), bias)
        device = self.device or x.device
        there, result = x.to(device), None
        for some in row_pieces(weight.matrix_shape):
            values = weight.rows(some).to(device).dequantize().to(dtype)
            own_bias = None if bias is None else bias[..., some].to(device)
            part = call.run_on(there, values.t() if output_axis(site.kind) else values, own_bias)
            if result is None:
                result = x.new_empty((*part.shape[:-1], weight.matrix_shape[0]), dtype=part.dtype)
            result[..., some] = part.to(x.device)
        assert result is not None
        return result

    def stack(self, weight: QuantizedTensor, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Return all experts' matrices, among which the model picks by itself. Only one module's are kept."""
        module = weight.name.rpartition(".")[0]
        self._stacks = {name: kept for name, kept in self._stacks.items() if name.rpartition(".")[0] == module}
        if weight.name not in self._stacks:
            shape, is_large = weight.matrix_shape, self.is_mapped and like.is_cpu and like.numel() > RESIDENT_STACK
            rows = scratch.zeros(shape, dtype) if is_large else like.new_empty(shape, dtype=dtype)
            for some in row_pieces(shape):
                rows[some] = weight.rows(some).dequantize()
            self._stacks[weight.name] = weight.groups.from_rows(rows, weight.codes.shape)
        return self._stacks[weight.name]
