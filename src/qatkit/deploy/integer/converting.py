"""``convert``: a copy of the model that stores integers and computes with them."""

import copy
from typing import Any, TypeVar, cast

import torch
from torch import nn

from qatkit.deploy.deployable import deployable, deployable_inputs, run_example
from qatkit.deploy.integer.engine import IntegerEngine
from qatkit.deploy.integer.stripping import bake_parametrizations, drop
from qatkit.deploy.integer.survey import Survey
from qatkit.errors import QuantizationError
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs, evaluating
from qatkit.recording.record import keeping_buffers
from qatkit.run.engine import Engine, engine_of, find_engine
from qatkit.sharding import gathered_copy

Model = TypeVar("Model", bound=nn.Module)

_USE_PASSES = "use QuantizationFreezePass or QuantWeightPass for its integer weights"


def convert(model: Model, example_inputs: Any) -> Model:
    """Return a copy of a prepared model that stores integer weights, sums products exactly and then requantizes.

    The copy has the model's class, and is in eval mode on the CPU. It has neither the float weights nor the folded
    batch norms, so it can't be trained, calibrated or exported. The model itself is left as it was.

    Args:
        example_inputs: as for ``prepare``. They must reach every quantized layer; their values don't matter.
    """
    _check(model)
    example = deployable_inputs(example_inputs)
    with torch.inference_mode(False):
        converted = gathered_copy(deployable(model)).eval().requires_grad_(False)
        engine = engine_of(converted)
        bake_parametrizations(converted, engine.plan)
        survey = Survey(engine)
        with engine.running(lambda *_: survey), keeping_buffers(converted):
            expected = _run(converted, example, "the model rejected example_inputs")
        _check_coverage(engine, survey)
        IntegerEngine.take_over(engine, survey.uses)
        drop(converted, survey.frozen - survey.needed)
        # On a throwaway copy, since a forward may write to buffers.
        found = _run(copy.deepcopy(converted), example, "the model does not run without its float weights")
    if any(new.isnan().any() and not old.isnan().any() for old, new in zip(expected, found, strict=True)):
        raise QuantizationError(
            "the model reads the float values of a quantized weight outside its layer; list that layer in skip"
        )
    return cast(Model, converted.eval())


def _check(model: nn.Module) -> None:
    engine = find_engine(model)
    if engine is None:
        raise QuantizationError(
            "this model is not prepared; call qatkit.prepare(model, example_inputs) first. convert does not take "
            "hand-placed layers: export them, or use QuantizationFreezePass or QuantWeightPass"
        )
    if isinstance(engine, IntegerEngine):
        raise QuantizationError("this model is converted already; use it as it is, or convert the prepared model")
    for name, quantizer in engine.quantizers.items():
        if quantizer._opaque:
            raise QuantizationError(f"{name} was placed by a Paddle-style pass; {_USE_PASSES}")


def _run(model: nn.Module, example: Inputs, failure: str) -> list[torch.Tensor]:
    with evaluating(model):
        return list(tensors_in(run_example(model, example, failure)))


def _check_coverage(engine: Engine, survey: Survey) -> None:
    if survey.script.placed:
        raise QuantizationError(
            f"{survey.script.placed[0][0]} is a hand-placed quantizer; export the model, or {_USE_PASSES}"
        )
    reached = {use.layer.site.name for use in survey.uses}
    for site in engine.plan.sites():
        if site.name not in reached and any(name and engine.quantizers[name].enabled for name in site.weights):
            raise QuantizationError(
                f"example_inputs never reach {site.name}; pass an example like the one given to prepare"
            )
