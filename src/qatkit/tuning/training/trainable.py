"""What tuning may change in a model that is frozen, or has adapters."""

import contextlib
from collections.abc import Iterator

from qatkit.models.adapters import adapted_layers
from qatkit.quantizers.block_quantizer import KeptQuantizer
from qatkit.run.engine import Engine
from qatkit.support.torch_internals import children


def is_frozen(engine: Engine) -> bool:
    """Whether none of the model's own parameters requires a gradient, as after PEFT has loaded or merged adapters.

    Where it was loaded for inference, only the adapters count: PEFT leaves the flag on for biases and saved modules.
    """
    own = set(engine.root.parameters()) - set(engine.parameters())
    configs = getattr(engine.root, "peft_config", {}).values()
    if (layers := adapted_layers(engine.root)) and configs and all(config.inference_mode for config in configs):
        own &= {p for layer in layers for name, p in layer.named_parameters() if not name.startswith("base_layer.")}
    return not any(parameter.requires_grad for parameter in own)


@contextlib.contextmanager
def thawed(engine: Engine) -> Iterator[None]:
    """A model that is frozen whole was loaded for inference, and says nothing about what should stay."""
    named = engine.root.named_parameters()
    trainable = (p for name, p in named if not isinstance(engine.quantizers.get(name), KeptQuantizer))
    frozen = [p for p in trainable if p.is_floating_point() and not p.requires_grad]
    frozen = frozen if is_frozen(engine) else []
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def trains_adapters(engine: Engine) -> bool:
    """Whether the model has adapters and the user has chosen what trains."""
    return not is_frozen(engine) and any("base_layer" in children(module) for module in engine.root.modules())
