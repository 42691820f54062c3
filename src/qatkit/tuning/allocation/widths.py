"""``choose_bits``: mixed precision from measured damage."""

import contextlib
import dataclasses
import glob
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from qatkit.deploy.exporting import float_size
from qatkit.formats.format import Format
from qatkit.models.reference import float_model, unknown
from qatkit.passes.policy import Policy
from qatkit.passes.recipe import Rule, matches
from qatkit.recording.dataflow import Node
from qatkit.run.engine import find_engine
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.torch_internals import full_precision
from qatkit.targets import target_named
from qatkit.tuning.allocation import sizes
from qatkit.tuning.allocation.ggml import choose_types
from qatkit.tuning.allocation.knapsack import frontier
from qatkit.tuning.batches import first_batches
from qatkit.tuning.blockwise.tuning import has_blocks, obstacle
from qatkit.tuning.sensitivity import WORST, Probe, output_error, rule_address
from qatkit.tuning.stand_ins import Trials, quietly, requested_rules

MAX_BATCHES = 8

_WIDTHS = (16, 8, 4)  # The widest codes that fit two bytes, a byte and a nibble.
_SLACK = 256  # Bytes for the names and shapes by which the graph of another example differs.

Choice = list[int]


class _Option(NamedTuple):
    """A width, None for float, and the bytes that the file stores at it."""

    bits: int | None
    size: int


class _Unit(NamedTuple):
    """Ops that get one width, since no rule can tell them apart or their weights are tied. Options grow in width."""

    nodes: list[Node]
    options: list[_Option]


def choose_bits(
    model: nn.Module, batches: Iterable[Any], *, size: float | None = None, error: float | None = None
) -> list[Rule]:
    """Choose each layer's weight width, and return rules for ``prepare(fresh_model, example, recipe, rules=...)``.

    The model is left as it was. Each layer is tried alone at each width, usually two, on the first 8 batches, with
    the weights from before any tuning. For llama.cpp the choice is among ggml's types, and only for a ``size``.

    Args:
        model: a prepared model, whose recipe, target, rules and skips are kept, or a float one, for ``"int8"``.
        size: the most that the exported file may take: a fraction of the float size if at most 1, else bytes. The
            widths with the least error within it are chosen.
        error: the most relative RMS error that the outputs may have against float after calibration, such as 0.05.
            The smallest file within it is chosen. Layers may stay in float for that.

    Raises:
        QuantizationError: if no choice meets the budget. The message says what is reachable.
    """
    if (size is None) == (error is None):
        raise QuantizationError("choose_bits takes exactly one of size (such as 0.2) and error (such as 0.05)")
    name, budget = ("error", error) if size is None else ("size", size)
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise QuantizationError(f"choose_bits: {name} must be a positive, finite number, not {budget!r}")
    engine = find_engine(model)
    with quietly(), full_precision(), float_model(engine) if engine else contextlib.nullcontext(True) as is_known:
        if not is_known:
            raise unknown("choose_bits", "load the float weights into the model first")
        if engine is not None and has_blocks(engine):
            if not target_named(engine.plan.target).ggml:
                raise QuantizationError(f"choose_bits has no widths to choose for {engine.plan.target}; write rules")
            if reason := obstacle(engine) or (size is None and "its types are chosen for a size, and not for an error"):
                raise QuantizationError(f"choose_bits can't choose for this model, since {reason}")
            chosen = choose_types(engine, first_batches(engine, batches, MAX_BATCHES, "choose_bits"), float(budget))
            rules, skipped = requested_rules(engine.plan.request)
            return [*rules, *chosen, *skipped]
        search = _Search(Trials(model, batches, MAX_BATCHES), allows_float=size is None)
        return search.rules(search.within_error(float(budget)) if size is None else search.within_size(float(budget)))


