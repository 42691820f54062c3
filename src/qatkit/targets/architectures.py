"""The one table of language-model architectures: what llama.cpp calls each, and what it needs of each.

A row is found by the ``model_type`` of a model's text config. The names of its tensors come from the gguf package, and
its keys, arrangements and requirements from the functions in ``targets/gguf``. vLLM and MLX read the names of
transformers, and so need no row: their files in this package only list the types that they have.
"""

from typing import Any

from qatkit.targets.decoders import Architecture, config_has
from qatkit.targets.gguf import arrangements, keys
from qatkit.targets.gguf import requirements as needs

TANH_GELU, _OFF = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), (False, None)
SILU = config_has(hidden_act=("silu", "swish"))
NO_ATTENTION_BIAS = config_has(attention_bias=_OFF)
_GEMMA = {"hidden_activation": TANH_GELU, "attention_bias": _OFF, "use_bidirectional_attention": _OFF}
GEMMA_CONFIG = config_has(**_GEMMA, attn_logit_softcapping=(None,), final_logit_softcapping=(None,))
GPT2_CONFIG = config_has(
    activation_function=TANH_GELU,
    scale_attn_weights=(True,),
    scale_attn_by_inverse_layer_idx=_OFF,
    add_cross_attention=_OFF,
)
_GELU = config_has(hidden_act=(*TANH_GELU, "gelu"))  # llama.cpp has only the approximation, which is within 0.0005.
_TIED = config_has(tie_word_embeddings=(True,))
_ALL_SPARSE = config_has(decoder_sparse_step=(1, None), mlp_only_layers=([], None))
_NORMED_ROUTER, _PLAIN_ROUTER = config_has(norm_topk_prob=(True, None)), config_has(norm_topk_prob=(False,))
_WINDOWS, _ANY_WINDOWS = needs.periodic("sliding_attention"), needs.periodic("sliding_attention", needs_it=False)
_PLAIN = (SILU, needs.whole_rope)
_UNBIASED = (*_PLAIN, NO_ATTENTION_BIAS)


def _granite_name(config: Any) -> str:
    """A hybrid that has only attention, with rope, is one of the older Granites to llama.cpp."""
    if config.position_embedding_type != "rope" or set(config.layer_types) - {"attention", "full_attention"}:
        return "granitehybrid"
    return "granitemoe" if config.num_local_experts else "granite"


