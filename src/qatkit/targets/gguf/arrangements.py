"""How llama.cpp wants a model's tensors split, reordered and reshaped. A row of the table lists those that it needs."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from qatkit.targets.decoders import Arrangement, LanguageModel
from qatkit.targets.gguf.origins import Origin


def _only(*kinds: str) -> Callable[[Arrangement], Arrangement]:
    """Make an arrangement pass all other kinds of tensor on as they are."""

    def limited(arrange: Arrangement) -> Arrangement:
        @functools.wraps(arrange)
        def wrapper(model: LanguageModel, origin: Origin) -> Iterable[Origin]:
            return arrange(model, origin) if origin.kind in kinds else [origin]

        return wrapper

    return limited


def _swapped(indices: Tensor, outer: int, inner: int) -> Tensor:
    """Reorder ``outer`` groups of ``inner`` runs so that the first runs of all groups come first, and so on."""
    return indices.view(outer, inner, -1).transpose(0, 1).flatten()


def _norm_offset(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    has_offset = model.architecture.norm_offset and origin.kind.endswith("norm") and origin.kind != "ssm_norm"
    yield origin._replace(change="plus_one") if has_offset else origin


@_only("ffn_gate_up_exps", "ffn_gate_up_shexp")
def _gate_and_up(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    rows = origin.rows
    halves = (rows[..., ::2], rows[..., 1::2]) if model.architecture.interleaves_experts else rows.chunk(2, -1)
    for part, half in zip(("gate", "up"), halves, strict=True):
        yield origin.with_rows(half, origin.kind.replace("gate_up", part))


@_only("ssm_conv1d", "shortconv.conv", "ffn_gate_inp_shexp")
def _squeezed(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    yield origin._replace(shape=tuple(length for length in origin.shape if length > 1))


@_only("ssm_a")
def _decay(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    yield origin._replace(change="minus_exp")


COMMON = (_norm_offset, _gate_and_up, _squeezed, _decay)


@_only("attn_q", "attn_k")
def neighbours_rotate(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """Here llama.cpp rotates neighbouring features of a head, where transformers pairs its two halves."""
    yield origin.with_rows(origin.rows.view(-1, 2, model.head_size // 2).mT.flatten())


@_only("attn_qkv")
def queries_first(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """The model has each head's query, key and value side by side."""
    yield origin.with_rows(_swapped(origin.rows, model.config.num_attention_heads, 3))


@_only("attn_kv_b")
def absorbed_latents(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """llama.cpp caches only the latent, and so multiplies the queries by the transpose of what expands the keys."""
    config = model.config
    by_head = origin.rows.view(config.num_attention_heads, -1)
    keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
    yield origin.with_rows(keys, "attn_k_b")._replace(transposes=True)
    yield origin.with_rows(values, "attn_v_b")


@_only("ssm_a", "ssm_d", "ssm_norm")
def mamba_shapes(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    groups = getattr(model.config, "mamba_n_groups", None) or model.config.n_groups
    yield origin.with_rows(origin.rows.view((groups, -1) if origin.kind == "ssm_norm" else (-1, 1)))


@_only("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
def dense_without_experts(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    yield origin if model.config.num_local_experts else origin.as_kind(origin.kind.removesuffix("_shexp"))


@_only("ssm_in")
def gate_apart(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """The model's linear attention has each key head's query, key, values and gates side by side."""
    config = model.config
    by_head, key = origin.rows.view(config.linear_num_key_heads, -1), config.linear_key_head_dim
    values = by_head.shape[1] // 2 - key
    *attended, gates = (rows.flatten() for rows in by_head.split([key, key, values, values], 1))
    yield origin.with_rows(torch.cat(attended), "attn_qkv")
    yield origin.with_rows(gates, "attn_gate")


@_only("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out")
def tiled_value_heads(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """llama.cpp's value heads take turns among the key heads, and the model's come in a group for each."""
    config = model.config
    heads, group = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    if origin.kind == "ssm_out":
        yield origin._replace(columns=_swapped(torch.arange(origin.width, device="cpu"), heads, group))
    else:
        first = 2 * heads * config.linear_key_head_dim if origin.kind in ("attn_qkv", "ssm_conv1d") else 0
        yield origin.with_rows(torch.cat([origin.rows[:first], _swapped(origin.rows[first:], heads, group)]))


@_only("position_embd")
def positions_after_padding(model: LanguageModel, origin: Origin) -> Iterator[Origin]:
    """RoBERTa counts positions from the one after its padding token's id, and llama.cpp from 0."""
    yield origin.with_rows(origin.rows[model.config.pad_token_id + 1 :])
