"""onnxruntime-genai: a decoder on ONNX Runtime's fused ops, with a key/value cache."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from qatkit.formats.format import Format
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.targets.architectures import GEMMA_CONFIG, GPT2_CONFIG, SILU
from qatkit.targets.decoders import Condition, LanguageModel, Requirement, config_has
from qatkit.targets.gguf.naming import no_layer, tensor_names, weight_path
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target, searched

GENAI = "onnxruntime-genai"

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "QuickGelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "FastGelu"),
    "gelu": "Gelu",
}
"""ONNX Runtime's op for each of the functions of transformers."""

_ROPES = ("default", "linear", "yarn", "llama3", "longrope", "proportional")
_HEAD_MULTIPLE, _EXPERT_BLOCK = 8, 32
# Beside GPT-2's positions, these are gates with a few rows each, which steer a whole layer.
_IN_FLOAT = ("position_embd", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "ssm_ba")


class Decoder(NamedTuple):
    """What a model computes, as far as the names of its tensors do not show it.

    Attributes:
        type: the runtime's name for it. The generic one runs any graph with the usual inputs.
        requirements: what the model must meet.
        activation: the function in the feed-forward network.
        embedding_gain: the factor on the embeddings.
        residual_gain: the factor on what a block adds to the residual stream.
        logit_gain: the factor on the logits.
        logit_cap: the bound that tanh puts on the logits.
        score_cap: likewise on the scores of attention.
        is_parallel: whether the feed-forward network takes the block's input, and so runs beside attention.
        centers_norms: whether norms subtract the mean, although they are not PyTorch's ``LayerNorm``.
        rotates: for each layer, whether it has rope. None stands for all.
        interleaves_rope: whether rope pairs neighbouring features, and not the two halves.
        joins_by_head: whether each head's query, key and value lie side by side in one projection.
        gates_attention: whether each query comes with a gate for its head's result.
    """

    type: str = "decoder"
    requirements: tuple[Requirement, ...] = (SILU,)
    activation: str = "silu"
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float | None = None
    score_cap: float | None = None
    is_parallel: bool = False
    centers_norms: bool = False
    rotates: Sequence[int] | None = None
    interleaves_rope: bool = False
    joins_by_head: bool = False
    gates_attention: bool = False


def _fixed(type: str = "decoder", *requirements: Requirement, **fields: Any) -> Callable[[Any], Decoder]:
    return lambda config: Decoder(type, (SILU, *requirements), **fields)


def _activated(config: Any, key: str, *requirements: Requirement, **fields: Any) -> Decoder:
    """Return a decoder that takes any activation which has an op. The config names it under ``key``."""
    known = config_has(**{key: tuple(ACTIVATIONS)})
    return Decoder(requirements=(known, *requirements), activation=getattr(config, key), **fields)


def _granite(config: Any) -> Decoder:
    return Decoder(
        embedding_gain=config.embedding_multiplier,
        residual_gain=config.residual_multiplier,
        logit_gain=1 / config.logits_scaling,
    )


def _cohere(config: Any) -> Decoder:
    return Decoder(logit_gain=config.logit_scale, is_parallel=True, centers_norms=True, interleaves_rope=True)


def _values_fit_keys(model: LanguageModel) -> Iterator[Condition]:
    """The attention op has one size for keys and values, so the values are padded."""
    config = model.config
    yield "v_head_dim", config.v_head_dim, (min(config.v_head_dim, config.qk_head_dim),)


