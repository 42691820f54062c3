"""What llama.cpp's code takes for granted of a config. With other settings it would compute something else."""

from collections.abc import Iterator

from qatkit.targets.decoders import Condition, LanguageModel, Requirement
from qatkit.targets.gguf.keys import period

_YARN_RAMP = {"beta_fast": 32, "beta_slow": 1}
_DEEPSEEK_LITE_DEPTHS, _COMMAND_R_PLUS_DEPTH, _SMOLLM_PERIOD = (26, 27), 64, 4
_KANANA = (48, 128_256)  # The depth and the vocabulary of another model that llama.cpp takes for a DeepSeek Lite.


def rope(model: LanguageModel) -> Iterator[Condition]:
    """llama.cpp has only some kinds of rope scaling for each architecture, and YaRN only with its usual ramp."""
    settings = model.rope()
    yield "rope_type", model.rope_type(), model.architecture.ropes
    if model.rope_type() == "yarn":
        yield from ((key, settings.get(key) or usual, (usual,)) for key, usual in _YARN_RAMP.items())
        if not model.architecture.rounds_yarn:
            yield "truncate", settings.get("truncate", True), (True,)


def whole_rope(model: LanguageModel) -> Iterator[Condition]:
    yield from rope(model)
    yield "partial_rotary_factor", model.rope().get("partial_rotary_factor") or 1, (1,)


def heads_divide_width(model: LanguageModel) -> Iterator[Condition]:
    yield "head_dim", model.head_size, (model.config.hidden_size // model.config.num_attention_heads,)


def no_shared_heads(model: LanguageModel) -> Iterator[Condition]:
    yield "num_key_value_heads", model.shared_heads, (model.config.num_attention_heads,)


def periodic(other: str, *, needs_it: bool = True) -> Requirement:
    """Return the requirement that full attention comes at regular steps, with layers of the ``other`` kind between."""

    def requirement(model: LanguageModel) -> Iterator[Condition]:
        kinds, step = list(model.config.layer_types), max(period(model), 1 + needs_it)
        regular = [other if (index + 1) % step else "full_attention" for index in range(len(kinds))]
        yield "layer_types", kinds, (regular,)

    return requirement


def plain_sliding_rope(model: LanguageModel) -> Iterator[Condition]:
    yield "the sliding layers' rope_type", model.rope_type("sliding_attention"), ("default",)


def one_rope_base(model: LanguageModel) -> Iterator[Condition]:
    yield "the sliding layers' rope_theta", model.rope("sliding_attention")["rope_theta"], (model.rope()["rope_theta"],)


def gemma_queries(depth_of_27b: int) -> Requirement:
    """llama.cpp derives the scale of the queries from the model's depth."""

    def requirement(model: LanguageModel) -> Iterator[Condition]:
        config, is_27b = model.config, model.config.num_hidden_layers == depth_of_27b
        scalar = config.hidden_size // config.num_attention_heads if is_27b else model.head_size
        yield "query_pre_attn_scalar", config.query_pre_attn_scalar, (scalar,)

    return requirement


def soft_caps(model: LanguageModel) -> Iterator[Condition]:
    for key, usual in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)):
        yield key, getattr(model.config, key), (getattr(model.config, key) or usual,)


def gemma4_layers(model: LanguageModel) -> Iterator[Condition]:
    """The layers that share keys and values take them from the last two that do not."""
    kinds, shared = list(model.config.layer_types), model.config.num_kv_shared_layers
    both = ["sliding_attention", "full_attention"]
    yield "the kinds in layer_types", sorted(set(kinds), reverse=True), (both,)
    if shared:
        yield "the two layer_types before the num_kv_shared_layers", kinds[:-shared][-2:], (both,)


def one_vocabulary(model: LanguageModel) -> Iterator[Condition]:
    if model.config.hidden_size_per_layer_input:
        yield "vocab_size_per_layer_input", model.config.vocab_size_per_layer_input, (model.config.vocab_size,)


def latent_attention(model: LanguageModel) -> Iterator[Condition]:
    config, settings = model.config, model.rope()
    if config.num_hidden_layers in _DEEPSEEK_LITE_DEPTHS or (config.num_hidden_layers, config.vocab_size) == _KANANA:
        yield f"{config.num_hidden_layers} layers and q_lora_rank", config.q_lora_rank, (None,)
    if model.rope_type() == "yarn":
        yield "attention_factor", settings.get("attention_factor"), (None,)
        gain = settings.get("mscale_all_dim") or 1.0
        yield from ((key, settings.get(key), (gain,)) for key in ("mscale_all_dim", "mscale"))


def shared_expert(model: LanguageModel) -> Iterator[Condition]:
    yield "n_shared_experts", model.config.n_shared_experts, (model.config.n_shared_experts or 1,)


def delta_net(model: LanguageModel) -> Iterator[Condition]:
    yield from periodic("linear_attention", needs_it=False)(model)
    yield "linear_value_head_dim", model.config.linear_value_head_dim, (model.config.linear_key_head_dim,)


def unlimited_steps(model: LanguageModel) -> Iterator[Condition]:
    limits = getattr(model.config, "time_step_limit", None)
    yield "time_step_limit", limits and tuple(limits), ((0.0, float("inf")), None)


def cohere_head_norms(model: LanguageModel) -> Iterator[Condition]:
    depth = model.config.num_hidden_layers
    yield f"{depth} layers and use_qk_norm", bool(model.config.use_qk_norm), (depth >= _COMMAND_R_PLUS_DEPTH,)


def every_fourth_without_rope(model: LanguageModel) -> Iterator[Condition]:
    depth = model.config.num_hidden_layers
    usual = [int((index + 1) % _SMOLLM_PERIOD > 0) for index in range(depth)]
    yield "no_rope_layers", list(model.config.no_rope_layers[:depth]), (usual,)
