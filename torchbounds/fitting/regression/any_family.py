"""The search for a prior that has no whitened coordinates: a sparse one, or any that was given.

It starts from a Gaussian fit, which gives it its units and finds the right basin.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.fitting.regression import fitter, whitening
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
from torchbounds.fitting.regression.starts import first_guess, off_zero
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.numerics.algebra import triangular
from torchbounds.optimize.coordinates import Coordinates, Moments
from torchbounds.optimize.lbfgs import Box, Point
from torchbounds.optimize.search import Block
from torchbounds.priors import Prior

Pin = Callable[[Any], Any]


class Family(NamedTuple):
    """A prior of the varying weights to start from, and what to fit."""

    prior: Prior
    moving: list[str]  # its hyperparameters
    shared: list[int]  # the features whose shared effects are fitted apart from it

    def moves(self, units: str) -> bool:
        fields = self.prior._hyperparameters()
        return any(field.units == units for name, _, field in fields if name in self.moving)


def fit_any_family(
    standardized: Dataset, encoding: Encoding, family: Family, noise: str | None, controls: Controls
) -> Outcome:
    """The best prior of this family, and any shared effects, in the encoding's units."""
    form = whitening.Form("full" if "scale_tril" in family.prior._declared else "diagonal", noise)
    guess, dataset = first_guess(standardized, form), standardized.under(encoding)
    pilot = fitter.fit_in_stages(standardized, guess, form, Controls(ROUGH / 10))
    label = f"{[tuple(x.shape) for _, x, _ in family.prior._hyperparameters()]} {noise}"
    label += f" {family.shared}" if family.shared else ""
    pin = functools.partial(controls.pinned, f"{label} pilot")
    frame = _Frame(family, off_zero(pilot.population, standardized, form), noise, dataset, pin)
    loosest = max(controls.tolerance, ROUGH / 10)  # Without whitening, a small gradient says less.
    controls = fitter.attainable(controls, dataset, frame.population(torch.tensor(frame.starts[0])))
    tolerance, label = min(controls.tolerance, loosest), label + " integral" * controls.integrate
    objective = Objective(dataset, frame.population, tolerance, integrate=controls.integrate)

    def afresh(x: np.ndarray) -> Point:
        dataset.forget()
        return objective(x)

    if not (usable := [point for point in map(afresh, frame.starts) if point.usable]):
        raise ValueError(OVERFLOW)
    point, steps = min(usable, key=lambda point: point.value), 0
    budget = 16 if controls.integrate else controls.max_steps
    while True:  # Each stage places an integral's nodes anew, so the last one must not move far.
        dataset.forget()
        how = {"max_steps": min(budget, controls.max_steps - steps), "blocks": frame.blocks()}
        first, search = objective.minimize(point.x, frame.box, controls, label, steps, **how)
        point, steps, budget = search.point, steps + search.steps, 2 * budget
        moved_far = controls.integrate and first.value - point.value > fitter.LAST_GAIN
        if steps >= controls.max_steps or not (search.exhausted or moved_far):
            break
    population = objective.population(point.x)
    trouble = at_a_boundary([*search.boundaries, *noise_boundaries(population.noise)])
    if search.exhausted:
        trouble = f"stopped after {steps} steps, before converging"
    elif pilot.trouble == fitter.SEPARABLE and family.moves("scale"):
        trouble = fitter.SEPARABLE
    return Outcome(population, point.parts["objective"], steps, trouble)


class _Frame:
    """The coordinates: the prior's as `tune` has them, then the noise, then the shared effects.

    `pilot` is the Gaussian fit in standardised units, and `pin` is as for `WhitenedCoordinates`.
    """

    def __init__(
        self, family: Family, pilot: Population, noise: str | None, dataset: Dataset, pin: Pin
    ) -> None:
        (prior, moving, features), encoding = family, dataset.encoding
        gaussian, (matrix, offset) = (
            whitening.as_gaussian(pilot.prior),
            encoding.from_standardized(),
        )
        loc, factor = matrix @ gaussian.loc + offset, matrix @ torch.cat([*gaussian.factors], 1)
        loc, factor, *level_and_spread = pin((loc, factor, pilot.noise.level, pilot.noise.spread))
        self.noise = NoiseCoordinates(Noise(*level_and_spread), noise, dataset)
        self.origin, self.basis, shifts = 0 * loc, loc.new_zeros(len(loc), 0), loc.new_zeros(1, 0)
        if features:
            self.origin[encoding.positions(features)] = loc[encoding.positions(features)]
            pilot = pilot._replace(prior=NestedGaussian(triangular(factor)[None], loc))
            self.basis, shifts = pin(_shared_effects(dataset, pilot, features))
        varying, shape = encoding.positions(encoding.effects.varying), varying_shape(encoding)
        self.is_shifted = bool(features) or shape != encoding.shape
        mean, factor = (loc - self.origin)[varying].view(shape), factor[varying]
        self.own = Coordinates(prior, moving, Moments(mean, factor.square().sum(1).view(shape)))
        boxes = [self.own.box(), self.noise.box, Box.unbounded(self.basis.shape[1])]
        self.box, self.sizes = Box.joined(boxes), [len(box.low) for box in boxes]

        guesses = [np.zeros(self.own.size), self.own.of(self.own.template)]
        if "scale_tril" in prior._declared:  # Then the pilot is nearly the answer.
            fitted = {"scale_tril": triangular(factor), "loc": mean}
            alike = prior._map(
                lambda name, x, _: fitted[name] if fitted[name].shape == x.shape else x
            )
            guesses.append(self.own.of(alike))
        pairs = [(x, shifts[0]) for x in guesses] + [(guesses[0], shift) for shift in shifts[1:]]
        self.starts = [self.box.clip(np.r_[x, np.zeros(self.noise.size), y]) for x, y in pairs]

    def population(self, x: Tensor) -> Population:
        own, noise, shift = x.split(self.sizes)
        shared = self.origin + self.basis @ shift if self.is_shifted else None
        return Population(self.own.prior(own), self.noise.noise(noise), shared)

    def blocks(self) -> list[Block]:
        """A scale of 0 is an optimum like any other here, and not a boundary to report."""
        fields, ends = self.own.template._hyperparameters(), np.cumsum(self.sizes)
        scales = tuple(name for name, _, field in fields if field.units == "scale")
        own = [Block(x.name, x.axes) if x.name.startswith(scales) else x for x in self.own.blocks()]
        rest = zip(("noise", "shared effects"), ends, ends[1:], strict=False)
        return own + [Block(name, slice(first, last)) for name, first, last in rest if last > first]


def _shared_effects(dataset: Dataset, pilot: Population, features: list[int]) -> tuple[Tensor, ...]:
    """A whitened basis for moving them from the pilot's, and three places in it to start from.

    A sparse prior's peak may lie at the tasks' mean, at their median, or at the table's 0.
    """
    flat, encoding, mean = (
        dataset.flattened(),
        dataset.encoding,
        whitening.as_gaussian(pilot.prior).loc,
    )
    information = whitening.sensitivities(flat, pilot, summed=True).information[0].numpy()
    basis = whitening.whitened_basis(dataset, information / len(dataset.groups), features)[0]
    median = np.median(flat.losses_and_means(pilot, 0.0, 1e-4)[1], 0)
    peaks = torch.from_numpy(np.stack([mean, median, -np.linalg.solve(*encoding.to_table())]))
    return basis, (peaks - mean) * encoding.pattern.any(0).any(1) @ basis.pinverse().T
