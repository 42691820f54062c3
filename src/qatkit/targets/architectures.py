"""The one table of language-model architectures: what their tensors are called, and what llama.cpp asks of each.

A row is found by the ``model_type`` of a model's text config. vLLM and MLX read the names of transformers, and so need
no row: their files in this package only list the types that they have.
"""

from collections.abc import Iterator

from qatkit.targets.decoders import Architecture, Condition, LanguageModel, config_has

_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_GEMMA_GLOBAL_EVERY, _GEMMA_27B_LAYERS = 6, 62


def _ggml_rope(model: LanguageModel) -> Iterator[Condition]:
    """llama.cpp has only some kinds of rope scaling for each architecture, and YaRN only with its usual constants."""
    rope = model.rope()
    yield "rope_type", rope.get("rope_type", "default"), model.architecture.ropes
    if rope.get("rope_type") == "yarn":
        yield from ((key, rope.get(key, usual), (usual,)) for key, usual in _PLAIN_YARN.items())


def _rotates_whole_heads(model: LanguageModel) -> Iterator[Condition]:
    yield "partial_rotary_factor", model.rope().get("partial_rotary_factor") or 1, (1,)


def _heads_divide_width(model: LanguageModel) -> Iterator[Condition]:
    yield "head_dim", model.head_size, (model.config.hidden_size // model.config.num_attention_heads,)


def _ggml_gemma_attention(model: LanguageModel) -> Iterator[Condition]:
    """llama.cpp has Gemma 3's pattern of sliding layers built in, and derives the queries' scale from the depth."""
    config, layers = model.config, model.config.num_hidden_layers
    kinds = ["sliding_attention" if (index + 1) % _GEMMA_GLOBAL_EVERY else "full_attention" for index in range(layers)]
    yield "layer_types", list(config.layer_types), (kinds,)
    yield "the sliding layers' rope_type", model.rope("sliding_attention").get("rope_type", "default"), ("default",)
    scalar = config.hidden_size // config.num_attention_heads if layers == _GEMMA_27B_LAYERS else model.head_size
    yield "query_pre_attn_scalar", config.query_pre_attn_scalar, (scalar,)


_TANH_GELU, _OFF = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), (False, None)
SILU = config_has(hidden_act=("silu", "swish"))
NO_ATTENTION_BIAS = config_has(attention_bias=(False,))
GEMMA_CONFIG = config_has(
    hidden_activation=_TANH_GELU,
    attention_bias=_OFF,
    use_bidirectional_attention=_OFF,
    attn_logit_softcapping=(None,),
    final_logit_softcapping=(None,),
)
GPT2_CONFIG = config_has(
    activation_function=_TANH_GELU,
    scale_attn_weights=(True,),
    scale_attn_by_inverse_layer_idx=_OFF,
    add_cross_attention=_OFF,
)

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_COMMON = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_INNER = _COMMON | {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {"ffn_gate": "mlp.gate_proj"}
_HEAD_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

_LLAMA = Architecture(
    requirements=(SILU, _ggml_rope, _rotates_whole_heads),
    name="llama",
    outer=_OUTER,
    inner=_INNER,
    ropes=("default", "linear", "yarn", "llama3"),
    permutes=True,
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(all_layers_slide=True),
    "granitemoe": _LLAMA._replace(
        name="granitemoe",
        inner={name: path for name, path in _INNER.items() if not path.startswith("mlp")}
        | {
            "ffn_gate_inp": "block_sparse_moe.router",
            "ffn_gate_up_exps": "block_sparse_moe.experts.gate_up_proj",
            "ffn_down_exps": "block_sparse_moe.experts.down_proj",
        },
    ),
    "qwen2": Architecture(
        requirements=(SILU, _ggml_rope, _rotates_whole_heads, _heads_divide_width),
        name="qwen2",
        outer=_OUTER,
        inner=_INNER,
    ),
    "qwen3": Architecture(
        requirements=(SILU, NO_ATTENTION_BIAS, _ggml_rope, _rotates_whole_heads),
        name="qwen3",
        outer=_OUTER,
        inner=_INNER | _HEAD_NORMS,
    ),
    "gemma3_text": Architecture(
        requirements=(GEMMA_CONFIG, _ggml_rope, _rotates_whole_heads, _ggml_gemma_attention),
        name="gemma3",
        genai_type="gemma3_text",
        outer=_OUTER,
        inner=_INNER | _HEAD_NORMS | _GEMMA_NORMS,
        activation="gelu",
        ropes=("default", "linear"),
        norm_offset=1.0,
        has_window=True,
    ),
    "phi3": Architecture(
        requirements=(SILU, _ggml_rope, _heads_divide_width),
        name="phi3",
        outer=_OUTER,
        inner=_COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        ropes=("default", "longrope"),
        all_layers_slide=True,
    ),
    "gpt2": Architecture(
        requirements=(GPT2_CONFIG,),
        name="gpt2",
        genai_type="decoder",
        blocks="transformer.h",
        outer={
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        inner={
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        activation="gelu",
        ropes=(),
    ),
}
