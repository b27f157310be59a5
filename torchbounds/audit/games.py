"""Batches of small prediction problems: a few distinct examples, each seen many times."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.likelihoods import Likelihood

_HIGHEST_LOG_RATE = 200.0  # Weights that go higher have no posterior mass, and would overflow.


@dataclass(frozen=True)
class Games:
    """B sequences of examples, and the weights that the learner is measured against.

    Attributes:
        theta: (B, K, n), where K counts tasks or classes and is 1 for a flat prior.
        inputs: (B, K, M, n). A softmax's classes share theirs, so its K axis has size 1.
        counts: (B, M), how often each input is shown to each task.
        targets: For linear regression (B, K, M) values, and for Poisson mean counts. Otherwise
            shares of the showings with each class, or for logistic regression with the label 1.
    """

    likelihood: Likelihood
    theta: Tensor
    inputs: Tensor
    counts: Tensor
    targets: Tensor

    def one(self, index: int) -> "Games":
        parts = self.theta, self.inputs, self.counts, self.targets
        return Games(self.likelihood, *(part[index : index + 1] for part in parts))

    def each_input(self) -> Tensor:
        """The inputs as they are shown, (B, K, T, n), with rows of zeros after a game's last."""
        ends = self.counts.cumsum(-1)
        turns = torch.arange(int(ends.max()), device=ends.device)
        is_shown = (turns[:, None] < ends[:, None]) & (
            turns[:, None] >= (ends - self.counts)[:, None]
        )
        return is_shown.unsqueeze(1).to(self.inputs) @ self.inputs

    def loss(self, weights: Tensor) -> Tensor:
        """The cumulative log-loss of weights (B, P, K, n), as (B, P)."""
        z = weights.movedim(1, -2) @ self.inputs.mT  # (B, K, P, M)
        targets = self.targets.unsqueeze(-2)
        if self.likelihood._has_classes:
            # Each class costs what the likeliest does, plus its distance below that one.
            top, likeliest = z.max(1, keepdim=True)
            least = -self.likelihood.log_prob(likeliest[:, 0], z.movedim(1, -1))
            each = least + (targets * (top - z)).sum(1)
        elif not self.likelihood._is_smooth:
            # A mean count need not be whole. What is left out does not depend on the weights.
            z = z.clamp(max=_HIGHEST_LOG_RATE)
            each = (z.exp() - targets * z).sum(1)
        else:
            each = -self.likelihood.log_prob(targets, z.unsqueeze(-1)).sum(1)
        return (each * self.counts.unsqueeze(1)).sum(-1)
