"""An estimate of the true log-loss, by importance sampling around Q. It is not a bound.

A Gaussian Q is loosest for the widest priors, so bounds would favour a tuned prior unfairly.
"""

import functools
import math

import torch
from torch import Tensor

from torchbounds.inference.nesting import Level
from torchbounds.inference.rows import Rows
from torchbounds.numerics.special import LOG_2_PI

_DRAWS, _AT_ONCE = 1024, 64


def normal_draws(size: int) -> Tensor:
    """The same quasi-random draws from N(0, I) every time, of shape (draws, size)."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
        return torch.special.ndtri(engine.draw(_DRAWS, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))


@functools.cache
def _proposal(size: int) -> tuple[Tensor, Tensor]:
    """Those draws, a quarter widened to cover heavier tails than Q's, and their log density."""
    draws, wide = normal_draws(size), 1 + 2 / math.sqrt(size)
    draws[: _DRAWS // 4] *= wide
    half = draws.square().sum(-1) / 2
    parts = math.log(0.75) - half, math.log(0.25) - half / wide**2 - size * math.log(wide)
    return draws, torch.logaddexp(*parts) - size * LOG_2_PI / 2


def estimate(data: Rows, leaves: Level, loc: Tensor, factor: Tensor, laplace: bool) -> Tensor:
    """−ln E exp(−loss(loc + L z)) for each task, with z standard Gaussian or Laplace."""
    draws, density = (part.to(loc.device) for part in _proposal(len(loc)))
    # Each task reflects the draws its own way, so that errors average out over tasks.
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (data.tasks, len(loc), 1), generator=generator, device="cpu") * 2 - 1
    roots, masses = leaves.z_root * signs.to(loc.device), []
    for some, log_density in zip(draws.split(_AT_ONCE), density.split(_AT_ONCE), strict=True):
        z = leaves.z_mean.unsqueeze(1) + some @ roots
        cost = z.abs() + math.log(2) if laplace else (z.square() + LOG_2_PI) / 2
        masses.append(
            (-data.loss_at(loc + z @ factor.T) - cost.sum(-1) - log_density).logsumexp(-1)
        )
    volume = leaves.z_root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return math.log(_DRAWS) - torch.stack(masses).logsumexp(0) - volume
