"""The two ways to learn what an allocation costs in error and in bytes: by trying it, or by an estimate."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import nn

from qatkit.deploy.writers.writer import WeightWriter, writer_of
from qatkit.passes.defaults import takes
from qatkit.passes.recipe import Rule, as_recipe
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.recording.frames import lookup
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.tuning.allocation import sizes
from qatkit.tuning.allocation.damage import TunedDamage
from qatkit.tuning.allocation.options import Allocation, SearchSpace
from qatkit.tuning.allocation.stand_ins import StandIns
from qatkit.tuning.hessian import SIDE
from qatkit.tuning.sensitivity import WORST, Probe, output_error
from qatkit.tuning.walker import Walker

_SLACK = 256  # Bytes for the names and shapes by which the graph of another example differs.
_BY_ACTIVATIONS = ("int8", "w8a8", "w8a16")  # From the fastest to the most exact.
_CLEARLY_LOWER = 0.75


class MeasuredCosts:
    """Runs the model with one group quantized at a time, and writes the file to see how large it is."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins, self.space = stand_ins, SearchSpace(stand_ins, stand_ins.groups)

    def calibrated(self, allocation: Allocation) -> Engine:
        return self.stand_ins.calibrated(self.space.rules(allocation))

    def damage(self) -> list[list[float]]:
        """Return the outputs' squared relative errors, which add, since those of two layers are nearly independent."""
        groups, probe = self.space.groups, None
        damage = [[0.0] * len(group.options) for group in groups]
        counts = [sum(bool(option.formats) for option in group.options) for group in groups]
        for level in range(max(counts)):
            engine = self.calibrated([min(level, count - 1) for count in counts])
            probe = probe or Probe(engine, self.stand_ins.batches)
            probe.require_signal()
            for index in track([i for i, count in enumerate(counts) if level < count], "Measuring layers"):
                error = probe.error(engine, [node.name for node in groups[index].nodes])
                damage[index][level] = min(error, WORST) ** 2
        return damage

    def overhead(self, allocation: Allocation) -> int:
        """Return a bound on the bytes that the file takes beside those of the groups."""
        stand_ins, (total, graph) = self.stand_ins, sizes.written(self.calibrated(allocation), self.stand_ins.example)
        measured = total - self.space.size(allocation)
        floats = [(node, None, None) for node in self.space.layers if not stand_ins.policy.format(node, "weight")]
        counted = sizes.leftover_bytes(stand_ins.nodes) + sizes.layer_bytes(stand_ins.target, floats) + graph
        # The file stores equal tensors once, such as fresh biases, which training will part: so the count is a floor.
        return max(counted, measured) + _SLACK


def by_activations(
    stand_ins: StandIns, suffices: Callable[[list[Rule]], bool]
) -> Iterator[tuple[SearchSpace, list[list[float]]]]:
    """Yield the options and their damage with the recipe's activations, and then with ever wider ones.

    A format is left out unless it clearly lowers the outputs' error. So is one at the start that causes most of the
    error, unless the model ``suffices`` with it and its widest weights.
    """
    target, recipe = stand_ins.target, stand_ins.recipe
    own, useful = recipe.activation, list[tuple[MeasuredCosts, float]]()
    named = [as_recipe(name, target).activation for name in _BY_ACTIVATIONS] if own and own.type == "int" else []
    others = (format for format in (*named, None) if own and format != own)
    wider = (format for format in others if takes(target, dataclasses.replace(recipe, activation=format)))
    for costs in map(MeasuredCosts, (stand_ins, *map(stand_ins.with_activations, wider))):
        error = output_error(costs.calibrated(costs.space.largest), stand_ins.batches) ** 2
        if not useful or error < _CLEARLY_LOWER * useful[-1][1]:
            useful.append((costs, error))

    def is_hopeless(level: tuple[MeasuredCosts, float]) -> bool:
        space, error = level[0].space, level[1]
        return error > 2 * useful[-1][1] and not suffices(space.stand_ins.all_rules(space.rules(space.largest)))

    for costs, _ in itertools.dropwhile(is_hopeless, useful):
        yield costs.space, costs.damage()


