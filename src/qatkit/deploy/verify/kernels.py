"""Which of a file's layers its runtime computes on integers, and why it computes the others in float."""

from pathlib import Path

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import Kernels
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.deploy.writers.written import Written
from qatkit.recording.calls import ROLES


def with_runtime_choice(planned: Kernels, frozen: FrozenModel, written: Written, path: Path) -> Kernels:
    """Add to what the plan leaves in float what the runtime does, if it can say."""
    runtime, layers = runtime_of(frozen.target), frozen.layers
    if (choice := written.kernels or runtime.kernels(path, written.weight_names or {})) is None:
        return planned
    # Where a runtime keeps no names, a layer in float is told by elimination, as far as that is possible.
    open_ended = [index for index, layer in layers.items() if not (layer.site.result or frozen.takes_tokens(index))]
    suspects = (open_ended or layers) if choice.unnamed_layers > len(frozen.float_layers) else ()

    def why_float(index: int) -> str | None:
        site = layers[index].site
        if not layers[index].weight.is_integer:
            return f"its weights are stored as FP8, which {runtime.name} computes in float on the CPU"
        if index in suspects:
            return f"{runtime.name} runs some layers in float, and this may be one"
        if site.kind == "embedding" or index not in choice.float_weights:
            return None
        if site.kind in ROLES and not site.inputs:
            return "its weights are stored as integers, but its input is not quantized"
        return f"its weights are stored as integers, but {runtime.name} has no integer kernel for this {site.kind}"

    in_file = layers if written.weight_names is None else written.weight_names
    reasons = [(layers[index].name, why_float(index)) for index in in_file]
    return Kernels(
        float_layers=planned.float_layers | {name: reason for name, reason in reasons if reason},
        integer_layers=tuple({name: None for name, reason in reasons if not reason}),
        float_ops=choice.float_ops,
        float_reasons=planned.float_reasons,
    )
