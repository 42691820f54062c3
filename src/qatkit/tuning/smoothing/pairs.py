"""Finding, in a recording, the places where channels can be rescaled without changing what the model computes."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qatkit.recording.calls import output_axis
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import lookup
from qatkit.recording.inputs import Inputs
from qatkit.recording.record import record
from qatkit.support.torch_internals import tensor_tables
from qatkit.tuning.layers import PRODUCTS

CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "double"})
_VIEWS = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"})
# For these f(s·x) = s·f(x) with a positive s per channel, unless they mix channels. ReLU6 and GELU are not so.
_HOMOGENEOUS = CASTS | {
    "relu", "leaky_relu", "prelu", "dropout", "contiguous", "clone", "max_pool", "avg_pool", "interpolate", "pad",
    "mul", "div",
}  # fmt: skip
_MOVES_AXES = frozenset({"permute", "transpose", "movedim", "getitem", "select", "mean"})


class Scaled(NamedTuple):
    """A stored tensor, and its axis that counts channels."""

    tensor: Tensor
    axis: int


class Sink(NamedTuple):
    """The weight of a layer that reads the channels.

    Attributes:
        axis: the weight's axis that counts inputs: 1, or 0 if the layer stores it transposed.
        width: how many inputs the layer has. After a flattening, each channel spans several of them.
    """

    tensor: Tensor
    axis: int
    width: int

    def per_input(self, factors: Tensor) -> Tensor:
        """Turn a factor for each channel into one for each of the layer's inputs."""
        return factors.repeat_interleave(self.width // len(factors))


class Pair(NamedTuple):
    """Dividing each channel of ``sources`` by a factor, and multiplying the inputs of ``sinks`` by it, changes nothing.

    Attributes:
        producer: the weight of the layer that makes the channels, through a batch norm or not, if a layer does.
    """

    channels: int
    sources: list[Scaled]
    sinks: list[Sink]
    producer: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that the factors change."""
        return [source.tensor for source in self.sources] + [sink.tensor for sink in self.sinks]


def find_pairs(root: nn.Module, inputs: Inputs) -> list[Pair]:
    """Record the model on one batch, and return the pairs in the order in which they run.

    A recording has shapes but not all arguments, so where two axes have one length a pair may be false. Check by a run.
    """
    finder, nodes = Finder(root), record(root, inputs, whole=False).nodes
    return [pair for node in nodes if len(node.outputs) == 1 and (pair := finder.pair_from(node))]


def channel_axis(kind: str, weight_rank: int) -> int:
    """Return the axis, from the end, that counts the channels of a layer's input and output."""
    return 1 - weight_rank if kind == "conv" else -1


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is whole and dense, unlike a shard of FSDP's."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


class Finder:
    """Tells which stored tensors belong to one op of a recording alone, and follows channels from there."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        held = (tensor for m in root.modules() for table in tensor_tables(m) for tensor in table.values())
        self.holders = Counter(tensor.data_ptr() for tensor in held if tensor is not None and _is_plain(tensor))

    def own(self, value: Value, node: Node) -> Tensor | None:
        """Return the stored tensor that ``value`` is, if nothing but ``node`` reads it or holds its memory."""
        if value.producer is not None or value.path is None or value.escapes or not value.dtype.is_floating_point:
            return None
        # A cast that changes nothing has no output: its users count as the tensor's own.
        if any(user is not node and (user.outputs or user.kind not in CASTS) for user in value.consumers):
            return None
        tensor: Tensor = lookup(self.root, value.path)
        return tensor if _is_plain(tensor) and self.holders[tensor.data_ptr()] == 1 else None

    def vector(self, value: Value, node: Node) -> Scaled | None:
        """Return a stored tensor with one axis longer than 1, and that axis from the end."""
        tensor, axes = self.own(value, node), [axis for axis in range(-len(value.shape), 0) if value.shape[axis] > 1]
        return Scaled(tensor, axes[0]) if tensor is not None and len(axes) == 1 else None

    def weight(self, node: Node) -> Scaled | None:
        tensor = self.own(node.weights[0], node) if node.kind in PRODUCTS and node.weights else None
        return None if tensor is None else Scaled(tensor, output_axis(node.kind))

    def source(self, node: Node) -> tuple[list[Scaled | None], int]:
        """Return the tensors that together scale the op's result, None for one that can't, and the channels' axis."""
        if node.kind in PRODUCTS and node.weights:
            bias = [] if node.bias is None else [self.vector(node.bias, node)]
            return [self.weight(node), *bias], channel_axis(node.kind, len(node.weights[0].shape))
        stored = [value for value in node.inputs if value.origin != "activation"]
        second = 1 - len(node.outputs[0].shape)
        if node.kind == "batch_norm" and node.options.get("tensors", [None] * 4)[2]:
            return [self.vector(v, node) for v in stored if v.path in node.options["tensors"][2:]], second
        if node.kind in ("layer_norm", "rms_norm", "group_norm") and len(stored) == len(node.inputs) - 1:
            return [self.vector(value, node) for value in stored], second if node.kind == "group_norm" else -1
        if node.kind == "mul" and len(stored) == 1 and len(node.inputs) == 2:
            gain = self.vector(stored[0], node)
            return [gain], gain.axis if gain else -1
        return [], -1

    def pair_from(self, node: Node) -> Pair | None:
        found, axis = self.source(node)
        sources, output = [scaled for scaled in found if scaled is not None], node.outputs[0]
        if not sources or len(sources) < len(found) or not output.is_float_activation:
            return None
        channels, maker = output.shape[axis], node.inputs[0].producer if node.kind == "batch_norm" else node
        producer = None if maker is None else self.weight(maker)
        pair = Pair(channels, sources, [], None if producer is None else producer.tensor)
        if channels == 1 or not self.follow(output, axis, pair, set()) or not pair.sinks:
            return None
        return pair if all(tensor.shape[along] == channels for tensor, along in pair.sources) else None

    def follow(self, value: Value, axis: int, pair: Pair, reached: set[Node]) -> bool:
        """Add to ``pair`` what reads the scaled ``value``, and return whether all of it can make up for the scaling."""
        if value.escapes or not value.dtype.is_floating_point:
            return False
        for node in value.consumers:
            if node in reached or len(node.outputs) != 1:  # Reached twice, as in x * x, it gets the factor squared.
                return False
            reached.add(node)
            if node.weights:
                sink = self.weight(node)
                if sink is None or node.inputs[node.data] is not value:
                    return False
                if axis != channel_axis(node.kind, sink.tensor.dim()):
                    return False
                pair.sinks.append(Sink(sink.tensor, 1 - sink.axis, value.shape[axis]))
                continue
            if node.kind == "add" and len(node.inputs) == 2:
                bias = self.vector(node.inputs[node.inputs[0] is value], node)
                if bias is None or bias.axis != axis:
                    return False
                pair.sources.append(bias)
                after: int | None = axis
            else:
                after = _axis_after(node, value, axis)
            if after is None or not self.follow(node.outputs[0], after, pair, reached):
                return False
        return True


def _axis_after(node: Node, value: Value, axis: int) -> int | None:
    """Return where the channels are in the op's result, or None if a factor does not pass through it."""
    shape, width = node.outputs[0].shape, value.shape[axis]
    axes = range(-len(shape), 0)
    if (node.inputs[0] is not value and node.kind != "mul") or (node.kind == "pad" and node.options["value"]):
        return None
    if node.kind in _VIEWS:
        # Flattening may merge later axes into the channels', each of which then spans several places.
        before = math.prod(value.shape[:axis])
        return next((a for a in axes if math.prod(shape[:a]) == before and shape[a] % width == 0), None)
    fitting = [a for a in axes if shape[a] == width]
    if node.kind in _HOMOGENEOUS or node.kind in _MOVES_AXES:
        if axis in fitting:
            return axis
        return fitting[-1] if fitting and node.kind in _MOVES_AXES else None
    return None
