"""Profile intervals for the spreads. Unlike a standard error, they hold at a spread of 0."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.interface import Spreads
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.fitter import fit_in_stages, restriction_of
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.objective import ROUGH, Controls, Objective
from torchbounds.fitting.regression.starts import off_zero
from torchbounds.fitting.regression.whitening import (
    Form,
    WhitenedCoordinates,
    as_gaussian,
    sensitivities,
)
from torchbounds.inference.population import Population
from torchbounds.optimize.search import minimize

_Z = 1.959964
_MOST_SPREADS = 12
_STIFFNESS, _CLOSE, _ROUNDS = 100.0, 0.15, 8


def estimated_spreads(model: MixedModel) -> Spreads:
    encoding, levels = model.encoding, model.level_covariances()
    return {
        level: {
            encoding.weight_names[at]: {"estimate": x, "low": None, "high": None}
            for at in np.flatnonzero(varies)
            for x in [float(covariance[at, at].sqrt()) if covariance[at, at] < math.inf else None]
        }
        for (level, covariance), varies in zip(levels.items(), model.varies, strict=True)
    }


def profiled(sample: Dataset, groups: int, model: MixedModel, form: Form) -> Spreads:
    """95% intervals. Those of a sample of the groups are narrowed by the root of its share."""
    spreads, varies = estimated_spreads(model), model.varies
    if not model.is_named_gaussian or varies.sum() > _MOST_SPREADS:
        return spreads
    best, share = model.population, len(sample.groups) / groups
    if share < 1:
        best = fit_in_stages(sample, off_zero(best, sample, form), form, Controls(ROUGH / 10))[0]
    profile, matrix = _Profile(sample, best, form), torch.from_numpy(model.encoding.to_table()[0])
    for level, at in np.argwhere(varies):
        entry = spreads[model.encoding.levels[level]][model.encoding.weight_names[at]]
        unit = float(matrix[at].norm())
        low, middle, high = (unit * x for x in profile.interval(level, matrix[at] / unit))
        if share < 1 and low > middle / 2:  # Far from 0, a spread's error is in proportion to it.
            ratios = (low / middle) ** math.sqrt(share), (high / middle) ** math.sqrt(share)
            low, high = ((entry["estimate"] or 0.0) * ratio for ratio in ratios)
        elif share < 1:
            square, above = (entry["estimate"] or 0.0) ** 2, high**2 - middle**2
            below = middle**2 - low**2 if low else above
            low, high = (math.sqrt(max(square + x * math.sqrt(share), 0)) for x in (-below, above))
        if math.isfinite(low + high):
            entry["low"], entry["high"] = low, high
    return spreads


class _Profile:
    """The least loss with one spread held near a target, by a stiff spring."""

    def __init__(self, dataset: Dataset, best: Population, form: Form) -> None:
        dataset.forget()
        self.dataset, self.best, self.groups = dataset, best, len(dataset.groups)
        start = off_zero(best, dataset, form)
        self.information = sensitivities(dataset, start, summed=True).information
        self.frame = WhitenedCoordinates(
            start, form, dataset, self.information.numpy() / self.groups
        )
        self.reml = restriction_of(dataset, form)
        self.least = Objective(dataset, lambda _: best, 1e-5, self.reml)(np.zeros(1)).parts[
            "objective"
        ]

    def interval(self, level: int, direction: Tensor) -> tuple[float, float, float]:
        def spread(population: Population) -> Tensor:
            return (direction @ as_gaussian(population.prior).factors[level]).norm()

        fitted, nodes = float(spread(self.best)), self.dataset.node_counts[level]
        along = direction * self.dataset.encoding.pattern[level].diagonal()
        variance = (
            nodes * float(along @ along) ** 2 / float(along @ self.information[level] @ along)
        )
        variance, ratio = max(variance, fitted**2), math.exp(_Z * math.sqrt(2 / nodes))
        low, high = (
            self._end(spread, fitted, math.sqrt(max(fitted**2 + variance * (x - 1), 0)))
            for x in (1 / ratio, ratio)
        )
        return low, fitted, high

    def _end(self, spread: Callable[[Population], Tensor], fitted: float, target: float) -> float:
        """Newton's method on the root of the deviance, whose slope the spring's pull gives."""
        side, x = math.copysign(1, target - fitted), np.zeros(len(self.frame.box.low))
        if side < 0 and fitted < 1e-6:
            return 0.0
        for _ in range(_ROUNDS):
            stiffness = _STIFFNESS / (target - fitted) ** 2
            x, reached, deviance = self._held(spread, target, stiffness, x)
            root, slope = math.sqrt(max(deviance, 1e-6)), stiffness * (target - reached)
            if target == 0 and root < _Z:
                return 0.0
            reach = abs(reached - fitted)
            step = (_Z - root) * root / max(side * slope, 1e-300)
            target = max(reached + side * float(np.clip(step, -0.7 * reach, 2 * reach)), 0.0)
            if abs(root - _Z) < _CLOSE:
                return target
        return math.nan

    def _held(
        self, spread: Callable[[Population], Tensor], target: float, stiffness: float, x: np.ndarray
    ) -> tuple[np.ndarray, float, float]:
        def spring(population: Population) -> Tensor:
            return stiffness * (spread(population) - target).square() / 2

        def penalty(population: Population) -> Tensor:
            return spring(population) + (self.reml(population).cpu() if self.reml else 0)

        self.dataset.forget()  # so that a quadrature's nodes suit the prior at x
        objective = Objective(self.dataset, self.frame.population, 1e-4, penalty)
        box, tolerance = self.frame.box, 0.03 / math.sqrt(self.groups)
        point = minimize(objective, objective(x), box, tolerance=tolerance, max_steps=60).point
        population = objective.population(point.x)
        loss = point.parts["objective"] - float(spring(population))
        return point.x, float(spread(population)), 2 * (loss - self.least)
