"""What there is to choose: groups of layers that keep one format, and the formats that the target has for each."""

import dataclasses
import glob
from collections.abc import Iterator
from typing import NamedTuple

from qatkit.formats.format import Format, resolve, type_of
from qatkit.passes.recipe import Rule, matches
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import plain_path
from qatkit.targets.target import Target
from qatkit.tuning.allocation.sizes import layer_bytes
from qatkit.tuning.allocation.stand_ins import StandIns, address_of

_BLOCK = 32

Allocation = list[int]
"""The index of one option for each group."""


class FormatOption(NamedTuple):
    """The format that a rule gives each layer of a group, or none at all for float, and the bytes that they take.

    Attributes:
        is_kept: whether these are the checkpoint's own codes, which have no error and get no rule.
    """

    formats: dict[Node, Format]
    size: int
    is_kept: bool = False


class LayerGroup(NamedTuple):
    """Layers that are chosen for together. Their options grow in size, and float comes last if it is allowed."""

    nodes: list[Node]
    options: list[FormatOption]


class SearchSpace:
    """The groups of one model with their options, and the rules that stand for an allocation."""

    def __init__(self, stand_ins: StandIns, groups: list[list[Node]]) -> None:
        if not groups:
            raise QuantizationError(
                "there are no widths to choose: the first batch ran no layer with quantized weights"
            )
        self.stand_ins, self.policy, self.target = stand_ins, stand_ins.policy, stand_ins.target
        self.layers = [node for node in stand_ins.nodes if node.weights]
        self.groups = [LayerGroup(nodes, self._options(nodes)) for nodes in groups]
        self.smallest: Allocation = [0] * len(self.groups)
        self.largest: Allocation = [len(group.options) - 1 for group in self.groups]

    def allow_float(self) -> None:
        """Give each group one more option, after its ``largest``."""
        for nodes, options in self.groups:
            options.append(FormatOption({}, layer_bytes(self.target, [(node, None, None) for node in nodes])))

    def size(self, allocation: Allocation) -> int:
        """Count the bytes of the groups' weights, scales and biases."""
        return sum(group.options[index].size for group, index in zip(self.groups, allocation, strict=True))

    def rules(self, allocation: Allocation) -> list[Rule]:
        """Write a rule per module, parents first: a rule covers a module's children too, until theirs undo it."""
        pairs = ((group.nodes, group.options[index]) for group, index in zip(self.groups, allocation, strict=True))
        chosen = {node: option.formats.get(node) for nodes, option in pairs if not option.is_kept for node in nodes}
        modules: dict[str, Node] = {}
        for node in self.layers:
            # A runtime for language models knows a layer by its own path, whatever PEFT has wrapped around it.
            path = plain_path(address_of(node)) if self.target.is_for_language_models else address_of(node)
            if node in chosen or path not in modules:
                modules[path] = node
        rules: list[Rule] = []
        for path, node in sorted(modules.items(), key=lambda item: item[0].count(".") + bool(item[0])):
            above = [rule for rule in rules if matches(rule.pattern, path) or matches(rule.pattern, node.module)]
            rule = Rule(glob.escape(path), weight=chosen.get(node))
            if node in chosen and chosen[node] is None:
                rule = dataclasses.replace(rule, activation=None)
            elif any(parent.activation is None for parent in above):
                rule = dataclasses.replace(rule, activation=self.policy.format(node, "activation"))
            if node in chosen or above:
                rules.append(rule)
        return rules

    def _options(self, nodes: list[Node]) -> list[FormatOption]:
        """List the formats that the target runs and stores smaller than the next, one for each width."""
        present = {node: format for node in nodes if (format := self.policy.format(node, "weight"))}
        found: list[tuple[int, FormatOption]] = []
        for formats in _candidates(self.target, present):
            bits = resolve(formats[nodes[0]], "weight").bits
            if not self.target.ggml and bits in dict(_useful(found)):
                continue
            try:
                size = layer_bytes(self.target, [(node, *self._as_run(node, f)) for node, f in formats.items()])
            except QuantizationError:
                continue
            found.append((bits, FormatOption(formats, size)))
        options = sorted((option for _, option in _useful(found)), key=lambda option: option.size)
        if not all(node in self.policy.kept for node in nodes):
            return options
        kept = FormatOption(present, layer_bytes(self.target, [(n, f, None) for n, f in present.items()]), True)
        bits = resolve(present[nodes[0]], "weight").bits
        return [
            *(o for o in options if o.size < kept.size and resolve(o.formats[nodes[0]], "weight").bits < bits),
            kept,
        ]

    def _as_run(self, node: Node, weight: Format) -> tuple[Format | None, Format | None]:
        """Return the weight's and the input's format as the target would run them, or raise if it would not."""
        given = self.policy.layer_format(node, weight, False) if self.policy.layer_format else weight
        if given is None or given.type != weight.type:
            raise QuantizationError(f"the rows of {node.name} do not fit the blocks of {weight.type}")
        activation = self.policy.format(node, "activation")
        formats = self.target.formats(given, activation, node.name)
        return formats["weight"], activation if node.kind != "embedding" else None


def _useful(found: list[tuple[int, FormatOption]]) -> list[tuple[int, FormatOption]]:
    """Take options with their bits, and leave out each for which one of more bits is no larger in the file."""
    return [(bits, one) for bits, one in found if not any(b > bits and other.size <= one.size for b, other in found)]


def _candidates(target: Target, present: dict[Node, Format]) -> Iterator[dict[Node, Format]]:
    """Yield the formats to ask the target for, given those that a group has now. Of one width, the best is first."""
    if target.ggml:
        yield from (dict.fromkeys(present, Format(type=name)) for name in target.types or ())
    elif any(type_of(format).blocks for format in present.values()):  # FP4 has one width, and int8 is the next.
        yield from (present, dict.fromkeys(present, Format(bits=8, range="searched")))
    else:
        is_wide = any(format.bits > 8 for format in present.values())
        for bits in (16,) * is_wide + target.packed_bits[::-1]:
            if all(bits in type_of(format).bits for format in present.values()):
                yield {node: _with_bits(format, bits) for node, format in present.items()}
                # Some runtimes pack few bits only in blocks, and some run no more than those in blocks.
                if not target.is_for_language_models:
                    other = Format(bits=bits, block_size=_BLOCK if bits < 8 else None)
                    yield dict.fromkeys(present, target.nearest_weight(other))


def _with_bits(format: Format, bits: int) -> Format:
    """A channel's extremes would leave most of its weights too few levels, so those learn their range, as in w4a8."""
    learns = bits < 8 and format.granularity == "channel" and format.symmetric and format.range in ("minmax", "paired")
    return dataclasses.replace(format, bits=bits, range="learned" if learns else format.range)
