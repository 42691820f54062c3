"""What the parts of a decoder's graph share: the model's tensors by their GGUF names, the mask, and the state."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.writers.genai.layers import Layers
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.onnx.markers import OPSET
from qatkit.models.adapters import unwrapped
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.genai import ACTIVATIONS, decoder_of
from qatkit.targets.gguf.naming import tensor_names

TYPES, HIDDEN = ir.DataType, -1e30
Stream = tuple[ir.Value, ir.Value | None]
"""The residual stream, as two terms that the next norm will add."""

STATES = {
    **{part: (f"past_key_values.%d.{part}", f"present.%d.{part}") for part in ("key", "value")},
    **{part: (f"past.%d.{part}", f"present.%d.{part}") for part in ("conv", "recurrent")},
}
"""By their kind, the names of the input and the output that carry a layer's state from step to step."""


def _value(name: str, dtype: ir.DataType, *shape: Any) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def _paths(model: LanguageModel) -> dict[str, str]:
    """Return the path of each module with a weight and of each other tensor, with the norms named for their place."""
    paths = {name: path for path, name in tensor_names(model).items()}
    paths |= {n.removesuffix(".weight"): p.removesuffix(".weight") for n, p in paths.items() if n.endswith(".weight")}
    renamed = {"token_embd_norm": "output_norm"}
    if "blk.0.post_ffw_norm" not in paths:
        renamed["post_attention_norm"] = "ffn_norm"
    for old, new in renamed.items():
        paths = {name.replace(old, new): path for name, path in paths.items()}
    return paths


