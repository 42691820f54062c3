"""The one table of language-model architectures: which runtimes take each, and under which conditions.

llama.cpp, onnxruntime-genai and vLLM take no graph. They build a model from their own code for its architecture, which
ignores some settings of the config. A model with such a setting would compute something else there, so it is refused.

A new architecture is a row of ``ARCHITECTURES``. ``find_language_model`` returns a model's row or refuses the model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from qatkit.models.pretrained import base_model_path
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import Architecture, Condition, LanguageModel, Requirement

GENAI, LLAMA_CPP, VLLM = "onnxruntime-genai", "llama.cpp", "vllm"
RUNTIMES = {GENAI: "a folder", LLAMA_CPP: "a .gguf file", VLLM: "a folder"}
"""The targets that know models by their architecture, and what each of them reads."""

_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_GEMMA_GLOBAL_EVERY, _GEMMA_27B_LAYERS = 6, 62


def _config_has(**allowed: tuple[Any, ...]) -> Requirement:
    """Return the requirement that each of these keys of the config has one of the given values."""
    return lambda model: [(key, getattr(model.config, key, None), values) for key, values in allowed.items()]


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


def _fused_attention(model: LanguageModel) -> Iterator[Condition]:
    """These are the head sizes and the kinds of rope that ONNX Runtime's GroupQueryAttention takes."""
    multiple = 16 if model.architecture.ropes else 8
    yield f"head size % {multiple}", model.head_size % multiple, (0,)
    rotated = int(model.head_size * (model.rope().get("partial_rotary_factor") or 1))
    yield f"rotated features % {multiple}", rotated % multiple, (0,)
    for layers in ("full_attention", "sliding_attention"):
        kind = model.rope(layers).get("rope_type", "default")
        yield "rope_type", kind, ("default", "linear", "yarn", "llama3", "longrope")


_TANH_GELU, _OFF = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), (False, None)
_SILU, _VLLM_SILU = _config_has(hidden_act=("silu", "swish")), _config_has(hidden_act=("silu",))
_NO_ATTENTION_BIAS = _config_has(attention_bias=(False,))
_GEMMA_CONFIG = _config_has(
    hidden_activation=_TANH_GELU,
    attention_bias=_OFF,
    use_bidirectional_attention=_OFF,
    attn_logit_softcapping=(None,),
    final_logit_softcapping=(None,),
)
_GPT2_CONFIG = _config_has(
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
    runtimes={
        LLAMA_CPP: (_SILU, _ggml_rope, _rotates_whole_heads),
        GENAI: (_SILU, _fused_attention),
        VLLM: (_VLLM_SILU,),
    },
    name="llama",
    outer=_OUTER,
    inner=_INNER,
    ropes=("default", "linear", "yarn", "llama3"),
    permutes=True,
)
_ONLY_VLLM = Architecture(runtimes={VLLM: ()})  # vLLM reads the names of transformers, so it needs no table of tensors.

ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA._replace(all_layers_slide=True),
    "Qwen2ForCausalLM": Architecture(
        runtimes={
            LLAMA_CPP: (_SILU, _ggml_rope, _rotates_whole_heads, _heads_divide_width),
            GENAI: (_SILU, _fused_attention),
            VLLM: (_VLLM_SILU,),
        },
        name="qwen2",
        outer=_OUTER,
        inner=_INNER,
    ),
    "Qwen3ForCausalLM": Architecture(
        runtimes={
            LLAMA_CPP: (_SILU, _NO_ATTENTION_BIAS, _ggml_rope, _rotates_whole_heads),
            GENAI: (_SILU, _NO_ATTENTION_BIAS, _fused_attention),
            VLLM: (_VLLM_SILU,),
        },
        name="qwen3",
        outer=_OUTER,
        inner=_INNER | _HEAD_NORMS,
    ),
    "Gemma3ForCausalLM": Architecture(
        runtimes={
            LLAMA_CPP: (_GEMMA_CONFIG, _ggml_rope, _rotates_whole_heads, _ggml_gemma_attention),
            GENAI: (_GEMMA_CONFIG, _fused_attention),
            VLLM: (),
        },
        name="gemma3",
        genai_type="gemma3_text",
        outer=_OUTER,
        inner=_INNER | _HEAD_NORMS | _GEMMA_NORMS,
        activation="gelu",
        ropes=("default", "linear"),
        norm_offset=1.0,
        has_window=True,
    ),
    "Phi3ForCausalLM": Architecture(
        runtimes={
            LLAMA_CPP: (_SILU, _ggml_rope, _heads_divide_width),
            GENAI: (_SILU, _fused_attention),
            VLLM: (_VLLM_SILU,),
        },
        name="phi3",
        outer=_OUTER,
        inner=_COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        ropes=("default", "longrope"),
        all_layers_slide=True,
    ),
    "GPT2LMHeadModel": Architecture(
        runtimes={LLAMA_CPP: (_GPT2_CONFIG,), GENAI: (_GPT2_CONFIG, _fused_attention)},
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
    "SmolLM3ForCausalLM": _ONLY_VLLM,
    "GemmaForCausalLM": _ONLY_VLLM,
    "Gemma2ForCausalLM": _ONLY_VLLM,
    "PhiForCausalLM": _ONLY_VLLM,
    "GraniteForCausalLM": _ONLY_VLLM,
    "Olmo2ForCausalLM": _ONLY_VLLM,
    "CohereForCausalLM": _ONLY_VLLM,
    "Starcoder2ForCausalLM": _ONLY_VLLM,
    "StableLmForCausalLM": _ONLY_VLLM,
}
"""Each row is found by the name of a class of transformers, and also serves the classes that derive from it."""


