"""What tuning needs of the next token's distribution, a few tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qatkit.tuning.blockwise.stack import Head

_CHUNK = 1 << 22  # Logits.


def _chunks(hidden: Tensor, head: Head) -> Iterator[slice]:
    size = max(32, _CHUNK // head.tokens)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Sample a column for each row, far faster than ``multinomial``, from a generator on the CPU."""
    sums = probabilities.cpu().cumsum(1)
    picks = torch.rand(len(sums), 1, generator=generator, device="cpu") * sums[:, -1:]
    return torch.searchsorted(sums, picks).clamp_max(sums.shape[1] - 1)[:, 0].to(probabilities.device)


@torch.no_grad()
def sampled_gradient(hidden: Tensor, head: Head, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the gradient at ``hidden`` of the loss on tokens that the model draws, and its square at the head's end.

    Its second moment is the Fisher information, which is the curvature of the KL divergence from this model.
    """
    gradient, sizes = torch.empty_like(hidden), list[Tensor]()

    def note(at_head: Tensor) -> None:
        sizes.append(torch.linalg.vector_norm(at_head, dim=-1).square().flatten())

    for some in _chunks(hidden, head):
        with torch.enable_grad():
            found = head(rows := hidden[some].detach().requires_grad_(), note)
        slope = found.softmax(1).nan_to_num_(0)
        slope[torch.arange(len(slope), device=slope.device), draw(slope, generator)] -= 1
        gradient[some] = torch.autograd.grad(found, rows, slope)[0]
    return gradient, torch.cat(sizes)


def _divergences(found: Tensor, wanted: Tensor) -> Tensor:
    """Take log-probabilities. A token that the model has masked is -inf in both."""
    return (wanted - found).masked_fill_(wanted.isneginf(), 0).mul_(wanted.exp()).sum(1)


@torch.no_grad()
def divergence(
    ours: Tensor, our_head: Head, theirs: Tensor, their_head: Head, *, with_gradient: bool = False
) -> tuple[Tensor, Tensor]:
    """Return each token's KL(theirs ‖ ours), and its gradient at ``ours`` or else zeros."""
    values, gradient = ours.new_empty(len(ours)), torch.zeros_like(ours)
    for some in _chunks(ours, our_head):
        with torch.set_grad_enabled(with_gradient):
            scores = our_head(rows := ours[some].detach().requires_grad_(with_gradient))
        found, wanted = scores.log_softmax(1), their_head(theirs[some]).log_softmax(1)
        values[some] = _divergences(found, wanted)
        if with_gradient:
            gradient[some] = torch.autograd.grad(scores, rows, found.exp_().sub_(wanted.exp_()))[0]
    return values, gradient


@torch.no_grad()
def compared(ours: Tensor, our_head: Head, theirs: Tensor, their_head: Head, following: Tensor) -> Tensor:
    """Return for each token KL(theirs ‖ ours), whether the top tokens agree, and our loss on the ``following``."""
    rows = ours.new_empty(len(ours), 3)
    for some in _chunks(ours, our_head):
        found, wanted = our_head(ours[some]).log_softmax(1), their_head(theirs[some]).log_softmax(1)
        rows[some, 0], rows[some, 1] = _divergences(found, wanted), found.argmax(1) == wanted.argmax(1)
        rows[some, 2] = -found.gather(1, following[some, None])[:, 0]
    return rows
