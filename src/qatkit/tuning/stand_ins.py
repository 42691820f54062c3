"""Preparing stand-ins for a user's model, to try rules on while the model itself stays untouched."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from qatkit.formats.format import Format
from qatkit.passes.graph import Graph, capture
from qatkit.passes.pipeline import prepare
from qatkit.passes.recipe import ROLES, Recipe, Rule, as_recipe
from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs, as_inputs, check_batches, from_batch
from qatkit.run.attachment import detach
from qatkit.run.engine import Engine, engine_of, find_engine
from qatkit.snapshots import copy_model, device_of
from qatkit.support.errors import QuantizationError, QuantizationWarning, first_line
from qatkit.targets import target_named
from qatkit.tuning.calibration import calibrate

_PLAIN_REQUEST: dict[str, Any] = {"recipe": "int8", "target": "onnxruntime", "skip": [], "rules": []}


class Trials:
    """A model, what it was prepared with (``"int8"`` if it was not), and its first ``limit`` batches.

    Attributes:
        rules: those that ``prepare`` was given.
        skipped: its ``skip``, as rules.
        graph: a recording of the float model on the first batch.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Any], limit: int) -> None:
        engine = find_engine(model)
        self.root, request = (model, _PLAIN_REQUEST) if engine is None else (engine.root, engine.plan.request)
        if not request:
            raise QuantizationError(
                "this model was quantized by passes and has no recipe; pass the float model, or one from prepare"
            )
        self.recipe = _recipe(request.get("recipe_content", request["recipe"]))
        self.target = target_named(request["target"])
        self.rules, self.skipped = requested_rules(request)
        self.batches: list[Inputs] = []
        names = positional_names(self.root.forward)
        form = None if engine is None else engine.plan.example
        for batch in itertools.islice(check_batches(batches), limit):
            form = form or self._form_of(batch, names)
            self.batches.append(self._moved(from_batch(batch, form, names)))
        if not self.batches:
            raise QuantizationError("batches of real inputs are needed, but there were none (a generator is read once)")
        self.example = _as_batch(self.batches[0])
        self.graph: Graph = capture(self._stand_in(), self.example)

    def calibrated(self, rules: Iterable[Rule]) -> Engine:
        """Return the engine of a stand-in that was prepared with ``rules`` and calibrated on the batches."""
        with quietly():
            model = prepare(self._stand_in(), self.example, self.recipe, target=self.target.name, rules=rules)
            calibrate(model, [_as_batch(inputs) for inputs in self.batches])
        return engine_of(model)

    def _moved(self, inputs: Inputs) -> Inputs:
        # A copy, since a loader may fill the same memory with its next batch.
        device = device_of(self.root)
        return inputs.map(lambda tensor: tensor.detach().to(device, copy=True))

    def _form_of(self, batch: Any, names: tuple[str, ...]) -> dict[str, Any]:
        """Describe the greatest part of ``batch`` that the model accepts."""
        whole = as_inputs(batch, "each batch")
        if isinstance(batch, Mapping):
            # Given labels, Hugging Face models add a loss to their outputs, which is no part of what gets deployed.
            unlabelled = {key: value for key, value in batch.items() if key not in ("label", "labels")}
            parts: list[Any] = [unlabelled, batch, {key: batch[key] for key in names if key in batch}, (batch,)]
        else:
            parts = [*(whole.args[:count] for count in range(len(whole.args), 0, -1)), (batch,)]
        model, refusals = self._stand_in(), []
        for part in parts:
            try:
                capture(model, _as_batch(self._moved(as_inputs(part))))
                return as_inputs(part).describe()
            except QuantizationError as error:
                if error.__cause__ is None:  # The model itself is refused, whatever it is given.
                    raise
                refusals.append(error.__cause__)
        cause = next((error for error in refusals if not isinstance(error, TypeError)), refusals[0])
        raise QuantizationError(
            f"the model rejected the first batch, with and without labels ({first_line(cause)}); give each batch as "
            "its forward takes it, or prepare the model with an example first"
        ) from cause

    def _stand_in(self) -> nn.Module:
        """Return a float copy of the model that shares its parameters, and so takes next to no memory."""
        model = copy_model(self.root, share_parameters=True)
        if (engine := find_engine(model)) is not None:
            detach(engine)
        return model


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop qatkit's warnings about a stand-in. The user's own calls give them once."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizationWarning)
        yield


def requested_rules(request: dict[str, Any]) -> tuple[list[Rule], list[Rule]]:
    """Return the rules that ``prepare`` was given, and its ``skip`` as rules."""
    skipped = [Rule(pattern, weight=None, activation=None) for pattern in request["skip"]]
    return [Rule(**_with_formats(rule)) for rule in request["rules"]], skipped


def _as_batch(inputs: Inputs) -> Any:
    return inputs.kwargs or inputs.args


def _with_formats(data: dict[str, Any]) -> dict[str, Any]:
    return {key: Format(**value) if key in ROLES and value is not None else value for key, value in data.items()}


def _recipe(data: str | dict[str, Any]) -> Recipe:
    if isinstance(data, str):
        return as_recipe(data)
    return Recipe(**{**_with_formats(data), "rules": [Rule(**_with_formats(rule)) for rule in data.get("rules", ())]})
