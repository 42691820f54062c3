"""``convert``: a copy of the model that stores integers and computes with them."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from qatkit.deploy.freeze.freezing import freeze
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.freeze.source import float32_copy, unwrapped
from qatkit.deploy.integer.engine import IntegerEngine
from qatkit.deploy.integer.storage import placeholder
from qatkit.recording.calls import tensors_in
from qatkit.run.engine import find_engine
from qatkit.snapshots import Model, copy_model, evaluating, with_autocast
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import BatchNorm, children, refresh_recurrent, remove_hooks, tensor_tables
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
    with torch.inference_mode(False), with_autocast(False):
        converted = float32_copy(unwrapped(model))[0].eval().requires_grad_(False)
        _bake_parametrizations(converted)
        with freeze(converted, example_inputs) as frozen:
            _check_coverage(frozen)
        IntegerEngine.take_over(frozen)
        _drop_float_weights(converted, frozen.replaced)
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


@torch.no_grad()
def _bake_parametrizations(model: nn.Module) -> None:
    """Replace each parametrized tensor by its value. PyTorch can't pickle a module that has one."""
    for module in list(model.modules()):
        if not parametrize.is_parametrized(module):
            continue
        chains = module.get_submodule("parametrizations")
        values = {name: getattr(module, name).clone() for name in children(chains)}
        # remove_parametrizations would edit the generated class, which the copy shares with the original.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        remove_hooks(module, lambda hook: getattr(hook, "__module__", None) == parametrizations.__name__)
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value, requires_grad=False))


def _drop_float_weights(model: nn.Module, ids: frozenset[int]) -> None:
    """Put a placeholder wherever the model has one of the tensors with these ids, so that its plan finds every site.

    It is a plain attribute, since code that saves, clones or casts a model's buffers would give it memory.
    """
    stand_ins: dict[int, Tensor] = {}
    held = [
        (module, {name: t for table in tensor_tables(module) for name, t in table.items()})
        for module in model.modules()
    ]
    for module, tensors in held:
        for name, tensor in tensors.items():
            if tensor is not None and id(tensor) in ids and tensor.is_floating_point():
                delattr(module, name)
                setattr(module, name, stand_ins.setdefault(id(tensor), placeholder(tensor)))
        if isinstance(module, BatchNorm) and id(tensors.get("running_mean")) in ids:
            module.track_running_stats, module.num_batches_tracked = False, None
        if isinstance(module, nn.RNNBase):
            refresh_recurrent(module)
