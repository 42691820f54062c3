"""What PEFT's adapters add to a model's weights."""

from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.adapters import has_tokens, is_lora


def adapted_layers(model: nn.Module) -> list[Any]:
    """Return PEFT's layers whose LoRA adapters or trained tokens are at work."""
    layers: list[Any] = [module for module in model.modules() if is_lora(module) or has_tokens(module)]
    return [layer for layer in layers if not layer.merged and not layer.disable_adapters]


def adapted_parameter(layer: Any) -> tuple[nn.Module, str]:
    """Return the module and the attribute of the weight that a layer adds to. Each stack of experts has its layer."""
    return layer.get_base_layer(), getattr(layer, "parameter_name", "weight")


def lora_layers(model: nn.Module) -> dict[Tensor, Any]:
    """Return, by base weight, the LoRA layers that add to it."""
    places = {layer: adapted_parameter(layer) for layer in adapted_layers(model) if is_lora(layer)}
    return {getattr(*place): layer for layer, place in places.items() if hasattr(*place)}


@torch.no_grad()
def adapter_delta(layer: Any) -> Tensor:
    """Return what the active adapters add to the base weight. It is their sum that gets quantized."""
    weight = getattr(*adapted_parameter(layer))
    if has_tokens(layer):
        return layer.get_merged_weights(layer.active_adapters) - weight
    deltas = (layer.get_delta_weight(name).to(weight.dtype) for name in layer.active_adapters if name in layer.r)
    return sum(deltas, torch.zeros_like(weight))


def unwrapped(module: Any) -> Any:
    """Return the module inside any adapters of single parameters, such as stacks, which hide its attributes."""
    return module.get_base_layer() if hasattr(module, "parameter_name") else module


def tensor_of(module: Any, attribute: str) -> Tensor:
    """Return a module's tensor, with what an adapter of that single parameter adds to it."""
    tensor = getattr(unwrapped(module), attribute)
    layer = None if unwrapped(module) is module else lora_layers(module).get(tensor)
    return tensor if layer is None else tensor + adapter_delta(layer)
