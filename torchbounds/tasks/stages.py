"""Fitting a Gaussian, Student-t or Laplace prior, in stages with coordinates of their own."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference import quadrature
from torchbounds.inference.population import Population
from torchbounds.inference.restricted import restriction
from torchbounds.optimize.lbfgs import Point
from torchbounds.optimize.search import Block, Search
from torchbounds.priors import Laplace, StudentT
from torchbounds.tasks import whitening
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.objective import (
    LEVEL,
    OVERFLOW,
    ROUGH,
    Controls,
    Objective,
    Outcome,
    at_a_boundary,
    noise_boundaries,
)
from torchbounds.tasks.separation import SEPARABLE, has_run_away, prefers_infinite_spread
from torchbounds.tasks.starts import off_zero, other_basins
from torchbounds.tasks.whitening import Form, WhitenedCoordinates

_SAMPLE = 4096  # the fewest tasks on which to warm up, if there are many more
_NEIGHBOURHOOD = 0.03  # the gradient, in nats a group, at which the bound has done its part


def fit_in_stages(dataset: Dataset, start: Population, form: Form, controls: Controls) -> Outcome:
    """The prior with the highest marginal likelihood, by L-BFGS.

    Linear tasks have it in closed form. For others the variational bound finds the right
    neighbourhood, and numerical integration takes over from there wherever it can.
    """
    tasks, budget, steps = len(dataset.chosen), 8, 0
    seeks_basins = controls.tolerance < ROUGH / 3 and form.covariance is not None
    controls = _attainable(controls, dataset, start)
    sample = dataset.sample(max(_SAMPLE, tasks // 16))
    if controls.near is not None:
        start, budget = off_zero(controls.near, sample, form), 32
    elif len(sample.chosen) < tasks / 3:
        on_the_sample = Controls(ROUGH / 3, 200, integrate=controls.integrate)
        warm = fit_in_stages(sample, start, form, on_the_sample)
        if warm.trouble is None:
            start, budget = off_zero(warm.population, sample, form), 32
    elif controls.integrate:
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


def _attainable(controls: Controls, dataset: Dataset, start: Population) -> Controls:
    """Without asking for an integral that cannot be had, or for more than its own accuracy."""
    contrasts = max(dataset.encoding.predictors - 1, 1)
    axes = [contrasts * sum(map(len, level)) for level in dataset.encoding.effects.blocks]
    can_integrate = max(axes) <= quadrature.MOST_AXES and not isinstance(start.prior, Laplace)
    integrate = controls.integrate and can_integrate and not dataset.summarized
    floor = 0.0
    if integrate:
        floor = (
            1e-5 if sum(axes) == 1 else 1e-4 if sum(axes) <= quadrature.MOST_GRID_AXES else ROUGH
        )
    # A Student-t's quadrature is good to about this, and a large job needs no more.
    if isinstance(start.prior, StudentT) or len(dataset.chosen) > 4 * _SAMPLE:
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
        flat, most, stalls = max(2 * self.controls.tolerance, 1e-4), self.controls.max_steps, 0
        reml = restriction_of(self.dataset, self.form)
        # Each stage places the nodes of a quadrature anew, so the last one must not move far.
        last_gain = max(1e-3, 10 * self.controls.tolerance) if self.controls.integrate else 0.05
        while True:
            frame = self._coordinates(population)
            objective = Objective(
                self.dataset,
                frame.population,
                self.controls.tolerance,
                reml,
                integrate=self.controls.integrate,
            )
            search, point = self._stage(objective, frame, min(budget, most - steps), steps)
            population, steps = objective.population(point.x), steps + search.steps
            steepness = frame.box.steepness(point)
            stalls += not search.exhausted and steepness > flat
            settled = not search.exhausted and point.value > LEVEL - last_gain
            outcome = Outcome(population, point.parts["objective"], steps, None)
            information = frame.least_information if settled else math.inf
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

    def _stage(
        self, objective: Objective, frame: WhitenedCoordinates, budget: int, steps: int
    ) -> tuple[Search, Point]:
        def log(point: Point) -> None:
            self.controls.on_step(point.parts["objective"], objective.population(point.x))

        point = objective.first_point(np.zeros(len(frame.box.low)), self.controls, self._label)
        if not steps:
            log(point)
        # The baseline is pinned, so this name is the same to the bit when the search resumes.
        function = self.controls.remembered(objective, f"from step {steps}, {objective.baseline!r}")
        blocks, tolerance = [Block("prior", slice(None))], self.controls.tolerance / LEVEL
        search = Search(function, frame.box, blocks, budget, tolerance, on_step=log)
        # The coordinates already hold the curvature, so the first step can be Newton's.
        search.memory.remember(frame.box.inverse_curvature * point.gradient, point.gradient)
        return search, search.settle(point)


def _boundary(population: Population) -> str | None:
    reached = noise_boundaries(population.noise)
    if isinstance(population.prior, StudentT):
        if population.prior.df < 1.001 * whitening.LEAST_DF:
            reached.append("df → 2, where the covariance is infinite")
        if population.prior.df > 0.9 * whitening.MOST_DF:
            reached.append("df → ∞, so a Gaussian prior does as well")
    return at_a_boundary(reached)
