"""The architectures of language models that are written without a trace, as a table of their modules.

Tensors go by llama.cpp's names, whichever runtime they are for.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from qatkit.support.errors import QuantizationError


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
    """A model of the table, and its path within the model that was prepared, such as PEFT's.

    Before the weights are loaded, there is only its config.
    """

    config: Any
    architecture: Architecture
    module: Any = None
    path: str = ""

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    @property
    def is_tied(self) -> bool:
        ends = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        first, last = (end.token_adapter.base_layer if hasattr(end, "token_adapter") else end for end in ends)
        return first.weight is last.weight

    @property
    def longrope_switch(self) -> int | None:
        """The length beyond which LongRoPE takes its long factors."""
        return self.rope()["original_max_position_embeddings"] if self.rope().get("rope_type") == "longrope" else None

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


def longest_text(config: Any) -> int:
    """Return how many tokens a model takes. YaRN and linear scaling are often added to a config with the old length."""
    length, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn"):  # Gemma's come by the kind of layer, and its length has them.
        return length
    return max(length, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length)))


def plain_path(path: str) -> str:
    """Return a layer's path without the wrapper that PEFT has put around it."""
    return re.sub(r"(\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+))+$", "", path)


Condition = tuple[str, Any, tuple[Any, ...]]
"""A setting, its value, and the values that a runtime can follow."""


class Runtime(NamedTuple):
    """The models that one runtime takes.

    Attributes:
        output: how to ask for it, for the advice of the others.
        conditions: for a config, and the name of its model's class.
    """

    name: str
    output: str
    classes: Collection[str]
    conditions: Callable[[Any, str], Iterable[Condition]]

    def objection(self, config: Any, kinds: Sequence[str]) -> str | None:
        """``kinds`` name the model's class, and then those that it derives from."""
        if (kind := next((kind for kind in kinds if kind in self.classes), None)) is None:
            return f"qatkit can't write a {kinds[0]} for {self.name}; it knows {', '.join(self.classes)}"
        for key, value, allowed in self.conditions(config, kind):
            if value not in allowed:
                values = " or ".join(map(repr, allowed))
                return f"{self.name} runs a {kind} only with {key}={values}, and this model has {value!r}"
        return None

    def require(self, config: Any, kinds: Sequence[str] = ()) -> None:
        """Raise if the runtime would not compute what a model of this config does, and name those that would."""
        kinds = kinds or _classes_for(config)
        if not (objection := self.objection(config, kinds)):
            return
        others = [
            f"{other.output} with target={other.name!r} (--target {other.name})"
            for other in RUNTIMES
            if not other.objection(config, kinds)
        ]
        advice = (
            f"Leave the recipe out, and write {' or '.join(others)}"
            if others
            else "Nor does another target for language models take it"
        )
        raise QuantizationError(f"{objection}. {advice}")

    def find(self, root: nn.Module) -> tuple[Any, str, str]:
        """Return the model inside PEFT's wrapper, its path, and the one of the ``classes`` that it is, or raise."""
        path = "base_model.model" if hasattr(root, "get_base_model") and hasattr(root.base_model, "model") else ""
        module = root.get_submodule(path)
        self.require(getattr(module, "config", None), kinds := [kind.__name__ for kind in type(module).__mro__])
        return module, path, next(kind for kind in kinds if kind in self.classes)


RUNTIMES: list[Runtime] = []
"""Each of their targets adds its own."""


def _classes_for(config: Any) -> list[str]:
    """Return the names of the classes that a model of this config is likely to have."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    if own := known.get(config.model_type):
        return [own]
    bases = (known.get(getattr(kind, "model_type", "")) for kind in type(config).__mro__)  # It has code of its own.
    return [*(config.architectures or [type(config).__name__]), *filter(None, bases)]


def table_runtime(name: str, output: str, conditions: Callable[[LanguageModel], Iterable[Condition]]) -> Runtime:
    """Return a runtime that takes the ``ARCHITECTURES``, with their settings and its own ``conditions``."""

    def all_conditions(config: Any, kind: str) -> Iterator[Condition]:
        for key, allowed in ARCHITECTURES[kind].settings.items():
            yield key, getattr(config, key, None), allowed
        yield from conditions(LanguageModel(config, ARCHITECTURES[kind]))

    return Runtime(name, output, ARCHITECTURES, all_conditions)


def find_decoder(root: nn.Module, runtime: Runtime) -> LanguageModel:
    module, path, kind = runtime.find(root)
    model = LanguageModel(module.config, ARCHITECTURES[kind], module, path)
    if (blocks := len(module.get_submodule(model.architecture.blocks))) != model.config.num_hidden_layers:
        raise QuantizationError(f"the model has {blocks} blocks, and its config others; set num_hidden_layers={blocks}")
    return model
