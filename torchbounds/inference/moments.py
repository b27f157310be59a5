"""A prior's mean and covariance."""

import math

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.nesting import Forest
from torchbounds.inference.population import GaussianPrior, Population, Shifted
from torchbounds.inference.solve import Batch
from torchbounds.inference.summaries import Summaries
from torchbounds.numerics.algebra import outer
from torchbounds.priors import Prior
from torchbounds.priors.base import center_and_spread


def moments_of(prior: Prior, size: int, finite: bool = False) -> tuple[Tensor, Tensor]:
    """For a prior on one flat vector on the host, the mean and each level's covariance.

    A wrapped prior, or a user's own, gives those of the nearest Gaussian. With `finite`, an
    infinite variance gives way to scale².
    """
    zeros = torch.zeros(size, dtype=torch.float64, device="cpu")
    if gaussian := GaussianPrior.of(prior, size):
        return gaussian.loc.contiguous(), gaussian.factors @ gaussian.factors.mT
    if parts := prior._mixture_parts():
        moments = zip(*(moments_of(part, size, finite) for _, part in parts), strict=True)
        means, covariances = map(torch.stack, moments)
        weights = torch.stack([log_weight for log_weight, _ in parts]).exp().view(-1, 1, 1, 1)
        mean = weights.flatten() @ means
        covariances[:, 0] += outer(means - mean, means - mean)
        return mean, (weights * covariances).sum(0)
    if isinstance(prior, Shifted):
        return prior.moments(*moments_of(prior.departures, len(prior.varying), finite))
    if (ratio := prior._variance_over_scale()) is not None:
        center, scale = center_and_spread(prior, zeros)
        return center, (scale.square() * (1 if finite and ratio == math.inf else ratio)).diag()[
            None
        ]
    nothing = Summaries(zeros.diag()[None], zeros[None], zeros[:1], zeros[:1])
    batch = Batch(np.zeros(1, int), nothing, Forest.of(np.zeros((1, 1), int), zeros.device))
    (unchanged,) = batch.solve(Population(prior), "bound").posterior
    return unchanged.mean[0], unchanged.covariance.dense()
