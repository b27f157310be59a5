"""Gradient ascent on a learner's regret, over the inputs and targets that a design allows."""

import torch
from torch import Tensor

from torchbounds.audit.games import Games
from torchbounds.audit.learners import ROUGH, center_and_spread, learner_for
from torchbounds.likelihoods import Likelihood
from torchbounds.priors import Prior

# Each game's θ is this many prior scales from the centre, times a random direction.
_DISTANCES = (1.0, 0.0, 5.0, 0.2, 2.5, 10.0)
_LOG_RATE = 2.0  # Poisson inputs shrink to keep θ·x near this, where the learner can be integrated.


def comparators(
    prior: Prior, shape: tuple[int, ...], count: int, random: torch.Generator
) -> Tensor:
    """Weights near the prior's centre and far out in its tails. Later ones have exact zeros."""
    center, spread = center_and_spread(prior, shape)
    distances = torch.tensor([_DISTANCES[i % len(_DISTANCES)] for i in range(count)])
    draws = torch.rand(3, count, *shape, generator=random, dtype=torch.float64)
    sizes = torch.where(draws[0] < 0.5, -1, 1) * (0.5 + draws[1])
    sparse = (draws[2] < 0.5) & (torch.arange(count) >= 3).view(-1, 1, 1)
    return center + spread * distances.view(-1, 1, 1) * torch.where(sparse, 0.0, sizes)


class Adversary:
    """Holds unconstrained moves, which `games` turns into inputs and targets within the design."""

    def __init__(
        self,
        theta: Tensor,
        horizons: Tensor,
        likelihood: Likelihood,
        radius: float | None,
        random: torch.Generator,
    ) -> None:
        (count, tasks, n), self.radius = theta.shape, radius
        self.theta, self.likelihood, distinct = theta, likelihood, max(2, n)
        self.counts = ((horizons[:, None] + torch.arange(distinct).flip(0)) // distinct).double()
        sharing = 1 if likelihood._has_classes else tasks
        shape = count, sharing, distinct, n
        self.directions = torch.randn(shape, generator=random, dtype=torch.float64)
        self.replies = torch.zeros(count, tasks, distinct, dtype=torch.float64)

    def games(self, whole_labels: bool = False) -> Games:
        if self.radius is not None:
            inputs = self.radius * self.directions / self.directions.norm(dim=-1, keepdim=True)
        else:
            shares = (self.counts / self.counts.sum(-1, keepdim=True))[:, None, :, None]
            inputs = self.directions / (shares * self.directions.square()).sum(-2, True).sqrt()
        if not self.likelihood._is_smooth:
            inputs = inputs / (self.theta.norm(dim=-1) / _LOG_RATE).clamp(min=1)[..., None, None]
        z, counts = (inputs * self.theta.unsqueeze(-2)).sum(-1), self.counts[:, None].clamp(min=1)
        if self.likelihood._has_noise:
            targets = z + self.replies / (counts * self.likelihood._curvature()).sqrt()
        elif self.likelihood._has_classes:
            targets = (z.clamp(-8, 8) + self.replies).softmax(1)
        elif not self.likelihood._is_smooth:
            targets = (z + self.replies).clamp(max=8).exp()
        else:
            targets = (z.clamp(-8, 8) + self.replies).sigmoid()
        if whole_labels and not self.likelihood._has_noise:
            targets = _whole(targets, counts, running=self.likelihood._has_classes)
        return Games(self.likelihood, self.theta, inputs, self.counts, targets)

    def attack(self, prior: Prior, steps: int) -> Games:
        """The games after the ascent, with a whole number of each label."""
        moves = [self.directions.requires_grad_(), self.replies.requires_grad_()]
        learner = learner_for(prior, self.games(), ROUGH)
        # Rprop follows only signs, so each game finds its own step sizes.
        optimizer = torch.optim.Rprop(moves, lr=0.1, etas=(0.5, 1.3), step_sizes=(1e-9, 1e6))
        with torch.enable_grad():
            for _ in range(steps):
                optimizer.zero_grad()
                (-learner(self.games()).sum()).backward()
                for move in moves:
                    assert move.grad is not None
                    move.grad.nan_to_num_(0, 0, 0)
                optimizer.step()
        with torch.no_grad():
            return self.games(whole_labels=True)


def _whole(shares: Tensor, counts: Tensor, running: bool) -> Tensor:
    if not running:
        return (shares * counts).round() / counts
    totals = (shares.cumsum(1) * counts).round()
    return totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1])) / counts
