"""The engine of a converted model: it holds the integers, and refuses whatever needs the float weights."""

from typing import Any, NoReturn

import torch
from torch import nn

from qatkit.deploy.integer.run import IntegerRun
from qatkit.deploy.integer.storage import IntegerBias, IntegerWeight
from qatkit.deploy.integer.survey import Use
from qatkit.errors import QuantizationError
from qatkit.passes.freezing import FrozenWeight
from qatkit.plan import Plan, Site
from qatkit.run.engine import RECIPE_KEYS, Engine, child_name

_CONVERTED = (
    "this model is converted, so its float weights are gone and its ranges are final; "
    "use the prepared model that it was made from"
)


class IntegerEngine(Engine):
    """Its ``state_dict`` also holds ``integer_weights`` by quantizer name, and ``integer_biases`` by site name."""

    integer_weights: nn.ModuleDict
    integer_biases: nn.ModuleDict
    _stored_as: dict[tuple[str, str], str]

    @staticmethod
    def take_over(engine: Engine, uses: list[Use]) -> None:
        """Turn a prepared model's engine into one that runs these layers. Every module's forward refers to it."""
        engine.__class__ = IntegerEngine
        assert isinstance(engine, IntegerEngine)
        engine.runner = IntegerRun
        # With another request, a prepared model and a converted one refuse each other's checkpoints.
        for key in RECIPE_KEYS:
            engine.plan.request[key] = {"converted": engine.plan.request.get(key)}
        engine._store(uses)

    def _store(self, uses: list[Use]) -> None:
        self.integer_weights, self.integer_biases, self._stored_as = nn.ModuleDict(), nn.ModuleDict(), {}
        by_sources: dict[frozenset[int], dict[str, FrozenWeight]] = {}
        for (site, frozen, own_bias), quantizer, sources in uses:
            weight = frozen.weight.transposed() if site.kind in ("matmul", "addmm") else frozen.weight
            related = by_sources.setdefault(sources, {})
            key = next((key for key, earlier in related.items() if _equal(earlier, weight)), None)
            if self._stored_as.get((site.name, quantizer), key) != key:
                raise QuantizationError(
                    f"{site.name} runs with more than one weight; prepare the model with the example given to convert"
                )
            if key is None:
                key = child_name(quantizer)
                if hasattr(self.integer_weights, key):
                    key = child_name(f"{site.name}.{quantizer}")
                related[key], self.integer_weights[key] = weight, IntegerWeight(weight)
            self._stored_as[site.name, quantizer] = key
            if own_bias:
                self.integer_biases[child_name(site.name)] = IntegerBias(frozen)

    def weight_of(self, site: Site, quantizer: str) -> IntegerWeight | None:
        """Return a site's integer weight, or None if its quantizer was disabled."""
        key = self._stored_as.get((site.name, quantizer))
        found = None if key is None else self.integer_weights[key]
        return found if isinstance(found, IntegerWeight) else None

    def bias_of(self, site: Site) -> IntegerBias | None:
        """Return a site's stored bias, or None if the op brings its own."""
        found = self.integer_biases._modules.get(child_name(site.name))
        return found if isinstance(found, IntegerBias) else None

    def __repr__(self) -> str:
        return f"IntegerEngine({len(self.integer_weights)} integer weights)"

    def running(self, runner: Any) -> NoReturn:
        raise QuantizationError(_CONVERTED)

    def reset(self) -> NoReturn:
        raise QuantizationError(_CONVERTED)

    def _adopt(self, plan: Plan) -> None:
        if plan.to_json() != self.plan.to_json():
            raise QuantizationError(
                "the checkpoint is not of a model that was prepared and converted like this one; "
                "load a prepared model's checkpoint into a prepared model, and convert that"
            )


def _equal(a: FrozenWeight, b: FrozenWeight) -> bool:
    pairs = ((a.codes, b.codes), (a.scale, b.scale), (a.zero_point, b.zero_point))
    same = all(x is y if x is None or y is None else torch.equal(x, y) for x, y in pairs)
    return same and (a.groups, a.bits) == (b.groups, b.bits)
