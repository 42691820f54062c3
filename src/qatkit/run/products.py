"""Running a layer whose operands have been rounded: on their codes where that is exact and faster, or else in float."""

import functools
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import Codes, Grid, products
from qatkit.kernels.products import Geometry
from qatkit.recording.calls import ROLES, Call
from qatkit.run.saved_tensors import run_saving_codes
from qatkit.run.weights import SimulatedWeight


def run_layer(call: Call, x: Tensor, grid: Grid | None, codes: Codes | None, weight: SimulatedWeight) -> Any:
    """``grid`` and ``codes`` are those of the input ``x``. Backward gets one byte for each element, where it can."""
    if grid is not None and weight.grid is not None:
        call = _on_codes(call, x, grid, weight.values, weight.grid) or call
    if (codes is None and weight.codes is None) or not torch.is_grad_enabled():
        return call.run()
    return run_saving_codes(call, [(x, codes), (weight.values, weight.codes)])


def _on_codes(call: Call, x: Tensor, grid: Grid, weight: Tensor, codes: products.WeightGrid) -> Call | None:
    """Multiply the codes, and return the call that gives the result its gradients."""
    if "out" in call.kwargs or x.is_nested:
        return None
    geometry = None
    if call.kind == "conv":
        if (geometry := _geometry(call, weight)) is None:
            return None
    elif call.kind in ("matmul", "addmm") and weight.dim() == 2 and not call.kwargs.keys() & {"alpha", "beta"}:
        weight = weight.T
    elif call.kind != "linear":
        return None
    if not products.repays(x.device.type, x.shape, weight.shape, geometry):
        return None
    bias = call.get(ROLES[call.kind].bias)
    y = products.multiply(x, grid, weight, codes, bias, geometry)
    return None if y is None else Call(products.with_gradients, call.kind, (y, x, weight, bias, geometry), {})


def _geometry(call: Call, weight: Tensor) -> Geometry | None:
    given = call.args[3:]
    if len(given) < len(Geometry._fields):
        defaults = zip(Geometry._fields, (1, 0, 1, 1), strict=True)
        given = [call.option(place, name, default) for place, (name, default) in enumerate(defaults, 3)]
    return _for_each_axis(weight.shape[2:], *[tuple(one) if type(one) is list else one for one in given])


@functools.lru_cache(1024)
def _for_each_axis(kernel: torch.Size, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry | None:
    """Return None for a padding that is longer on one side."""

    def repeated(option: Any) -> tuple[int, ...]:
        numbers = tuple(map(int, option)) if isinstance(option, tuple) else (int(option),)
        return numbers * len(kernel) if len(numbers) == 1 else numbers

    if padding == "same":
        reaches = [step * (size - 1) for step, size in zip(repeated(dilation), kernel, strict=False)]
        if any(reach % 2 for reach in reaches):
            return None
        padding = tuple(reach // 2 for reach in reaches)
    stride, padding, dilation = map(repeated, (stride, 0 if padding == "valid" else padding, dilation))
    is_valid = len(stride) == len(padding) == len(dilation) == len(kernel) and min(*stride, *dilation) > 0
    return Geometry(stride, padding, dilation, groups) if is_valid and min(padding) >= 0 else None
