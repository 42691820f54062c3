"""The trace of a frozen model with a marker at each activation, each weight and each result that stays in float."""

from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.standard_ops import run_layer
from qatkit.deploy.writers.tracing import Lowering
from qatkit.kernels import Grid
from qatkit.recording.calls import ROLES, Call


@torch.library.custom_op("qatkit::marked", mutates_args=())
def marked(x: Tensor, role: str, index: int) -> Tensor:
    return x.clone()


marked.register_fake(lambda x, role, index: torch.empty_like(x))
MARKED = torch.ops.qatkit.marked.default


def is_marker(node: Any, role: str) -> bool:
    """Whether an argument in a trace is a marker in this role. Its own arguments are those of ``marked``."""
    return getattr(node, "target", None) is MARKED and node.args[1] == role


class ProgramMarkers(Lowering):
    """``weights`` has each as its op takes it. A matrix has a row for each output."""

    def __init__(self, frozen: FrozenModel) -> None:
        super().__init__(frozen)
        self.own_grids = set(self.activations)
        self.weights = {
            index: layer.weight.transposed() if layer.site.kind in ("matmul", "addmm") else layer.weight
            for index, layer in self.layers.items()
        }
        # Worked out now, since tensors have no values during the trace.
        self.values = {index: weight.dequantize().contiguous() for index, weight in self.weights.items()}
        self.biases = {index: layer.float_bias() for index, layer in self.layers.items()}

    def activation(self, index: int, x: Tensor, grid: Grid) -> Tensor:
        return marked(x, "activation", index)

    def activation_at(self, node: Any) -> int | None:
        return node.args[2] if is_marker(node, "activation") else None

    def weight(self, index: int) -> Tensor:
        return marked(self.values[index], "weight", index)

    def layer(self, index: int, call: Call, input: int | None) -> Any:
        layer = self.layers[index]
        bias = self.biases[index] if layer.own_bias else call.get(ROLES[call.kind].bias)
        y = run_layer(call, self.weight(index), bias, layer.own_bias)
        return y if layer.site.result else marked(y, "result", index)