class DecoderGraph(Layers):
    """Its inputs are the new tokens, a mask over all tokens, and each layer's state.

    Attributes:
        seen: for each token, how many up to it are not padding.
        new: the number of new tokens, as a vector.
        total: the number of all tokens.
        counted: the mask, with ones for the padding on the left.
        states: for each kind that it has, the shape of the first such state.
    """

    def __init__(self, layers: NamedLayers, model: LanguageModel) -> None:
        self.model, self.config, self.decoder = model, model.config, decoder_of(model)
        self.layers, self.paths = layers, _paths(model)
        self.ids = _value("input_ids", TYPES.INT64, "batch", "sequence")
        self.mask = _value("attention_mask", TYPES.INT64, "batch", "total")
        inputs = [self.ids, self.mask]
        graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name=model.architecture.name)
        super().__init__(graph, layers.frozen)
        self.states: dict[str, tuple[Any, ...]] = {}
        emit = self.emit
        self.one = self.numbers([1])
        self.seen = emit("CumSum", "seen", self.mask, self.numbers(1))
        self.new, total = emit("Shape", "new", self.ids, start=1), emit("Shape", "total", self.mask, start=1)
        self.total = emit("Cast", "total", emit("Squeeze", "total", total), to=int(TYPES.INT32))
        self.is_leading = emit("Equal", "is_leading", self.seen, self.numbers(0))
        self.counted = emit("Add", "counted", self.mask, emit("Cast", "counted", self.is_leading, to=int(TYPES.INT64)))

    def of_new(self, name: str, x: ir.Value) -> ir.Value:
        """Return the columns that belong to the new tokens."""
        first = self.emit("Neg", "first", self.new)
        return self.emit("Slice", name, x, first, self.numbers([2**62]), self.one)

    @functools.cached_property
    def places(self) -> ir.Value:
        """The positions of the new tokens, for which padding does not count."""
        places = self.emit("Sub", "places", self.of_new("counts", self.seen), self.numbers(1))
        return self.emit("Max", "places", places, self.numbers(0))

    def output(self, place: int, value: ir.Value, name: str, *shape: Any) -> None:
        self.taps = {
            site: tap._replace(output=name) if tap.output == value.name else tap for site, tap in self.taps.items()
        }
        value.name, value.type, value.shape = name, ir.TensorType(TYPES.FLOAT), ir.Shape(shape)
        self.graph.outputs.insert(place, value)

    def past(self, kind: str, index: int, *shape: Any) -> ir.Value:
        self.states.setdefault(kind, shape)
        self.graph.inputs.append(value := _value(STATES[kind][0] % index, TYPES.FLOAT, "batch", *shape))
        return value

    def present(self, kind: str, index: int, value: ir.Value, *shape: Any) -> None:
        self.output(len(self.graph.outputs), value, STATES[kind][1] % index, "batch", *shape)

    def has(self, name: str) -> bool:
        return name in self.paths

    def module(self, name: str) -> Any:
        return unwrapped(self.layers.frozen.model.get_submodule(self.paths[name]))

    def parent(self, name: str) -> Any:
        """Return the module that holds a layer or a tensor."""
        return self.model.holder(self.paths[name])

    def tensor(self, name: str) -> Tensor:
        return self.model.tensor(self.paths[name]).detach()

    def linear(self, x: ir.Value, *names: str) -> ir.Value:
        layers = [self.layers.take(self.paths[name]) for name in names]
        return self.product(names[0], x, layers, [getattr(self.module(name), "bias", None) for name in names])

    def norm(self, name: str, stream: Stream) -> tuple[ir.Value, ir.Value]:
        """Return the norm of the stream's sum, and the sum. Without such a norm in the model, both are the sum."""
        if not self.has(name):
            total = stream[0] if stream[1] is None else self.emit("Add", name, *stream)
            return total, total
        module = self.module(name)
        offset = 0 if name.endswith("ssm_norm") else self.model.architecture.norm_offset
        return self.normalize(name, stream, module, module.weight.float() + offset)

    def after(self, name: str, x: ir.Value) -> ir.Value:
        return self.norm(name, (x, None))[0]

    def normalize(self, name: str, stream: Stream, module: Any, weight: Tensor) -> tuple[ir.Value, ir.Value]:
        (x, more), gain = stream, self.floats(f"{name}.weight", weight)
        epsilon = float(getattr(module, "eps", None) or module.variance_epsilon)
        bias = None if getattr(module, "bias", None) is None else self.floats(f"{name}.bias", module.bias.float())
        centers = self.decoder.centers_norms or isinstance(module, torch.nn.LayerNorm)
        op = "LayerNormalization" if centers else "SimplifiedLayerNormalization"
        if more is None:
            return self.emit(op, name, x, gain, bias, epsilon=epsilon, axis=-1), x
        normed, mean, spread, total = self.emit_many(4, f"ort.Skip{op}", name, x, more, gain, bias, epsilon=epsilon)
        mean.name = spread.name = ""
        return normed, total

    def norm_in_groups(self, name: str, x: ir.Value, size: int) -> ir.Value:
        """Normalize each run of ``size`` features by itself. The runs share the norm's weights, or have their own."""
        label, module = name.removesuffix("_norm"), self.module(name)
        groups = self.by_head(label, x, size)
        if module.weight.numel() == size:
            return self.flat(label, self.after(name, groups))
        normed = self.normalize(name, (groups, None), module, torch.ones(size, device="cpu").float())[0]
        return self.emit("Mul", name, self.flat(label, normed), self.floats(name, module.weight.float().flatten()))

    def activate(self, at: str, x: ir.Value, function: str = "silu") -> ir.Value:
        if (op := ACTIVATIONS[function]) == "QuickGelu":
            return self.emit("ort.QuickGelu", f"{at}silu", x, alpha=1.0)
        return self.emit(f"ort.{op}", f"{at}gelu", x)

    def times(self, name: str, x: ir.Value, gain: float) -> ir.Value:
        return x if gain == 1 else self.emit("Mul", name, x, self.numbers(gain, np.float32))

    def by_head(self, name: str, x: ir.Value, size: int) -> ir.Value:
        return self.emit("Reshape", name, x, self.numbers([0, 0, -1, size]))

    def flat(self, name: str, x: ir.Value) -> ir.Value:
        return self.emit("Reshape", name, x, self.numbers([0, 0, -1]))

    def split(self, name: str, x: ir.Value, *sizes: int) -> Sequence[ir.Value]:
        return self.emit_many(len(sizes), "Split", name, x, self.numbers(sizes), axis=-1)

    def split_heads(self, name: str, x: ir.Value, *sizes: int) -> list[ir.Value]:
        """Separate parts of these sizes, which lie side by side in each head."""
        return [self.flat(name, part) for part in self.split(name, self.by_head(name, x, sum(sizes)), *sizes)]
