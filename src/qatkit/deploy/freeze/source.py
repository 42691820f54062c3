"""Which model gets frozen: the user's without wrappers, or a part of it, in float32 on the CPU."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qatkit.deploy.freeze.frozen import Trained
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.recording.calls import Call
from qatkit.recording.inputs import Inputs
from qatkit.run.attachment import PlannedForward
from qatkit.run.engine import Engine, check_module, find_engine
from qatkit.run.observing import Observe
from qatkit.run.simulation import SIMULATE
from qatkit.snapshots import copy_model, device_of, evaluating
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import base, is_compiled

_HALVES = (torch.bfloat16, torch.float16)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, ``DataParallel`` and ``torch.compile``."""
    check_module(model)
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_compiled(model):
        model = next(model.children())
    return model


def moved_to(model: nn.Module, example: Inputs, dtype: torch.dtype | None) -> Inputs:
    """Return the example on the model's device, and its floats in ``dtype`` if one is given."""
    device = device_of(model)
    return example.map(lambda x: x.detach().to(device, dtype if x.is_floating_point() else None))


def _outermost(module: nn.Module) -> Iterator[Any]:
    """Yield the planned forward of ``module``, or else those of the prepared modules in it."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, PlannedForward):
        forward = getattr(forward, "__wrapped__", None)
    if forward is not None:
        yield forward
    else:
        for child in module.children():
            yield from _outermost(child)


def engine_for(model: nn.Module) -> Engine | None:
    """Return the engine of a prepared model, or of the one that ``model`` is a part of."""
    return find_engine(model) or next((forward.owner for forward in _outermost(model)), None)


def is_part(model: nn.Module, engine: Engine, *paths: str) -> bool:
    """Whether the prepared model's modules at these paths all run within one call of ``model`` or of a part of it."""
    parts = [forward.path for forward in _outermost(model) if forward.owner is engine]
    return not parts or any(not part or all(f"{path}.".startswith(f"{part}.") for path in paths) for part in parts)


def repeated_part(model: nn.Module, engine: Engine) -> str | None:
    """Return the path of ``model`` if it is a part that has a set of ranges for each of several calls."""
    path = next((forward.path for forward in _outermost(model) if forward.module is model), None)
    return path if path and f"{path}@1" in engine.plan.scopes and engine.activations() else None


def is_float32_on_cpu(model: nn.Module) -> bool:
    tensors = (*model.parameters(), *model.buffers())
    is_ready = all(t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors)
    return is_ready and not is_sharded(model)


def float32_copy(model: nn.Module, example: Inputs | None = None) -> tuple[nn.Module, Trained]:
    """Return a copy in float32 on the CPU, and the weights that the model computes on ``example`` in its own type."""
    memo: dict[int, Any] = {}
    engine = engine_for(model)
    root = None if engine is None or engine.root is model else copy_model(engine.root, memo=memo)
    model = copy_model(model, memo=memo)
    trained = {} if example is None else _computed_weights(model, example)
    if root is not None:
        root.to("cpu", torch.float32)
    return model.to("cpu", torch.float32), trained


def _computed_weights(model: nn.Module, example: Inputs) -> Trained:
    """A merged adapter or a weight norm rounds to 16 bits before it is quantized, and float32 would get other codes."""
    engine, half = engine_for(model), next((p.dtype for p in model.parameters() if p.dtype in _HALVES), None)
    if engine is None or half is None:
        return {}
    found: Trained = defaultdict(list)

    def note(site: Site, call: Call, input_grid: Grid | None) -> None:
        for name, weight in zip(site.weights, call.weights(), strict=False):
            if name and not any(isinstance(t, nn.Parameter) for t in (weight, base(weight))):
                found[site.name, name].append(weight.to("cpu", copy=True))

    for dtype in (None, half, torch.float32):  # The example need not have the model's type.
        handler = Observe(SIMULATE, on_site=note, on_unplanned=lambda _: None)
        with contextlib.suppress(QuantizationError), evaluating(model), engine.running(handler):
            moved_to(model, example, dtype).run(model)
            return dict(found)
        found.clear()
    return {}  # It does not run in its own type, so it did not train in it.
