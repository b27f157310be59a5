"""The covariance of the fitted mean, whose diagonal gives the standard errors."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.regression.dataset import Dataset, on_one_vector
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.objective import PRECISE, ROUGH, Objective
from torchbounds.fitting.regression.whitening import (
    Form,
    WhitenedCoordinates,
    identified,
    sensitivities,
)
from torchbounds.inference.population import GaussianPrior, Noise, Population, Shifted

_MOST_COORDINATES = 48  # Each costs a pass over the rows.
_STEP, _LEAST_CURVATURE = 1e-3, 0.02  # in whitened coordinates
_CURVATURE_ROUNDS = 3


class Conditional(NamedTuple):
    """The mean's Gaussian posterior under a flat prior, with the spreads held."""

    shift: Tensor  # (D,), to its centre
    root: Tensor  # (D, p), of its covariance
    gain: float  # what integrating over it adds to the log-loss, up to a constant
    information: Tensor  # (levels, D, D), summed over each level's nodes
    features: list[int]  # those whose mean was fitted


def conditional(dataset: Dataset, model: MixedModel, features: list[int]) -> Conditional:
    """From Σ XᵀV⁻¹X. Another family is taken as the Gaussian with its moments, and not moved."""
    population = Population(model.gaussian(), model.population.noise)
    score, information = sensitivities(dataset, population, summed=True)
    basis = torch.from_numpy(identified(dataset, features))
    root = basis @ _inverse_root(basis.T @ information[0] @ basis)
    pull = root.T @ score * model.is_named_gaussian
    volume = torch.linalg.slogdet(root.T @ root)[1]
    return Conditional(root @ pull, root, -float(volume + pull @ pull) / 2, information, features)


def with_spreads_free(
    dataset: Dataset, model: MixedModel, form: Form, held: Conditional, scales_move: bool
) -> Tensor:
    """A root of the mean's block of the inverse Hessian, with each Q solved again.

    For linear tasks the mean and the spreads are orthogonal, so holding those loses nothing.
    """
    prior = on_one_vector(model.population, model.encoding)
    if dataset.summarized and GaussianPrior.of(prior, len(held.root)):
        return held.root
    if not model.is_named_gaussian:
        whole = Shifted.of(prior, held.root.new_zeros(len(held.root)))
        stretched = scales_move and not dataset.summarized
        return _from_own_curvature(dataset, whole, model.population.noise, held.root, stretched)
    groups = len(dataset.groups)
    frame = WhitenedCoordinates(model.population, form, dataset, held.information.numpy() / groups)
    size, count = len(frame.box.low), frame.sizes[0]
    if size > _MOST_COORDINATES:
        return held.root
    dataset.forget()
    objective = Objective(dataset, frame.population, PRECISE / 3)
    here, *moved = (objective(x).gradient for x in [np.zeros(size), *_STEP * np.eye(size)])
    hessian = torch.from_numpy((np.array(moved) - here) / _STEP)
    marginal = _of_the_mean(hessian, count)
    return held.root if marginal is None else frame.loc_basis @ _inverse_root(marginal * groups)


def _of_the_mean(hessian: Tensor, count: int) -> Tensor | None:
    """The precision of the first coordinates when the rest are free, or None off an optimum."""
    hessian = (hessian + hessian.T) / 2
    if not hessian.isfinite().all():
        return None
    values, vectors = torch.linalg.eigh(hessian[count:, count:])
    cross = hessian[:count, count:] @ vectors / values.clamp(min=_LEAST_CURVATURE).sqrt()
    marginal = hessian[:count, :count] - cross @ cross.T
    return marginal if (torch.linalg.eigvalsh(marginal) > 0).all() else None


def _from_own_curvature(
    dataset: Dataset, prior: Shifted, noise: Noise, root: Tensor, stretched: bool
) -> Tensor:
    """The same for another family, whose tails can make the mean much surer than its variance says.

    `root` is a first guess. Each difference spans a standard error to either side, since a
    Laplace prior's log-loss has kinks. If `stretched`, one factor on all the scales is free too.
    """
    count, groups = root.shape[1], len(dataset.groups)
    if not 0 < count <= _MOST_COORDINATES:
        return root

    def moved(along: Tensor, x: Tensor) -> Population:
        stretch = (x[count:].sum() / math.sqrt(groups)).exp()
        wider = prior._map(lambda _, own, field: own * stretch if field.units == "scale" else own)
        return Population(dataclasses.replace(wider, loc=prior.loc + along @ x[:count]), noise)

    for _ in range(_CURVATURE_ROUNDS):
        dataset.forget()
        objective = Objective(dataset, functools.partial(moved, root), ROUGH / 10)
        changes = [
            objective(x).gradient - objective(-x).gradient for x in np.eye(count + stretched)
        ]
        if (
            hessian := _of_the_mean(torch.from_numpy(np.array(changes)) * groups / 2, count)
        ) is None:
            break
        root = root @ _inverse_root(hessian)
        if torch.linalg.eigvalsh(hessian).log().abs().max() < 1:  # The steps were about right.
            break
    return root


def _inverse_root(precision: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(precision.nan_to_num(0.0, 0.0, 0.0))
    return vectors / values.clamp(min=1e-15 * max([1e-100, *values.tolist()])).sqrt()


def coefficient_table(
    dataset: Dataset, model: MixedModel, root: Tensor | None
) -> dict[str, dict[str, float | None]]:
    """In the table's units. An error is None where the effect was not fitted, or cannot be."""
    encoding, (matrix, _) = model.encoding, model.encoding.to_table()
    errors = np.full(encoding.size, np.nan)
    if root is not None:
        shared, n = encoding.effects.shared, len(encoding.scale)
        unseen, sizes = matrix[:n, :n] @ dataset.directions(shared)[1], matrix[:n, shared]
        tied = np.linalg.norm(unseen, axis=1) > 1e-6 * np.linalg.norm(sizes, axis=1)
        errors = np.linalg.norm(matrix @ root.numpy(), axis=1)
        errors[np.tile(tied, encoding.predictors) | (errors == 0)] = np.nan
    return tabulated(model, errors)


def tabulated(model: MixedModel, errors: np.ndarray) -> dict[str, dict[str, float | None]]:
    encoding, estimates = model.encoding, model.in_table_units(model.moments[0]).ravel()
    return {
        encoding.weight_names[at]: {
            "estimate": float(estimates[at]),
            "standard_error": float(errors[at]) if np.isfinite(errors[at]) else None,
        }
        for at in encoding.positions(encoding.effects.shared)
    }
