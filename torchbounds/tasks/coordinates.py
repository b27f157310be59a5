"""Coordinates around a prior in which the objective's curvature is close to the identity."""

import dataclasses
import math

import numpy as np

from torchbounds.inference.records import Parameters
from torchbounds.optimize.lbfgs import Box
from torchbounds.tasks.dataset import Dataset

LEAST_NOISE, MOST_SPREAD = 1e-6, 3.0
LEAST_DF, MOST_DF = 2.1, 200.0  # At 2 the covariance is infinite.
_LEAST_SCALE = 1e-9


@dataclasses.dataclass(frozen=True)
class Form:
    """Which parts of a prior are tuned."""

    family: str = "gaussian"
    covariance: str | None = "full"  # None keeps the factors as they are
    noise: str | None = None
    loc: bool = True


def identified(dataset: Dataset) -> np.ndarray:
    """The directions of w that move a prediction, as columns of one unit of the predictor each.

    The data says nothing about the others: a constant or collinear feature, or a shift common
    to a softmax's classes.
    """
    values, vectors = np.linalg.eigh(dataset.gram)
    seen, classes = values > 1e-13 * values.max(), dataset.encoding.predictors
    contrasts = np.linalg.eigh(np.eye(classes) - 1 / classes)[1][:, 1:] if classes > 1 else [[1.0]]
    return np.kron(contrasts, vectors[:, seen] / np.sqrt(values[seen]))


class Coordinates:
    """x = 0 is `origin`. Scales are signed, so that 0 is a point like any other.

    A full factor moves in all its entries: a triangular one has false minima where it is singular.
    """

    def __init__(
        self, origin: Parameters, form: Form, dataset: Dataset, information: np.ndarray
    ) -> None:
        self.origin, self.form, basis = origin, form, identified(dataset)
        # Separable tasks have ever less information, which must not make the steps ever longer.
        least = 1e-300 if dataset.summarized else 1e-3
        values, vectors = np.linalg.eigh(basis.T @ information @ basis)
        self.least_information = float(values[0].min())
        values = np.maximum(values, max(1e-14 * values.max(), least))
        self.whiten = basis @ vectors / np.sqrt(values[:, None])  # (levels, D, rank)
        own = information.diagonal(axis1=1, axis2=2)
        own = own.sum(1, keepdims=True) if form.covariance == "scalar" else own
        self.units = (own != 0) / np.sqrt(np.maximum(own, max(1e-14 * own.max(), least)))
        (depth, size, rank), tasks = self.whiten.shape, len(dataset.chosen)
        a_level = {"full": rank * size, "diagonal": size, "scalar": 1, None: 0}[form.covariance]
        self.cuts = np.cumsum([rank * form.loc, depth * a_level])
        sampling = (origin.spread**2 + 0.5 / dataset.lengths.mean()) * len(dataset.groups) / tasks
        # ln noise, spread and ln df: whether each moves, its range, and its inverse curvature.
        self.start = np.array([math.log(origin.noise), origin.spread, math.log(origin.df)])
        moves = [form.noise is not None, form.noise == "per-task", form.family == "student-t"]
        self.moving = np.flatnonzero(moves)
        low = np.array([math.log(LEAST_NOISE), -MOST_SPREAD, math.log(LEAST_DF)])[self.moving]
        high = np.array([20.0, MOST_SPREAD, math.log(MOST_DF)])[self.moving]
        inverse_curvature = np.array([sampling, sampling, 1 + origin.df**2 / 4])[self.moving]
        free, start = np.full(self.cuts[-1], math.inf), self.start[self.moving]
        self.box = Box(
            np.concatenate([-free, np.minimum(low - start, 0)]),
            np.concatenate([free, np.maximum(high - start, 0)]),
            np.concatenate([np.ones(self.cuts[-1]), inverse_curvature]),
        )

    def parameters(self, x: np.ndarray) -> Parameters:
        origin, (shift, stretch, rest) = self.origin, np.split(x, self.cuts)
        factors, (depth, size) = origin.factors, origin.factors.shape[:2]
        if self.form.covariance == "full":
            factors = factors + self.whiten @ stretch.reshape(depth, -1, size)
        elif self.form.covariance is not None:
            scales = factors.diagonal(axis1=1, axis2=2) + self.units * stretch.reshape(depth, -1)
            scales = np.where(np.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)
            factors = scales[:, None] * np.eye(size)
        others = self.start.copy()
        others[self.moving] += rest
        loc = origin.loc + self.whiten[0] @ shift if self.form.loc else origin.loc
        noise, spread, df = math.exp(others[0]), float(others[1]), math.exp(others[2])
        return Parameters(origin.family, loc, factors, noise, spread, df)

    def gradient(self, loc: np.ndarray, factors: np.ndarray, others: np.ndarray) -> np.ndarray:
        parts = [loc @ self.whiten[0]] if self.form.loc else []
        diagonals = factors.diagonal(axis1=1, axis2=2)
        if self.form.covariance == "full":
            parts.append(self.whiten.swapaxes(1, 2) @ factors)
        elif self.form.covariance == "diagonal":
            parts.append(diagonals * self.units)
        elif self.form.covariance == "scalar":
            parts.append(diagonals.sum(1, keepdims=True) * self.units)
        return np.concatenate([*map(np.ravel, parts), others[self.moving]])
