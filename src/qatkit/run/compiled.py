"""A prepared model's bookkeeping under torch.compile.

Ranges that start on the first batch, statistics and the step count would each break the graph or recompile it. They
stay in Python, behind two operators that the compiler can't see into and that find their engine by a number.
"""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import Quantizer
from qatkit.torch_internals import in_backward

if TYPE_CHECKING:
    from qatkit.run.engine import Engine

_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(engine: "Engine") -> int:
    number = next(_numbers)
    _engines[number] = engine
    return number


@torch.library.custom_op("qatkit::current_grid", mutates_args=())
def _current_grid(
    x: Tensor, engine: int, name: str, shape: list[int], training: bool, observes: bool, clip: list[float] | None
) -> tuple[Tensor, Tensor, Tensor]:
    quantizer = _engines[engine].quantizers[name]
    if training and observes and quantizer._role == "activation" and not in_backward():
        quantizer._observe(x, None if clip is None else (clip[0], clip[1]))
    quantizer._ensure_range(x, may_start=training)
    return quantizer._range.clone(), quantizer._step.clone(), quantizer._zero.float()


@_current_grid.register_fake
def _(x: Tensor, engine: int, name: str, shape: list[int], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(x.new_empty(size, dtype=torch.float32) for size in ([*shape, 2], shape, shape))  # type: ignore[return-value]


def grid_of(
    engine: "Engine", quantizer: Quantizer, x: Tensor, training: bool, clip: Any = None, *, observes: bool = True
) -> Grid:
    """Return a quantizer's grid, as a training forward also observes ``x``."""
    if quantizer._follows:
        return quantizer._own_grid(x)
    shape = list(quantizer._groups.shape(quantizer._size))
    state = _current_grid(x.detach(), engine.number, quantizer.name, shape, training, observes, clip and list(clip))
    return quantizer._grid_from(*state)


@torch.library.custom_op("qatkit::tell_clock", mutates_args=())
def _tell_clock(x: Tensor, engine: int, event: str) -> Tensor:
    getattr(_engines[engine].clock, event)()
    return x.clone()


_tell_clock.register_fake(lambda x, engine, event: torch.empty_like(x))
_tell_clock.register_autograd(
    lambda ctx, g: (_tell_clock(g, ctx.engine, "backward_began"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "engine", inputs[1]),
)


def ending_step(engine: "Engine", result: Any) -> Any:
    """Return a training forward's ``result`` with its tensors tied to the step clock."""
    leaves, structure = torch.utils._pytree.tree_flatten(result)
    floats = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    tied = [i for i in floats if leaves[i].requires_grad]
    for i in tied or floats[:1]:
        leaves[i] = _tell_clock(leaves[i], engine.number, "compiled_forward" if tied else "compiled_forward_alone")
    return torch.utils._pytree.tree_unflatten(leaves, structure)
