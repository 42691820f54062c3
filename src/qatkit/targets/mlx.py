"""MLX, and with it LM Studio on a Mac: a folder for ``mlx_lm``, with a scale and a bias for each group of weights."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from qatkit.formats.format import Format
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.architectures import NO_ATTENTION_BIAS, SILU, TANH_GELU
from qatkit.targets.decoders import Condition, LanguageModel, Requirement, config_has, plain_path
from qatkit.targets.gguf.keys import period
from qatkit.targets.gguf.requirements import heads_divide_width, one_rope_base, periodic, plain_sliding_rope
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target

MLX = "mlx"

_BITS, _GROUPS, _USUAL_GROUP = (2, 3, 4, 5, 6, 8), (32, 64, 128), 64
_GATES = ("shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")  # A few rows each, which steer a whole layer.
_LATENT = "kv_b_proj"  # mlx_lm turns half of it on its side, and would round that again in other groups.
_SCALED_ROPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


class Family(NamedTuple):
    """One architecture, as mlx_lm builds it. Most of its tensors and settings have the names of transformers.

    Attributes:
        requirements: what a model must meet, beyond what the other fields say.
        ropes: the kinds of rope scaling that mlx_lm has for it.
        partial_rope: whether it can rotate only a part of each head.
        nested_rope: whether it reads ``rope_parameters``, and not the keys of transformers 4.
        has_window: whether it implements the sliding windows.
        head: whether the output head has to be ``"tied"`` to the embedding or ``"apart"``, or may be either.
        settings: returns the keys that mlx_lm needs in the config, and that transformers lacks or spells otherwise.
        names: patterns and their replacements, which turn in order the names of transformers into those of mlx_lm.
        offset_norms: whether a norm multiplies by 1 + weight in transformers, and by the weight in mlx_lm.
        overflows: whether float16 is too narrow for it in mlx_lm, so that a model of that type has to run in float32.
        wrapper: the ``model_type`` of the multimodal model, if mlx_lm has the text model only inside that.
    """

    requirements: tuple[Requirement, ...] = ()
    ropes: tuple[str, ...] = _SCALED_ROPES
    partial_rope: bool = False
    nested_rope: bool = False
    has_window: bool = False
    head: Literal["tied", "apart", "either"] = "either"
    settings: Callable[[LanguageModel], dict[str, Any]] = lambda model: {}
    names: Mapping[str, str] = {}
    offset_norms: bool = False
    overflows: bool = False
    wrapper: str = ""


def _is_tied(model: LanguageModel) -> bool:
    """Whether the config ties the head. In a multimodal model, the outer one has the last word."""
    return bool(getattr(model.whole_config, "tie_word_embeddings", getattr(model.config, "tie_word_embeddings", False)))


def _common(model: LanguageModel) -> Iterator[Condition]:
    """Yield the conditions that follow from the fields of a model's row."""
    family, rope = FAMILIES[model.model_type], model.rope()
    if family.head != "either":
        yield "tie_word_embeddings", _is_tied(model), (family.head == "tied",)
    yield "rope_type", (kind := model.rope_type()), family.ropes
    if not family.partial_rope and kind != "proportional":
        yield "partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,)
    if kind == "yarn" and not model.architecture.rounds_yarn:  # gpt-oss is taken, with a warning at export.
        yield "truncate", rope.get("truncate", True), (True,)
    if kind == "longrope":
        ratio = model.config.max_position_embeddings / rope["original_max_position_embeddings"]
        yield "attention_factor", rope.get("attention_factor"), (None,)
        yield "factor", rope.get("factor"), (None, ratio)


def _has_full_attention(model: LanguageModel) -> Iterator[Condition]:
    yield "full_attention among the layer_types", "full_attention" in model.config.layer_types, (True,)


def _both_kinds(model: LanguageModel) -> Iterator[Condition]:
    yield "the number of different layer_types", len(set(model.config.layer_types)), (2,)


def _sigmoid_routing(model: LanguageModel) -> Iterator[Condition]:
    if model.config.num_experts_per_tok == 1:  # mlx_lm does not normalize the score of a single expert.
        yield "norm_topk_prob", model.config.norm_topk_prob, (False,)


def _deepseek_depth(model: LanguageModel) -> Iterator[Condition]:
    """mlx_lm drops the 62nd layer, which it takes for the draft layer of the released model."""
    yield "num_hidden_layers", (layers := model.config.num_hidden_layers), (min(layers, 61),)


def _soft_caps(model: LanguageModel) -> Iterator[Condition]:
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        yield f"a value for {key}", getattr(model.config, key) is not None, (True,)


