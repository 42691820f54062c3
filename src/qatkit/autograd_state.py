"""What autograd and the tracers are doing right now, which only PyTorch's private names tell."""

from typing import Any

import torch


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of ``saved_tensors_hooks``, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_function_forward() -> bool:
    """Whether an ``autograd.Function``, such as a reentrant checkpoint, is running its forward."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_exporting() -> bool:
    """In torch 2.11, ``torch.compiler.is_exporting()`` is true under ``torch.compile`` as well."""
    return torch.compiler._is_exporting_flag


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward now is a checkpoint's rerun."""
    return torch._C._current_graph_task_id() != -1
