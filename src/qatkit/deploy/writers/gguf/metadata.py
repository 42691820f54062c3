"""The keys of a GGUF file that hold the model's sizes, how it samples, and where it came from."""

from collections.abc import Collection, Mapping
from typing import Any

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.writer import job_description
from qatkit.models.provenance import Provenance, provenance_of
from qatkit.support.folders import CARD_BYTES
from qatkit.support.printing import printable
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.gguf.keys import context_length

# llama.cpp's own order has the temperature last, and that of transformers before the cuts.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
_ENTRY_BYTES = 20  # Two lengths and a type.

OWN_PREFIX = "qatkit."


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


def card_keys(model: LanguageModel, taken: Collection[str] = ()) -> dict[str, str | int]:
    """Return the keys that tell of the model's source and licence and, in a job, of how it was made.

    A subject is left out whole if it does not fit, or if one of a template's keys, the ``taken`` ones, is on it.
    """
    if (description := job_description.get()) is None and model.template is not None:
        return {}
    sources, texts = description or ([s for s in provenance_of(model.module) if s.commit or s.license], {})
    license = sources[-1].license if sources else {}
    subjects: dict[str, Mapping[str, str | int]] = {
        "general.license": {f"general.{key.replace('_', '.')}": text for key, text in license.items()},
        "general.base_model": _base_keys(sources) if sources else {},
        **{key: {key: text} for key, text in texts.items()},
    }
    found, room = dict[str, str | int](), CARD_BYTES
    for subject, keys in subjects.items():
        keys = {key: printable(value) if isinstance(value, str) else value for key, value in keys.items()}
        size = sum(_ENTRY_BYTES + len(f"{key}{value}".encode()) for key, value in keys.items())
        if size <= room and (subject.startswith(OWN_PREFIX) or not any(key.startswith(subject) for key in taken)):
            found, room = found | keys, room - size
    return found


def _base_keys(sources: list[Provenance]) -> dict[str, str | int]:
    keys: dict[str, str | int] = {"count": len(sources)}
    for index, source in enumerate(sources):
        organization, _, name = source.name.rpartition("/")
        known = {"name": name, "organization": organization, "version": source.commit, "repo_url": source.url}
        keys |= {f"{index}.{key}": text for key, text in known.items() if text}
    return {f"general.base_model.{key}": value for key, value in keys.items()}
