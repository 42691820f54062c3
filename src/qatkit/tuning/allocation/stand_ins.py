"""Preparing stand-ins for a user's model, to try rules on while the model itself stays untouched."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from qatkit.formats.format import Format
from qatkit.models.shipped import shipped_of
from qatkit.passes.graph import capture
from qatkit.passes.pipeline import prepare
from qatkit.passes.policy import Policy, joined_layers
from qatkit.passes.recipe import ROLES, Recipe, Rule, as_recipe
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.recording.dataflow import Node
from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs, as_inputs
from qatkit.run.attachment import detach
from qatkit.run.engine import Engine, engine_of, find_engine
from qatkit.snapshots import copy_model, device_of
from qatkit.support.errors import QuantizationError, QuantizationWarning, first_line
from qatkit.targets import llama_cpp, target_named
from qatkit.targets.gguf.template import template_of
from qatkit.tuning.calibration import calibrate


class StandIns:
    """What a model was prepared with, from which copies can be prepared with more rules.

    Attributes:
        nodes: the ops that the float model ran on the example.
        policy: gives each of them the formats that ``prepare`` was asked for.
        groups: the ops with quantized weights, in lists that have to keep one format: no rule can tell them apart,
            their weights are tied, or the runtime joins them into one matrix.
    """

    def __init__(
        self, engine: Engine, batches: list[Inputs], example: Inputs | None = None, more: Iterable[Rule] = ()
    ) -> None:
        """Stand-ins are prepared and exported with the ``example``, or the first batch. All get ``more`` rules."""
        self._given = engine, batches, example
        self.root, self.batches, request = engine.root, batches, engine.plan.request
        if not request:
            raise QuantizationError(
                "this model was quantized by passes and has no recipe; pass the float model, or one from prepare"
            )
        self.recipe = _recipe(request.get("recipe_content", request["recipe"]))
        self.target, self.example = target_named(request["target"]), _as_batch(example or batches[0])
        self._rules = [*rules_from(request["rules"]), *more]
        self._skipped = [Rule(pattern, weight=None, activation=None) for pattern in request["skip"]]
        self._template: Any = template_of(self.root)
        self.target = self.target if self._template is None else llama_cpp.with_template(self._template)
        # The command widens a checkpoint in FP8 to hold its exact values, and narrows it again before the export.
        self.is_widened = (shipped := shipped_of(self.root)) is not None and shipped.dtype.itemsize == 2
        self.target = dataclasses.replace(self.target, scales_like_model=False) if self.is_widened else self.target
        model = float_stand_in(self.root)
        self.nodes = capture(model, self.example).nodes
        self.policy = Policy(self.recipe, self.target, self.all_rules([]), model=model)
        self.groups = _inseparable(joined_layers(self.nodes, self.policy))

    def with_activations(self, format: Format | None) -> "StandIns":
        """Return them with this format in place of the recipe's. The rules for activations still hold."""
        given = (*self.recipe.rules, *self._rules)
        again = (Rule(rule.pattern, activation=rule.activation) for rule in given if rule.activation is not ...)
        return StandIns(*self._given, [Rule("*", activation=format), *again])

    def all_rules(self, more: Iterable[Rule]) -> list[Rule]:
        """Put ``more`` after the rules that ``prepare`` was given, and before its ``skip``, which wins over all."""
        return [*self._rules, *more, *self._skipped]

    def prepared(self, rules: Iterable[Rule], *, shares_parameters: bool = True) -> nn.Module:
        """Return a stand-in that was prepared with these rules and no others. To be tuned, it needs its own weights."""
        model = float_stand_in(self.root)
        model = model if shares_parameters else copy_model(model)
        with without_warnings():
            prepare(model, self.example, self.recipe, target=self.target.name, rules=rules, template=self._template)
        return model

    def calibrate(self, model: nn.Module) -> None:
        with without_warnings():
            calibrate(model, [_as_batch(inputs) for inputs in self.batches])

    def calibrated(self, more: Iterable[Rule], like: Engine | None = None) -> Engine:
        """Return the engine of a stand-in that was prepared with ``more`` rules, and calibrated on the batches.

        Searching a language model's scales takes long. ``like``, a model with the same weights, lends those it has.
        """
        model = self.prepared(self.all_rules(more))
        if like is not None:
            _borrow_scales(engine_of(model), like)
        self.calibrate(model)
        return engine_of(model)


