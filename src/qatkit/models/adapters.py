"""What PEFT's adapters add to a model's weights."""

from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.adapters import has_tokens, is_lora


def adapted_layers(model: nn.Module) -> list[Any]:
    """Return PEFT's layers whose LoRA adapters or trained tokens are at work."""
    layers: list[Any] = [module for module in model.modules() if is_lora(module) or has_tokens(module)]
    return [layer for layer in layers if not layer.merged and not layer.disable_adapters]


def lora_layers(model: nn.Module) -> dict[Tensor, Any]:
    """Return, by base weight, the LoRA layers that add to it."""
    return {layer.base_layer.weight: layer for layer in adapted_layers(model) if is_lora(layer)}


@torch.no_grad()
def adapter_delta(layer: Any) -> Tensor:
    """Return what the active adapters add to the base weight. It is their sum that gets quantized."""
    weight = layer.base_layer.weight
    if has_tokens(layer):
        return layer.get_merged_weights(layer.active_adapters) - weight
    deltas = (layer.get_delta_weight(name).to(weight.dtype) for name in layer.active_adapters if name in layer.r)
    return sum(deltas, torch.zeros_like(weight))
