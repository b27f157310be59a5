"""Learning online, in reads: the time of `theta.sum()` on the large θ."""

import torch
from torch import Tensor

import torchbounds as tb
from benchmarks.bounds import FEATURES, ROWS
from benchmarks.timing import Bench


def _learn(prior: tb.Prior, x: Tensor, y: Tensor) -> Tensor:
    learner = tb.Learner(prior, tb.Linear(), x.shape[-1])
    for row, target in zip(x, y, strict=True):
        learner.update(row, target)
    return learner.log_loss


def _marginal_likelihood(x: Tensor, y: Tensor) -> Tensor:
    """All rows at once under N(0, I), which predicts nothing on the way."""
    x, y = x.double().transpose(0, 1), y.double().T
    normal = torch.distributions.LowRankMultivariateNormal(0 * y, x, torch.ones_like(y))
    return -normal.log_prob(y)


def linear(bench: Bench) -> None:
    theta, x = bench.weights(ROWS, FEATURES), bench.weights(10_000, 100, 8).transpose(0, 1)
    x, y = x.contiguous(), (x * torch.randn_like(x[0])).sum(-1) + torch.randn_like(x[..., 0])
    work = {
        "learner": lambda: _learn(tb.Gaussian(1.0), x, y),
        "marginal likelihood": lambda: _marginal_likelihood(x, y),
    }
    taken = bench.time(work, rounds=5, agree=True) | bench.time({"theta.sum()": theta.sum})
    reads = taken["learner"] / taken["theta.sum()"]
    bench.target("10,000 tasks of 8 features learn 100 rows, in reads", reads, 25)

    def low_rank(n: int) -> tuple[tb.Prior, Tensor, Tensor]:
        rows = bench.weights(64, 20, n).transpose(0, 1)
        return tb.LowRankGaussian(torch.randn(n, 4), 1.0), rows, torch.randn_like(rows[..., 0])

    narrow, wide = low_rank(1024), low_rank(4096)
    taken = bench.time({"1,024": lambda: _learn(*narrow), "4,096": lambda: _learn(*wide)}, 3)
    bench.target("a low-rank prior, 4 times the features", taken["4,096"] / taken["1,024"], 8)
