"""Telling when separable targets put the best prior at infinity."""

import numpy as np
import torch

from torchbounds.inference.population import NestedGaussian, Population
from torchbounds.numerics.algebra import triangular
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.objective import ROUGH, Objective
from torchbounds.tasks.whitening import as_gaussian

SEPARABLE = "ran to a boundary: the weights grow without limit, as the targets are separable"
_RUNAWAY, _WIDE = 40.0, 3.0  # typical logits or log rates


def _typical_square(dataset: Dataset, columns: torch.Tensor) -> float:
    """The mean square of a predictor, for weights with the second moment columns · columnsᵀ."""
    gram = np.kron(np.eye(dataset.encoding.predictors), dataset.gram)
    return float((gram * (columns @ columns.T).numpy()).sum() / dataset.encoding.predictors)


def has_run_away(dataset: Dataset, population: Population, least_information: float) -> bool:
    if dataset.summarized:
        return False
    gaussian = as_gaussian(population.prior)
    square = _typical_square(dataset, torch.cat([gaussian.loc[:, None], *gaussian.factors], 1))
    return square > _RUNAWAY**2 or least_information * len(dataset.groups) < 1e-2


def prefers_infinite_spread(dataset: Dataset, population: Population) -> bool:
    """Whether a prior three times as wide does better than this supposed optimum.

    Quadrature loses accuracy on very one-sided posteriors, which can make a false optimum.
    """
    gaussian = as_gaussian(population.prior)
    factor = triangular(torch.cat([*gaussian.factors], 1))
    if dataset.summarized or _typical_square(dataset, factor) < _WIDE**2:
        return False
    sample = dataset.sample(2000)

    def loss(stretch: float) -> float:
        wider = Population(NestedGaussian(stretch * gaussian.factors, stretch * gaussian.loc))
        sample.forget()
        return Objective(sample, lambda _: wider, ROUGH)(np.zeros(1)).parts["objective"]

    return loss(3) < loss(1)
