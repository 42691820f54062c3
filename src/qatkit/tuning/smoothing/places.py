"""Finding, in a recording of a language model, the channels that may be rescaled, reordered or rotated.

A recording has shapes but not all arguments, so a place may be false. Check each change by a run.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.models.spec import token_example
from qatkit.recording.calls import ATTENTION, REARRANGES
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import lookup
from qatkit.recording.record import record
from qatkit.tuning.smoothing.factors import Change, Step
from qatkit.tuning.smoothing.pairs import CASTS, Finder, Pair

_KEEPS_VALUES = REARRANGES | CASTS
_PICKS_VALUES = _KEEPS_VALUES | {"getitem", "chunk", "split", "unbind", "narrow", "expand", "repeat_interleave"}
_MOST_OPS = 32  # Between the layers of an MLP.


class Side(NamedTuple):
    """A parameter's axis. ``channels`` has, for each of its places, the channel that is there, or -1 for none."""

    name: str
    axis: int
    channels: Tensor


class Place(NamedTuple):
    """Channels, with the parameters that make them and the weights that read them.

    Attributes:
        kind: a "pair" may be rescaled, and "neurons" reordered. Attention's "values" may be rescaled, and rotated
            within each head, and the "stream" of residuals may be rotated once its norms have no gains.
        size: how many neighbouring channels may be mixed.
    """

    kind: Literal["pair", "neurons", "values", "stream"]
    makers: list[Side]
    readers: list[Side]
    size: int = 1

    @property
    def names(self) -> set[str]:
        return {side.name for side in (*self.makers, *self.readers)}

    def scaled(self, factors: Tensor) -> Change:
        """Divide each channel by its factor."""
        factors = torch.cat([factors.cpu(), torch.ones(1, device="cpu")])
        made = [Step(name, axis, 1 / factors[channels]) for name, axis, channels in self.makers]
        return made + [Step(name, axis, factors[channels]) for name, axis, channels in self.readers]

    def ordered(self, order: Tensor) -> Change:
        sides = (*self.makers, *self.readers)
        return [Step(name, axis, _counted(len(own)) - own + order.cpu()[own]) for name, axis, own in sides]

    def rotated(self, size: int) -> Change:
        return [Step(name, axis, own.view(-1, size) >= 0) for name, axis, own in (*self.makers, *self.readers)]


