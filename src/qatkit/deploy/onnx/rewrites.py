"""Stand-ins, during tracing, for the ops that torch.export traces at one length only, or that fail to translate."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# For each op: its ONNX name and attributes, and PyTorch's gates in ONNX's order.
_RECURRENT: dict[Any, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    torch.lstm: ("LSTM", {}, (0, 3, 1, 2)),
    torch.gru: ("GRU", {"linear_before_reset": 1}, (1, 0, 2)),
    torch.rnn_tanh: ("RNN", {}, (0,)),
    torch.rnn_relu: ("RNN", {"activations": ["Relu"]}, (0,)),
}


def _recurrent(func: Any) -> Callable[..., Any]:
    op, attributes, order = _RECURRENT[func]

    def gates(tensor: Tensor) -> Tensor:
        parts = tensor.chunk(len(order))
        return torch.cat([parts[gate] for gate in order])

    def run(*args: Any) -> Any:
        if not isinstance(args[3], bool):  # A packed sequence.
            return func(*args)
        x, state, flat, has_bias, layers, _, _, bidirectional, batch_first = args
        states, directions, each = list(state) if op == "LSTM" else [state], 1 + bidirectional, 4 if has_bias else 2
        if len(flat) != layers * directions * each:  # Projections, which ONNX's LSTM lacks.
            return func(*args)
        x, hidden, finals = x.transpose(0, 1) if batch_first else x, flat[1].shape[1], []
        settings = {
            name: value * directions if isinstance(value, list) else value for name, value in attributes.items()
        }
        settings |= {"hidden_size": hidden, "direction": "bidirectional" if bidirectional else "forward"}
        for layer in range(layers):
            own = flat[layer * directions * each : (layer + 1) * directions * each]
            w, r, *biases = (torch.stack([gates(tensor) for tensor in own[k::each]]) for k in range(each))
            initial = [part[layer * directions : (layer + 1) * directions] for part in states]
            y, *final = torch.onnx.ops.symbolic_multi_out(
                op,
                (x, w, r, torch.cat(biases, 1) if biases else None, None, *initial),
                settings,
                dtypes=[x.dtype] * (1 + len(states)),
                shapes=[(x.shape[0], directions, x.shape[1], hidden), *(part.shape for part in initial)],
            )
            x = y.transpose(1, 2).flatten(2)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    return run


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    def pair(first: int, size: Any) -> tuple[int, int]:
        return first, size if isinstance(size, int) else size[0]

    window = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return F.max_pool2d(input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def _subtract_from(x: Tensor, other: Any) -> Tensor:
    """The exporter can't promote the types of a float less an integer tensor."""
    return -x.to(torch.result_type(x, other)) + other


REWRITES: dict[Any, Callable[..., Any]] = {
    **{func: _recurrent(func) for func in _RECURRENT},
    Tensor.__rsub__: _subtract_from,
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
}
