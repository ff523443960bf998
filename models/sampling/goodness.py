"""A chi-squared test of drawn tokens against their distribution."""

from __future__ import annotations

import torch
from torch import Tensor

BINS = 64
LEAST_EXPECTED = 10


def p_value(tokens: Tensor, probabilities: Tensor) -> float:
    """For tokens [H, S] and probabilities [H, V]: the chance that an exact sampler fits this badly.

    A vocabulary has too many rare tokens to count singly, so they are binned twice: by probability,
    which shows a wrong temperature, and by position, which shows a favoured tile or lane.
    """
    rows, vocabulary = probabilities.shape
    position = torch.arange(vocabulary, device=probabilities.device).expand(rows, -1)
    ordered, order = probabilities.double().sort(-1)
    by_mass = (BINS * (ordered.cumsum(-1) - ordered / 2)).long().clamp(0, BINS - 1)
    binnings = [
        torch.empty_like(order).scatter_(1, order, by_mass),
        position * BINS // vocabulary,
        position % BINS,
    ]
    return min(1.0, len(binnings) * min(_test(tokens, probabilities.double(), bins) for bins in binnings))


def _test(tokens: Tensor, probabilities: Tensor, bins: Tensor) -> float:
    """Counts are pooled over rows. Where rows differ, that only makes the test more cautious."""
    expected = probabilities.new_zeros(len(bins), BINS).scatter_add_(1, bins, probabilities).sum(0).cpu()
    expected *= tokens.shape[1]
    observed = torch.bincount(bins.gather(1, tokens).flatten(), minlength=BINS).double().cpu()
    # Bins are merged, from the rarest up, until the approximation holds for each.
    groups = [[0.0, 0.0]]
    for wanted, seen in sorted(zip(expected.tolist(), observed.tolist(), strict=True)):
        if groups[-1][0] >= LEAST_EXPECTED:
            groups.append([0.0, 0.0])
        groups[-1] = [groups[-1][0] + wanted, groups[-1][1] + seen]
    if len(groups) > 1 and groups[-1][0] < LEAST_EXPECTED:
        groups[-2:] = [[a + b for a, b in zip(*groups[-2:], strict=True)]]
    if len(groups) == 1:  # few draws are expected outside the likeliest bin, so count those: Poisson's tail
        strays, rate = (counts.sum() - counts[expected.argmax()] for counts in (observed, expected))
        return torch.special.gammainc(strays, rate).item() if strays else 1.0
    statistic = sum((seen - wanted) ** 2 / wanted for wanted, seen in groups)
    return torch.special.gammaincc(*expected.new_tensor([len(groups) - 1, statistic]) / 2).item()
