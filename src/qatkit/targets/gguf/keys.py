"""The keys of a GGUF file that hold a model's sizes. A row of the table lists those that it has beyond the common ones.

A key goes by the name of the ``GGUFWriter`` method that adds it, without "add_". A value of None is left out.
"""

import math
from typing import Any

from qatkit.targets.decoders import Keys, LanguageModel, longest_text
from qatkit.targets.gguf import pooling

_SIGMOID = 2


def from_config(**names: str) -> Keys:
    """Return the keys that have the values of these attributes of the config."""
    return lambda model: {key: getattr(model.config, name, None) for key, name in names.items()}


def of_row(model: LanguageModel) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for keys in (_sizes, _attention, _rope, _windows, pooling.keys, *model.architecture.keys):
        found |= keys(model)
    return {key: value for key, value in found.items() if value is not None}


def context_length(model: LanguageModel) -> int:
    """Return how many tokens llama.cpp and the model attend to alike."""
    ignored_window = None if model.architecture.window_period else model.limiting_window
    return ignored_window or longest_text(model.config)


def period(model: LanguageModel) -> int:
    """Return after how many layers the first one with full attention comes."""
    return [*model.config.layer_types, "full_attention"].index("full_attention") + 1


def _sizes(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    return {
        "context_length": context_length(model),
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
        "layer_norm_eps": getattr(config, "layer_norm_eps", None),
    }


def _attention(model: LanguageModel) -> dict[str, Any]:
    if not (heads := getattr(model.config, "num_attention_heads", None)):
        return {}
    size = model.head_size
    return {"head_count": heads, "head_count_kv": model.shared_heads, "key_length": size, "value_length": size}


def _rope(model: LanguageModel) -> dict[str, Any]:
    if not model.architecture.ropes:
        return {}
    rope, kind = model.rope(), model.rope_type()
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor") or 1
    found = {"rope_dimension_count": int(model.head_size * share), "rope_freq_base": rope["rope_theta"]}
    if kind in ("linear", "yarn"):
        found |= {"rope_scaling_type": kind, "rope_scaling_factor": model.rope_factor}
    if kind in ("yarn", "longrope"):
        # What multiplies the cosines and sines. llama.cpp applies YaRN's usual value by itself.
        gain = getattr(model.rotary, "full_attention_attention_scaling", None) or model.rotary.attention_scaling
        gain /= 1 + 0.1 * math.log(max(model.rope_factor, 1)) if kind == "yarn" else 1
        found["rope_scaling_attn_factors"] = None if math.isclose(gain, 1) else gain
        found["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
    return found


def _windows(model: LanguageModel) -> dict[str, Any]:
    usual = model.architecture.window_period
    if not usual or "sliding_attention" not in model.config.layer_types:
        return {}
    return {
        "sliding_window": model.config.sliding_window,
        "sliding_window_pattern": None if period(model) == usual else period(model),
        "rope_freq_base_swa": model.rope("sliding_attention")["rope_theta"],
    }


def experts(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    counts = (getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
    if not (count := next(filter(None, counts), None)):
        return {}
    shared = (getattr(config, name, None) for name in ("shared_expert_intermediate_size", "shared_intermediate_size"))
    return {
        "expert_count": count,
        "expert_used_count": getattr(config, "num_experts_per_tok", None) or config.top_k_experts,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None) or config.intermediate_size,
        "expert_shared_feed_forward_length": next(filter(None, shared), None),
    }


def sigmoid_router(model: LanguageModel) -> dict[str, Any]:
    """DeepSeek's way of routing, after some dense layers. A choice among groups that takes them all is none."""
    config = model.config
    chooses_groups = (config.topk_group or 1) < (config.n_group or 1)
    return experts(model) | {
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_gating_func": _SIGMOID,
        "expert_group_count": config.n_group if chooses_groups else None,
        "expert_group_used_count": config.topk_group if chooses_groups else None,
    }


def latent_attention(model: LanguageModel) -> dict[str, Any]:
    """To llama.cpp's cache, the latent is one head of keys and values. YaRN's gain goes into the softmax's scale."""
    config, is_yarn = model.config, model.rope_type() == "yarn"
    return {
        "head_count_kv": 1,
        "q_lora_rank": config.q_lora_rank or 0,
        "kv_lora_rank": config.kv_lora_rank,
        "key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "value_length": config.kv_lora_rank,
        "key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "value_length_mla": config.v_head_dim,
        "rope_dimension_count": config.qk_rope_head_dim,
        "rope_scaling_attn_factors": None,
        "rope_scaling_yarn_log_mul": 0.1 * model.rope()["mscale_all_dim"] if is_yarn else None,
    }


def mrope(model: LanguageModel) -> dict[str, Any]:
    """The shares of a head that turn with the time, the row and the column of a token in an image."""
    return {"rope_dimension_sections": [*(model.rope().get("mrope_section") or model.rotary.mrope_section), 0]}


def deepstack(model: LanguageModel) -> dict[str, Any]:
    vision = getattr(model.whole_config, "vision_config", None)
    return {"num_deepstack_layers": len(getattr(vision, "deepstack_visual_indexes", ()))}


def delta_net(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    return {
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": period(model),
    }


def hybrid_heads(model: LanguageModel) -> dict[str, Any]:
    """llama.cpp knows a recurrent layer by its having no heads of keys."""
    kinds = model.config.layer_types
    return {"head_count_kv": [model.shared_heads * (kind in ("attention", "full_attention")) for kind in kinds]}


def granite_hybrid(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    width = config.intermediate_size if config.num_local_experts else config.shared_intermediate_size
    return {
        "ssm_conv_kernel": config.mamba_d_conv,
        "ssm_state_size": config.mamba_d_state,
        "ssm_group_count": config.mamba_n_groups,
        "ssm_time_step_rank": config.mamba_n_heads,
        "ssm_inner_size": int(config.mamba_expand * config.hidden_size),
        "rope_scaling_finetuned": config.position_embedding_type == "rope",  # llama.cpp's switch for any rope here.
        "feed_forward_length": width,
    }


def mamba2(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    return {
        "ssm_conv_kernel": config.conv_kernel,
        "ssm_state_size": config.state_size,
        "ssm_group_count": config.n_groups,
        "ssm_time_step_rank": config.num_heads,
        "ssm_inner_size": int(config.expand * config.hidden_size),
        "head_count": config.num_heads,  # Some builds of llama.cpp take the number of the mixer's heads from here.
        "feed_forward_length": 0,
        "layer_norm_rms_eps": config.layer_norm_epsilon,
    }


def gemma4(model: LanguageModel) -> dict[str, Any]:
    """The heads of its sliding layers differ from those of the others, and its last layers may be wider."""
    config, blocks = model.config, model.module.get_submodule(model.blocks)
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    sizes = {slides: block.self_attn.head_dim for slides, block in zip(sliding, blocks, strict=True)}
    return (experts(model) if config.enable_moe_block else {}) | {
        **dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), sizes[False]),
        **dict.fromkeys(("key_length_swa", "value_length_swa", "rope_dimension_count_swa"), sizes[True]),
        "sliding_window_pattern": sliding,
        "head_count_kv": [config.num_attention_heads // block.self_attn.num_key_value_groups for block in blocks],
        "feed_forward_length": [block.mlp.intermediate_size for block in blocks],
        "shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "final_logit_softcapping": config.final_logit_softcapping or 0.0,
    }


def lfm2(model: LanguageModel) -> dict[str, Any]:
    return hybrid_heads(model) | {
        "shortconv_l_cache": model.config.conv_L_cache,
        "layer_norm_rms_eps": model.config.norm_eps,
        "feed_forward_length": model.module.get_submodule(model.blocks)[0].feed_forward.w1.out_features,
    }


def query_temperature(model: LanguageModel) -> dict[str, Any]:
    """Queries grow with each multiple of the original length."""
    return {
        "attn_temperature_scale": model.rope().get("llama_4_scaling_beta"),
        "rope_scaling_orig_ctx_len": model.rope().get("original_max_position_embeddings"),
    }


def gpt2(model: LanguageModel) -> dict[str, Any]:
    config = model.config
    return {
        "feed_forward_length": config.n_inner or 4 * config.hidden_size,
        "layer_norm_eps": config.layer_norm_epsilon,
    }


def encoder(model: LanguageModel) -> dict[str, Any]:
    return {"causal_attention": False, "token_type_count": model.config.type_vocab_size}


def positions_after_padding(model: LanguageModel) -> dict[str, Any]:
    return {"context_length": model.config.max_position_embeddings - model.config.pad_token_id - 1}
