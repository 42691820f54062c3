"""The table of the vision towers that llama.cpp runs from a projector file, and how each model prepares an image."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from qatkit.models.pretrained import source_revision
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import Condition

# llama.cpp has only the tanh approximation of GELU, which is within 0.0005 of the exact one.
_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_PROCESSOR = {"image_mean": 0.5, "image_std": 0.5, "rescale_factor": 1 / 255}  # Those of every row's released models.


class Tower(NamedTuple):
    """One kind of tower. Its functions take the model's whole config, and the settings of its image processor.

    Attributes:
        projector_type: llama.cpp's name for it.
        paths: from the pattern of a parameter's path in the model, to a name in the ``gguf`` package's map or in the
            file. The first that matches counts, and a parameter that matches none is left out.
        keys: returns the values of ``clip.vision`` that its kind spells in its own way.
        conditions: returns what llama.cpp takes for granted.
        arrange: turns the tensors, under their names in the file, into those that llama.cpp reads.
    """

    projector_type: str
    paths: Mapping[str, str]
    keys: Callable[[Any, dict[str, Any]], dict[str, Any]]
    conditions: Callable[[Any, dict[str, Any]], list[Condition]]
    arrange: Callable[[Any, str, Tensor], Iterator[tuple[str, Tensor]]]


def _siglip_keys(vision: Any, shrinking: int) -> dict[str, Any]:
    return {
        "image_size": vision.image_size,
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "projector.scale_factor": shrinking,
    }


def _siglip_tensors(config: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    # llama.cpp takes a square ffn_down for the sign of an old file, in which the two names were swapped.
    if config.vision_config.intermediate_size == config.vision_config.hidden_size:
        name = name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
    yield name, tensor.float() + 1 if name == "mm.soft_emb_norm.weight" else tensor


def _smolvlm_keys(config: Any, images: dict[str, Any]) -> dict[str, Any]:
    tile = config.vision_config.image_size
    longest = images.get("size", {}).get("longest_edge", 4 * tile) if images.get("do_image_splitting", True) else tile
    return _siglip_keys(config.vision_config, config.scale_factor) | {"preproc_image_size": longest}


def _smolvlm_conditions(config: Any, images: dict[str, Any]) -> list[Condition]:
    tile = {"longest_edge": config.vision_config.image_size}
    return [("the processor's max_image_size", images.get("max_image_size", tile), (tile,))]


def _gemma_keys(config: Any, images: dict[str, Any]) -> dict[str, Any]:
    vision = config.vision_config
    return _siglip_keys(vision, vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image))


def _gemma_conditions(config: Any, images: dict[str, Any]) -> list[Condition]:
    size = dict.fromkeys(("height", "width"), config.vision_config.image_size)
    return [("the processor's size", images.get("size", size), (size,))]


def _qwen_keys(config: Any, images: dict[str, Any]) -> dict[str, Any]:
    vision = config.vision_config
    return {
        "image_size": math.isqrt(vision.num_position_embeddings) * vision.patch_size,
        "block_count": vision.depth,
        "attention.head_count": vision.num_heads,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": vision.spatial_merge_size,
        "is_deepstack_layers": [layer in _deep_layers(config) for layer in range(vision.depth)],
    }


def _deep_layers(config: Any) -> list[int]:
    """Return the tower's layers whose results also go into the first blocks of the text model."""
    return list(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())


def _qwen_conditions(config: Any, images: dict[str, Any]) -> list[Condition]:
    vision = config.vision_config
    rope = getattr(vision, "rope_parameters", None) or {}
    return [
        ("spatial_merge_size", vision.spatial_merge_size, (2,)),
        ("temporal_patch_size", vision.temporal_patch_size, (2,)),
        ("rope_theta", rope.get("rope_theta", 10000), (10000,)),
        *(("deepstack_visual_indexes", layer, tuple(range(vision.depth))) for layer in _deep_layers(config)),
    ]


def _qwen_tensors(config: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if name == "v.patch_embd.weight":  # An image is a video of two equal frames, and each gets a convolution.
        yield from zip((name, f"{name}.1"), tensor.unbind(2), strict=True)
    elif name.startswith("v.deepstack."):  # The model counts its mergers, and llama.cpp their layers.
        index, rest = name.split(".", 3)[2:]
        yield f"v.deepstack.{_deep_layers(config)[int(index)]}.{rest}", tensor
    else:
        yield name, tensor


_SMOLVLM = Tower(
    "idefics3", {r"model\.(vision_model|connector)\..*": r"\g<0>"}, _smolvlm_keys, _smolvlm_conditions, _siglip_tensors
)
_GEMMA_PATHS = {
    r"model\.vision_tower\.(?:vision_model\.)?((embeddings|encoder|post_layernorm)\..*)": r"model.vision_model.\1",
    r"model\.(multi_modal_projector\..*)[._]weight": r"\1.weight",
}
_QWEN_PATHS = {
    r"model\.visual\.merger\.norm(.*)": r"v.post_ln\1",
    r"model\.visual\.merger\.linear_fc1(.*)": r"mm.0\1",
    r"model\.visual\.merger\.linear_fc2(.*)": r"mm.2\1",
    r"model\.visual\.deepstack_merger_list\..*": r"\g<0>",
    r"model\.(visual\..*)": r"\1",
}
_QWEN = Tower("qwen3vl_merger", _QWEN_PATHS, _qwen_keys, _qwen_conditions, _qwen_tensors)

TOWERS = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "gemma3": Tower("gemma3", _GEMMA_PATHS, _gemma_keys, _gemma_conditions, _siglip_tensors),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
"""By the ``model_type`` of the whole config."""


def image_settings(config: Any) -> dict[str, Any]:
    """Return the settings of the image processor under the model's name. Without one there are only the defaults."""
    from transformers import ImageProcessingMixin

    found = {}
    try:
        if name := config.name_or_path:
            found = ImageProcessingMixin.get_image_processor_dict(name, **source_revision(config))[0]
    except OSError as error:
        if isinstance(error.__context__, json.JSONDecodeError):
            raise QuantizationError(f"the model's image processor can't be read: {error}") from error
    return _PROCESSOR | {key: value for key, value in found.items() if value is not None}


def unmet_condition(tower: Tower, config: Any, images: dict[str, Any]) -> str | None:
    """Say which setting of a tower llama.cpp would not follow, if any."""
    vision = config.vision_config
    channels = "in_channels" if hasattr(vision, "in_channels") else "num_channels"
    conditions = [("hidden_act", vision.hidden_act, _GELUS), (channels, getattr(vision, channels), (3,))]
    for name, value, allowed in conditions + tower.conditions(config, images):
        if value not in allowed:
            return f"its vision tower has {name} = {value}, and llama.cpp takes only {', '.join(map(str, allowed))}"
    return None


def vision_keys(tower: Tower, config: Any, images: dict[str, Any]) -> dict[str, Any]:
    """Return all values of ``clip.vision``."""
    vision, normalizes = config.vision_config, images.get("do_normalize", True)
    # llama.cpp always divides a pixel by 255, so the mean and the deviation take up any other factor.
    factor = 255 * (images["rescale_factor"] if images.get("do_rescale", True) else 1)

    def by_channel(value: Any) -> list[float]:
        return [part / factor for part in (value if isinstance(value, list | tuple) else [value] * 3)]

    return tower.keys(config, images) | {
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "projection_dim": config.get_text_config().hidden_size,
        "image_mean": by_channel(images["image_mean"] if normalizes else 0),
        "image_std": by_channel(images["image_std"] if normalizes else 1),
    }
