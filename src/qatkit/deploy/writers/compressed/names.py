"""What the folder calls its tensors, and how its config names the layers, so that vLLM's loaders find both."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from qatkit.formats.tensor import QuantizedTensor

# vLLM matches the config against the paths in its own models. It translates most of transformers' paths, but not these.
_OTHER_PATHS = {
    r"\.mamba\.": ".mixer.",
    r"\.attention\.self\.": ".attention.output.",
    r"^layers\.": "model.layers.",
    r"\.k_proj$": ".v_proj",  # Where Gemma 4 takes the keys for values too, vLLM has a layer for each.
}


class CheckpointNames:
    """The names of a model's released checkpoints, which transformers changes when it loads them.

    Attributes:
        empty: the model without its values.
        has_single_experts: whether those have tensors for each expert, which transformers knows how to stack.
    """

    def __init__(self, empty: nn.Module) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        # A prefix that transformers only drops if it is there is not put back, except the one that vLLM needs.
        steps = get_model_conversion_mapping(empty, add_legacy=False)
        self._steps = [step for step in steps if getattr(step, "prefix_to_remove", "vision_model") == "vision_model"]
        patterns = " ".join(pattern.replace("\\", "") for step in steps for pattern in step.source_patterns)
        self.has_single_experts = "experts.*" in patterns
        self._projections = ("w1", "w3", "w2") if ".w1." in patterns else ("gate_proj", "up_proj", "down_proj")
        self.empty: Any = empty

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors that go by their paths in the model as a checkpoint has them."""
        from transformers.core_model_loading import revert_weight_conversion

        self.empty._weight_conversions = self._steps  # noqa: SLF001
        return revert_weight_conversion(self.empty, tensors)

    def matrices(self, path: str, stack: QuantizedTensor) -> Iterator[tuple[str, QuantizedTensor]]:
        """Yield each projection of each expert in a stack, with the start of its tensors' names."""
        module, _, attribute = path.rpartition(".")
        *first, last = (f"{name}." for name in self._projections)
        if getattr(self.empty.get_submodule(module), "has_bias", False):
            # vLLM reads gpt-oss's experts under its own names, with their gate and up rows interleaved.
            first, last = ["w13_"], "w2_"
        parts = [last] if attribute == "down_proj" else first
        starts = [f"{module}.{expert}.{part}" for expert in range(len(stack.codes)) for part in parts]
        height = stack.matrix_shape[0] // len(starts)
        for index, start in enumerate(starts):
            yield start, stack.rows(slice(index * height, (index + 1) * height))


def experts_pattern(path: str) -> str:
    """Return the pattern for the experts at ``path``, whatever a runtime calls the modules above and around them."""
    block = next(part for part in path.split(".") if part.isdigit())
    return rf"re:.*layers\.{block}\.(\w+\.)?experts\..*"


def part_pattern(name: str) -> str:
    """Return the pattern for all that lies in a module of this name, such as a vision tower."""
    return rf"re:(.*\.)?{re.escape(name)}\..*"


def quantization_config(schemes: dict[str, Any], in_float: Iterable[str]) -> dict[str, Any]:
    """Return the config for layers that have these schemes, by path or by the pattern of their experts."""
    members = defaultdict(list)
    for name, scheme in schemes.items():
        # transformers tells the experts' group from the others by its patterns.
        members[json.dumps(scheme), name.startswith("re:")].append(name)
    is_uniform = sum(not of_experts for _, of_experts in members) == 1
    groups = [
        {"targets": ["Linear"] if is_uniform and not of_experts else _with_other_paths(names)} | json.loads(scheme)
        for (scheme, of_experts), names in members.items()
    ]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "ignore": _with_other_paths(in_float),
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }


def _with_other_paths(paths: Iterable[str]) -> list[str]:
    found = list(paths)
    for pattern, other in _OTHER_PATHS.items():
        found += [re.sub(pattern, other, path) for path in found if re.search(pattern, path)]
    return list(dict.fromkeys(found))
