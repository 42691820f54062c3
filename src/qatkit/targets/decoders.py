"""The architectures of language models that are written without a trace, as a table of their modules.

Tensors go by llama.cpp's names, whichever runtime they are for.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from qatkit.errors import QuantizationError


class Architecture(NamedTuple):
    """One ``general.architecture``.

    Attributes:
        outer: the tensors around the blocks, each with its module's path.
        inner: those of one block, likewise.
        settings: the values that the runtimes take for granted, by their key in the config.
        ropes: the kinds of rope scaling that llama.cpp has for it.
        permutes: whether llama.cpp rotates neighbouring features of q and k, where transformers pairs the two halves.
        norm_offset: what the model adds to the weight of each norm.
        has_window: whether llama.cpp knows its sliding windows.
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


class LanguageModel(NamedTuple):
    """A model of the table, and its path within the model that was prepared, such as PEFT's."""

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

    @property
    def is_tied(self) -> bool:
        return self.module.get_input_embeddings().weight is self.module.get_output_embeddings().weight

    def window(self, layer: int) -> int | None:
        """Return how many tokens a layer's attention sees, if not all."""
        kinds = getattr(self.config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else self.config.model_type in ("mistral", "phi3")
        return self.config.sliding_window if slides else None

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


def unwrapped(root: nn.Module, known: Collection[str], runtime: str) -> tuple[Any, str, str]:
    """Return the model inside PEFT's wrapper, its path, and the one of the ``known`` classes that it is, or raise."""
    path = "base_model.model" if hasattr(root, "get_base_model") and hasattr(root.base_model, "model") else ""
    module = root.get_submodule(path)
    for kind in type(module).__mro__:
        if kind.__name__ in known:
            return module, path, kind.__name__
    raise QuantizationError(
        f"qatkit can't write a {type(module).__name__} for {runtime}; it knows {', '.join(known)}. "
        "For other models use target='onnxruntime' with a recipe such as 'w4'"
    )


Condition = tuple[str, Any, tuple[Any, ...]]
"""A setting, its value, and the values that a runtime can follow."""


def find_decoder(
    root: nn.Module, runtime: str, conditions: Callable[[LanguageModel], Iterable[Condition]]
) -> LanguageModel:
    """Find the language model, or raise if the runtime would not compute what it does."""
    module, path, kind = unwrapped(root, ARCHITECTURES, runtime)
    model = LanguageModel(module, path, architecture := ARCHITECTURES[kind])
    settings = [(key, getattr(model.config, key, None), allowed) for key, allowed in architecture.settings.items()]
    layers = "num_hidden_layers", model.config.num_hidden_layers, (len(module.get_submodule(architecture.blocks)),)
    for key, value, allowed in (*settings, layers, *conditions(model)):
        if value not in allowed:
            raise QuantizationError(
                f"{runtime} runs {architecture.name} only with {key}={' or '.join(map(repr, allowed))}, and this "
                f"model has {value!r}; use target='onnxruntime' with a recipe such as 'w4'"
            )
    return model