class _Search:
    """The layers of one model with their options. A choice holds the index of one option for each unit."""

    def __init__(self, trials: Trials, *, allows_float: bool) -> None:
        self.trials = trials
        self.policy = Policy(trials.recipe, trials.target, [*trials.rules, *trials.skipped])
        self.layers = [node for node in trials.graph.nodes if node.weights]
        free = [node for node in self.layers if self.policy.format(node, "weight")]
        if not free:
            raise QuantizationError(
                "there are no widths to choose: the first batch ran no layer with quantized weights"
            )
        self.units = [_Unit(nodes, self._options(nodes, allows_float)) for nodes in _grouped(free)]

    def _weight(self, node: Node, bits: int | None) -> Format | None:
        format = self.policy.format(node, "weight")
        return None if bits is None or format is None else dataclasses.replace(format, bits=bits)

    def _size(self, nodes: list[Node], bits: int | None, *, activations: bool = True) -> int:
        target, layers = self.trials.target, []
        for node in nodes:
            activation = self.policy.format(node, "activation") if activations else None
            formats = target.formats(self._weight(node, bits), activation, node.name)
            layers.append((node, formats["weight"], activation if node.kind != "embedding" else None))
        return sizes.layer_bytes(target, layers)

    def _options(self, nodes: list[Node], allows_float: bool) -> list[_Option]:
        """List the widths that the target runs and that are smaller in the file than every wider one."""
        wide = any(format.bits > 8 for node in nodes if (format := self.policy.format(node, "weight")))
        options: list[_Option] = []
        for bits in _WIDTHS if wide else _WIDTHS[1:]:
            try:
                option = _Option(bits, self._size(nodes, bits))
            except QuantizationError:
                continue
            if not options or option.size < options[0].size:
                options.insert(0, option)
        return [*options, _Option(None, self._size(nodes, None, activations=False))] if allows_float else options

    def rules(self, choice: Choice) -> list[Rule]:
        """Write a rule per module, parents first: a rule covers a module's children too, until theirs undo it."""
        widths = {node: unit.options[i].bits for unit, i in zip(self.units, choice, strict=True) for node in unit.nodes}
        modules: dict[str, Node] = {}
        for node in self.layers:
            if node in widths or _address(node) not in modules:
                modules[_address(node)] = node
        rules: list[Rule] = []
        for path, node in sorted(modules.items(), key=lambda item: item[0].count(".") + bool(item[0])):
            above = [rule for rule in rules if matches(rule.pattern, path) or matches(rule.pattern, node.module)]
            rule = Rule(glob.escape(path), weight=self._weight(node, widths.get(node)))
            if node in widths and widths[node] is None:
                rule = dataclasses.replace(rule, activation=None)
            elif any(parent.activation is None for parent in above):
                rule = dataclasses.replace(rule, activation=self.policy.format(node, "activation"))
            if node in widths or above:
                rules.append(rule)
        return [*self.trials.rules, *rules, *self.trials.skipped]

    def _squared_damage(self) -> list[list[float]]:
        """Measure each option alone. The errors of different layers are nearly independent, so their squares add."""
        damage = [[0.0] * len(unit.options) for unit in self.units]
        counts = [sum(option.bits is not None for option in unit.options) for unit in self.units]
        probe = None
        for level in range(max(counts)):
            engine = self.trials.calibrated(self.rules([min(level, count - 1) for count in counts]))
            probe = probe or Probe(engine, self.trials.batches)
            probe.require_signal()
            for index in track([i for i, count in enumerate(counts) if level < count], "Measuring layers"):
                error = probe.error(engine, [node.name for node in self.units[index].nodes])
                damage[index][level] = min(error, WORST) ** 2
        return damage

    def _frontier(self, damage: list[list[float]]) -> list[Choice]:
        pairs = zip(self.units, damage, strict=True)
        return frontier([[(o.size, cost) for o, cost in zip(unit.options, row, strict=True)] for unit, row in pairs])

    def _counted(self, choice: Choice) -> int:
        return sum(unit.options[index].size for unit, index in zip(self.units, choice, strict=True))

    def _written(self, choice: Choice) -> sizes.FileSize:
        return sizes.written(self.trials.calibrated(self.rules(choice)), self.trials.example)

    def within_size(self, size: float) -> Choice:
        whole = float_size(self.trials.root)
        budget = int(size * whole if size <= 1 else size)
        smallest = [0] * len(self.units)
        floats = [node for node in self.layers if not self.policy.format(node, "weight")]
        left = sizes.leftover_bytes(self.trials.graph.nodes) + self._size(floats, None)
        # The file stores equal tensors once, such as fresh biases, which training will part: so the count is a floor.
        file = self._written(smallest)
        overhead = max(left + file.graph, file.total - self._counted(smallest)) + _SLACK
        least = self._counted(smallest) + overhead
        if least > budget:
            raise QuantizationError(
                f"choose_bits: size={size:.10g} allows {budget:,} bytes, but the smallest reachable file takes "
                f"{least:,} ({math.ceil(1000 * least / whole) / 1000} of the float size), of which {overhead:,} are "
                "the graph and what stays in float; raise size, or skip fewer layers"
            )
        choices = self._frontier(self._squared_damage())
        while True:
            choice = next((c for c in reversed(choices) if self._counted(c) + overhead <= budget), smallest)
            total = file.total if choice == smallest else self._written(choice).total
            if total + _SLACK <= budget:
                return choice
            overhead = total + _SLACK - self._counted(choice)

    def within_error(self, error: float) -> Choice:
        damage = self._squared_damage()
        floats = [len(row) - 1 for row in damage]
        # prepare refuses a model with nothing quantized, so the last resort keeps the most harmless layer.
        _, unit, option = min((cost, i, j) for i, row in enumerate(damage) for j, cost in enumerate(row[:-1]))
        last = [option if index == unit else floating for index, floating in enumerate(floats)]
        choices = [*(choice for choice in self._frontier(damage) if choice not in (floats, last)), last]
        predicted = (sum(row[index] for row, index in zip(damage, choice, strict=True)) for choice in choices)
        trying = next((i for i, cost in enumerate(predicted) if cost <= error**2), len(choices) - 1)
        fails, holds, least = -1, len(choices), math.inf
        while holds - fails > 1:
            found = output_error(self.trials.calibrated(self.rules(choices[trying])), self.trials.batches)
            fails, holds = (fails, trying) if found <= error else (trying, holds)
            trying, least = (fails + holds) // 2, min(least, found)
        if holds == len(choices):
            raise QuantizationError(
                f"choose_bits: error={error:g} is out of reach; the least reachable is {least * 1.01:.3g}, with all "
                "layers but one in float. Raise error, or prepare the model with a recipe of more bits"
            )
        return choices[holds]


def _address(node: Node) -> str:
    return rule_address(node.module, node.weights[0].path)


def _grouped(nodes: list[Node]) -> list[list[Node]]:
    """Join the ops that share an address or a weight."""
    groups: list[tuple[set[tuple[str, str]], list[Node]]] = []
    for node in nodes:
        keys = {("module", _address(node)), *(("weight", value.path) for value in node.weights if value.path)}
        joined = [group for group in groups if group[0] & keys]
        groups = [group for group in groups if not group[0] & keys]
        groups.append((keys.union(*(known for known, _ in joined)), [*(n for _, some in joined for n in some), node]))
    return [members for _, members in groups]
