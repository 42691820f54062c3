"""Stand-ins, during tracing, for the ops that torch.export traces at one length only, or that translate badly."""

import math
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
        states, directions = list(state) if op == "LSTM" else [state], 1 + bidirectional
        each, hidden, finals = len(flat) // (layers * directions), states[-1].shape[-1], []
        projects, x = each % 2, x.transpose(0, 1) if batch_first else x
        settings = {
            name: value * directions if isinstance(value, list) else value for name, value in attributes.items()
        }
        settings |= {"hidden_size": hidden, "direction": "bidirectional" if bidirectional else "forward"}
        for layer in range(layers):
            own = flat[layer * directions * each : (layer + 1) * directions * each]
            w, r, *biases = (torch.stack([gates(tensor) for tensor in own[k::each]]) for k in range(each - projects))
            initial = [part[layer * directions : (layer + 1) * directions] for part in states]
            if projects:
                projection = torch.stack(own[each - 1 :: each])
                x, w = _with_first_state(x, w, r, initial[0])
                r, initial[0] = r @ projection, torch.zeros_like(initial[1])
            y, *final = torch.onnx.ops.symbolic_multi_out(
                op,
                (x, w, r, torch.cat(biases, 1) if has_bias else None, None, *initial),
                settings,
                dtypes=[x.dtype] * (1 + len(states)),
                shapes=[(x.shape[0], directions, x.shape[1], hidden), *(part.shape for part in initial)],
            )
            if projects:
                y, final[0] = y @ projection.mT, final[0] @ projection.mT
            x = y.transpose(1, 2).flatten(2)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    return run


def _with_first_state(x: Tensor, w: Tensor, r: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Return an LSTM's input and input weights with its first state as more features, which one step alone has.

    ONNX's LSTM has no ``proj_size``, so the projection goes into the recurrent weights. The first state has not been
    through it.
    """
    steps = torch.arange(x.shape[0]).view(-1, 1, 1)
    states = [state * (steps == step) for state, step in zip(first, (0, x.shape[0] - 1), strict=False)]
    sides = torch.eye(len(first)).view(-1, len(first), 1, 1)
    return torch.cat([x, *states], 2), torch.cat([w, *(r * side for side in sides)], 2)


def _average_pool(func: Any, rank: int) -> Callable[..., Any]:
    """Runtimes count the part of a window that hangs over the padded edge, and ONNX has no ``divisor_override``."""

    def run(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if not ceil_mode and divisor_override is None:
            return func(input, kernel_size, stride or kernel_size, padding, False, count_include_pad)
        given = (kernel_size, stride or kernel_size, padding)
        kernels, strides, pads = ([*v] * (rank // len(v)) if isinstance(v, tuple | list) else [v] * rank for v in given)
        # So much more on the right lets whole windows cover what ceil_mode does, whatever the size.
        extra = [min(s - 1, k - 1 - p) * ceil_mode for k, s, p in zip(kernels, strides, pads, strict=True)]
        margins = [side for pad in reversed(pads) for side in (pad, pad)]
        overhang = [side for more in reversed(extra) for side in (0, more)]

        def mean(x: Tensor, fill: float) -> Tensor:
            return func(F.pad(F.pad(x, margins, value=fill), overhang), kernels, strides)

        if divisor_override is not None:
            return mean(input, 0.0) * (math.prod(kernels) / divisor_override)
        return mean(input, 0.0) / mean(input.new_ones(1, 1, *input.shape[-rank:]), float(count_include_pad))[0]

    return run


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The exporter takes four axes and no fewer."""
    missing = 4 - max(x.dim() for x in (query, key, value))
    query, key, value = (x[(None,) * (4 - x.dim())] if x.dim() < 4 else x for x in (query, key, value))
    result = F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    return result[(0,) * missing] if missing > 0 else result


def spelled_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The form that ``attention.py`` fuses. As in PyTorch, a query that may see no key gets zeros."""
    if dropout_p or any(x.dim() != 4 for x in (query, key, value)):
        return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores, lowest = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale), torch.finfo(query.dtype).min
    if is_causal:
        causal = torch.arange(query.shape[2]).unsqueeze(1) >= torch.arange(key.shape[2])
        if attn_mask is None:
            return (scores + torch.where(causal, 0.0, lowest)).softmax(-1) @ value
        attn_mask = attn_mask & causal if attn_mask.dtype == torch.bool else torch.where(causal, attn_mask, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
    return (scores + bias.clamp_min(lowest)).softmax(-1) @ value * (bias.amax(-1, keepdim=True) > -math.inf)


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
    return torch.rsub(x, other) if x.is_floating_point() else -x.to(torch.result_type(x, other)) + other


def _index_mask_flatly(x: Tensor, index: Any) -> Tensor:
    """transformers spreads a mask with an index for each axis. QNN gathers only numbers, and along one axis."""
    parts = index if isinstance(index, tuple) else (index,)
    picks = len(parts) == x.dim() and all(isinstance(part, Tensor) and part.dtype == torch.int64 for part in parts)
    if x.dtype != torch.bool or not picks:
        return x[index]
    places: Any = sum(part % x.shape[axis] * math.prod(x.shape[axis + 1 :]) for axis, part in enumerate(parts))
    return x.float().flatten().index_select(0, places.flatten()).view(places.shape) > 0


def _layer_norm_by_rows(input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    """QNN's compiler gets a 16-bit layer wrong that follows a norm of exactly 16 rows."""
    if len(normalized_shape) > 1 or input.dim() < 2 or input.shape[-2] != 16:
        return F.layer_norm(input, normalized_shape, *args, **kwargs)
    return F.layer_norm(input.reshape(-1, 1, input.shape[-1]), normalized_shape, *args, **kwargs).reshape(input.shape)


FOR_QNN: dict[Any, Any] = {Tensor.__getitem__: _index_mask_flatly, F.layer_norm: _layer_norm_by_rows}
REWRITES: dict[Any, Callable[..., Any]] = {
    **{func: _recurrent(func) for func in _RECURRENT},
    **{func: _average_pool(func, rank) for rank, func in enumerate((F.avg_pool1d, F.avg_pool2d, F.avg_pool3d), 1)},
    F.scaled_dot_product_attention: _attention,
    Tensor.__rsub__: _subtract_from,
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
}
