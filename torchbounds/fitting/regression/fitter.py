"""The search for the prior with the highest marginal likelihood.

A Gaussian, Student-t or Laplace prior is fitted in stages, each in whitened coordinates of its own.
Any other starts from such a Gaussian fit, and moves in the coordinates that `tune` uses.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.fitting.regression import whitening
from torchbounds.fitting.regression.dataset import Dataset, varying_shape
from torchbounds.fitting.regression.objective import (
    OVERFLOW,
    ROUGH,
    Controls,
    NoiseCoordinates,
    Objective,
    Outcome,
    at_a_boundary,
    noise_boundaries,
)
from torchbounds.fitting.regression.starts import first_guess, off_zero, other_basins
from torchbounds.fitting.regression.whitening import Form, WhitenedCoordinates, as_gaussian
from torchbounds.inference import quadrature
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.inference.restricted import restriction
from torchbounds.numerics import records
from torchbounds.numerics.algebra import triangular
from torchbounds.optimize.coordinates import Coordinates, Moments
from torchbounds.optimize.lbfgs import Box, Point
from torchbounds.optimize.search import Block
from torchbounds.priors import Prior

_SAMPLE = 4096  # the fewest tasks on which to warm up, if there are many more
_NEIGHBOURHOOD = 0.03  # the gradient, in nats a group, at which the bound has done its part
_LAST_GAIN = 1e-3  # nats a group, in a stage after which an integral's nodes need not move
SEPARABLE = "ran to a boundary: the weights grow without limit, as the targets are separable"
_RUNAWAY, _WIDE = 40.0, 3.0  # typical logits or log rates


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
        flat, most, stalls = max(2 * self.controls.tolerance, 1e-4), self.controls.max_steps, 0
        reml = restriction_of(self.dataset, self.form)
        # Each stage places the nodes of a quadrature anew, so the last one must not move far.
        last_gain = (
            max(_LAST_GAIN, 10 * self.controls.tolerance) if self.controls.integrate else 0.05
        )
        while True:
            coordinates = self._coordinates(population)
            objective = Objective(
                self.dataset,
                coordinates.population,
                self.controls.tolerance,
                reml,
                integrate=self.controls.integrate,
            )
            start, search = objective.minimize(
                np.zeros(len(coordinates.box.low)),
                coordinates.box,
                self.controls,
                self._label,
                steps,
                max_steps=min(budget, most - steps),
                newton_first=True,  # The coordinates already hold the curvature.
            )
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


class Family(NamedTuple):
    """A prior of the varying weights to start from, and what to fit."""

    prior: Prior
    moving: list[str]  # its hyperparameters
    shared: list[int]  # the features whose shared effects are fitted apart from it


def fit_any_family(
    standardized: Dataset, encoding: Encoding, family: Family, noise: str | None, controls: Controls
) -> Outcome:
    """The best prior of this family, and any shared effects, in the encoding's units.

    A Gaussian is fitted first, which gives the search its units and finds the right basin.
    """
    dataset, fields = standardized.under(encoding), list(family.prior._hyperparameters())
    form = Form("full" if "scale_tril" in family.prior._declared else "diagonal", noise)
    pilot = fit_in_stages(standardized, first_guess(standardized, form), form, Controls(ROUGH / 10))
    start = off_zero(pilot.population, standardized, form)
    gaussian, (matrix, offset) = as_gaussian(start.prior), encoding.from_standardized()
    start = start._replace(
        prior=NestedGaussian(matrix @ gaussian.factors, matrix @ gaussian.loc + offset)
    )
    label = f"{[tuple(x.shape) for _, x, _ in fields]} {noise}"
    label += f" {family.shared}" * bool(family.shared)
    pin = functools.partial(controls.pinned, f"{label} pilot")
    frame = _FamilyCoordinates(family, start, noise, dataset, pin)
    # These coordinates are not whitened, so a small gradient says less.
    loosest = max(controls.tolerance, ROUGH / 10)
    controls = _attainable(controls, dataset, frame.population(torch.from_numpy(frame.starts[0])))
    tolerance, label = min(controls.tolerance, loosest), label + " integral" * controls.integrate
    objective = Objective(dataset, frame.population, tolerance, integrate=controls.integrate)

    def afresh(x: np.ndarray) -> Point:
        dataset.forget()
        return objective(x)

    if not (usable := [point for point in map(afresh, frame.starts) if point.usable]):
        raise ValueError(OVERFLOW)
    point, steps = min(usable, key=lambda point: point.value), 0
    budget = 16 if controls.integrate else controls.max_steps
    while True:  # As in `_Stages`, each stage places an integral's nodes anew.
        dataset.forget()
        how = {"max_steps": min(budget, controls.max_steps - steps), "blocks": frame.blocks}
        first, search = objective.minimize(point.x, frame.box, controls, label, steps, **how)
        point, steps, budget = search.point, steps + search.steps, 2 * budget
        moved_far = controls.integrate and first.value - point.value > _LAST_GAIN
        if steps >= controls.max_steps or not (search.exhausted or moved_far):
            break
    population = objective.population(point.x)
    trouble = at_a_boundary([*search.boundaries, *noise_boundaries(population.noise)])
    scales_move = any(field.units == "scale" for name, _, field in fields if name in family.moving)
    if search.exhausted:
        trouble = f"stopped after {steps} steps, before converging"
    elif pilot.trouble == SEPARABLE and (scales_move or family.shared):
        trouble = SEPARABLE
    return Outcome(population, point.parts["objective"], steps, trouble)


class _FamilyCoordinates:
    """The hyperparameters as `tune` has them, then the noise, then the whitened shared effects.

    `pilot` is a Gaussian fit in the dataset's units, and `pin` is as for `WhitenedCoordinates`.
    """

    def __init__(
        self,
        family: Family,
        pilot: Population,
        noise: str | None,
        dataset: Dataset,
        pin: Callable[[Any], Any],
    ) -> None:
        (prior, moving, features), encoding = family, dataset.encoding
        gaussian, shape = as_gaussian(pilot.prior), varying_shape(encoding)
        varying, shared = map(encoding.positions, (encoding.effects.varying, features))
        loc, whole, *level_and_spread = pin(
            (gaussian.loc, torch.cat([*gaussian.factors], 1), pilot.noise.level, pilot.noise.spread)
        )
        self.origin = torch.zeros_like(loc)
        self.origin[shared] = loc[shared]
        self.is_apart = bool(shared) or len(varying) < encoding.size
        mean, factor = (loc - self.origin)[varying].view(shape), whole[varying]
        self.own = own = Coordinates(
            prior, moving, Moments(mean, factor.square().sum(1).view(shape))
        )
        self.noise = NoiseCoordinates(Noise(*level_and_spread), noise, dataset)
        self.basis, shifts = loc.new_zeros(len(loc), 0), [np.zeros(0)]
        if shared:
            flat = dataset.flattened()
            pilot = pilot._replace(prior=NestedGaussian(triangular(whole)[None], loc))
            information = whitening.sensitivities(flat, pilot, True).information[0].numpy()
            basis = whitening.whitened_basis(dataset, information / len(dataset.groups), features)[
                0
            ]
            # A sparse prior may peak at the tasks' median, or at 0, and not at their mean.
            median = np.median(flat.losses_and_means(pilot, 0.0, 1e-4)[1], 0)
            zero = -np.linalg.solve(*encoding.to_table())
            peaks = torch.from_numpy(np.stack([median, zero])) - loc
            self.basis, peaks = pin((basis, peaks * encoding.pattern.any(0).any(1)))
            shifts = [np.zeros(basis.shape[1]), *(peaks @ self.basis.pinverse().T).numpy()]
        self.box = Box.joined([own.box(), self.noise.box, Box.unbounded(self.basis.shape[1])])
        self.sizes = [own.size, self.noise.size, self.basis.shape[1]]

        fitted = _alike({"scale_tril": triangular(factor), "loc": mean}, prior)
        guesses = [np.zeros(own.size), own.of(own.template)]
        if "scale_tril" in fitted:
            guesses.append(own.of(records.changed(own.template, **fitted)))
        quiet = np.zeros(self.noise.size)
        self.starts = [self.box.clip(np.r_[x, quiet, shifts[0]]) for x in guesses]
        self.starts += [self.box.clip(np.r_[guesses[0], quiet, shift]) for shift in shifts[1:]]

        # A scale of 0 is an optimum like any other here, and not a boundary to report.
        scales = tuple(
            name for name, _, field in prior._hyperparameters() if field.units == "scale"
        )
        self.blocks = [
            Block(x.name, x.axes) if x.name.startswith(scales) else x for x in own.blocks()
        ]
        ends = np.cumsum(self.sizes)
        for name, first, last in zip(("noise", "shared effects"), ends, ends[1:], strict=False):
            self.blocks += [Block(name, slice(first, last))] if last > first else []

    def population(self, x: Tensor) -> Population:
        own, noise, shift = x.split(self.sizes)
        shared = self.origin + self.basis @ shift if self.is_apart else None
        return Population(self.own.prior(own), self.noise.noise(noise), shared)


def _alike(values: dict[str, Tensor], prior: Prior) -> dict[str, Tensor]:
    """The values that have the shapes which the prior was given."""
    given = {name: value.shape for name, value, _ in prior._hyperparameters()}
    return {name: value for name, value in values.items() if value.shape == given.get(name)}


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
