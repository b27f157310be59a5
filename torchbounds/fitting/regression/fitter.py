"""The search for the prior with the highest marginal likelihood.

A Gaussian, Student-t or Laplace prior is fitted in stages, each in whitened coordinates of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.regression import whitening
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.objective import (
    OVERFLOW,
    ROUGH,
    Controls,
    Objective,
    Outcome,
    at_a_boundary,
    noise_boundaries,
)
from torchbounds.fitting.regression.starts import off_zero, other_basins
from torchbounds.fitting.regression.whitening import Form, WhitenedCoordinates, as_gaussian
from torchbounds.inference import quadrature
from torchbounds.inference.population import NestedGaussian, Population
from torchbounds.inference.restricted import restriction
from torchbounds.numerics.algebra import triangular

_SAMPLE = 4096  # the fewest tasks on which to warm up, if there are many more
_NEIGHBOURHOOD = 0.03  # the gradient, in nats a group, at which the bound has done its part
LAST_GAIN = 1e-3  # nats a group, in a stage after which an integral's nodes need not move
SEPARABLE = "ran to a boundary: the weights grow without limit, as the targets are separable"
_RUNAWAY, _WIDE = 40.0, 3.0  # typical logits or log rates


def fit_in_stages(dataset: Dataset, start: Population, form: Form, controls: Controls) -> Outcome:
    """The prior with the highest marginal likelihood, by L-BFGS.

    Linear tasks have it in closed form. For others the variational bound finds the right
    neighbourhood, and numerical integration takes over from there wherever it can.
    """
    tasks, budget, steps = len(dataset.chosen), 8, 0
    seeks_basins = controls.tolerance < ROUGH / 3 and form.covariance is not None
    controls = attainable(controls, dataset, start)
    sample = dataset.sample(max(_SAMPLE, tasks // 16))
    if controls.near is not None:
        start, budget = off_zero(controls.near, sample, form), 32
    elif len(sample.chosen) < tasks / 3:
        on_the_sample = Controls(ROUGH / 3, 200, integrate=controls.integrate)
        warm = fit_in_stages(sample, start, form, on_the_sample)
        if warm.trouble is None:
            start, budget = off_zero(warm.population, sample, form), 32
    elif controls.integrate and sum(_axes(dataset)) > 1:  # One axis is quicker to integrate.
        on_the_bound = dataclasses.replace(controls, tolerance=_NEIGHBOURHOOD, integrate=False)
        near = _Stages(dataset, form, on_the_bound).run(start, budget)
        if near.trouble == SEPARABLE or near.steps >= controls.max_steps:
            return near
        start, budget, steps = off_zero(near.population, dataset, form), 16, near.steps
    stages = _Stages(dataset, form, controls)
    best = stages.run(start, budget, steps)
    if not seeks_basins or best.trouble:
        return best
    for other in other_basins(dataset, best.population, form):
        roughly = Controls(ROUGH, 100, integrate=controls.integrate)
        rough = _Stages(dataset, form, roughly).run(other, 8)
        if rough.loss < best.loss - 1e-3:
            best = stages.run(off_zero(rough.population, dataset, form), 32, best.steps)
    if best.trouble is None and prefers_infinite_spread(dataset, best.population):
        return best._replace(trouble=SEPARABLE)
    return best


def _axes(dataset: Dataset) -> list[int]:
    """How many directions each level's integral has."""
    contrasts = max(dataset.encoding.predictors - 1, 1)
    return [contrasts * sum(map(len, level)) for level in dataset.encoding.effects.blocks]


def attainable(controls: Controls, dataset: Dataset, start: Population) -> Controls:
    """Without asking for an integral that cannot be had, or for more than its own accuracy."""
    axes = _axes(dataset)
    parts = [part for _, part in start.prior._mixture_parts()] or [start.prior]
    has_df = any(part._degrees_of_freedom is not None for part in parts)
    integrate = controls.integrate and dataset.needs_an_estimate(start)
    floor = 0.0
    if integrate:
        floor = (
            1e-5 if sum(axes) == 1 else 1e-4 if sum(axes) <= quadrature.MOST_GRID_AXES else ROUGH
        )
    # A Student-t's quadrature is good to about this, and a large job needs no more.
    if has_df or len(dataset.chosen) > 4 * _SAMPLE:
        floor = max(floor, 3e-5)
    return dataclasses.replace(
        controls, tolerance=max(controls.tolerance, floor), integrate=integrate
    )


