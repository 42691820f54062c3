"""The measures that verification, quality and scoring share."""

import math

import torch
from torch.testing import assert_close

from qatkit.deploy import metrics


def by_definition(expected, found):
    log_p, log_q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1)


def test_the_divergence_keeps_its_digits_from_tiny_errors_to_huge_ones(monkeypatch):
    monkeypatch.setattr(metrics, "_VALUES_AT_ONCE", 200)
    logits = 3 * torch.randn(2, 5, 64)
    for error in (1e-3, 1.0, 100.0):
        found = logits + error * torch.randn_like(logits)
        assert_close(metrics.kl_divergence(logits, found).double(), by_definition(logits, found), rtol=1e-2, atol=0)
    assert not metrics.kl_divergence(logits, logits).any()


def test_masked_tokens_add_nothing_and_broken_logits_show():
    masked, other = torch.tensor([[0.0, 1.0, -math.inf], [0.5, 1.0, 2.0]])
    assert metrics.kl_divergence(masked, masked) == 0
    assert_close(metrics.kl_divergence(masked, other).double(), by_definition(masked, other), rtol=1e-5, atol=0)
    assert metrics.kl_divergence(other, masked) == math.inf
    assert metrics.kl_divergence(other, other * math.nan).isnan()