class Places:
    """Records the model. Call it with the engine off.

    Attributes:
        local: all places but the stream. Where a fused layer's layout is not known, there is one for each guess.
        stream: the residual stream, if all that touches it can follow a rotation.
        norms: the pairs of the stream's norms.
        read: the stored tensors that the run has read. Any other, such as a vision tower's, may touch the stream too.
    """

    def __init__(self, model: nn.Module, names: Mapping[Tensor, str]) -> None:
        self._finder, self._names = Finder(model), names
        nodes = record(model, token_example(model), whole=False).nodes
        self.read = {lookup(model, value.path) for node in nodes for value in node.inputs if value.path}
        nodes = [node for node in nodes if len(node.outputs) == 1]
        self._pairs = {node: place for node in nodes if (place := self._of_pair(self._finder.pair_from(node)))}
        self.local, self.norms = [*self._pairs.values()], list[Place]()
        for node in nodes:
            if made := self._outputs(node):
                axis = 1 - made[0].axis
                reader, x = Side(made[0].name, axis, _counted(node.weights[0].shape[axis])), node.inputs[node.data]
                self.local += [*self._values(reader, x), *self._neurons(reader, x)]
        lookups = [node for node in nodes if node.kind == "embedding"]
        self.stream = self._stream(lookups[0]) if len(lookups) == 1 else None

    def _side(self, tensor: Tensor | None, axis: int) -> Side | None:
        if tensor is None or tensor not in self._names or tensor.dim() > 2:
            return None
        return Side(self._names[tensor], axis % tensor.dim(), _counted(tensor.shape[axis]))

    def _of_pair(self, pair: Pair | None) -> Place | None:
        if pair is None or any(sink.width != pair.channels for sink in pair.sinks):
            return None
        makers, readers = ([self._side(*each[:2]) for each in own] for own in (pair.sources, pair.sinks))
        return Place("pair", [*filter(None, makers)], [*filter(None, readers)]) if all(makers + readers) else None

    def _outputs(self, node: Node | None) -> list[Side]:
        """Return the weight and any bias of a linear layer that has them to itself, or else nothing."""
        found = self._finder.source(node)[0] if node is not None and node.weights else []
        sides = [scaled and self._side(*scaled) for scaled in found]
        return [*filter(None, sides)] if all(sides) else []

    def _values(self, reader: Side, x: Value) -> Iterator[Place]:
        node = _back(x, _KEEPS_VALUES)[-1].producer
        if node is None or node.weights or node.kind not in (ATTENTION, "matmul"):
            return
        way = _back(node.inputs[2 if node.kind == ATTENTION else 1], _PICKS_VALUES)
        makers, size, inputs = self._outputs(way[-1].producer), way[0].shape[-1], len(reader.channels)
        # Heads that share their values may have copies of them. A fused layer has queries and keys as well.
        count = min(torch.Size(value.shape).numel() for value in way) * inputs // torch.Size(x.shape).numel()
        if not makers or not count or count % size or inputs % count or (rows := len(makers[0].channels)) % size:
            return
        by_head = _counted(count).view(-1, size)
        reader = reader._replace(channels=by_head.repeat_interleave(inputs // count, 0).flatten())
        # They come last of all, or last for each head.
        for runs in (1, len(by_head)) if rows > count > size else (1,):
            if rows % (runs * size) == 0:
                own = nn.functional.pad(by_head.view(runs, -1), ((rows - count) // runs, 0), value=-1).flatten()
                yield Place("values", [side._replace(channels=own) for side in makers], [reader], size)

    def _neurons(self, reader: Side, x: Value) -> Iterator[Place]:
        waiting, seen, makers, count = [x], set[Node](), list[Side](), len(reader.channels)
        while waiting:
            node = waiting.pop().producer
            if node is None or node.kind in (ATTENTION, "matmul", "mean", "layer_norm") or len(seen) > _MOST_OPS:
                return
            if node not in seen and node.weights:
                if not (made := self._outputs(node)) or len(made[0].channels) % count:
                    return
                makers += [side._replace(channels=side.channels % count) for side in made]
            elif node not in seen:
                waiting += [value for value in node.inputs if value.shape[-1:] not in ((), (1,))]
            seen.add(node)
        if makers:
            yield Place("neurons", makers, [reader])

    def _stream(self, start: Node) -> Place | None:
        """Follow the embedding through sums, factors on whole tokens and RMS norms. Give up at anything else."""
        makers = [*filter(None, [self._side(self._finder.own(start.weights[0], start), 1)])] if start.weights else []
        stream, seen = [start.outputs[0]], {start}
        for value in stream if makers else ():
            # What a sum adds is followed back to its layers, and from there forward as well.
            for node in (*value.consumers, value.producer):
                is_reader = node is not value.producer
                if node is None or value.escapes or (is_reader and node.weights):
                    return None
                if node in seen or (is_reader and _gives_mean_square(node)):
                    continue
                seen.add(node)
                wide = [each for each in node.inputs if each.shape[-1:] not in ((), (1,))]
                if is_reader and node.kind in ("mul", "rms_norm") and node in self._pairs:
                    self.norms.append(self._pairs[node])
                elif made := self._outputs(node):
                    makers += made
                elif node.kind in _KEEPS_VALUES:
                    stream += [node.inputs[0], *node.outputs]
                elif (node.kind, len(wide)) in (("mul", 1), ("add", 2)):
                    stream += [*wide, *node.outputs]
                else:
                    return None
        readers = [side for norm in self.norms for side in norm.readers]
        is_whole = len({len(side.channels) for side in makers + readers}) == 1
        has_plain_norms = self.norms and all(len(norm.makers) == 1 for norm in self.norms)
        return Place("stream", makers, readers, len(makers[0].channels)) if is_whole and has_plain_norms else None


def _counted(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _back(value: Value, kinds: frozenset[str]) -> list[Value]:
    """Return a value, and those that it comes from through ops of these kinds."""
    node = value.producer
    return [value, *(_back(node.inputs[0], kinds) if node is not None and node.kind in kinds else ())]


def _gives_mean_square(node: Node) -> bool:
    after = node.outputs[0].only_consumer if node.kind in ("pow", "square") else None
    return after is not None and after.kind == "mean" and after.options["axes"] == [-1]
