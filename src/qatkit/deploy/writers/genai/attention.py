"""Attention with rope and a key/value cache, on ONNX Runtime's GroupQueryAttention."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qatkit.deploy.writers.genai.graph import HIDDEN, TYPES, DecoderGraph
from qatkit.targets.decoders import longest_text

_FUSED_ROPE = 16  # The op itself rotates only if this divides the size of a head and the number of rotated features.


class Attention:
    """Adds the layers of attention to a graph.

    Attributes:
        last: the index of each row's last token.
        bias: hides the padding on the left. The op knows only padding on the right, and takes that for tokens.
        caches: by the kind of layer, the latest keys and values, which a layer without its own reads.
    """

    def __init__(self, graph: DecoderGraph) -> None:
        self.graph, emit, numbers, one = graph, graph.emit, graph.numbers, graph.one
        self.angles = functools.cache(self._angles)
        self.caches: dict[str, list[ir.Value]] = {}
        last = emit("Sub", "last", emit("ReduceSum", "length", graph.counted, one, keepdims=0), one)
        self.last = emit("Cast", "last", last, to=int(TYPES.INT32))
        bias = emit("Where", "bias", graph.is_leading, numbers(HIDDEN, np.float32), numbers(0, np.float32))
        shape = emit("Concat", "bias_shape", graph.new, one, axis=0)
        self.bias = emit("Expand", "bias", emit("Unsqueeze", "bias", bias, numbers([1, 2])), shape)

    def __call__(self, index: int, x: ir.Value) -> ir.Value:
        graph, at, config = self.graph, f"blk.{index}.attn_", self.graph.config
        heads, size = graph.model.heads(index)
        if graph.has(f"{at}kv_b"):
            y = self._mix(index, self._latent(at, x))
            y = graph.split_heads(f"{at}mixed", y, config.v_head_dim, size - config.v_head_dim)[0]
        elif graph.decoder.gates_attention:
            queries, gates = graph.split_heads(f"{at}q", graph.linear(x, f"{at}q"), size, size)
            parts = self._normed(at, [queries, graph.linear(x, f"{at}k"), graph.linear(x, f"{at}v")], size)
            y = graph.emit("Mul", f"{at}gated", self._mix(index, parts), graph.emit("Sigmoid", f"{at}gates", gates))
        elif graph.has(f"{at}q_norm"):
            parts = [graph.linear(x, at + part) for part in "qkv" if graph.has(at + part)]
            y = self._mix(index, self._normed(at, parts, size))
        elif graph.decoder.joins_by_head:
            y = self._mix(index, graph.split_heads(f"{at}qkv", graph.linear(x, f"{at}qkv"), size, size, size))
        else:
            joined = graph.linear(x, *([f"{at}qkv"] if graph.has(f"{at}qkv") else [at + part for part in "qkv"]))
            is_apart = self._has_own_rope(index) or self._temperature is not None
            sizes = config.num_attention_heads * size, heads * size, heads * size
            y = self._mix(index, list(graph.split(f"{at}qkv", joined, *sizes)) if is_apart else [joined])
        return graph.linear(y, f"{at}output")

    def _normed(self, at: str, parts: list[ir.Value], size: int) -> list[ir.Value]:
        """In Gemma 4 the keys may serve as values too, and a layer that reads another's cache has neither."""
        graph, module = self.graph, self.graph.parent(f"{at}output")
        parts = parts + parts[1:] if len(parts) == 2 else parts
        for place, part in enumerate("qk"[: len(parts)]):
            width = graph.module(f"{at}{part}_norm").weight.shape[-1]  # OLMo normalizes all heads together.
            parts[place] = graph.norm_in_groups(f"{at}{part}_norm", parts[place], width)
        if hasattr(module, "v_norm"):
            values, ones = graph.by_head(f"{at}v", parts[2], size), torch.ones(size, device="cpu").float()
            parts[2] = graph.flat(f"{at}v", graph.normalize(f"{at}v_norm", (values, None), module.v_norm, ones)[0])
        return parts

    def _latent(self, at: str, x: ir.Value) -> list[ir.Value]:
        """Expand the latent to heads that start with their rotated features. The values are padded to their size."""
        graph, config, emit = self.graph, self.graph.config, self.graph.emit
        plain, rotated, values = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if graph.has(f"{at}q"):
            q = graph.linear(x, f"{at}q")
        else:
            q = graph.linear(graph.after(f"{at}q_a_norm", graph.linear(x, f"{at}q_a")), f"{at}q_b")
        q_plain, q_rotated = graph.split(f"{at}q", graph.by_head(f"{at}q", q, plain + rotated), plain, rotated)
        latent, shared = graph.split(f"{at}kv", graph.linear(x, f"{at}kv_a_mqa"), config.kv_lora_rank, rotated)
        expanded = graph.linear(graph.after(f"{at}kv_a_norm", latent), f"{at}kv_b")
        k_plain, v = graph.split(f"{at}kv", graph.by_head(f"{at}kv", expanded, plain + values), plain, values)
        each_head = graph.numbers([config.num_attention_heads, 1])
        k_rotated = emit("Expand", f"{at}k", graph.by_head(f"{at}k", shared, rotated), each_head)
        parts = (
            emit("Concat", f"{at}q", q_rotated, q_plain, axis=-1),
            emit("Concat", f"{at}k", k_rotated, k_plain, axis=-1),
            emit("Pad", f"{at}v", v, graph.numbers([0] * 7 + [plain + rotated - values])),
        )
        return [graph.flat(f"{at}heads", part) for part in parts]

    def _mix(self, index: int, parts: list[ir.Value]) -> ir.Value:
        """``parts`` are the queries, keys and values, or all three joined, or only the queries if it has no others."""
        graph, at, decoder = self.graph, f"blk.{index}.attn_", self.graph.decoder
        (heads, size), kind = graph.model.heads(index), self._kind(index)
        has_keys = any(graph.has(at + name) for name in ("k", "qkv", "kv_b"))
        past = [graph.past(part, index, heads, "past", size) for part in ("key", "value") if has_keys]
        angles: Any = self.angles(kind) if self._rotates(index) else None
        if self._temperature is not None:
            parts[0] = graph.emit("Mul", f"{at}q", parts[0], self._temperature)
        if self._has_own_rope(index):
            for place, count in enumerate((graph.config.num_attention_heads, heads)[: len(parts)]):
                rope = {"rotary_embedding_dim": 2 * len(self._of_rotary(kind, "inv_freq")), "num_heads": count}
                rope["interleaved"] = int(decoder.interleaves_rope)
                parts[place] = graph.emit(
                    "ort.RotaryEmbedding", f"{at}rope", parts[place], graph.places, *angles, **rope
                )
            angles = None
        if not has_keys:  # Given keys and values for no tokens, the op takes all of them from the cache.
            bounds = (graph.numbers(each) for each in ([0, 0], [0, heads * size], [1, 2]))
            parts += [graph.emit("Slice", f"{at}no_keys", parts[0], *bounds)] * 2
        sinks = getattr(graph.parent(f"{at}output"), "sinks", None)
        unusual = {"softcap": float(decoder.score_cap or 0), "rotary_interleaved": int(decoder.interleaves_rope)}
        y, *present = graph.emit_many(
            1 + len(past),
            "ort.GroupQueryAttention",
            f"{at}mixed",
            *(*parts, None, None)[:3],
            *(past or self.caches[kind]),
            *(self.last, graph.total, *(angles or (None, None)), None, self.bias),
            None if sinks is None else graph.floats(f"{at}sinks", sinks.float()),
            num_heads=graph.config.num_attention_heads,
            kv_num_heads=heads,
            scale=float(getattr(graph.parent(f"{at}output"), "scaling", size**-0.5)),
            local_window_size=graph.model.window(index) or -1,
            do_rotary=int(angles is not None),
            **{key: value for key, value in unusual.items() if value},
        )
        for value, part in zip(present, ("key", "value"), strict=False):
            graph.present(part, index, value, heads, "total", size)
        self.caches[kind] = present or self.caches[kind]
        return y

    def _kind(self, index: int) -> str:
        return "sliding_attention" if self.graph.model.window(index) else "full_attention"

    def _rotates(self, index: int) -> bool:
        return self.graph.decoder.rotates is None or bool(self.graph.decoder.rotates[index])

    def _has_own_rope(self, index: int) -> bool:
        """Whether a layer's rope needs an op of its own."""
        if not self._rotates(index):
            return False
        sizes = self.graph.model.heads(index)[1], 2 * len(self._of_rotary(self._kind(index), "inv_freq"))
        return any(size % _FUSED_ROPE for size in sizes)

    def _of_rotary(self, layers: str, name: str) -> Any:
        rotary = self.graph.model.rotary
        return getattr(rotary, f"{layers}_{name}" if hasattr(rotary, f"{layers}_inv_freq") else name)

    @functools.cached_property
    def _temperature(self) -> ir.Value | None:
        """Ministral 3's factor on the queries: ``1 + beta * log(1 + position // original context length)``."""
        graph, emit, rope = self.graph, self.graph.emit, self.graph.model.rope()
        if graph.model.model_type != "ministral3" or not (beta := rope.get("llama_4_scaling_beta")):
            return None
        name, one = "temperature", graph.numbers(1, np.float32)
        spans = emit("Div", name, graph.places, graph.numbers(rope["original_max_position_embeddings"]))
        logs = emit("Log", name, emit("Add", name, emit("Cast", name, spans, to=int(TYPES.FLOAT)), one))
        return emit("Unsqueeze", name, emit("Add", name, graph.times(name, logs, beta), one), graph.numbers([2]))

    def _angles(self, layers: str) -> tuple[ir.Value, ...]:
        """Return the cosines and sines by position. But for LongRoPE's, the runtime works them out on loading."""
        graph, emit, numbers = self.graph, self.graph.emit, self.graph.numbers
        rope, frequencies = graph.model.rope(layers), self._of_rotary(layers, "inv_freq").float().cpu()
        count = numbers(longest_text(graph.config), np.float32)
        if graph.model.rope_type(layers) == "longrope":
            unscaled = rope["rope_theta"] ** -(torch.arange(len(frequencies), device="cpu") / len(frequencies))
            long, short = (
                graph.floats("frequencies", unscaled / unscaled.new_tensor(rope[f"{n}_factor"]))
                for n in ("long", "short")
            )
            count = emit("Cast", "count", graph.total, to=int(TYPES.FLOAT))
            is_long = emit("Greater", "is_long", count, numbers(rope["original_max_position_embeddings"], np.float32))
            speeds = emit("Where", "frequencies", is_long, long, short)
        else:
            speeds = graph.floats("frequencies", frequencies)
        places = emit("Range", "positions", numbers(0, np.float32), count, numbers(1, np.float32))
        angles = emit("Mul", "angles", emit("Unsqueeze", "positions", places, graph.one), speeds)
        gain = numbers(self._of_rotary(layers, "attention_scaling"), np.float32)
        return tuple(emit("Mul", op.lower(), emit(op, op.lower(), angles), gain) for op in ("Cos", "Sin"))
