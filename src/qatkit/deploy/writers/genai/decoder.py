"""The graph of a decoder. Its inputs are the new tokens, a mask over all tokens, and the keys and values so far."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qatkit.deploy.writers.genai.layers import Layers
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.onnx.markers import OPSET
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.gguf.naming import layer_paths

_TYPES, _HIDDEN = ir.DataType, -1e30
_IR_VERSION = 10
Stream = tuple[ir.Value, ir.Value | None]
"""The residual stream, as two terms that the next norm will add."""


def _value(name: str, dtype: ir.DataType, *shape: Any) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


class DecoderGraph(Layers):
    """Builds ``self.onnx``."""

    def __init__(self, layers: NamedLayers, model: LanguageModel) -> None:
        self.model, self.config, self.root = model, model.config, layers.frozen.model
        self.layers, self.paths = layers, layer_paths(model)
        ids, mask = (
            _value("input_ids", _TYPES.INT64, "batch", "sequence"),
            _value("attention_mask", _TYPES.INT64, "batch", "total"),
        )
        super().__init__(ir.Graph([ids, mask], [], nodes=[], opset_imports={"": OPSET}, name=model.architecture.name))
        self.angles = functools.cache(self._angles)
        self._read_mask(ids, mask)
        stream = self._embedded(ids)
        for index in range(self.config.num_hidden_layers):
            stream = self._block(index, stream)
        logits = self._linear(self._norm("output_norm", stream)[0], "output")
        self._output(0, logits, "logits", "batch", "sequence", self.config.vocab_size)
        self.layers.finish()
        self.onnx = ir.Model(self.graph, ir_version=_IR_VERSION, producer_name="qatkit")

    def _output(self, place: int, value: ir.Value, name: str, *shape: Any) -> None:
        self.taps = {
            site: tap._replace(output=name) if tap.output == value.name else tap for site, tap in self.taps.items()
        }
        value.name, value.type, value.shape = name, ir.TensorType(_TYPES.FLOAT), ir.Shape(shape)
        self.graph.outputs.insert(place, value)

    def _module(self, name: str) -> Any:
        return self.root.get_submodule(self.paths[name])

    def _read_mask(self, ids: ir.Value, mask: ir.Value) -> None:
        """The attention op knows only padding on the right. That on the left counts as tokens, which a bias hides."""
        emit, one = self.emit, self.numbers([1])
        self.seen = emit("CumSum", "seen", mask, self.numbers(1))
        self.new, total = emit("Shape", "new", ids, start=1), emit("Shape", "total", mask, start=1)
        self.total = emit("Cast", "total", emit("Squeeze", "total", total), to=int(_TYPES.INT32))
        is_leading = emit("Equal", "is_leading", self.seen, self.numbers(0))
        counted = emit("Add", "counted", mask, emit("Cast", "counted", is_leading, to=int(_TYPES.INT64)))
        last = emit("Sub", "last", emit("ReduceSum", "length", counted, one, keepdims=0), one)
        self.last = emit("Cast", "last", last, to=int(_TYPES.INT32))
        bias = emit("Where", "bias", is_leading, self.numbers(_HIDDEN, np.float32), self.numbers(0, np.float32))
        shape = emit("Concat", "bias_shape", self.new, one, axis=0)
        self.bias = emit("Expand", "bias", emit("Unsqueeze", "bias", bias, self.numbers([1, 2])), shape)

    def _embedded(self, ids: ir.Value) -> Stream:
        x = self.lookup("token_embd", self.layers.take(self.paths["token_embd"]), ids)
        table = self._module("token_embd")  # Gemma's has a factor, also inside an adapter.
        if (gain := next((t for name, t in table.named_buffers() if name.endswith("embed_scale")), None)) is not None:
            x = self.emit("Mul", "embedded", x, self.numbers(float(gain.to(table.weight.dtype)), np.float32))
        if "position_embd" not in self.paths:
            return x, None
        counts = self.emit(
            "Slice", "counts", self.seen, self.emit("Neg", "first", self.new), self.numbers([2**62]), self.numbers([1])
        )
        places = self.emit("Max", "places", self.emit("Sub", "places", counts, self.numbers(1)), self.numbers(0))
        return x, self.lookup("position_embd", self.layers.take(self.paths["position_embd"]), places)

    def _linear(self, x: ir.Value, *names: str) -> ir.Value:
        layers = [self.layers.take(self.paths[name]) for name in names]
        return self.product(names[0], x, layers, [getattr(self._module(name), "bias", None) for name in names])

    def _norm(self, name: str, stream: Stream) -> tuple[ir.Value, ir.Value]:
        """Return the norm of the stream's sum, and the sum."""
        module, (x, more) = self._module(name), stream
        gain = self.floats(f"{name}.weight", module.weight.float() + self.model.architecture.norm_offset)
        epsilon = float(getattr(module, "eps", None) or module.variance_epsilon)
        bias = None if getattr(module, "bias", None) is None else self.floats(f"{name}.bias", module.bias.float())
        op = "LayerNormalization" if isinstance(module, torch.nn.LayerNorm) else "SimplifiedLayerNormalization"
        if more is None:
            return self.emit(op, name, x, gain, bias, epsilon=epsilon, axis=-1), x
        normed, mean, spread, total = self.emit_many(4, f"ort.Skip{op}", name, x, more, gain, bias, epsilon=epsilon)
        mean.name = spread.name = ""
        return normed, total

    def _after(self, name: str, x: ir.Value) -> ir.Value:
        return self._norm(name, (x, None))[0] if name in self.paths else x

    def _block(self, index: int, stream: Stream) -> Stream:
        at = f"blk.{index}."
        x, total = self._norm(f"{at}attn_norm", stream)
        attended = self._linear(self._attention(index, x), f"{at}attn_output")
        x, total = self._norm(f"{at}ffn_norm", (total, self._after(f"{at}post_attention_norm", attended)))
        if f"{at}ffn_gate" in self.paths:
            gate, up = self._linear(x, f"{at}ffn_gate"), self._linear(x, f"{at}ffn_up")
        elif self.model.architecture.ropes:
            gate, up = self.emit_many(2, "Split", f"{at}halves", self._linear(x, f"{at}ffn_up"), axis=-1, num_outputs=2)
        else:
            gate, up = self._linear(x, f"{at}ffn_up"), None
        if self.model.architecture.activation == "silu":
            x = self.emit("ort.QuickGelu", f"{at}silu", gate, alpha=1.0)
        else:
            x = self.emit("ort.FastGelu", f"{at}gelu", gate)
        x = x if up is None else self.emit("Mul", f"{at}gated", x, up)
        return total, self._after(f"{at}post_ffw_norm", self._linear(x, f"{at}ffn_down"))

    def _attention(self, index: int, x: ir.Value) -> ir.Value:
        at, model, config = f"blk.{index}.attn_", self.model, self.config
        parts: list[Any] = [None] * 3
        if f"{at}q_norm" in self.paths:
            parts = [self._linear(x, at + part) for part in "qkv"]
            for place, part in enumerate("qk"):
                heads = self.emit("Reshape", at + part, parts[place], self.numbers([0, 0, -1, model.head_size]))
                normed = self._norm(f"{at}{part}_norm", (heads, None))[0]
                parts[place] = self.emit("Reshape", at + part, normed, self.numbers([0, 0, -1]))
        else:
            parts[0] = self._linear(x, *([f"{at}qkv"] if f"{at}qkv" in self.paths else [at + part for part in "qkv"]))
        shape = "batch", model.shared_heads, "past", model.head_size
        past = [_value(f"past_key_values.{index}.{part}", _TYPES.FLOAT, *shape) for part in ("key", "value")]
        self.graph.inputs.extend(past)
        window, rotates = model.window(index), bool(model.architecture.ropes)
        angles = self.angles("sliding_attention" if window else "full_attention") if rotates else (None, None)
        y, *present = self.emit_many(
            3,
            "ort.GroupQueryAttention",
            f"{at}mixed",
            *(*parts, *past, self.last, self.total, *angles, None, self.bias),
            num_heads=config.num_attention_heads,
            kv_num_heads=model.shared_heads,
            scale=float(getattr(config, "query_pre_attn_scalar", model.head_size)) ** -0.5,
            local_window_size=window or -1,
            do_rotary=int(rotates),
        )
        for value, part in zip(present, ("key", "value"), strict=True):
            self._output(len(self.graph.outputs), value, f"present.{index}.{part}", *shape[:2], "total", shape[3])
        return y

    def _angles(self, layers: str) -> tuple[ir.Value, ...]:
        """Return the cosines and sines by position. But for LongRoPE's, the runtime works them out on loading."""
        rotary, rope = self.model.rotary, self.model.rope(layers)
        prefix = f"{layers}_" if hasattr(rotary, f"{layers}_inv_freq") else ""
        frequencies = getattr(rotary, f"{prefix}inv_freq").float().cpu()
        count = self.numbers(longest_text(self.config), np.float32)
        if rope.get("rope_type") == "longrope":
            unscaled = rope["rope_theta"] ** -(torch.arange(len(frequencies), device="cpu") / len(frequencies))
            long, short = (
                self.floats("frequencies", unscaled / unscaled.new_tensor(rope[f"{n}_factor"]))
                for n in ("long", "short")
            )
            count = self.emit("Cast", "count", self.total, to=int(_TYPES.FLOAT))
            is_long = self.emit(
                "Greater", "is_long", count, self.numbers(rope["original_max_position_embeddings"], np.float32)
            )
            speeds = self.emit("Where", "frequencies", is_long, long, short)
        else:
            speeds = self.floats("frequencies", frequencies)
        places = self.emit("Range", "positions", self.numbers(0, np.float32), count, self.numbers(1, np.float32))
        angles = self.emit("Mul", "angles", self.emit("Unsqueeze", "positions", places, self.numbers([1])), speeds)
        gain = self.numbers(getattr(rotary, f"{prefix}attention_scaling"), np.float32)
        return tuple(self.emit("Mul", op.lower(), self.emit(op, op.lower(), angles), gain) for op in ("Cos", "Sin"))