class EstimatedCosts:
    """For a language model, which is too large for that: the Hessian gives the damage, and the writer a bound."""

    def __init__(self, engine: Engine, stand_ins: StandIns, device: torch.device | None = None) -> None:
        self.stand_ins, self.walker = stand_ins, Walker(engine, device=device)
        weights = self.walker.weights
        if weights.fixed:
            raise QuantizationError(
                "choose_bits can't choose this model's types, since its embedding or head has an adapter, or the two "
                "are tied and have different formats; call it on a model that was prepared without these"
            )
        self._names = {weights.parameters[name]: name for name in weights.quantizers}
        groups = [nodes for nodes in stand_ins.groups if all(self._weight(node) in self._names for node in nodes)]
        self.space = SearchSpace(stand_ins, groups)

    def damage(self, batches: list[Inputs] | None = None, side: int = SIDE) -> list[list[float]]:
        """Measure on these batches, or else on the stand-ins', with output Hessians in blocks of this ``side``."""
        # A tied weight counts once, as its Hessian covers both of its uses.
        groups = [({self._names[self._weight(node)]: node for node in nodes}, own) for nodes, own in self.space.groups]
        weights = self.walker.weights
        known = {weights.embedding, weights.head}.union(*self.walker.layers)
        measured = [len(options) > 1 and known.issuperset(uses) for uses, options in groups]
        formats = {
            name: [option.formats[node] for option in options if not option.is_kept]
            for uses, options in itertools.compress(groups, measured)
            for name, node in uses.items()
        }
        costs = TunedDamage(self.walker, formats).measure(batches or self.stand_ins.batches, side) if formats else {}
        found = {
            place: [0 if o.is_kept else sum(costs[name][index] for name in uses) for index, o in enumerate(options)]
            for place, (uses, options) in itertools.compress(enumerate(groups), measured)
        }
        # A weight without a Hessian, such as Gemma 4's table for each block, counts as a usual one of its size.
        guessed = self.guessed_damage()
        usual = statistics.median([row[0] / guessed[place][0] for place, row in found.items()] or [1])
        return [found.get(place) or [usual * cost for cost in row] for place, row in enumerate(guessed)]

    def guessed_damage(self) -> list[list[float]]:
        """Return what it would be if all weights were alike. That reads none of them."""
        counts = (sum(weight.numel() for weight in set(map(self._weight, nodes))) for nodes, _ in self.space.groups)
        pairs = zip(counts, self.space.groups, strict=True)
        return [[0 if o.is_kept else count * 4 ** (-8 * o.size / count) for o in own] for count, (_, own) in pairs]

    def overhead(self, allocation: Allocation) -> int:
        return self._other_bytes

    @functools.cached_property
    def _other_bytes(self) -> int:
        root, nodes = self.stand_ins.root, {node for group in self.space.groups for node in group.nodes}
        quantized = {self._weight(node) for node in nodes}
        biases = {lookup(root, node.bias.path) for node in nodes if node.bias is not None and node.bias.path}
        counted = {*quantized, *biases, *self.walker.engine.parameters()}
        floats = {p for name, p in root.named_parameters() if p not in counted and ".lora_" not in name}
        # A skipped layer may be tied to a quantized one, and then the file holds both.
        skipped = (node for node in self.space.layers if node not in nodes and self.stand_ins.target.has_layer(node))
        floats |= {self._weight(node) for node in skipped} & quantized
        # A bias counts in its group's size, but its entry in the file's header does not.
        entries = [bias[:0] for bias in biases]
        writer = writer_of(self.stand_ins.target)
        assert isinstance(writer, WeightWriter)
        weights, narrows = self.walker.weights, self.stand_ins.is_widened and not self.stand_ins.target.ggml
        tables = floats & {weights.parameters.get(name) for name in (weights.embedding, weights.head) if narrows}
        narrowed = sum(table.nbytes - 2 * table.numel() for table in tables)
        return writer.most_other_bytes(root, [*quantized], [*floats, *entries]) - narrowed

    def _weight(self, node: Node) -> nn.Parameter:
        root = self.stand_ins.root
        stored = (
            lookup(root, node.weights[0].path or "") if node.kind == STACK else root.get_submodule(node.module).weight
        )
        return cast(nn.Parameter, stored)


Costs = MeasuredCosts | EstimatedCosts
"""What the search needs to know of the options in a ``space``: their ``damage``, and the file's ``overhead``."""
