"""Every family, and the two designs, as the benchmark and the tests of a call's shape have them."""

import torch
from torch import Tensor

import torchbounds as tb

BALL = tb.Design.ball(1000, tb.Logistic())
STANDARDIZED = tb.Design.standardized(1000, tb.Logistic())
DESIGNS = {"ball": (BALL, "exact"), "standardized": (STANDARDIZED, "tight")}
# The same curvatures, with a loss for which `tight` has no mean to shrink.
PLAIN_DESIGNS = DESIGNS | {"standardized": (tb.Design.standardized(1000, tb.Linear(2.0)), "tight")}
TASKS = 8


def families(features: int) -> dict[str, tb.Prior]:
    groups = [[0, 0, 0, 1, 1, 2, 2, 2]]
    return {
        "gaussian": tb.Gaussian(1.0),
        "laplace": tb.Laplace(1.0),
        "student-t": tb.StudentT(4.0, 1.0),
        "student-t per feature": tb.StudentT(4.0, torch.linspace(0.5, 2, features).double()),
        "spike-and-slab": tb.SpikeAndSlab(0.5, 1.0),
        "horseshoe": tb.Horseshoe(1.0),
        "scale-mixture": tb.ScaleMixture([0.5, 0.3, 0.2], [0.1, 0.5, 2.0]),
        "hierarchical": tb.HierarchicalGaussian([1.0, 0.5]),
        "hierarchical with groups": tb.HierarchicalGaussian([1.0, 0.5, 0.3], groups),
        "multivariate-gaussian": tb.MultivariateGaussian(torch.eye(features).double()),
        "low-rank-gaussian": tb.LowRankGaussian(torch.eye(features, 4).double(), 1.0),
        "mixture": tb.Mixture([0.5, 0.5], [tb.Gaussian(1.0), tb.Laplace(1.0)]),
        "wrapped": tb.Wrapped(torch.distributions.Cauchy(0.0, 1.0)),
    }


def shaped(prior: tb.Prior, theta: Tensor) -> Tensor:
    """θ's rows in groups of tasks, if the prior is a hierarchy."""
    return theta.view(-1, TASKS, theta.shape[-1]) if prior.family == "hierarchical" else theta


def layer(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """A network layer's means, and a deviation for each."""
    generator = torch.Generator().manual_seed(2)
    mean, spread = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    return (0.3 * mean).to(dtype), (0.1 * spread.exp()).to(dtype)