def classes_for(runtime: str) -> list[str]:
    """Return the names of the classes of transformers that a runtime takes."""
    return [name for name, architecture in ARCHITECTURES.items() if runtime in architecture.runtimes]


def find_language_model(root: nn.Module, runtime: str) -> LanguageModel:
    """Return the model in ``root``, which may be PEFT's wrapper, with its row. Raise if the runtime can't run it."""
    module: Any = root.get_submodule(path := base_model_path(root))
    class_names = [kind.__name__ for kind in type(module).__mro__]
    model = _require(runtime, getattr(module, "config", None), class_names)._replace(module=module, path=path)
    if (blocks := len(module.get_submodule(model.architecture.blocks))) != model.config.num_hidden_layers:
        raise QuantizationError(f"the model has {blocks} blocks, and its config others; set num_hidden_layers={blocks}")
    return model


def require_config(config: Any, runtime: str) -> None:
    """Raise if the runtime can't run a model of this config. This needs no weights, so it can precede a download."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    if own := known.get(config.model_type):
        class_names = [own]
    else:  # The model comes with its own code, and probably derives from the model whose config its own derives from.
        bases = (known.get(getattr(kind, "model_type", "")) for kind in type(config).__mro__)
        class_names = [*(config.architectures or [type(config).__name__]), *filter(None, bases)]
    _require(runtime, config, class_names)


def _require(runtime: str, config: Any, class_names: Sequence[str]) -> LanguageModel:
    """Return what ``_match`` finds, or raise an error that names the runtimes that would take the model."""
    if isinstance(found := _match(runtime, config, class_names), LanguageModel):
        return found
    others = [
        f"{output} with target={other!r} (--target {other})"
        for other, output in RUNTIMES.items()
        if isinstance(_match(other, config, class_names), LanguageModel)
    ]
    if not others:
        raise QuantizationError(f"{found}. Nor does another target for language models take it")
    raise QuantizationError(f"{found}. Leave the recipe out, and write {' or '.join(others)}")


def _match(runtime: str, config: Any, class_names: Sequence[str]) -> LanguageModel | str:
    """Return the config with its row, or the reason for refusing it. ``class_names`` are a class and its bases."""
    known = classes_for(runtime)
    if (name := next((name for name in class_names if name in known), None)) is None:
        return f"qatkit can't write a {class_names[0]} for {runtime}; it knows {', '.join(known)}"
    model = LanguageModel(config, name, ARCHITECTURES[name])
    for requirement in model.architecture.runtimes[runtime]:
        for key, value, allowed in requirement(model):
            if value not in allowed:
                values = " or ".join(map(repr, allowed))
                return f"{runtime} runs a {name} only with {key}={values}, and this model has {value!r}"
    return model
