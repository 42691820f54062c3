"""The layers that hybrids have in the place of attention. Their state has a fixed size, and padding leaves it alone."""

import functools

import numpy as np
import onnx_ir as ir

from qatkit.deploy.writers.genai.graph import TYPES, DecoderGraph

_L2_EPSILON = 1e-6  # That with which the gated delta rule normalizes its queries and keys.


class Recurrences:
    """Adds short convolutions, the gated delta rule and Mamba-2 to a graph."""

    def __init__(self, graph: DecoderGraph) -> None:
        self.graph = graph

    def __call__(self, index: int, x: ir.Value) -> ir.Value:
        graph, at = self.graph, f"blk.{index}."
        if graph.has(f"{at}shortconv.conv"):
            return self._short_convolution(index, x)
        y = self._mamba(index, x) if graph.has(f"{at}ssm_d") else self._delta_rule(index, x)
        return graph.linear(y, f"{at}ssm_out")

    @functools.cached_property
    def _is_token(self) -> ir.Value:
        """For each new position, 1 if it has a token and 0 if it has padding."""
        graph = self.graph
        mask = graph.emit("Cast", "is_token", graph.of_new("is_token", graph.mask), to=int(TYPES.FLOAT))
        return graph.emit("Unsqueeze", "is_token", mask, graph.numbers([2]))

    @functools.cached_property
    def _ends(self) -> ir.Value:
        """For each row, how many new positions come before its padding on the right."""
        graph = self.graph
        ends = graph.emit("ReduceSum", "ends", graph.of_new("ends", graph.counted), graph.one)
        return graph.emit("Unsqueeze", "ends", ends, graph.numbers([2]))

    def _without_padding(self, name: str, x: ir.Value) -> ir.Value:
        return self.graph.emit("Mul", name, x, self._is_token)

    def _convolve(self, index: int, name: str, x: ir.Value, activation: str) -> ir.Value:
        """The op's own state would end in the padding, so the inputs before that are picked out here."""
        graph, emit, module = self.graph, self.graph.emit, self.graph.module(name)
        channels, kept = len(module.weight), module.weight.shape[-1] - 1
        new = emit("Transpose", name, self._without_padding(name, x), perm=[0, 2, 1])
        inputs = emit("Concat", name, graph.past("conv", index, channels, kept), new, axis=2)
        last = emit("Add", name, self._ends, graph.numbers(np.arange(kept)))
        last = emit("Expand", name, last, graph.numbers([channels, 1]))
        graph.present("conv", index, emit("GatherElements", name, inputs, last, axis=2), channels, kept)
        weight = graph.floats(f"{name}.weight", module.weight)
        bias = None if module.bias is None else graph.floats(f"{name}.bias", module.bias.float())
        y = graph.emit_many(2, "ort.CausalConvWithState", name, inputs, weight, bias, activation=activation)[0]
        y = emit("Slice", name, y, graph.numbers([kept]), graph.numbers([2**62]), graph.numbers([2]))
        return emit("Transpose", name, y, perm=[0, 2, 1])

    def _short_convolution(self, index: int, x: ir.Value) -> ir.Value:
        graph, at = self.graph, f"blk.{index}.shortconv."
        before, after, x = graph.split(f"{at}parts", graph.linear(x, f"{at}in_proj"), *[graph.config.hidden_size] * 3)
        y = self._convolve(index, f"{at}conv", graph.emit("Mul", f"{at}gated", before, x), "none")
        return graph.linear(graph.emit("Mul", f"{at}gated", after, y), f"{at}out_proj")

    def _steps(self, at: str, x: ir.Value) -> ir.Value:
        bias = self.graph.floats(f"{at}dt.bias", self.graph.tensor(f"{at}dt.bias").float())
        return self.graph.emit("Softplus", f"{at}dt", self.graph.emit("Add", f"{at}dt", x, bias))

    def _scan(
        self, index: int, parts: list[ir.Value], steps: ir.Value, rates: ir.Value | None, groups: int, *shape: int
    ) -> ir.Value:
        """Run linear attention on queries and keys in ``groups``, and values. With ``rates`` it is the delta rule."""
        graph, at = self.graph, f"blk.{index}.ssm_"
        decays = graph.emit("Mul", f"{at}decay", steps, graph.floats(f"{at}a", -graph.tensor(f"{at}a").float().exp()))
        y, state = graph.emit_many(
            2,
            "ort.LinearAttention",
            f"{at}mixed",
            *(*parts, graph.past("recurrent", index, *shape), decays, rates),
            q_num_heads=groups,
            kv_num_heads=shape[0],
            update_rule="gated" if rates is None else "gated_delta",
            scale=1.0 if rates is None else shape[1] ** -0.5,
        )
        graph.present("recurrent", index, state, *shape)
        return y

    def _delta_rule(self, index: int, x: ir.Value) -> ir.Value:
        graph, emit, config, at = self.graph, self.graph.emit, self.graph.config, f"blk.{index}.ssm_"
        groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
        key, value, group = config.linear_key_head_dim, config.linear_value_head_dim, heads // groups
        if graph.has(f"{at}in"):
            *parts, gates = graph.split_heads(f"{at}in", graph.linear(x, f"{at}in"), key, key, *[group * value] * 2)
            rates, steps = graph.split_heads(f"{at}ba", graph.linear(x, f"{at}ba"), group, group)
            joined = emit("Concat", f"{at}in", *parts, axis=-1)
        else:
            names = "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"
            joined, gates, rates, steps = (graph.linear(x, f"blk.{index}.{name}") for name in names)
        joined = self._convolve(index, f"{at}conv1d", joined, "silu")
        q, k, v = graph.split(f"{at}parts", joined, groups * key, groups * key, heads * value)
        parts = [self._of_unit_length(f"{at}q", q, key), self._of_unit_length(f"{at}k", k, key), v]
        rates = self._without_padding(f"{at}beta", emit("Sigmoid", f"{at}beta", rates))
        steps = self._without_padding(f"{at}dt", self._steps(at, steps))
        y = graph.norm_in_groups(f"{at}norm", self._scan(index, parts, steps, rates, groups, heads, key, value), value)
        return emit("Mul", f"{at}gated", y, graph.activate(at, gates))

    def _of_unit_length(self, name: str, x: ir.Value, size: int) -> ir.Value:
        graph = self.graph
        heads, gain = graph.by_head(name, x, size), graph.numbers([size**-0.5] * size, np.float32)
        normed = graph.emit("SimplifiedLayerNormalization", name, heads, gain, epsilon=_L2_EPSILON / size, axis=-1)
        return graph.flat(name, normed)

    def _mamba(self, index: int, x: ir.Value) -> ir.Value:
        """Mamba-2 is linear attention with a decay: its queries are C, its keys B, and its values x times the step."""
        graph, emit, at = self.graph, self.graph.emit, f"blk.{index}.ssm_"
        mixer = graph.parent(f"{at}out")
        heads, size, groups, state = mixer.num_heads, mixer.head_dim, mixer.n_groups, mixer.ssm_state_size
        gates, joined, steps = graph.split(f"{at}in", graph.linear(x, f"{at}in"), heads * size, mixer.conv_dim, heads)
        joined = self._convolve(index, f"{at}conv1d", joined, "silu")
        x, keys, queries = graph.split(f"{at}parts", joined, heads * size, groups * state, groups * state)
        limits = (graph.numbers(limit, np.float32) for limit in mixer.time_step_limit or ())
        steps = self._without_padding(f"{at}dt", emit("Clip", f"{at}dt", self._steps(at, steps), *limits))
        values = emit("Mul", f"{at}v", graph.by_head(f"{at}v", x, size), graph.by_head(f"{at}dt", steps, 1))
        y = self._scan(index, [queries, keys, graph.flat(f"{at}v", values)], steps, None, groups, heads, state, size)
        skipped = graph.floats(f"{at}d", graph.tensor(f"{at}d").float().repeat_interleave(size))
        y = emit("Add", f"{at}skip", y, emit("Mul", f"{at}skip", x, skipped))
        y = emit("Mul", f"{at}gated", y, graph.activate(at, gates))
        return graph.norm_in_groups(f"{at}norm", y, heads * size // groups)
