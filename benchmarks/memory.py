"""How much tensor memory a computation keeps for backward, and how much it needs at its peak."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def _state(model: nn.Module) -> dict[int, int]:
    return _storages([*model.parameters(), *model.buffers()])


def state_bytes(model: nn.Module) -> int:
    return sum(_state(model).values())


def saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """Return the size of the distinct storages that ``forward`` saves, bar the model's parameters and buffers."""
    saved: list[Tensor] = []  # Holding them keeps an address from being used twice.

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    state = _state(model)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    state |= _state(model)
    total = sum(size for address, size in _storages(saved).items() if address not in state)
    saved.clear()
    return total


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the most that PyTorch's allocator holds during ``work``, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Only allocations are wanted, and some libraries run enough small operators to make recording them slow.
        torch.autograd._enable_record_function(False)
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