def restriction_of(dataset: Dataset, form: Form) -> Callable[[Population], Tensor] | None:
    """What REML adds to the log-loss, if it is asked for."""
    if not form.reml:
        return None
    basis = whitening.identified(dataset, dataset.encoding.effects.shared)
    placed = torch.as_tensor(basis, device=dataset.device)
    return lambda population: restriction(dataset.batches, dataset.placed(population), placed)


@dataclasses.dataclass
class _Stages:
    dataset: Dataset
    form: Form
    controls: Controls

    @property
    def _label(self) -> str:
        """A run whose choice is made again must not take the pins of another form."""
        return f"{self.form.covariance} {self.form.noise}" + " integral" * self.controls.integrate

    def run(self, population: Population, budget: int, steps: int = 0) -> Outcome:
        controls, stalls = self.controls, 0
        flat, most = max(2 * controls.tolerance, 1e-4), controls.max_steps
        reml = restriction_of(self.dataset, self.form)
        # Each stage places the nodes of a quadrature anew, so the last one must not move far.
        last_gain = max(LAST_GAIN, 10 * controls.tolerance) if controls.integrate else 0.05
        while True:
            coordinates = self._coordinates(population)
            objective = Objective(
                self.dataset, coordinates.population, controls.tolerance, reml, controls.integrate
            )
            # The coordinates already hold the curvature, so the first step is Newton's.
            how = {"max_steps": min(budget, most - steps), "newton_first": True}
            x, box = np.zeros(len(coordinates.box.low)), coordinates.box
            start, search = objective.minimize(x, box, controls, self._label, steps, **how)
            point = search.point
            population, steps = objective.population(point.x), steps + search.steps
            steepness = coordinates.box.steepness(point)
            stalls += not search.exhausted and steepness > flat
            settled = not search.exhausted and start.value - point.value < last_gain
            outcome = Outcome(population, point.parts["objective"], steps, None)
            information = coordinates.least_information if settled else math.inf
            if has_run_away(self.dataset, population, information):
                return outcome._replace(trouble=SEPARABLE)
            if settled and (steepness <= flat or stalls >= 2):
                stuck = f"stalled after {steps} steps" if steepness > max(flat, 1e-2) else None
                return outcome._replace(trouble=_boundary(population) or stuck)
            if steps >= most:
                return outcome._replace(trouble=f"stopped after {steps} steps, before converging")
            budget = min(budget * 3 // 2, 100)

    def _coordinates(self, origin: Population) -> WhitenedCoordinates:
        self.dataset.forget()  # A resumed search has other sites, having skipped evaluations.
        total = whitening.sensitivities(
            self.dataset, origin, True, max(1e-8, 100 * self.controls.tolerance**2)
        ).information
        if not total.isfinite().all():
            raise ValueError(OVERFLOW)
        information = total.numpy() / len(self.dataset.groups)
        pin = functools.partial(self.controls.pinned, f"{self._label} coordinates")
        return WhitenedCoordinates(origin, self.form, self.dataset, information, pin)


def _boundary(population: Population) -> str | None:
    reached = noise_boundaries(population.noise)
    if (df := population.prior._degrees_of_freedom) is not None:
        if df < 1.001 * whitening.LEAST_DF:
            reached.append("df → 2, where the covariance is infinite")
        if df > 0.9 * whitening.MOST_DF:
            reached.append("df → ∞, so a Gaussian prior does as well")
    return at_a_boundary(reached)


def _typical_square(dataset: Dataset, columns: torch.Tensor) -> float:
    """The mean square of a predictor, for weights with the second moment columns · columnsᵀ."""
    gram = np.kron(np.eye(dataset.encoding.predictors), dataset.gram)
    return float((gram * (columns @ columns.T).numpy()).sum() / dataset.encoding.predictors)


def has_run_away(dataset: Dataset, population: Population, least_information: float) -> bool:
    """Whether separable targets are driving the prior to infinity."""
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
