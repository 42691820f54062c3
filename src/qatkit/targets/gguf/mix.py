"""The type that each tensor of a GGUF file gets, which is the one that ``llama-quantize`` would give it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qatkit.formats.types import GGML_TYPES, NUMBER_TYPES
from qatkit.targets.gguf.origins import Layout, Origin, block_of

# A row whose length is no multiple of its type's block gets this type instead or, if that does not fit either, float16.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_ALWAYS_FLOAT32 = re.compile(
    r"_norm\.|ffn_gate_inp|ffn_router_|altup|laurel|position_embd|token_types|attn_rel_b|ssm_conv1d|shortconv\.conv"
    r"|_conv\.|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)|engram_gate|^cls\."
)
_IN_FLOAT = re.compile(r"per_layer_model_proj|indexer\.[qk]_proj")
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_MIXTRAL_EXPERTS, _DEPTH_OF_70B = 8, 80

ByPlace = Callable[[int, int], str | None]
"""Takes a tensor's place among those of its kind and their number. Returns its type, or None for the mix's own."""


def _spread(place: int, count: int) -> str | None:
    """The first and the last eighth get more bits, and every third between them."""
    is_chosen = place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2
    return "q6_k" if is_chosen else None


class MixRule(NamedTuple):
    """One of llama-quantize's mixes. What it leaves at None gets its own ``type``.

    Attributes:
        variant: its ``Recipe.mix``, which is None for a type's usual one.
        bits: those of a block's average weight in a model such as Llama 3, where a type has several mixes.
        values, downs, outputs: the types of the attention's values, the MLP's last layer, and the attention's.
        shared_values: that of the values if four or more heads share them.
    """

    type: str
    variant: str | None = None
    bits: float = 0
    values: ByPlace | str | None = None
    downs: ByPlace | str | None = None
    outputs: str | None = None
    shared_values: str | None = None


MIXES = {type: MixRule(type) for type in GGML_TYPES if type not in ("q3_k", "q4_k", "q5_k")} | {
    "q5_k_m": MixRule("q5_k", None, 5.66, _spread, _spread),
    "q5_k_s": MixRule("q5_k", "small", 5.5),
    "q4_k_m": MixRule("q4_k", None, 4.8, _spread, _spread),
    "q4_k_s": MixRule(
        "q4_k", "small", 4.54, lambda i, n: "q5_k" if i < 4 else None, lambda i, n: "q5_k" if i < n // 8 else None
    ),
    "iq4_nl": MixRule("iq4_nl", shared_values="q5_k"),
    "iq4_xs": MixRule("iq4_xs", shared_values="q5_k"),
    "q3_k_l": MixRule("q3_k", "large", 4.19, "q5_k", "q5_k", "q5_k"),
    "q3_k_m": MixRule(
        "q3_k",
        None,
        3.84,
        lambda i, n: "q5_k" if i < 2 else "q4_k",
        lambda i, n: "q5_k" if i < n // 16 else "q4_k",
        "q4_k",
    ),
    "q3_k_s": MixRule("q3_k", "small", 3.44),
    "q2_k": MixRule("q2_k", values="q3_k", downs="q3_k", outputs="q3_k", shared_values="q4_k"),
}
"""By llama.cpp's name for it, which is also its recipe's."""


def mix_named(type: str, variant: str | None) -> str | None:
    return next((name for name, row in MIXES.items() if (row.type, row.variant) == (type, variant)), None)


def nearest_mix(type: str, bits: float) -> str:
    """Return the name of the mix of ``type`` that is nearest to so many bits for each weight of the blocks."""
    return min((name for name, row in MIXES.items() if row.type == type), key=lambda name: abs(MIXES[name].bits - bits))


def is_float32(origin: Origin) -> bool:
    """Whether llama.cpp wants a tensor in float32, as it does all vectors, routers and convolutions."""
    is_matrix = origin.width > 1 and origin.name.endswith("weight") and any(n > 1 for n in origin.shape[:-1])
    return not is_matrix or bool(_ALWAYS_FLOAT32.search(origin.name))


def fitting_type(wanted: str, origins: Sequence[Origin]) -> str | None:
    """Return the type whose blocks survive in all these tensors: the wanted one, its fallback, or None for float."""
    if any(is_float32(origin) or _IN_FLOAT.search(origin.name) for origin in origins):
        return None
    types = ((type, NUMBER_TYPES[type].blocks) for type in (wanted, _FALLBACKS.get(wanted, wanted)))
    return next((type for type, blocks in types if blocks and all(o.keeps_blocks(blocks.span) for o in origins)), None)


class Mix:
    """The types in one file. Some tensors get more bits by their place among those of their kind."""

    def __init__(self, layout: Layout, *, is_tied: bool) -> None:
        keys, names = layout.keys, sorted(layout.names, key=lambda name: (block_of(name), name))
        self.is_tied, self.depth, self.experts = is_tied, keys["block_count"], keys.get("expert_count", 0)
        heads, shared = _first(keys.get("head_count", 0)), _first(keys.get("head_count_kv", keys.get("head_count", 0)))
        self.shares_keys = bool(shared) and heads // shared >= 4
        self.is_70b = self.depth == _DEPTH_OF_70B and heads != shared
        self.values = [name for name in names if _VALUES.search(name)]
        self.downs = [name for name in names if "ffn_down" in name and name.endswith("weight")]

    def widest(self, mix: str, origins: Sequence[Origin]) -> str:
        """Return the one type for tensors that share a weight, in a file with the mix of this name."""
        types = (self._type(mix, origin) or MIXES[mix].type for origin in origins)
        return max(types, key=lambda type: GGML_TYPES[type].bits[0])

    def _type(self, mix: str, origin: Origin) -> str | None:
        row, name, kind, is_mixtral = MIXES[mix], origin.name, origin.kind, self.experts == _MIXTRAL_EXPERTS
        if kind == "output" or (self.is_tied and kind in ("token_embd", "per_layer_token_embd")):
            return "q8_0" if mix == "q8_0" else "q6_k"
        if is_mixtral and (name in self.values or kind == "attn_k"):
            return "q8_0"
        if name in self.values:
            rule = row.shared_values if self.shares_keys and row.shared_values else row.values
            type = (rule(self.values.index(name), len(self.values)) if callable(rule) else rule) or row.type
            return "q5_k" if self.is_70b and type in ("q3_k", "q4_k") else type
        if name in self.downs:
            place = block_of(name) if self.experts > 1 else self.downs.index(name)
            return row.downs(place, self.depth) if callable(row.downs) else row.downs
        if kind == "attn_output" and is_mixtral:
            return "q5_k" if row.type in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs") and mix != "q3_k_l" else None
        return row.outputs if kind == "attn_output" else None


def _first(value: Any) -> int:
    return value[0] if isinstance(value, list) else value
