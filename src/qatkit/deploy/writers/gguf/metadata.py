"""The keys of a GGUF file that hold the model's sizes, and how it samples."""

from collections.abc import Mapping
from typing import Any

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.gguf.keys import context_length

# llama.cpp's own order has the temperature last, and that of transformers before the cuts.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"


def add_keys(file: Any, keys: Mapping[str, Any]) -> None:
    gguf = library()
    enums = {
        "rope_scaling_type": gguf.RopeScalingType,
        "expert_gating_func": gguf.ExpertGatingFuncType,
        "pooling_type": gguf.PoolingType,
    }
    for key, value in keys.items():
        getattr(file, f"add_{key}")(enums[key](value) if key in enums else value)


def add_sampling(file: Any, model: LanguageModel) -> None:
    settings = generating.sampling(model.module)
    if "temperature" in settings:
        file.add_sampling_sequence(_SAMPLERS)
        file.add_sampling_temp(settings["temperature"])
        file.add_sampling_top_k(settings["top_k"])
        file.add_sampling_top_p(settings["top_p"])
        file.add_sampling_min_p(settings["min_p"])
    if settings["repetition_penalty"] != 1:
        file.add_sampling_penalty_repeat(settings["repetition_penalty"])
        file.add_sampling_penalty_last_n(context_length(model))  # transformers looks at the whole text.
