"""A prepared model's bookkeeping under torch.compile.

Ranges that start on the first batch, statistics and the step count would each break the graph or recompile it. They
stay in Python, behind two operators that the compiler can't see into and that find their engine by a number.
"""

from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run.engine import ENGINES, Engine
from qatkit.support.torch_internals import in_backward, tree_flatten, tree_unflatten

_RUNS_PYTHON = (torch.Tag.cudagraph_unsafe,)  # A CUDA graph would replay their kernels, and skip the rest.


@torch.library.custom_op("qatkit::current_grid", mutates_args=(), tags=_RUNS_PYTHON)
def _current_grid(
    x: Tensor, engine: int, name: str, shape: list[int], training: bool, observes: bool, clip: list[float] | None
) -> tuple[Tensor, Tensor, Tensor]:
    quantizer = ENGINES[engine].quantizers[name]
    if training and observes and quantizer.role == "activation" and not in_backward():
        quantizer.observe(x, None if clip is None else (clip[0], clip[1]))
    quantizer.require_range(x, may_start=training)
    kept = quantizer.range()
    return kept.ends.clone(), kept.scale.clone(), kept.zero_point.float()


@_current_grid.register_fake
def _(x: Tensor, engine: int, name: str, shape: list[int], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(x.new_empty(size, dtype=torch.float32) for size in ([*shape, 2], shape, shape))  # type: ignore[return-value]


def grid_of(
    engine: Engine, quantizer: Quantizer, x: Tensor, training: bool, clip: Any = None, *, observes: bool = True
) -> Grid:
    """Return a quantizer's grid inside a compiled graph. In training, ``x`` is also added to its statistics."""
    if not quantizer.keeps_range:
        return quantizer.next_grid(x, training)
    shape = list(quantizer.groups.shape(quantizer.size))
    state = _current_grid(x.detach(), engine.number, quantizer.name, shape, training, observes, clip and list(clip))
    return quantizer.stored_grid(state)


@torch.library.custom_op("qatkit::tell_clock", mutates_args=(), tags=_RUNS_PYTHON)
def _tell_clock(x: Tensor, engine: int, event: str) -> Tensor:
    getattr(ENGINES[engine].clock, event)()
    return x.clone()


_tell_clock.register_fake(lambda x, engine, event: torch.empty_like(x))
_tell_clock.register_autograd(
    lambda ctx, g: (_tell_clock(g, ctx.engine, "backward_began"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "engine", inputs[1]),
)


def ending_step(engine: Engine, result: Any) -> Any:
    """Tie a compiled forward's ``result`` to the step clock, so that its backward ends the step."""
    leaves, structure = tree_flatten(result)
    floats = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    tied = [i for i in floats if leaves[i].requires_grad]
    for i in tied or floats[:1]:
        leaves[i] = _tell_clock(leaves[i], engine.number, "compiled_forward" if tied else "compiled_forward_alone")
    return tree_unflatten(leaves, structure)
