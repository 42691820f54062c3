"""Reading state that the same forward pass goes on to overwrite."""

import torch
from torch import Tensor

from qatkit.torch_internals import is_exporting

_library = torch.library.Library("qatkit", "FRAGMENT")
_library.define("snapshot(Tensor state) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")


def snapshot(state: Tensor) -> Tensor:
    """Return a detached copy that backward can rely on.

    torch.compile would drop a plain ``clone`` and recompute from the tensor itself in backward, after it has changed.
    It can't see through an operator of our own.
    """
    if torch.compiler.is_compiling() and not is_exporting():
        return torch.ops.qatkit.snapshot(state.detach())
    return state.detach().clone()
