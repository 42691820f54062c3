"""What tuning may change in a model that is frozen, or has adapters."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.run.engine import Engine
from qatkit.torch_internals import children


def is_frozen(engine: Engine) -> bool:
    """Whether none of the model's own parameters requires a gradient, as after PEFT has loaded or merged adapters."""
    ours = set(engine.parameters())
    return not any(parameter.requires_grad for parameter in engine.root.parameters() if parameter not in ours)


@contextlib.contextmanager
def thawed(engine: Engine) -> Iterator[None]:
    """A model that is frozen whole was loaded for inference, and says nothing about what should stay."""
    frozen = [p for p in engine.root.parameters() if p.is_floating_point() and not p.requires_grad]
    frozen = frozen if is_frozen(engine) else []
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def trains_adapters(engine: Engine) -> bool:
    """Whether the model has adapters and the user has chosen what trains. Merging leaves ``peft_config`` behind."""
    return not is_frozen(engine) and any("base_layer" in children(module) for module in engine.root.modules())


def lora_layers(model: nn.Module) -> dict[Tensor, Any]:
    """Return, by base weight, the LoRA layers that add to it."""
    layers: list[Any] = [m for m in model.modules() if hasattr(m, "lora_A") and "base_layer" in children(m)]
    return {layer.base_layer.weight: layer for layer in layers if not layer.merged and not layer.disable_adapters}


@torch.no_grad()
def lora_delta(layer: Any) -> Tensor:
    """Return what the active adapters add to the base weight. It is their sum that gets quantized."""
    weight = layer.base_layer.weight
    deltas = (layer.get_delta_weight(name).to(weight.dtype) for name in layer.active_adapters if name in layer.r)
    return sum(deltas, torch.zeros_like(weight))
