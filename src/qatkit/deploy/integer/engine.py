"""The engine of a converted model: it holds the integers, and refuses whatever needs the float weights."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.integer.exported import ExportConstants, ExportHandler
from qatkit.deploy.integer.handler import IntegerHandler
from qatkit.deploy.integer.storage import IntegerBias, IntegerStore, IntegerWeight
from qatkit.formats.tensor import QuantizedTensor
from qatkit.plan import RECIPE_KEYS, Plan
from qatkit.quantizers.quantizer import arguments_of
from qatkit.run.engine import Engine, child_name
from qatkit.support.errors import QuantizationError
from qatkit.support.pickling import State
from qatkit.support.torch_internals import is_exporting

_CONVERTED = (
    "this model is converted, so its float weights are gone and its ranges are final; "
    "use the prepared model that it was made from"
)


class IntegerEngine(Engine):
    """Its ``state_dict`` also holds ``integer_weights`` by quantizer name, and ``integer_biases`` by site name."""

    kind = "integer engine"

    @staticmethod
    def take_over(frozen: FrozenModel) -> None:
        """Turn a frozen model's engine, which every module's forward refers to, into one that runs its layers."""
        engine, integers = frozen.engine, _integers(frozen)
        engine.__class__ = IntegerEngine
        assert isinstance(engine, IntegerEngine)
        # With another request, a prepared model and a converted one refuse each other's checkpoints.
        for key in RECIPE_KEYS:
            engine.plan.request[key] = {"converted": engine.plan.request.get(key)}
        engine.cache.clear()
        engine.float_weights = None
        engine.store(integers)

    def store(self, integers: IntegerStore) -> None:
        self.integers = integers
        self.integer_weights, self.integer_biases = nn.ModuleDict(integers.weights), nn.ModuleDict(integers.biases)
        self.numbers = ExportConstants.of(self.activations(), integers)

    def state(self) -> State:
        return super().state() | {"integers": tuple(self.integers)}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.store(IntegerStore(*state["integers"]))

    def usual_handler(self) -> IntegerHandler | ExportHandler:
        return ExportHandler(self.integers, self.numbers) if is_exporting() else IntegerHandler(self.integers)

    def _loaded(self) -> None:
        self.numbers = ExportConstants.of(self.activations(), self.integers)

    def __repr__(self) -> str:
        return f"IntegerEngine({len(self.integer_weights)} integer weights)"

    def running(self, handler: Any) -> NoReturn:
        raise QuantizationError(_CONVERTED)

    def reset(self, *, keep_searched: bool = False) -> NoReturn:
        raise QuantizationError(_CONVERTED)

    def _adopt(self, plan: Plan) -> None:
        # An earlier release may have placed the activations' quantizers otherwise. The integers must have their places.
        if self.plan.differing_request(plan) or _layers(plan) != _layers(self.plan):
            raise QuantizationError(
                "the checkpoint is not of a model that was prepared and converted like this one; "
                "load a prepared model's checkpoint into a prepared model, and convert that"
            )
        super()._adopt(plan)
        self.store(self.integers)


def _in_full(spec: dict[str, Any]) -> dict[str, Any]:
    """Leave out the rule that set a weight's scales, which the integers no longer show."""
    if "format" not in spec:
        return spec
    arguments = arguments_of(spec)
    return arguments | {"format": dataclasses.replace(arguments["format"], range=None)}


def _layers(plan: Plan) -> dict[str, Any]:
    return {
        site.name: ([name and _in_full(plan.quantizers[name]) for name in site.weights], site.fold, site.integer_bias)
        for site in plan.sites()
        if any(site.weights)
    }


def _integers(frozen: FrozenModel) -> IntegerStore:
    """Store each weight once, with a row for each output."""
    weights, biases, keys = integers = IntegerStore({}, {}, {})
    by_sources: dict[frozenset[int], dict[str, QuantizedTensor]] = {}
    for index, layer in frozen.layers.items():
        site, quantizer = layer.site, layer.weight.name
        weight = layer.weight.transposed() if site.kind in ("matmul", "addmm") else layer.weight
        related = by_sources.setdefault(frozen.sources[index], {})
        key = next((key for key, earlier in related.items() if _equal(earlier, weight)), None)
        if keys.get((site.name, quantizer), key) != key:
            raise QuantizationError(
                f"{site.name} runs with more than one weight; prepare the model with the example given to convert"
            )
        if key is None:
            key = child_name(quantizer)
            if key in weights or hasattr(nn.ModuleDict, key):
                key = child_name(f"{site.name}.{quantizer}")
            related[key], weights[key] = weight, IntegerWeight(weight)
        keys[site.name, quantizer] = key
        if layer.own_bias:
            biases[child_name(site.name)] = IntegerBias(layer)
    return integers


def _equal(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    pairs = ((a.codes, b.codes), (a.scale, b.scale), (a.zero_point, b.zero_point))
    same = all(x is y if x is None or y is None else torch.equal(x, y) for x, y in pairs)
    return same and (a.groups, a.bits) == (b.groups, b.bits)
