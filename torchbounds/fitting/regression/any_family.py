"""Fitting a prior of any family, in the coordinates that `tune` uses."""

import numpy as np
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.fitting.regression.dataset import Dataset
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
from torchbounds.fitting.regression.separation import SEPARABLE
from torchbounds.fitting.regression.stages import fit_in_stages
from torchbounds.fitting.regression.starts import first_guess, off_zero
from torchbounds.fitting.regression.whitening import Form, as_gaussian
from torchbounds.inference.population import Noise, Population
from torchbounds.numerics import records
from torchbounds.numerics.algebra import triangular
from torchbounds.optimize.coordinates import Coordinates, Moments
from torchbounds.optimize.lbfgs import Box, Point
from torchbounds.optimize.search import Block
from torchbounds.priors import MultivariateGaussian, Prior


def fit_any_family(
    standardized: Dataset,
    encoding: Encoding,
    prior: Prior,
    moving: list[str],
    noise: str | None,
    controls: Controls,
) -> Outcome:
    """Move the named hyperparameters of a prior whose weights are in the encoding's units.

    A Gaussian is fitted first, which gives the search its units and finds the right basin.
    """
    dataset, form = standardized.under(encoding), Form("diagonal", noise)
    if isinstance(prior, MultivariateGaussian):
        form = Form("full", noise)
    pilot = fit_in_stages(standardized, first_guess(standardized, form), form, Controls(ROUGH / 10))
    start = off_zero(pilot.population, standardized, form)
    gaussian, (matrix, offset) = as_gaussian(start.prior), encoding.from_standardized()
    loc, factor = matrix @ gaussian.loc + offset, matrix @ torch.cat([*gaussian.factors], 1)
    label = f"{[tuple(x.shape) for _, x, _ in prior._hyperparameters()]} {noise}"
    loc, factor, *level_and_spread = controls.pinned(
        f"{label} pilot", (loc, factor, start.noise.level, start.noise.spread)
    )
    moments = Moments(loc.view(encoding.shape), factor.square().sum(1).view(encoding.shape))
    frame = Coordinates(prior, moving, moments)
    noises = NoiseCoordinates(Noise(*level_and_spread), noise, dataset)

    def decode(x: Tensor) -> Population:
        return Population(frame.prior(x[: frame.size]), noises.noise(x[frame.size :]))

    parts = [part for _, part in prior._mixture_parts()] or [prior]
    has_t = any(part._degrees_of_freedom is not None for part in parts)
    tolerance = max(controls.tolerance, 3e-5 if has_t else 0)
    objective, box = Objective(dataset, decode, tolerance), Box.joined([frame.box(), noises.box])
    starts = [np.zeros(frame.size), frame.of(frame.template)]
    if isinstance(prior, MultivariateGaussian):
        fitted = {"scale_tril": triangular(factor), "loc": moments.mean}
        starts.append(frame.of(records.changed(frame.template, **_alike(fitted, prior))))

    def afresh(x: np.ndarray) -> Point:
        dataset.forget()
        return objective(x)

    points = [afresh(box.clip(np.r_[x, np.zeros(noises.size)])) for x in starts]
    if not (usable := [point for point in points if point.usable]):
        raise ValueError(OVERFLOW)
    dataset.forget()
    # A scale of 0 is an optimum like any other here, and not a boundary to report.
    scales = tuple(name for name, _, field in prior._hyperparameters() if field.units == "scale")
    blocks = [Block(x.name, x.axes) if x.name.startswith(scales) else x for x in frame.blocks()]
    blocks += [Block("noise", slice(frame.size, None))] * bool(noises.size)
    x = min(usable, key=lambda point: point.value).x
    _, search = objective.minimize(
        x, box, controls, label, max_steps=controls.max_steps, blocks=blocks
    )
    point = search.point
    population = objective.population(point.x)
    trouble = at_a_boundary([*search.boundaries, *noise_boundaries(population.noise)])
    if search.exhausted:
        trouble = f"stopped after {search.steps} steps, before converging"
    elif pilot.trouble == SEPARABLE and set(scales) & set(moving):
        trouble = SEPARABLE
    return Outcome(population, point.parts["objective"], search.steps, trouble)


def _alike(values: dict[str, Tensor], prior: Prior) -> dict[str, Tensor]:
    """The values that have the shapes which the prior was given."""
    given = {name: value.shape for name, value, _ in prior._hyperparameters()}
    return {name: value for name, value in values.items() if value.shape == given.get(name)}
