"""PyTorch's own layers, whose one op is known without intercepting it.

A call of such a layer needs no frame, and the ``TorchFunctionMode`` can be off while it runs. Its op goes to its site
like any other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.plan import Scope, Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import Call, kind_of
from qatkit.recording.frames import ScopedForward

Leaf = Callable[[Any, Tensor], Tensor | None]
"""Takes the runner and the layer's input. It returns None, before it has done anything, if the call needs a frame."""

_CONVOLUTION = ("weight", "bias", "stride", "padding", "dilation", "groups")
_CALLS: dict[type, tuple[Any, tuple[str, ...]]] = {
    nn.Linear: (F.linear, ("weight", "bias")),
    nn.Conv1d: (F.conv1d, _CONVOLUTION),
    nn.Conv2d: (F.conv2d, _CONVOLUTION),
    nn.Conv3d: (F.conv3d, _CONVOLUTION),
    nn.Embedding: (F.embedding, ("weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")),
    nn.ReLU6: (F.hardtanh, ("min_val", "max_val", "inplace")),
    nn.ReLU: (F.relu, ("inplace",)),
    nn.Hardswish: (F.hardswish, ("inplace",)),
    nn.Hardsigmoid: (F.hardsigmoid, ("inplace",)),
}
"""By class, the function that its forward calls, and the attributes that follow the input."""

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ONE_OP = (*_NORMS, nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.GELU, nn.Sigmoid, nn.Tanh)  # No site reads their options.
_OTHERS = (nn.Dropout, nn.Dropout2d, nn.Identity, nn.Flatten, nn.LayerNorm, nn.GroupNorm, nn.SiLU)
_STOCK = {kind: getattr(kind, "forward", None) for kind in (*_CALLS, *_ONE_OP, *_OTHERS)}


def leaf_for(forward: ScopedForward, scope: Scope, quantizers: dict[str, Quantizer]) -> Leaf | None:
    """Return the shortcut for one call of a module, or None if the module or its site is not a simple one."""
    module: Any = forward.module
    sites, kind = scope.all_sites(), type(module)
    has_stock_forward = _STOCK.get(kind) is getattr(kind, "forward", 0) and not forward.replaced
    if not has_stock_forward or scope.decomposed or scope.calls or len(sites) > 1:
        return None
    site = sites[0] if sites and sites[0].quantizers() else None
    if site is not None and any(type(quantizers[name]) is not Quantizer for name in site.quantizers()):
        return None
    if kind in _CALLS:
        function, attributes = _CALLS[kind]
        is_usual = getattr(module, "padding_mode", "zeros") == "zeros"
        if site is not None and site.kind == kind_of(function) and is_usual:
            return partial(_known_call, module, site, function, attributes)
        if site is not None or "weight" in attributes:
            return None
    if site is None or (kind in _ONE_OP and set(site.inputs) <= {0}):
        return partial(_own_forward, module, site, partial(kind.forward, module), kind in _NORMS)
    return None


def _known_call(module: nn.Module, site: Site, function: Any, attributes: tuple[str, ...], run: Any, x: Tensor) -> Any:
    return run.run_site(site, Call(function, site.kind, [x, *[getattr(module, name) for name in attributes]], {}))


def _own_forward(module: nn.Module, site: Site | None, forward: Any, is_norm: bool, run: Any, x: Tensor) -> Any:
    if is_norm and run.engine.batch_norm_frozen:
        return None
    return forward(x) if site is None else run.run_site(site, Call(forward, site.kind, (x,), {}))
