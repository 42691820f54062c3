"""The architectures that llama.cpp runs, as a table from the modules of transformers to its tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from qatkit.errors import QuantizationError


class Architecture(NamedTuple):
    """One ``general.architecture``.

    Attributes:
        outer: the tensors around the blocks, each with its module's path.
        inner: those of one block, likewise.
        settings: the values that llama.cpp takes for granted, by their key in the config.
        ropes: the kinds of rope scaling that it has.
        permutes: whether it rotates neighbouring features of q and k, where transformers pairs the two halves.
        norm_offset: what the model adds to the weight of each norm.
        has_window: whether it knows sliding windows.
    """

    name: str
    blocks: str
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    settings: Mapping[str, tuple[Any, ...]]
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    permutes: bool = False
    norm_offset: float = 0.0
    has_window: bool = False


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
_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_PLAIN = Architecture("qwen2", "model.layers", _OUTER, _INNER, _SILU)
_LLAMA = _PLAIN._replace(name="llama", ropes=(*_PLAIN.ropes, "llama3"), permutes=True)

ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _PLAIN,
    "Qwen3ForCausalLM": _PLAIN._replace(
        name="qwen3", inner=_INNER | _HEAD_NORMS, settings=_SILU | {"attention_bias": (False,)}
    ),
    "Gemma3ForCausalLM": _PLAIN._replace(
        name="gemma3",
        inner=_INNER
        | _HEAD_NORMS
        | {
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        settings={
            "hidden_activation": _TANH_GELU,
            **dict.fromkeys(("attention_bias", "use_bidirectional_attention"), (False, None)),
            **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (None,)),
        },
        ropes=("default", "linear"),
        norm_offset=1.0,
        has_window=True,
    ),
    "Phi3ForCausalLM": _PLAIN._replace(
        name="phi3",
        inner=_COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        ropes=("default", "longrope"),
    ),
    "GPT2LMHeadModel": Architecture(
        name="gpt2",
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
        settings={
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), (False, None)),
        },
        ropes=(),
    ),
}
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_GLOBAL_EVERY, _GEMMA_27B_LAYERS = 6, 62


class LanguageModel(NamedTuple):
    """A model that llama.cpp can run, and its path within the model that was prepared, such as PEFT's."""

    module: Any
    path: str
    architecture: Architecture

    @property
    def config(self) -> Any:
        return self.module.config

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    def rope(self, layers: str = "full_attention") -> dict[str, Any]:
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get(layers, rope)

    def tensors(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each tensor, without ``.weight``, and the path of its module in the prepared model."""
        prefix, architecture = f"{self.path}." * bool(self.path), self.architecture
        yield from ((name, prefix + path) for name, path in architecture.outer.items())
        for index in range(self.config.num_hidden_layers):
            for name, path in architecture.inner.items():
                yield f"blk.{index}.{name}", f"{prefix}{architecture.blocks}.{index}.{path}"


def plain_path(path: str) -> str:
    """Return a layer's path without the wrapper that PEFT has put around it."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$", "", path)


def architecture_of(*classes: str) -> Architecture:
    """Return that of the first class that has one."""
    for name in classes:
        if name in ARCHITECTURES:
            return ARCHITECTURES[name]
    raise QuantizationError(
        f"qatkit can't write a {classes[0]} for llama.cpp; it knows {', '.join(ARCHITECTURES)}. "
        "For other models use a recipe such as 'w4', which goes to ONNX"
    )


def language_model(root: nn.Module) -> LanguageModel:
    """Find the language model, or raise if llama.cpp would not compute what it does."""
    path = "base_model.model" if hasattr(root, "get_base_model") and hasattr(root.base_model, "model") else ""
    module = root.get_submodule(path)
    found = LanguageModel(module, path, architecture_of(*(kind.__name__ for kind in type(module).__mro__)))
    for key, value, allowed in _conditions(found):
        if value not in allowed:
            raise QuantizationError(
                f"llama.cpp runs {found.architecture.name} only with {key}={' or '.join(map(repr, allowed))}, and this "
                f"model has {value!r}; use a recipe such as 'w4', which goes to ONNX"
            )
    return found


def _conditions(model: LanguageModel) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yield each setting with its value and the values that llama.cpp can follow."""
    config, architecture, rope = model.config, model.architecture, model.rope()
    layers, even_share = config.num_hidden_layers, config.hidden_size // config.num_attention_heads
    for key, allowed in architecture.settings.items():
        yield key, getattr(config, key, None), allowed
    yield "num_hidden_layers", layers, (len(model.module.get_submodule(architecture.blocks)),)
    if architecture.ropes:
        yield "rope_type", rope.get("rope_type", "default"), architecture.ropes
    if rope.get("rope_type") == "yarn":
        yield from ((key, rope.get(key, usual), (usual,)) for key, usual in _PLAIN_YARN.items())
    if architecture.name != "phi3":
        yield "partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,)
    if architecture.name in ("qwen2", "phi3"):
        yield "head_dim", model.head_size, (even_share,)
    if architecture.has_window:
        kinds = ["sliding_attention" if (index + 1) % _GLOBAL_EVERY else "full_attention" for index in range(layers)]
        yield "layer_types", list(config.layer_types), (kinds,)
        yield "the sliding layers' rope_type", model.rope("sliding_attention").get("rope_type", "default"), ("default",)
        scalar = even_share if layers == _GEMMA_27B_LAYERS else model.head_size
        yield "query_pre_attn_scalar", config.query_pre_attn_scalar, (scalar,)
