"""Checkpoints that hold no whole float model: those that lack weights, and those that are quantized already."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from qatkit.jobs.loading.dequantizing import quantization_in
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import version

# wav2vec 2.0's published checkpoints lack the first. PEFT keeps the second beside the copy that it has trained.
_NEVER_READ = ("masked_spec_embed", "original_module")


def require_float(settings: dict[str, Any], advice: str) -> None:
    """Raise if a config says that its weights are quantized."""
    if found := quantization_in(settings):
        method = found.get("quant_method") or "a method that its config.json does not name"
        raise QuantizationError(f"it is quantized already, with {getattr(method, 'value', method)}; {advice}")


def require_weights(missing: Iterable[str], advice: str, *, pools: bool) -> None:
    """Raise if the model reads one of the ``missing`` tensors. ``pools`` tells whether it reads its pooler."""
    unread = {*_NEVER_READ, *["pooler"] * (not pools)}
    if names := sorted(name for name in missing if unread.isdisjoint(name.split("."))):
        more = f" and {len(names) - 3:,} more tensors" * (len(names) > 3)
        raise QuantizationError(f"its checkpoint lacks {', '.join(names[:3])}{more}, which would be random; {advice}")


@contextlib.contextmanager
def watching() -> Iterator[Callable[[nn.Module], list[str]]]:
    """Yield a function that names the parameters which ``from_pretrained`` made up, and nothing has set since.

    transformers builds a model on the meta device. It marks each parameter that it loads. It gives the others empty
    tensors, initializes those in place, and marks their modules.
    """
    versions: dict[nn.Parameter, int] = {}

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if getattr(getattr(module, name, None), "is_meta", False):
            versions[parameter] = version(parameter)

    def made_up(model: nn.Module) -> list[str]:
        return [
            f"{path}.{name}".lstrip(".")
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in versions
            and hasattr(module, "_is_hf_initialized")
            and not hasattr(parameter, "_is_hf_initialized")
            # An embedding's row for padding takes a second write.
            and 0 < version(parameter) - versions[parameter] <= 1 + (getattr(module, "padding_idx", None) is not None)
        ]

    with register_module_parameter_registration_hook(note):
        yield made_up
