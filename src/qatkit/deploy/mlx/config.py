"""The config of a text model in the form that mlx_lm reads, and where mlx_lm will still part from the model."""

import json
import math
from typing import Any

import torch

from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.mlx import FAMILIES

_DROPPED = ("auto_map", "architectures", "quantization_config", "rope_parameters", "torch_dtype")


def config_of(model: LanguageModel, **settings: Any) -> dict[str, Any]:
    """Return the content of ``config.json``, which has ``settings`` at its top."""
    family = FAMILIES[model.model_type]
    config = {key: value for key, value in json.loads(model.config.to_json_string()).items() if key not in _DROPPED}
    if model.rope():
        config |= _rope_keys(model) | {"max_position_embeddings": longest_text(model.config)}
    if (window := _ignored_window(model)) and model.rope_type() not in ("dynamic", "longrope"):
        config["max_position_embeddings"] = window  # Those two kinds of rope compute their angles from it.
    if limits := getattr(model.config, "time_step_limit", None):  # JSON has no infinity.
        config["time_step_limit"] = [min(limit, torch.finfo(torch.bfloat16).max) for limit in limits]
    config |= {"model_type": model.model_type, **family.settings(model), **settings}
    if family.wrapper:
        del config["quantization"]
        config = {"model_type": family.wrapper, "text_config": config, **settings}
    return config | ({"architectures": [model.class_name]} if model.config is model.whole_config else {})


def _rope_keys(model: LanguageModel) -> dict[str, Any]:
    rope = {key: value for key, value in model.rope().items() if value is not None}
    rope["type"] = kind = rope.setdefault("rope_type", "default")
    if kind == "yarn":
        rope |= _yarn(model, rope)
    if kind == "longrope":  # mlx_lm takes the long factors at every length.
        rope["long_factor"] = rope["short_factor"]
    if FAMILIES[model.model_type].nested_rope:
        by_layers = model.config.rope_parameters
        return {"rope_parameters": by_layers | {"full_attention": rope} if "full_attention" in by_layers else rope}
    outer = {"rope_theta": rope.pop("rope_theta"), "partial_rotary_factor": rope.pop("partial_rotary_factor", 1.0)}
    if kind == "longrope":
        outer["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    return outer | {"rope_scaling": None if kind == "default" else rope}


def _yarn(model: LanguageModel, rope: dict[str, Any]) -> dict[str, float]:
    """Return the ``mscale`` from which mlx_lm computes the same factor on the attention as transformers does."""
    factor = model.rope_factor
    if (slope := 0.1 * math.log(factor)) <= 0:
        return {"factor": factor}
    own, shared = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
    wanted = rope.get("attention_factor", (1 + slope * own) / (1 + slope * shared) if own and shared else 1 + slope)
    return {"factor": factor, "mscale": round((wanted * (1 + slope * shared) - 1) / slope, 10)}


def _ignored_window(model: LanguageModel) -> int | None:
    """Return the length of a sliding window that mlx_lm lacks, if a text can outgrow it."""
    return None if FAMILIES[model.model_type].has_window else model.limiting_window


def length_limits(model: LanguageModel) -> dict[int, str]:
    """Return the lengths of text beyond which mlx_lm computes something else than the model, each with a warning."""
    found = {}
    if window := _ignored_window(model):
        found[window] = (
            f"mlx_lm has no sliding window for {model.model_type}, so the folder follows the model only for "
            f"sliding_window={window} tokens; keep texts within that"
        )
    if switch := model.longrope_switch:
        found[switch] = (
            "mlx_lm can't switch between LongRoPE's factors, so the folder has the short ones, and follows the model "
            f"only for {switch} tokens; for longer texts, copy long_factor from the model's config into the folder's"
        )
    if model.has_exact_ramp:
        found[longest_text(model.config)] = (
            "mlx_lm ignores YaRN's truncate=False, so some of its rotations are a little slower or faster than the "
            "model's; the longer a text is, the more that shows"
        )
    return found
