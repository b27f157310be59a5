"""Coordinates around a prior in which the log-loss's curvature is close to the identity.

They serve the families that are a linear map of a fixed shape: Gaussian, Student-t and Laplace.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.objective import NoiseCoordinates
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.inference.solution import Sensitivity
from torchbounds.numerics import records
from torchbounds.numerics.algebra import diagonal
from torchbounds.optimize.lbfgs import Box
from torchbounds.priors import Prior

LEAST_DF, MOST_DF = 2.1, 200.0  # At 2 the covariance is infinite.
LEAST_SCALE = 1e-9


@dataclasses.dataclass(frozen=True)
class Form:
    """Which parts of a prior are tuned."""

    covariance: str | None = "full"  # None keeps the factors as they are
    noise: str | None = None
    loc: bool = True
    reml: bool = False


def as_gaussian(prior: Prior) -> NestedGaussian:
    """The Gaussian with the same linear map."""
    if isinstance(prior, NestedGaussian):
        return prior
    loc, scale = _loc_and_scale(prior)
    return NestedGaussian(scale.flatten().diag()[None], loc.flatten())


def _loc_and_scale(prior: Prior) -> tuple[Tensor, Tensor]:
    by_units = {field.units: value for _, value, field in prior._hyperparameters()}
    return by_units["loc"], by_units["scale"]


def remapped(prior: Prior, factors: Tensor, loc: Tensor | None = None) -> Prior:
    """A prior of the same shape under another linear map."""
    loc = as_gaussian(prior).loc if loc is None else loc
    if isinstance(prior, NestedGaussian):
        return NestedGaussian(factors, loc)
    shape = _loc_and_scale(prior)[1].shape
    return records.changed(prior, scale=diagonal(factors).abs().view(shape), loc=loc.view(shape))


def identified(dataset: Dataset, features: list[int] | None = None) -> np.ndarray:
    """The directions of w that move a prediction, as columns of one unit of the predictor each.

    The data says nothing about the others: a constant or collinear feature, or a shift common
    to a softmax's classes. With `features`, the rest are held still.
    """
    features = list(range(len(dataset.gram))) if features is None else features
    classes = dataset.encoding.predictors
    contrasts = np.linalg.eigh(np.eye(classes) - 1 / classes)[1][:, 1:] if classes > 1 else [[1.0]]
    return np.kron(contrasts, dataset.directions(features)[0])


def whitened_basis(
    dataset: Dataset, information: np.ndarray, features: list[int]
) -> tuple[Tensor, float]:
    """Those directions, scaled to have unit information, and the least that any had before."""
    basis = identified(dataset, features)
    values, vectors = np.linalg.eigh(basis.T @ information @ basis)
    floor = max(1e-14 * values.max(initial=0), _least_information(dataset))
    whiten = torch.from_numpy(basis @ vectors / np.sqrt(np.maximum(values, floor)))
    return whiten, float(values.min(initial=np.inf))


def _least_information(dataset: Dataset) -> float:
    """Separable tasks have ever less information, which must not make the steps ever longer."""
    return 1e-300 if dataset.summarized else 1e-3


@torch.no_grad()
def sensitivities(
    dataset: Dataset, population: Population, summed: bool, tolerance: float = 1e-8
) -> Sensitivity:
    """Those of the Gaussian with the same linear map: each group's, or their sum."""
    gaussian = dataset.placed(population._replace(prior=as_gaussian(population.prior)))
    parts = []
    for batch in dataset.batches:
        sensitivity = batch.solve(gaussian, "total" if summed else "search", tolerance).sensitivity
        assert sensitivity is not None
        parts.append([x.sum(0, keepdim=True) if summed else x for x in sensitivity()])
    columns = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
    return Sensitivity(*(x.sum(0) if summed else x for x in columns))


class WhitenedCoordinates:
    """x = 0 is `origin`. Scales are signed, so that 0 is a point like any other.

    A full factor moves in all its entries: a triangular one has false minima where it is singular.
    `pin` is given all that the coordinates take from sums over the data, and may return others.
    """

    def __init__(
        self,
        origin: Population,
        form: Form,
        dataset: Dataset,
        information: np.ndarray,
        pin: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.form, encoding, least = form, dataset.encoding, _least_information(dataset)
        shared = whitened_basis(dataset, information[0], encoding.effects.shared)
        blocks = [
            (level, block)
            for level, own_blocks in enumerate(encoding.effects.blocks)
            for block in (own_blocks if form.covariance == "full" else ())
        ]
        bases = [whitened_basis(dataset, information[level], block)[0] for level, block in blocks]
        own = information.diagonal(axis1=1, axis2=2)
        varies = diagonal(encoding.pattern).numpy() if form.covariance else np.ones_like(own)
        own = (own * varies).sum(1, keepdims=True) if form.covariance == "scalar" else own * varies
        units = varies * (own != 0) / np.sqrt(np.maximum(own, max(1e-14 * own.max(), least)))
        noise = origin.noise.level, origin.noise.spread
        self.origin, noise, (self.loc_basis, self.least_information), bases, self.units = pin(
            (origin.prior, noise, shared, bases, torch.from_numpy(units))
        )
        self.blocks = [
            (level, encoding.positions(block), basis)
            for (level, block), basis in zip(blocks, bases, strict=True)
        ]
        self.stretches = [len(columns) * whiten.shape[1] for _, columns, whiten in self.blocks]
        moving = {"full": sum(self.stretches), None: 0}.get(form.covariance, own.size)
        self.noise = NoiseCoordinates(Noise(*noise), form.noise, dataset)
        shifts = self.loc_basis.shape[1] * form.loc
        boxes = [Box.unbounded(shifts), Box.unbounded(moving), self.noise.box]
        boxes.append(_df_box(self.origin))
        self.box, self.sizes = Box.joined(boxes), [len(box.low) for box in boxes]

    def population(self, x: Tensor) -> Population:
        origin, (shift, stretch, noise, df) = as_gaussian(self.origin), x.split(self.sizes)
        factors = origin.factors.clone()
        if self.form.covariance == "full":
            parts = zip(self.blocks, stretch.split(self.stretches), strict=True)
            for (level, columns, whiten), part in parts:
                factors[level, :, columns] += whiten @ part.view(-1, len(columns))
        elif self.form.covariance is not None:
            scales = diagonal(factors) + self.units * stretch.view(len(factors), -1)
            raised = torch.where(scales.abs() < LEAST_SCALE, LEAST_SCALE - scales.detach(), 0.0)
            factors = torch.diag_embed(scales + raised)
        loc = origin.loc + self.loc_basis @ shift if self.form.loc else origin.loc
        prior = remapped(self.origin, factors, loc)
        if (origin_df := prior._degrees_of_freedom) is not None:
            prior = records.changed(prior, df=origin_df * df[0].exp())
        return Population(prior, self.noise.noise(noise))


def _df_box(prior: Prior) -> Box:
    if prior._degrees_of_freedom is None:
        return Box.unbounded(0)
    df = float(prior._degrees_of_freedom)
    low, high = np.log([[LEAST_DF / df], [MOST_DF / df]])
    return Box(np.minimum(low, 0), np.maximum(high, 0), np.array([1 + df**2 / 4]))