_CAUSAL = config_has(use_bidirectional_attention=(False, None))
_DELTA_NET = _fixed(gates_attention=True)
_DECODERS: dict[str, Callable[[Any], Decoder]] = {
    **dict.fromkeys(("llama", "mistral"), _fixed("llama")),
    **{name: _fixed(name) for name in ("qwen2", "qwen3", "phi3")},
    **dict.fromkeys(("ministral3", "mixtral", "olmo2", "olmo3", "glm4_moe", "mamba2"), _fixed()),
    **dict.fromkeys(("qwen2_moe", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), _fixed()),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared"), _granite),
    "granitemoehybrid": lambda config: _granite(config)._replace(
        rotates=[config.position_embedding_type == "rope"] * config.num_hidden_layers
    ),
    "qwen3_moe": _fixed("decoder", config_has(sliding_window=(None,))),
    "olmoe": _fixed("decoder", config_has(clip_qkv=(None,))),
    "glm4": _fixed(interleaves_rope=True),
    "smollm3": lambda config: Decoder(rotates=config.no_rope_layers),
    "deepseek_v3": lambda config: Decoder("decoder", (SILU, _values_fit_keys), interleaves_rope=config.rope_interleave),
    "gpt_oss": lambda config: Decoder(requirements=()),
    "lfm2": lambda config: Decoder("lfm2", ()),
    "cohere": _cohere,
    "cohere2": lambda config: _cohere(config)._replace(
        rotates=[kind == "sliding_attention" for kind in config.layer_types]
    ),
    "gemma": lambda config: _activated(config, "hidden_act", _CAUSAL),
    "gemma2": lambda config: _activated(
        config,
        "hidden_activation",
        _CAUSAL,
        logit_cap=config.final_logit_softcapping,
        score_cap=config.attn_logit_softcapping,
    ),
    "gemma3_text": lambda config: _activated(config, "hidden_activation", GEMMA_CONFIG, type="gemma3_text"),
    "gemma4_text": lambda config: _activated(
        config,
        "hidden_activation",
        # Its experts are gated with GELU, and on the CPU the op for experts has only SiLU.
        config_has(use_bidirectional_attention=(None, "vision"), enable_moe_block=(False, None)),
        logit_cap=config.final_logit_softcapping,
    ),
    "phi": lambda config: _activated(config, "hidden_act", config_has(qk_layernorm=(False, None)), is_parallel=True),
    "gpt_neox": lambda config: _activated(
        config, "hidden_act", is_parallel=config.use_parallel_residual, joins_by_head=True
    ),
    "gpt2": lambda config: _activated(config, "activation_function", GPT2_CONFIG, rotates=[False] * config.n_layer),
}


def decoder_of(model: LanguageModel) -> Decoder:
    return _DECODERS[model.model_type](model.config)


def _conditions(model: LanguageModel) -> Iterator[Condition]:
    """Beside a family's own, these are the head sizes and the kinds of rope that GroupQueryAttention takes."""
    for requirement in decoder_of(model).requirements:
        yield from requirement(model)
    if not hasattr(model.config, "num_attention_heads"):
        return
    for layer in range(model.config.num_hidden_layers):
        yield f"head size % {_HEAD_MULTIPLE}", model.heads(layer)[1] % _HEAD_MULTIPLE, (0,)
    for layers in ("full_attention", "sliding_attention"):
        yield "rope_type", model.rope_type(layers), _ROPES


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = find_language_model(root, GENAI)
    names, text = tensor_names(model), model.text_paths

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        if not f"{node.module}.".startswith(text):
            return None
        if (name := names.get(weight_path(node))) is None:
            raise no_layer(node.name, model, GENAI)
        if name.removesuffix(".weight").rpartition(".")[2] in _IN_FLOAT:
            return None
        if node.kind == STACK and format.type == "int" and not format.block_size and format.granularity != "tensor":
            # Without blocks, the op for experts would unpack their weights to floats at every step.
            format = dataclasses.replace(format, granularity="block", block_size=_EXPERT_BLOCK)
        return searched(node, format, "searched_signed" if format.block_size else "searched")

    return layer_format


def _refusal(weight: Format | None, activation: Format | None) -> str | None:
    if activation and (activation.granularity, activation.bits, activation.type) != ("token", 8, "int"):
        return "takes activations only as int8 with a scale per token; use the recipe 'w8a8' or 'w4'"
    if weight and weight.bits not in ((4, 8) if weight.block_size else (8,)):
        return "takes weights of 4 or 8 bits in blocks, or of 8 bits per channel; use the recipe 'w4' or 'w8a8'"
    return None


TARGET = Target(
    name=GENAI,
    ops={"linear": Op("always"), "addmm": Op("always"), "embedding": Op(), STACK: Op()},
    writer="qatkit.deploy.writers.genai.writer:WRITER",
    runtime="qatkit.deploy.runtimes.genai:RUNTIME",
    suffix="",
    types=("int",),
    recipes=("w4", "w8a8"),
    architectures=dict.fromkeys(_DECODERS, (_conditions,)),
    layer_formats=_layer_formats,
    fuses=(("experts",),),  # One op runs both of their stacks.
    refusal=_refusal,
    signed=True,
    block_sizes=(16, 32, 64, 128, 256),
    blocks_with_activations=False,
)