def _gemma4_global(model: LanguageModel) -> dict[str, Any]:
    """Return the sizes of the layers with full attention, which newer releases of transformers keep layer by layer."""
    config = model.config.to_dict()
    own = config | next(iter((config.get("per_layer_config") or {}).values()), {})
    found = {"global_head_dim": own["head_dim"], "num_global_key_value_heads": own["num_key_value_heads"]}
    return {key: config.get(key, value) for key, value in found.items()}


def _gemma4_layers(model: LanguageModel) -> Iterator[Condition]:
    if own := {int(index): sizes for index, sizes in (model.config.to_dict().get("per_layer_config") or {}).items()}:
        keys = ("head_dim", "num_key_value_heads")[: 1 + model.config.attention_k_eq_v]
        first = {key: size for key, size in next(iter(own.values())).items() if key in keys}
        full = [index for index, kind in enumerate(model.config.layer_types) if kind == "full_attention"]
        yield "per_layer_config", own, (dict.fromkeys(full, first),)


def _granite_hybrid(model: LanguageModel) -> dict[str, Any]:
    kinds = ["mamba" if kind in ("mamba", "linear_attention") else "attention" for kind in model.config.layer_types]
    dense = {} if model.config.num_local_experts else {"intermediate_size": model.config.shared_intermediate_size}
    positions = "rope" if model.config.position_embedding_type == "rope" else "nope"
    return {"layer_types": kinds, "position_embedding_type": positions, **dense}


def _neox_width(model: LanguageModel) -> Iterator[Condition]:
    yield "intermediate_size", model.config.intermediate_size, (4 * model.config.hidden_size,)


_OFF, _PLAIN = (False, None), ("default",)
_ANY_WINDOWS = periodic("sliding_attention", needs_it=False)
_GEMMA = config_has(hidden_activation=TANH_GELU, attention_bias=_OFF, use_bidirectional_attention=(*_OFF, "vision"))
_ROUTING = {"topk_method": "noaux_tc", "moe_layer_freq": 1}  # transformers ignores both, and mlx_lm does not.
_GRANITE_NAMES = {r"router\.weight": "router.layer.weight"}

