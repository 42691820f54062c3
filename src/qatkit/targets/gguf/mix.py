"""The type that each tensor of a GGUF file gets, which is the one that ``llama-quantize`` would give it."""

import re
from collections.abc import Sequence
from typing import Any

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
_MIXTRAL_EXPERTS = 8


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
        self.values = [name for name in names if _VALUES.search(name)]
        self.downs = [name for name in names if "ffn_down" in name and name.endswith("weight")]

    def widest(self, base: str, origins: Sequence[Origin]) -> str:
        """Return the one type for tensors that share a weight, in a file that is named after the type ``base``."""
        return max((self._type(base, origin) for origin in origins), key=lambda type: GGML_TYPES[type].bits[0])

    def _type(self, base: str, origin: Origin) -> str:
        name, kind, is_mixtral = origin.name, origin.kind, self.experts == _MIXTRAL_EXPERTS
        if kind == "output" or (self.is_tied and kind in ("token_embd", "per_layer_token_embd")):
            return "q8_0" if base == "q8_0" else "q6_k"
        if is_mixtral and (name in self.values or kind == "attn_k"):
            return "q8_0"
        if name in self.values:
            place, more = self.values.index(name), "q5_k" if self.shares_keys else base
            few = {"q2_k": "q4_k" if self.shares_keys else "q3_k", "q3_k": "q5_k" if place < 2 else "q4_k"}
            return (few | {"iq4_nl": more, "iq4_xs": more}).get(base) or _by_place(base, place, len(self.values))
        if name in self.downs:
            place = block_of(name) if self.experts > 1 else self.downs.index(name)
            few = {"q2_k": "q3_k", "q3_k": "q5_k" if place < self.depth // 16 else "q4_k"}
            return few.get(base) or _by_place(base, place, self.depth)
        if kind == "attn_output" and is_mixtral:
            return "q5_k" if base in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs") else base
        return {"q2_k": "q3_k", "q3_k": "q4_k"}.get(base, base) if kind == "attn_output" else base


def _by_place(base: str, place: int, count: int) -> str:
    """The first and the last eighth get more bits, and every third between them."""
    is_chosen = place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2
    return "q6_k" if is_chosen and base in ("q4_k", "q5_k") else base


def _first(value: Any) -> int:
    return value[0] if isinstance(value, list) else value
