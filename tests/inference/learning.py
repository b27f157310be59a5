"""Rows for a learner, with the rounds along the first axis."""

import torch


def rows_of(likelihood, tasks=(4,), rounds=12, n=3, classes=1, weights=None):
    x = torch.randn(rounds, *tasks, n, dtype=torch.float64)
    weights = torch.randn(*tasks, classes, n, dtype=torch.float64) if weights is None else weights
    return x, likelihood.sample((weights * x.unsqueeze(-2)).sum(-1))


def taught(learner, x, y, **options):
    for row, target in zip(x, y, strict=True):
        learner.update(row, target, **options)
    return learner
