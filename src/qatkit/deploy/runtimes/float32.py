"""Running a PyTorch model that is stored in 16 bits in float32, without a wider copy of its weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qatkit.formats.pieces import row_pieces
from qatkit.recording.calls import Call, kind_of
from qatkit.recording.inputs import Inputs
from qatkit.run.runner import map_expert_rows

_TAKES_ONE_TYPE = frozenset({"layer_norm", "rms_norm", "linear", "addmm", "matmul", "conv"})
_HALVES = (torch.bfloat16, torch.float16)


def in_float32(call: Call, run: Callable[[Call], Any]) -> Any:
    """Run one op of a model that is stored in 16 bits."""
    if call.kind in _TAKES_ONE_TYPE or call.kind.startswith("grouped_mm"):
        original = call.func  # The operands stay as they are until then, since a site is known by its weight.
        widen = _linear_in_pieces if call.kind == "linear" else _widened_op
        call.func = functools.partial(widen, original)
    given: Any = call.args[0] if call.args else None
    result = run(call)
    if call.kind in ("to", "type_as") and given.dtype == torch.float32 and given.dim() > 1 and result.dtype in _HALVES:
        return given.to(result.device)  # The model has cast an activation to the type of a weight.
    return result.float() if call.kind == "embedding" else result


def _widened_op(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return Inputs(args, kwargs).map(_widened).call(op)


def _linear_in_pieces(linear: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """A head that stays in float is the model's largest tensor."""
    if kwargs or args[1].dim() != 2 or args[1].dtype not in _HALVES:
        return _widened_op(linear, *args, **kwargs)
    x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
    result = x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    for some in row_pieces(weight.shape):
        result[..., some] = _widened_op(linear, x, weight[some], *(() if bias is None else (bias[some],)))
    return result


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


class Float32(TorchFunctionMode):
    """Runs a model in float32. While experts run, ``round_rows`` may be set to quantize their inputs."""

    round_rows: Callable[[Tensor, Tensor], Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, kind_of(func), args, kwargs or {})
        if self.round_rows is not None:
            map_expert_rows(call, self.round_rows)
        return in_float32(call, Call.run)