def int8_stand_in(model: nn.Module, batch: Any) -> Engine:
    """Prepare a stand-in for a float model. Its example is the greatest part of ``batch`` that the model accepts."""
    whole, names, device = as_inputs(batch, "each batch"), positional_names(model.forward), device_of(model)
    if isinstance(batch, Mapping):
        # Given labels, Hugging Face models add a loss to their outputs, which is no part of what gets deployed.
        unlabelled = {key: value for key, value in batch.items() if key not in ("label", "labels")}
        parts: list[Any] = [unlabelled, batch, {key: batch[key] for key in names if key in batch}, (batch,)]
    else:
        parts = [*(whole.args[:count] for count in range(len(whole.args), 0, -1)), (batch,)]
    stand_in, refusals = float_stand_in(model), []
    for part in parts:
        try:
            example = as_inputs(part).map(lambda tensor: tensor.detach().to(device, copy=True))
            return engine_of(prepare(stand_in, _as_batch(example), "int8"))
        except QuantizationError as error:
            if error.__cause__ is None:  # The model itself is refused, whatever it is given.
                raise
            refusals.append(error.__cause__)
    cause = next((error for error in refusals if not isinstance(error, TypeError)), refusals[0])
    raise QuantizationError(
        f"the model rejected the first batch, with and without labels ({first_line(cause)}); give each batch as "
        "its forward takes it, or prepare the model with an example first"
    ) from cause


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Drop qatkit's warnings about a stand-in. The user's own calls give them once."""
    return warnings.catch_warnings(action="ignore", category=QuantizationWarning)


def rule_address(module: str, weight: str | None) -> str:
    """Return the innermost module by which a rule can name an op: the one that runs it, or its weight's within."""
    owner = f".{(weight or '').rpartition('.')[0]}".partition(".parametrizations.")[0][1:]
    return owner if weight and (not module or owner.startswith(f"{module}.")) else module


def address_of(node: Node) -> str:
    return rule_address(node.module, node.weights[0].path)


def _inseparable(joined: list[list[Node]]) -> list[list[Node]]:
    """Merge the lists of ops that share an address or a weight."""
    groups: list[tuple[set[tuple[str, str]], list[Node]]] = []
    for nodes in joined:
        keys = {("module", address_of(node)) for node in nodes}
        keys |= {("weight", value.path) for node in nodes for value in node.weights if value.path}
        merged = [group for group in groups if group[0] & keys]
        groups = [group for group in groups if not group[0] & keys]
        groups.append((keys.union(*(known for known, _ in merged)), [n for _, some in merged for n in some] + nodes))
    return [members for _, members in groups]


def _borrow_scales(engine: Engine, lender: Engine) -> None:
    """Copy the searched scales of the weights that have one format in both models, unless training has moved them."""
    for name, ours in engine.quantizers.items():
        theirs = lender.quantizers.get(name)
        if isinstance(ours, BlockQuantizer) and isinstance(theirs, BlockQuantizer) and ours.format == theirs.format:
            is_trained = theirs.learned is not None and bool(theirs.learned.any())
            if theirs.has_range() and not is_trained:
                ours.set_scales(theirs.scales())


def float_stand_in(model: nn.Module) -> nn.Module:
    """Return a float copy of the model that shares its parameters, and so takes next to no memory."""
    stand_in = copy_model(model, share_parameters=True)
    if (engine := find_engine(stand_in)) is not None:
        detach(engine)
    return stand_in


def _as_batch(inputs: Inputs) -> Any:
    return inputs.kwargs or inputs.args


def rules_from(data: Iterable[dict[str, Any]]) -> list[Rule]:
    """Undo ``as_data``."""
    return [Rule(**_with_formats(rule)) for rule in data]


def _with_formats(data: dict[str, Any]) -> dict[str, Any]:
    return {key: Format(**value) if key in ROLES and value is not None else value for key, value in data.items()}


def _recipe(data: str | dict[str, Any]) -> Recipe:
    if isinstance(data, str):
        return as_recipe(data)
    return Recipe(**{**_with_formats(data), "rules": rules_from(data.get("rules", ()))})
