"""Comparing logits."""

from torch import Tensor


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return (logits.argmax(1) == labels).float().mean().item()


def snr(logits: Tensor, reference: Tensor) -> float:
    """Return the ratio in dB of the reference's power to that of the difference."""
    return 10 * (reference.square().sum() / (logits - reference).square().sum()).log10().item()


def closeness(logits: Tensor, reference: Tensor) -> str:
    return f"{accuracy(logits, reference.argmax(1)):.2%} agree, {snr(logits, reference):.1f} dB"
