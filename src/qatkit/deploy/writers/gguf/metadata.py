"""The keys of a GGUF file that hold the model's sizes, and how it samples."""

from typing import Any

from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel, longest_text

# llama.cpp's own order has the temperature last, and that of transformers before the cuts.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"


def context_length(model: LanguageModel) -> int:
    """Return how many tokens llama.cpp and the model attend to alike."""
    config = model.config
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and not model.architecture.has_window else None
    return min(length := longest_text(config), window or length)


def add_sizes(file: Any, model: LanguageModel) -> None:
    config, rope = model.config, model.rope()
    file.add_context_length(context_length(model))
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    if not model.architecture.ropes:
        file.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count_kv(model.shared_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_key_length(model.head_size)
    file.add_value_length(model.head_size)
    file.add_rope_dimension_count(int(model.head_size * (rope.get("partial_rotary_factor") or 1)))
    file.add_rope_freq_base(rope["rope_theta"])
    name = model.architecture.name
    if rope.get("rope_type") in ("linear", "yarn"):
        file.add_string(f"{name}.rope.scaling.type", rope["rope_type"])
        file.add_rope_scaling_factor(
            rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]
        )
    if rope.get("rope_type") in ("yarn", "longrope"):
        file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "longrope":
        file.add_rope_scaling_attn_factors(model.module.model.rotary_emb.attention_scaling)
    if name == "granitemoe":
        file.add_expert_count(config.num_local_experts)
        file.add_expert_used_count(config.num_experts_per_tok)
        file.add_attention_scale(config.attention_multiplier)
        file.add_embedding_scale(config.embedding_multiplier)
        file.add_residual_scale(config.residual_multiplier)
        file.add_logit_scale(config.logits_scaling)
    if model.architecture.has_window:
        file.add_sliding_window(config.sliding_window)
        file.add_float32(f"{name}.rope.freq_base_swa", model.rope("sliding_attention")["rope_theta"])
    elif name == "phi3":
        file.add_sliding_window(0)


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
