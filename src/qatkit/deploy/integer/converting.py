"""``convert``: a copy of the model that stores integers and computes with them."""

from typing import Any, cast

import torch
from torch import nn

from qatkit.deploy.freeze.freezing import deployable, freeze
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.integer.engine import IntegerEngine
from qatkit.deploy.integer.stripping import bake_parametrizations, drop
from qatkit.recording.calls import tensors_in
from qatkit.run.engine import find_engine
from qatkit.snapshots import Model, copy_model, evaluating
from qatkit.support.errors import QuantizationError
from qatkit.targets import target_named

_USE_PASSES = "use QuantizationFreezePass or QuantWeightPass for its integer weights"


def convert(model: Model, example_inputs: Any) -> Model:
    """Return a copy of a prepared model that stores integer weights, sums products exactly and then requantizes.

    The copy has the model's class, and is in eval mode on the CPU. It has neither the float weights nor the folded
    batch norms, so it can't be trained, calibrated or given to ``export``. ``torch.export.export`` takes it, and gives
    standard quantize and dequantize ops. The model itself is left as it was.

    Args:
        example_inputs: as for ``prepare``. They must reach every quantized layer; their values don't matter.
    """
    _check(model)
    with torch.inference_mode(False):
        converted = deployable(model, copy=True).eval().requires_grad_(False)
        bake_parametrizations(converted)
        with freeze(converted, example_inputs) as frozen:
            _check_coverage(frozen)
        IntegerEngine.take_over(frozen)
        drop(converted, frozen.replaced)
        with evaluating(trial := copy_model(converted)):  # A copy, since a forward may leave traces in the model.
            found = tensors_in(frozen.example.run(trial, "the model does not run without its float weights"))
    if any(
        new.isnan().any() and not old.isnan().any() for old, new in zip(frozen.outputs.values(), found, strict=True)
    ):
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
    if target_named(engine.plan.target).is_for_language_models:
        raise QuantizationError(f"convert has no integer arithmetic for {engine.plan.target}; export the model")
    for name, quantizer in engine.quantizers.items():
        if "format" not in quantizer.spec():
            raise QuantizationError(f"{name} was placed by a Paddle-style pass; {_USE_PASSES}")


def _check_coverage(frozen: FrozenModel) -> None:
    if use := next((use for use in frozen.uses if use.hand_placed), None):
        raise QuantizationError(f"{use.name} is a hand-placed quantizer; export the model, or {_USE_PASSES}")
    engine, reached = frozen.engine, {layer.name for layer in frozen.layers.values()}
    for site in engine.plan.sites():
        if site.name not in reached and any(name and engine.quantizers[name].enabled for name in site.weights):
            raise QuantizationError(f"example_inputs never reach {site.name}; pass an example that does")
