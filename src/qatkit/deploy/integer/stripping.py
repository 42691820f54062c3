"""Taking the float weights out of a copy of a model, in such a way that its plan still finds every site."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from qatkit.deploy.integer.storage import placeholder
from qatkit.support.torch_internals import BatchNorm, children, refresh_recurrent, remove_hooks, tensor_tables


@torch.no_grad()
def bake_parametrizations(model: nn.Module) -> None:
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


def drop(model: nn.Module, ids: frozenset[int]) -> None:
    """Put a placeholder wherever the model has one of the tensors with these ids.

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
