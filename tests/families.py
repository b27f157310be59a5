"""One prior of each family and form, on 3 features, for the tests that hold them all alike."""

import torch

import torchbounds as tb


def wide(values):
    return torch.tensor(values, dtype=torch.float64)


SCALES, LOC = wide([0.5, 1.0, 2.0]), wide([0.3, -0.2, 0.0])
GROUPS = [[0, 1, 0, 0], ["a", "a", "b", "a"]]
TRIL = wide([[1.0, 0, 0], [0.6, 0.8, 0], [-0.4, 0.3, 1.5]])

CORE = {
    "gaussian": tb.Gaussian(1.5),
    "gaussian per feature": tb.Gaussian(SCALES, LOC),
    "student-t": tb.StudentT(3.0, 0.8),
    "student-t per feature": tb.StudentT(2.5, SCALES, LOC),
    "laplace": tb.Laplace(0.7),
    "laplace per feature": tb.Laplace(SCALES, LOC),
    "spike-and-slab": tb.SpikeAndSlab(0.7, 1.5),
    "spike-and-slab per feature": tb.SpikeAndSlab([0.2, 0.5, 0.9], SCALES),
    "hierarchical": tb.HierarchicalGaussian([1.0, 0.5]),
    "hierarchical deep": tb.HierarchicalGaussian([1.0, 0.7, 0.4, 0.3], GROUPS, LOC),
    "hierarchical per feature": tb.HierarchicalGaussian([SCALES, 0.6, SCALES.flip(0)], GROUPS[:1]),
}
ALL = CORE | {
    "multivariate-gaussian": tb.MultivariateGaussian(TRIL, LOC),
    "low-rank-gaussian": tb.LowRankGaussian(TRIL[:, :2], 0.6, LOC),
    "low-rank-gaussian per feature": tb.LowRankGaussian(TRIL[:, :1], SCALES),
    "mixture": tb.Mixture([0.7, 0.3], [tb.Gaussian(0.5, LOC), tb.Laplace(2.0)]),
    "horseshoe": tb.Horseshoe(0.5),
    "scale-mixture": tb.ScaleMixture([0.6, 0.4], [0.2, 2.0]),
    "wrapped": tb.Wrapped(torch.distributions.Cauchy(0.0, 1.0), 0.8),
}


def row_shape(prior):
    return (4, 3) if isinstance(prior, tb.HierarchicalGaussian) else (3,)
