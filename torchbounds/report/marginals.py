"""The density that a prior gives each weight on its own."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbounds.priors import (
    Gaussian,
    HierarchicalGaussian,
    LowRankGaussian,
    Mixture,
    MultivariateGaussian,
    Prior,
    SpikeAndSlab,
    StudentT,
)

P = TypeVar("P", bound=Prior)
_MOST_WEIGHTS = 2048


def marginal_densities(prior: Prior, points: np.ndarray) -> np.ndarray | None:
    """Of shape (points, weights), or (points, 1) if all weights are alike; None if unknown.

    A spike's mass is left out. Past a limit, evenly spaced weights stand for the rest.
    """
    densities = _densities(prior, torch.from_numpy(points)[:, None, None], _weights_shape(prior))
    return None if densities is None else densities.numpy()


def mass_at_zero(prior: Prior) -> float:
    if isinstance(prior, Mixture):
        pairs = zip(prior.weights, prior.components, strict=True)
        return sum(float(weight.mean()) * mass_at_zero(part) for weight, part in pairs)
    return float(prior.spike.mean()) if isinstance(prior, SpikeAndSlab) else 0.0


def _marginal(prior: Prior) -> Prior:
    """A prior with the same marginals, whose formula also holds for one weight."""
    if isinstance(prior, HierarchicalGaussian):
        return Gaussian(prior.scales.square().sum(0).sqrt(), prior.loc)
    if isinstance(prior, MultivariateGaussian | LowRankGaussian):
        scale = _flat(prior)._covariance().variances().sqrt()
        if prior.loc is None or prior.loc.numel() == 1:
            return Gaussian(scale, prior.loc)
        features = prior.loc.shape[-1]  # a softmax's factor covers all classes
        return Gaussian(
            scale.reshape(-1, features) if scale.shape[-1] > features > 1 else scale, prior.loc
        )
    return prior


def _flat(prior: P) -> P:
    return prior._map(lambda _, x, declared: x if declared.is_matrix else x.flatten())


def _weights_shape(prior: Prior) -> tuple[int, ...]:
    if isinstance(prior, Mixture):
        return np.broadcast_shapes(*map(_weights_shape, prior.components))
    fields = _marginal(prior)._hyperparameters()
    return np.broadcast_shapes(*(value.shape[field.stacked :] for _, value, field in fields))


def _densities(prior: Prior, points: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    if isinstance(prior, Mixture):
        total = points.new_zeros(())
        for weight, part in zip(prior.weights, prior.components, strict=True):
            if (density := _densities(part, points, shape)) is None:
                return None
            total = total + weight.mean() * density
        return total
    prior = _marginal(prior)
    if not (prior.factorized or isinstance(prior, StudentT)):
        return None

    def column(value: Tensor) -> Tensor:
        flat = value.expand(shape).flatten()
        count = min(len(flat), _MOST_WEIGHTS)
        return flat[torch.linspace(0, len(flat) - 1, count, dtype=torch.float64).long(), None]

    alone = prior._map(
        lambda _, value, field: (
            torch.stack([column(x) for x in value]) if field.stacked else column(value)
        )
    )
    try:
        # Exactly 0 is where a spike or a pole would be.
        return alone.log_prob(torch.where(points == 0, 1e-9 * points.abs().max(), points)).exp()
    except NotImplementedError:
        return None
