"""PEFT's LoRA layers, run with their weights merged, since the merged weight is what gets deployed."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.errors import QuantizationError
from qatkit.pickling import Versioned
from qatkit.recording.frames import Interceptor, ScopedForward
from qatkit.torch_internals import children, function_modes

_swapping = threading.RLock()  # functional_call swaps the base layer's weight while it runs.


def _is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "get_delta_weight") and "base_layer" in children(module)


class MergedForward(Versioned):
    """Stands in a LoRA layer's ``forward``. Where qatkit is not at work, as under ``disabled``, PEFT's own runs."""

    kind = "merged forward"

    def __init__(self, layer: nn.Module, path: str) -> None:
        self.layer: Any = layer
        self.path = path

    def __call__(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        mode = next((m for m in reversed(function_modes()) if isinstance(m, Interceptor)), None)
        if mode is None or layer.disable_adapters or layer.merged:
            return type(layer).forward(layer, x, *args, **kwargs)
        active = [name for name in layer.active_adapters if name in layer.r]
        if "adapter_names" in kwargs or any(name in layer.lora_variant or layer.lora_bias.get(name) for name in active):
            raise QuantizationError(
                f"{self.path} uses a LoRA variant, a LoRA bias or adapters per sample, which have no plain merged "
                "weight; use plain LoRA"
            )
        with _swapping:
            # The adapters' products are no layers. If they came after prepare, the plan does not know their sum either.
            frame, mode.frame = mode.frame, None
            try:
                weight = layer.base_layer.weight
                deltas = [layer.get_delta_weight(name).to(weight.dtype) for name in active]
                mode.frame = frame if isinstance(layer.forward, ScopedForward) else None
                weight = sum(deltas, weight)
            finally:
                mode.frame = frame
            return torch.func.functional_call(layer.base_layer, {"weight": weight}, (x, *args), kwargs)


def merge_adapters(model: nn.Module) -> list[nn.Module]:
    """Have the LoRA layers of ``model`` run merged, and return those that did not yet."""
    layers = {path: m for path, m in model.named_modules() if _is_lora(m) and "forward" not in vars(m)}
    for path, layer in layers.items():
        layer.__dict__["forward"] = MergedForward(layer, path)
    return list(layers.values())
