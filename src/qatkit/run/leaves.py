"""The fast path for PyTorch's own layers, which run without interception once their site is known.

The forward of such a layer is known, so its call needs no frame, and the ``TorchFunctionMode`` can be off while it
runs. Each function here returns None, before it has done anything, if the call needs the plain path.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.plan import Scope, Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import Call
from qatkit.recording.frames import ScopedForward
from qatkit.run.saving import run_saving_codes
from qatkit.support.torch_internals import convolve, tensor_tables

Leaf = Callable[[Any, Tensor], Tensor | None]
"""Takes the runner and the layer's input."""

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_RECTIFIERS = {nn.ReLU: (0.0, math.inf), nn.ReLU6: (0.0, 6.0)}
# One op each, whose result is a new tensor that autograd does not save.
_ONE_OP = (*_NORMS, nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.Hardswish, nn.GELU)
_OTHERS = (nn.Dropout, nn.Dropout2d, nn.Identity, nn.Flatten, nn.LayerNorm, nn.GroupNorm, nn.SiLU, nn.Sigmoid, nn.Tanh)
_STOCK = {
    kind: getattr(kind, "forward", None) for kind in (*_ONE_OP, *_OTHERS, *_RECTIFIERS, *_CONVOLUTIONS, nn.Linear)
}
# A layer saves up to this many elements as floats, since codes would cost more time than they are worth.
SMALL = 1 << 15


def leaf_for(forward: ScopedForward, scope: Scope, quantizers: dict[str, Quantizer]) -> Leaf | None:
    """Return the shortcut for one call of a module, or None if the module or its site is not a simple one."""
    module: Any = forward.module
    sites = scope.all_sites()
    kind: Any = type(module)
    has_stock_forward = _STOCK.get(kind) is getattr(kind, "forward", 0) and not forward.replaced
    if not has_stock_forward or scope.decomposed or scope.calls or len(sites) > 1:
        return None
    site = sites[0] if sites else Site("", "")
    if site.observers or any(type(quantizers[name]) is not Quantizer for name in site.quantizers()):
        return None
    if kind is nn.Linear or kind in _CONVOLUTIONS:
        is_usual = any(site.weights) and set(site.inputs) <= {0} and getattr(module, "padding_mode", "zeros") == "zeros"
        op = F.linear if kind is nn.Linear else partial(convolve, module)
        return partial(_layer, module, site, op) if is_usual else None
    if not site.quantizers():
        return partial(_unquantized, module, kind.forward, kind in _NORMS)
    if site.output is not None and set(site.inputs) <= {0} and (kind in _RECTIFIERS or kind in _ONE_OP):
        return partial(_with_output, module, site, _RECTIFIERS.get(kind))
    return None


def _unquantized(module: nn.Module, forward: Any, is_norm: bool, run: Any, x: Tensor) -> Tensor | None:
    return None if is_norm and module.training and run.engine.batch_norm_frozen else forward(module, x)


def _with_output(module: Any, site: Site, clip: Any, run: Any, x: Tensor) -> Tensor | None:
    engine, in_place = run.engine, module.__dict__.get("inplace", False)
    if site.inputs and not (run.training and site.inputs[0] in run.made):
        return None
    if clip is None and (in_place or (module.training and engine.batch_norm_frozen)):
        return None
    if clip is not None and type(module) is nn.ReLU6 and (module.min_val, module.max_val) != clip:
        return None
    y = x if clip else type(module).forward(module, x)
    run.made.add(site.output)
    write = "must" if in_place else "never" if clip else "may"
    return run.handler.activation(run, engine.quantizers[site.output], y, clip, write, SMALL).values


def _layer(module: Any, site: Site, op: Any, run: Any, x: Tensor) -> Tensor | None:
    engine, parameters = run.engine, tensor_tables(module)[0]
    source, weight = site.inputs.get(0), parameters.get("weight")
    layer = engine.fast_path.layers.get(site.name)
    if layer is None or "bias" not in parameters or not layer.quantizer.enabled or engine.plan.dampening:
        return None
    if source is not None and not (source in run.step.grids and engine.quantizers[source].enabled):
        return None
    norm = layer.norm
    rounds = site.integer_bias and (norm is None or engine.batch_norm_frozen or not norm.training)
    operands = engine.fast_path.rounded_layer(
        engine, run.step, site, weight, parameters["bias"], source if rounds else None
    )
    if operands is None:
        return None
    if source is not None and not (run.training and source in run.made):
        x = run.handler.activation(run, engine.quantizers[source], x, None, "never", SMALL).values
    if x.numel() <= SMALL and operands.weight.numel() <= SMALL:
        y = op(x, operands.weight, operands.bias)
    else:
        codes = None if source is None else run.step.codes(run, source, x)
        call = Call(op, site.kind, (x, operands.weight, operands.bias), {})
        y = run_saving_codes(call, [(x, codes), (operands.weight, operands.recompute)])
    if site.output is None:
        return y
    run.made.add(site.output)
    write = "never" if site.kind == "linear" else "may"
    return run.handler.activation(run, engine.quantizers[site.output], y, None, write, SMALL).values
