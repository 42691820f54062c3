"""A model and its example as ``export`` and ``convert`` run them: unwrapped, whole, and in float32 on the CPU."""

import copy
from typing import Any

import torch
from torch import nn

from qatkit.errors import QuantizationError, first_line
from qatkit.recording.inputs import Inputs, as_inputs
from qatkit.run.engine import check_module
from qatkit.sharding import gathered_copy, is_sharded


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, ``DataParallel`` and ``torch.compile``."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def deployable(model: nn.Module) -> nn.Module:
    """Return the model without its wrappers and sharding, in float32 on the CPU, copied if need be."""
    check_module(model)
    model = unwrapped(model)
    if is_sharded(model):
        return gathered_copy(model).to("cpu", torch.float32)
    tensors = (*model.parameters(), *model.buffers())
    if all(t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors):
        return model
    return copy.deepcopy(model).to("cpu", torch.float32)


def deployable_inputs(example_inputs: Any) -> Inputs:
    """Return the example as a ``deployable`` model takes it."""
    example = as_inputs(example_inputs)
    return example.map(lambda t: t.detach().to("cpu", torch.float32 if t.is_floating_point() else None))


def run_example(model: nn.Module, example: Inputs, failure: str = "the model rejected example_inputs") -> Any:
    """Run a copy of ``example``, and report the model's own errors under ``failure``."""
    try:
        return example.copied().call(model)
    except QuantizationError:
        raise
    except Exception as error:
        raise QuantizationError(f"{failure} ({first_line(error)})") from error
