"""Make activation checkpointing recompute what the forward computed.

A checkpoint that starts inside a module's forward is rerun in backward with that module off the stack. Its ops would
run in float and its children could not tell which of their calls this is, and the gradients would be wrong without a
sign. PyTorch has no hook for this, so the checkpoint is looked up on the Python stack and its function is wrapped.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils import checkpoint

from qatkit.recording.frames import Interceptor

_BOUNDARY = Interceptor.run_module.__code__
_REENTRANT = checkpoint.CheckpointFunction.forward.__code__


def wrap_checkpoints(wrap: Callable[[Callable[..., Any]], Callable[..., Any]], *, entering: bool) -> None:
    """Apply ``wrap``, once, to the function of each checkpoint that began in the running module's own forward.

    With ``entering`` the call comes from the start of a child module, which does not count as running yet.
    """
    frame: FrameType | None = sys._getframe(1)
    boundaries = 2 if entering else 1
    while frame is not None and boundaries:
        holder, attribute = None, "recompute_fn"
        if frame.f_code is _BOUNDARY:
            boundaries -= 1
        elif frame.f_code is _REENTRANT:
            holder, attribute = frame.f_locals["ctx"], "run_function"
        elif frame.f_code.co_filename == _REENTRANT.co_filename:
            generator = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            holder = generator and generator.f_locals.get("new_frame")
        if holder is not None and not getattr(holder, "qatkit_wrapped", False):
            setattr(holder, attribute, wrap(getattr(holder, attribute)))
            holder.qatkit_wrapped = True
        frame = frame.f_back