_LLAMA = Family((SILU,))
_QWEN3 = Family((SILU, NO_ATTENTION_BIAS))
_DELTA_NET = Family(
    (SILU, periodic("linear_attention", needs_it=False)),
    partial_rope=True,
    settings=lambda model: {"full_attention_interval": period(model)},
    offset_norms=True,
)
_QWEN3_5 = _DELTA_NET._replace(nested_rope=True, names={"^": "language_model."}, wrapper="qwen3_5")

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "olmo2"), _LLAMA),
    "ministral3": _LLAMA._replace(nested_rope=True),
    "smollm3": _LLAMA._replace(
        settings=lambda model: {"no_rope_layers": model.config.no_rope_layers[: model.config.num_hidden_layers]}
    ),
    "mixtral": Family((SILU, heads_divide_width), _PLAIN, names={r"\.mlp\.": ".block_sparse_moe."}),
    "qwen2": Family((SILU, heads_divide_width)),
    "qwen3": _QWEN3,
    "qwen3_vl_text": _QWEN3._replace(settings=lambda model: {"model_type": "qwen3"}),
    "qwen3_moe": _QWEN3._replace(ropes=_PLAIN, settings=lambda model: {"num_experts": model.config.num_experts}),
    "qwen3_next": _DELTA_NET,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(wrapper="qwen3_5_moe"),
    "gpt_oss": Family(
        (_both_kinds, config_has(attention_bias=(True,), swiglu_limit=(7, None), swiglu_alpha=(1.702, None))),
        ("default", "linear", "llama3", "yarn"),
        has_window=True,
        head="apart",
        names={"switch_mlp": "experts"},
    ),
    "deepseek_v3": Family(
        (SILU, _sigmoid_routing, _deepseek_depth, config_has(rope_interleave=(True,))),
        ("default", "linear", "yarn"),
        head="apart",
        settings=lambda model: _ROUTING,
    ),
    "glm4": Family((SILU,), _PLAIN, partial_rope=True, head="apart"),
    "glm4_moe": Family(
        (SILU, _sigmoid_routing),
        _PLAIN,
        partial_rope=True,
        head="apart",
        settings=lambda model: _ROUTING | {"head_dim": model.head_size},
    ),
    "gemma2": Family((_GEMMA, _soft_caps), _PLAIN, head="tied"),
    "gemma3_text": Family(
        (
            _GEMMA,
            config_has(attn_logit_softcapping=(None,), final_logit_softcapping=(None,)),
            _has_full_attention,
            _ANY_WINDOWS,
            plain_sliding_rope,
        ),
        has_window=True,
        settings=lambda model: {
            "sliding_window_pattern": period(model),
            "rope_local_base_freq": model.rope("sliding_attention")["rope_theta"],
        },
    ),
    "gemma4_text": Family(
        (_GEMMA, _gemma4_layers, plain_sliding_rope),
        ("default", "linear", "proportional"),
        nested_rope=True,
        has_window=True,
        settings=_gemma4_global,
        names={"switch_mlp": "experts.switch_glu"},
    ),
    "granite": Family((SILU, heads_divide_width)),
    "granitemoe": Family((SILU, heads_divide_width), names=_GRANITE_NAMES),
    "granitemoehybrid": Family(
        (SILU, heads_divide_width, config_has(mamba_n_groups=(1,))),
        _PLAIN,
        settings=_granite_hybrid,
        names=_GRANITE_NAMES,
    ),
    "cohere": Family((SILU, heads_divide_width), _PLAIN, head="tied"),
    "cohere2": Family(
        (SILU, heads_divide_width, _has_full_attention, _ANY_WINDOWS),
        _PLAIN,
        has_window=True,
        head="tied",
        settings=lambda model: {"sliding_window_pattern": period(model)},
    ),
    "olmo3": Family((SILU, _both_kinds, plain_sliding_rope, one_rope_base), has_window=True),
    "phi": Family(
        (config_has(hidden_act=TANH_GELU, qk_layernorm=_OFF), heads_divide_width),
        _PLAIN,
        partial_rope=True,
        head="apart",
    ),
    "phi3": Family((SILU, heads_divide_width), ("default", "longrope"), partial_rope=True),
    # mlx_lm has only GELU's tanh approximation, which is within 0.0005 of the exact one that Pythia has.
    "gpt_neox": Family(
        (config_has(hidden_act=("gelu", *TANH_GELU), attention_bias=(True,)), _neox_width),
        _PLAIN,
        partial_rope=True,
        head="apart",
        settings=lambda model: {
            "rotary_emb_base": model.rope()["rope_theta"],
            "rotary_pct": model.rope().get("partial_rotary_factor", 1.0),
        },
        names={r"^model\.layers": "model.h", "^lm_head": "model.embed_out"},
        overflows=True,
    ),
    "lfm2": Family(
        (_both_kinds, heads_divide_width),
        _PLAIN,
        head="tied",
        settings=lambda model: {"block_dim": model.config.hidden_size, "block_ff_dim": model.config.intermediate_size},
    ),
    "mamba2": Family(
        (SILU, config_has(n_groups=(1,), layer_norm_epsilon=(1e-5,))),
        settings=lambda model: {"intermediate_size": model.config.num_heads * model.config.head_dim},
        names={"^model": "backbone"},
    ),
}
"""By the ``model_type`` of the text config."""


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = find_language_model(root, MLX)
    text = model.text_paths

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        name = plain_path(node.module).rpartition(".")[2]
        if not f"{node.module}.".startswith(text) or name == _LATENT or (from_recipe and name in _GATES):
            return None
        if format.type == "mxfp4":
            return None if node.row_length % _GROUPS[0] else format
        if format.type != "int" or format.block_size not in (None, *_GROUPS):
            return format  # ``Target.formats`` refuses it, with advice.
        is_affine = not format.symmetric and format.range in (None, "learned", "searched_affine")
        if not is_affine or format.granularity not in (None, "block"):
            raise QuantizationError(
                f"{node.name}: {MLX} takes weights with a searched scale and bias for each block; leave symmetric, "
                "range and granularity out"
            )
        sizes = [size for size in _GROUPS if size <= (format.block_size or _USUAL_GROUP) and not node.row_length % size]
        return dataclasses.replace(format, block_size=sizes[-1], range="searched_affine") if sizes else None

    return layer_format


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    if activation:
        return "keeps activations in float; use activation=None, or a recipe such as 'w4' or 'w8'"
    if weight and weight.bits not in _BITS:
        return f"can't run {weight.bits}-bit weights; use bits={' or '.join(map(str, _BITS))}, or weight=None for float"
    return None


TARGET = Target(
    name=MLX,
    ops=dict.fromkeys(("linear", "embedding", STACK), Op()),
    writer="qatkit.deploy.mlx.writer:WRITER",
    runtime="qatkit.deploy.mlx.runtime:RUNTIME",
    suffix="",
    types=("int", "mxfp4"),
    recipes=("w4", "w8"),
    architectures={model_type: (*family.requirements, _common) for model_type, family in FAMILIES.items()},
    layer_formats=_layer_formats,
    keeps=("mxfp4",),
    refusal=_refusal,
    named_block_size=_USUAL_GROUP,
    block_sizes=_GROUPS,
    packed_bits=_BITS,
    scales_like_model=True,
)
