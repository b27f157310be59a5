"""Priors to export, with log densities from SciPy that never pass through torchbounds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats

import torchbounds as tb
from torchbounds.export.targets import export
from torchbounds.runs.folder import Run
from torchbounds.runs.stored import Stored

SCALE, LOC = np.array([0.5, 1.1, 2.3]), np.array([0.3, -0.2, 1e-5])
TRIL = np.array([[1.1, 0, 0], [0.6, 0.8, 0], [-0.4, 0.3, 1.5]])
# School "a" in area 0 and school "a" in area 1 are two schools.
GROUPS = [[0, 1, 0, 0], ["a", "a", "b", "a"]]
SAME_AREA = np.array([[1, 0, 1, 1], [0, 1, 0, 0], [1, 0, 1, 1], [1, 0, 1, 1]])
SAME_SCHOOL = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]])
SHARES = np.array([[0.6, 0.1, 0.5], [0.4, 0.9, 0.5]])


class Case(NamedTuple):
    prior: tb.Prior
    log_density: Callable[[np.ndarray], float] | None
    shape: tuple[int, ...] = (3,)
    likelihood: str = "logistic"

    @property
    def event(self):
        """A flat prior is exported on one vector."""
        return (int(np.prod(self.shape)),) if self.likelihood == "softmax" else self.shape

    def points(self):
        return np.random.default_rng(0).normal(size=(3, *self.event))

    def expected(self):
        return [self.log_density(point) for point in self.points()]

    def code(self, target, **facts):
        assumptions = {"design": "ball", "horizon": 100, "likelihood": self.likelihood}
        assumptions |= {"method": "exact"}
        assumptions |= {"noise": 0.7} if self.likelihood == "linear" else {}
        Run(Path()).save_prior(self.prior, assumptions, **{"row_shape": self.shape} | facts)
        return export(Stored.read("."), target)

    def run(self, target):
        names = {}
        exec(self.code(target), names)
        return names


def independent(law):
    return lambda theta: law.logpdf(theta).sum()


def tree(root, area, school, task, loc=0.0):
    def log_density(theta):
        scales = np.broadcast_arrays(root, area, school, task, np.zeros(3))[:4]
        levels = [np.ones((4, 4)), SAME_AREA, SAME_SCHOOL, np.eye(4)]
        covariance = sum(np.kron(x, np.diag(s**2)) for x, s in zip(levels, scales, strict=True))
        return stats.multivariate_normal(cov=covariance).logpdf((theta - loc).ravel())

    return log_density


def mixed(weights, *parts):
    return lambda theta: special.logsumexp([part(theta) for part in parts], b=weights)


def scale_mixture(weights, scales):
    pairs = list(zip(weights, scales, strict=True))
    return lambda theta: np.log(sum(w * stats.norm(0, s).pdf(theta) for w, s in pairs)).sum()


FULL = stats.multivariate_normal(LOC, TRIL @ TRIL.T).logpdf
CASES = {
    "gaussian": Case(tb.Gaussian(1.7), independent(stats.norm(0, 1.7))),
    "gaussian per feature": Case(tb.Gaussian(SCALE, LOC), independent(stats.norm(LOC, SCALE))),
    "laplace": Case(tb.Laplace(SCALE, 0.1), independent(stats.laplace(0.1, SCALE))),
    "student-t": Case(tb.StudentT(3.5, 0.6), stats.multivariate_t([0] * 3, 0.36, 3.5).logpdf),
    "student-t per feature": Case(
        tb.StudentT(2.5, SCALE, LOC), stats.multivariate_t(LOC, np.diag(SCALE**2), 2.5).logpdf
    ),
    "softmax": Case(
        tb.StudentT(4.0, SCALE),
        stats.multivariate_t([0] * 6, np.diag(np.tile(SCALE**2, 2)), 4).logpdf,
        (2, 3),
        "softmax",
    ),
    "multivariate-gaussian": Case(tb.MultivariateGaussian(TRIL, LOC), FULL),
    "scale-mixture": Case(
        tb.ScaleMixture([0.6, 0.4], [0.2, 2.0]), scale_mixture([0.6, 0.4], [0.2, 2.0])
    ),
    "scale-mixture per feature": Case(
        tb.ScaleMixture(SHARES, [SCALE, 0.3]), scale_mixture(SHARES, [SCALE, 0.3])
    ),
    "hierarchical": Case(
        tb.HierarchicalGaussian([1.2, 0.7, 0.4, 0.3], GROUPS, LOC),
        tree(1.2, 0.7, 0.4, 0.3, LOC),
        (4, 3),
    ),
    "hierarchical per feature": Case(
        tb.HierarchicalGaussian([SCALE, 0.6, SCALE[::-1].copy()], GROUPS[:1]),
        tree(SCALE, 0.6, 0, SCALE[::-1]),
        (4, 3),
    ),
    "fallback": Case(
        tb.Mixture([0.9, 0.1], [tb.MultivariateGaussian(TRIL, LOC), tb.Gaussian(2.5)]),
        mixed([0.9, 0.1], FULL, independent(stats.norm(0, 2.5))),
    ),
    "mixture": Case(
        tb.Mixture([0.7, 0.3], [tb.Laplace(0.5, LOC), tb.Gaussian(2.0)]),
        mixed([0.7, 0.3], independent(stats.laplace(LOC, 0.5)), independent(stats.norm(0, 2))),
    ),
    "mixture with low rank": Case(
        tb.Mixture([0.7, 0.3], [tb.LowRankGaussian(TRIL[:, :1], 0.5), tb.Laplace(2.0)]),
        mixed(
            [0.7, 0.3],
            stats.multivariate_normal(cov=TRIL[:, :1] @ TRIL[:, :1].T + np.eye(3) / 4).logpdf,
            independent(stats.laplace(0, 2)),
        ),
    ),
    "mixture of trees": Case(
        tb.Mixture(
            [0.8, 0.2],
            [
                tb.HierarchicalGaussian([1.0, SCALE]),
                tb.HierarchicalGaussian([0.1, 0.2, 2], GROUPS[:1]),
            ],
        ),
        mixed([0.8, 0.2], tree(1, 0, 0, SCALE), tree(0.1, 0.2, 0, 2)),
        (4, 3),
    ),
}
LOW_RANK = Case(
    tb.LowRankGaussian(TRIL[:, :2], SCALE, LOC),
    stats.multivariate_normal(LOC, TRIL[:, :2] @ TRIL[:, :2].T + np.diag(SCALE**2)).logpdf,
)
NON_CENTERED = {
    "low rank": LOW_RANK,
    "thin low rank": Case(tb.LowRankGaussian(TRIL[:, [0, 0]], 1e-9), None),
    "singular": Case(tb.MultivariateGaussian(TRIL * [1, 1e-9, 1], LOC), None),
    "collapsed tree": Case(
        tb.HierarchicalGaussian([1.0, SCALE, 1e-9], GROUPS[:1], LOC), None, (4, 3)
    ),
}
WRAPPED = Case(
    tb.Wrapped(torch.distributions.StudentT(3.0, 0.5, 2.0), SCALE, LOC),
    independent(stats.t(3, LOC + 0.5 * SCALE, 2 * SCALE)),
)
HORSESHOE = Case(tb.Horseshoe(0.4), None)
SPIKE_AND_SLAB = Case(
    tb.SpikeAndSlab(0.7, SCALE),
    lambda theta: np.log(np.where(theta == 0, 0.7, 0.3 * stats.norm(0, SCALE).pdf(theta))).sum(),
)


def assert_same_law(draws, case):
    """Each weight, and the largest, which tells shared from separate random scales."""
    draws = np.asarray(draws).reshape(len(draws), -1)
    generator = torch.Generator().manual_seed(1)
    prior = case.prior
    if case.likelihood == "softmax":
        prior = tb.StudentT(prior.df, prior.scale.tile(case.shape[0]))
    own = prior.sample((len(draws), *case.event), generator).flatten(1).numpy()
    ours, theirs = (np.c_[x, np.abs(x).max(1), x[:, 0] - x[:, -1]] for x in (own, draws))
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4
