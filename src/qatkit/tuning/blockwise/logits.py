"""What tuning needs of the next token's distribution, a few tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 1 << 22  # Logits.


def _chunks(hidden: Tensor, head: Tensor) -> Iterator[slice]:
    size = max(32, _CHUNK // len(head))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Sample a column for each row, far faster than ``multinomial``, from a generator on the CPU."""
    sums = probabilities.cpu().cumsum(1)
    picks = torch.rand(len(sums), 1, generator=generator, device="cpu") * sums[:, -1:]
    return torch.searchsorted(sums, picks).clamp_max(sums.shape[1] - 1)[:, 0].to(probabilities.device)


@torch.no_grad()
def sampled_gradient(hidden: Tensor, head: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the gradient at ``hidden`` of the loss on tokens that the model draws, and its square at the logits.

    Its second moment is the Fisher information, which is the curvature of the KL divergence from this model.
    """
    gradient, sizes = torch.empty_like(hidden), hidden.new_empty(len(hidden))
    for some in _chunks(hidden, head):
        slope = (hidden[some] @ head.T).softmax(1).nan_to_num_(0)
        slope[torch.arange(len(slope), device=slope.device), draw(slope, generator)] -= 1
        gradient[some], sizes[some] = slope @ head, torch.linalg.vector_norm(slope, dim=1).square()
    return gradient, sizes


@torch.no_grad()
def divergence(
    ours: Tensor, our_head: Tensor, theirs: Tensor, their_head: Tensor, *, with_gradient: bool = False
) -> tuple[Tensor, Tensor]:
    """Return each token's KL(theirs ‖ ours), and its gradient at ``ours`` or else zeros."""
    values, gradient = ours.new_empty(len(ours)), torch.zeros_like(ours)
    for some in _chunks(ours, our_head):
        found, wanted = (ours[some] @ our_head.T).log_softmax(1), (theirs[some] @ their_head.T).log_softmax(1)
        probabilities = wanted.exp()
        values[some] = wanted.sub_(found).mul_(probabilities).sum(1)
        if with_gradient:
            gradient[some] = found.exp_().sub_(probabilities) @ our_head
    return values, gradient


@torch.no_grad()
def compared(ours: Tensor, our_head: Tensor, theirs: Tensor, their_head: Tensor, following: Tensor) -> Tensor:
    """Return for each token KL(theirs ‖ ours), whether the top tokens agree, and our loss on the ``following``."""
    rows = ours.new_empty(len(ours), 3)
    for some in _chunks(ours, our_head):
        found, wanted = (ours[some] @ our_head.T).log_softmax(1), (theirs[some] @ their_head.T).log_softmax(1)
        rows[some, 0], rows[some, 1] = (wanted.exp() * (wanted - found)).sum(1), found.argmax(1) == wanted.argmax(1)
        rows[some, 2] = -found.gather(1, following[some, None])[:, 0]
    return rows