_LLAMA = Architecture(
    "llama", _PLAIN, arrangements=(arrangements.neighbours_rotate,), ropes=("default", "linear", "yarn", "llama3")
)
_MISTRAL = _LLAMA._replace(all_layers_slide=True)
_GRANITE = _LLAMA.extended(
    "granite",
    keys=(
        keys.experts,
        keys.from_config(
            attention_scale="attention_multiplier",
            embedding_scale="embedding_multiplier",
            residual_scale="residual_multiplier",
            logit_scale="logits_scaling",
        ),
    ),
)
_QWEN2 = Architecture("qwen2", (*_PLAIN, needs.heads_divide_width))
_QWEN3 = Architecture("qwen3", _UNBIASED)
_QWEN3_MOE = _QWEN3.extended("qwen3moe", (_ALL_SPARSE, _NORMED_ROUTER), keys=(keys.experts,))
_DELTA_NET = Architecture("", (SILU, NO_ATTENTION_BIAS, needs.rope, needs.delta_net), (keys.delta_net,), norm_offset=1)
_QWEN3_5 = _DELTA_NET.extended("qwen35", keys=(keys.mrope,), arrangements=(arrangements.tiled_value_heads,))
_GEMMA_LIKE = Architecture(ropes=("default", "linear"), norm_offset=1)
_COHERE = Architecture(
    "command-r",
    (*_UNBIASED, _TIED, needs.heads_divide_width),
    (keys.from_config(logit_scale="logit_scale"),),
    head="tied",
)
_OLMO = Architecture("olmo2", (*_UNBIASED, needs.heads_divide_width), head="own")
_BERT = Architecture(
    "bert",
    (_GELU, config_has(position_embedding_type=("absolute", None), is_decoder=_OFF, add_cross_attention=_OFF)),
    (keys.encoder,),
    ropes=(),
    head="none",
)
_ROBERTA = _BERT.extended(keys=(keys.positions_after_padding,), arrangements=(arrangements.positions_after_padding,))

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL.extended("mistral3", keys=(keys.query_temperature,)),
    "mixtral": _MISTRAL.extended(keys=(keys.experts,)),
    "smollm3": _LLAMA.extended("smollm3", (needs.every_fourth_without_rope,), ropes=_QWEN2.ropes),
    "granite": _GRANITE,
    "granitemoe": _GRANITE.extended("granitemoe"),
    "granitemoeshared": _GRANITE.extended("granitemoe"),
    "granitemoehybrid": _GRANITE.extended(
        "granitehybrid",
        (config_has(mamba_proj_bias=(False,)), needs.unlimited_steps),
        keys=(keys.hybrid_heads, keys.granite_hybrid),
        arrangements=(arrangements.mamba_shapes, arrangements.dense_without_experts),
        name_for=_granite_name,
        ropes=_QWEN2.ropes,
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2.extended("qwen2moe", (_ALL_SPARSE, _PLAIN_ROUTER), keys=(keys.experts,), head="own"),
    "qwen2_5_vl_text": _QWEN2.extended("qwen2vl", keys=(keys.mrope,)),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3.extended("qwen3vl", keys=(keys.mrope, keys.deepstack)),
    "qwen3_vl_moe_text": _QWEN3_MOE.extended("qwen3vlmoe", keys=(keys.mrope, keys.deepstack)),
    "qwen3_next": _DELTA_NET.extended(
        "qwen3next", (_ALL_SPARSE, _NORMED_ROUTER), keys=(keys.experts,), arrangements=(arrangements.gate_apart,)
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5.extended("qwen35moe", keys=(keys.experts,)),
    "gpt_oss": Architecture(
        "gpt-oss",
        (
            needs.whole_rope,
            _WINDOWS,
            config_has(attention_bias=(True,), swiglu_alpha=(1.702, None), swiglu_limit=(7, None)),
        ),
        (keys.experts,),
        head="own",
        window_period=2,
        interleaves_experts=True,
        rounds_yarn=True,
    ),
    "deepseek_v3": Architecture(
        "deepseek2",
        (*_UNBIASED, needs.latent_attention, needs.shared_expert, config_has(rope_interleave=(True,))),
        (keys.sigmoid_router, keys.latent_attention),
        (arrangements.absorbed_latents,),
        ropes=("default", "yarn"),
    ),
    "glm4": Architecture("glm4", (SILU, needs.rope)),
    "glm4_moe": Architecture("glm4moe", (SILU, needs.rope, needs.shared_expert), (keys.sigmoid_router,)),
    "gemma": _GEMMA_LIKE.extended(
        "gemma",
        (_GELU, _TIED, needs.whole_rope, config_has(attention_bias=_OFF, use_bidirectional_attention=_OFF)),
        head="tied",
    ),
    "gemma2": _GEMMA_LIKE.extended(
        "gemma2",
        (config_has(**_GEMMA), _TIED, needs.whole_rope, _WINDOWS, needs.soft_caps, needs.gemma_queries(46)),
        keys=(keys.from_config(**{f"{at}_logit_softcapping": f"{at}_logit_softcapping" for at in ("attn", "final")}),),
        head="tied",
        window_period=2,
    ),
    "gemma3_text": _GEMMA_LIKE.extended(
        "gemma3",
        (GEMMA_CONFIG, needs.whole_rope, _ANY_WINDOWS, needs.plain_sliding_rope, needs.gemma_queries(62)),
        window_period=6,
    ),
    "gemma4_text": Architecture(
        "gemma4",
        (
            config_has(**_GEMMA | {"use_bidirectional_attention": (None, "vision")}),
            needs.rope,
            needs.plain_sliding_rope,
            needs.gemma4_layers,
            needs.one_vocabulary,
        ),
        (keys.gemma4,),
        ropes=("proportional",),
        window_period=6,
    ),
    "cohere": _COHERE.extended(requirements=(needs.cohere_head_norms,)),
    "cohere2": _COHERE.extended("cohere2", (_WINDOWS,), window_period=4),
    "olmo2": _OLMO,
    "olmo3": _OLMO.extended(
        requirements=(_ANY_WINDOWS, needs.plain_sliding_rope, needs.one_rope_base), window_period=4
    ),
    "olmoe": _OLMO.extended(
        "olmoe", (_PLAIN_ROUTER, config_has(clip_qkv=(None,)), needs.no_shared_heads), keys=(keys.experts,)
    ),
    "phi": Architecture(
        "phi2",
        (_GELU, needs.rope, needs.heads_divide_width, config_has(qk_layernorm=_OFF)),
        head="own",
    ),
    "phi3": Architecture(
        "phi3",
        (SILU, needs.rope, needs.heads_divide_width),
        (lambda model: {"sliding_window": 0},),
        ropes=("default", "longrope"),
        all_layers_slide=True,
    ),
    "gpt_neox": Architecture(
        "gptneox",
        (_GELU, needs.rope, config_has(attention_bias=(True,))),
        (keys.from_config(parallel_residual="use_parallel_residual"),),
        (arrangements.queries_first,),
        head="own",
    ),
    "gpt2": Architecture("gpt2", (GPT2_CONFIG,), (keys.gpt2,), ropes=()),
    "lfm2": Architecture(
        "lfm2", (needs.whole_rope, needs.heads_divide_width, config_has(conv_bias=_OFF)), (keys.lfm2,)
    ),
    "mamba2": Architecture(
        "mamba2",
        (SILU, config_has(use_bias=(False,), use_conv_bias=(True,)), needs.unlimited_steps),
        (keys.mamba2,),
        (arrangements.mamba_shapes,),
        ropes=(),
    ),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
