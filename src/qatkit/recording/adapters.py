"""PEFT's LoRA layers and trained tokens, run with their weights merged, since that is what gets deployed."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.frames import Interceptor, ScopedForward, lookup
from qatkit.support.errors import QuantizationError
from qatkit.support.pickling import Versioned
from qatkit.support.torch_internals import children, function_modes

_swapping = threading.RLock()  # functional_call swaps the base layer's weight while it runs.


def is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "get_delta_weight") and "base_layer" in children(module)


def has_tokens(module: nn.Module) -> bool:
    return "trainable_tokens_delta" in children(module) and "base_layer" in children(module)


@contextlib.contextmanager
def _outside_plan(mode: Interceptor, outside: bool = True) -> Iterator[None]:
    """Run ops that are no part of the recorded model."""
    frame, mode.frame = mode.frame, None if outside else mode.frame
    try:
        yield
    finally:
        mode.frame = frame


def _innermost(module: nn.Module) -> str:
    """Return the path, with a dot after it, of the layer inside any adapters."""
    return f"base_layer.{_innermost(module.base_layer)}" if "base_layer" in children(module) else ""  # type: ignore[arg-type]


def _adapted(layer: Any) -> dict[str, Any]:
    """Return the LoRA layers by the path, within the base layer, of the weight that each adds to."""
    inner, base = _innermost(layer.base_layer), layer.get_base_layer()
    if isinstance(base, nn.MultiheadAttention) and is_lora(base.out_proj):
        return {f"{inner}in_proj_weight": layer, f"{inner}out_proj.{_innermost(base.out_proj)}weight": base.out_proj}
    return {inner + getattr(layer, "parameter_name", "weight"): layer}


def _dropout_noise(layer: Any, name: str, x: Tensor) -> Tensor | None:
    """Return what its dropout adds to an adapter's result. The adapter is linear, so the merged weight has the rest."""
    dropout, base = layer.lora_dropout[name], layer.get_base_layer()
    if not (dropout.training and getattr(dropout, "p", 0)) or isinstance(base, nn.Embedding | nn.MultiheadAttention):
        return None
    down, up = layer.lora_A[name], layer.lora_B[name]
    x = x.to(getattr(down, "weight", down).dtype)
    change = type(dropout).forward(dropout, x) - x  # Not through the modules' calls, which would each open a frame.
    if not isinstance(down, nn.Module):  # AdaLoRA's are parameters.
        delta = layer.get_delta_weight(name)
        return change @ (delta if layer.fan_in_fan_out else delta.T)
    return type(up).forward(up, type(down).forward(down, change)) * layer.scaling[name]


class MergedForward(Versioned):
    """Replaces an adapted layer's ``forward``. While qatkit is off, as under ``disabled``, PEFT's own code runs."""

    kind = "merged forward"

    def __init__(self, layer: nn.Module, path: str) -> None:
        self.layer: Any = layer
        self.path = path

    def __call__(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        mode = next((m for m in reversed(function_modes()) if isinstance(m, Interceptor)), None)
        if mode is None or layer.disable_adapters or layer.merged:
            return type(layer).forward(layer, x, *args, **kwargs)
        active = [name for name in layer.active_adapters if name in layer.r] if is_lora(layer) else []
        if "adapter_names" in kwargs or any(name in layer.lora_variant or layer.lora_bias.get(name) for name in active):
            raise QuantizationError(
                f"{self.path} uses a LoRA variant such as DoRA, a LoRA bias or adapters per sample, which have no "
                "plain merged weight; use plain LoRA, or call merge_and_unload() before prepare"
            )
        with _swapping:
            y = torch.func.functional_call(layer.base_layer, self._merged(mode, active), (x, *args), kwargs)
        for name in active:
            with _outside_plan(mode):
                noise = _dropout_noise(layer, name, x)
                before, y = y, y if noise is None else y + noise.to(y.dtype)
            if noise is not None and mode.frame is not None:
                mode.frame.mark(y, mode.frame.label(before))
        return y

    def _merged(self, mode: Interceptor, active: list[str]) -> dict[str, Tensor]:
        """Return the merged weights by path. The products that make them are not layers, so the plan skips them."""
        layer, merged = self.layer, {}
        came_later = not isinstance(layer.forward, ScopedForward)
        if has_tokens(layer):
            with _outside_plan(mode, came_later):
                return {"weight": layer.get_merged_weights(layer.active_adapters)}
        for path, lora in _adapted(layer).items():
            with _outside_plan(mode):
                weight = lookup(layer.base_layer, path)
                deltas = [lora.get_delta_weight(name).to(weight.dtype) for name in active]
            with _outside_plan(mode, came_later):
                merged[path] = sum(deltas, weight)
        return merged


def merge_adapters(model: nn.Module) -> list[nn.Module]:
    """Have the adapted layers of ``model`` run merged, and return those that did not yet."""
    adapted = ((path, m) for path, m in model.named_modules() if has_tokens(m) or is_lora(m))
    layers = {path: module for path, module in adapted if "forward" not in vars(module)}
    for path, layer in layers.items():
        layer.__dict__["forward"] = MergedForward(layer, path)
    return list(layers.values())
