"""The covariance of the fitted mean, whose diagonal gives the standard errors."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.population import GaussianPrior, NestedGaussian, Population
from torchbounds.priors.fields import Declaration
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.model import Model
from torchbounds.tasks.objective import PRECISE, ROUGH, Objective
from torchbounds.tasks.whitening import Form, WhitenedCoordinates, identified, sensitivities

_MOST_COORDINATES = 48  # Each costs a pass over the rows.
_STEP, _LEAST_CURVATURE = 1e-3, 0.02  # in whitened coordinates
_CURVATURE_ROUNDS = 3


class Conditional(NamedTuple):
    """The mean's Gaussian posterior under a flat prior, with the spreads held."""

    shift: Tensor  # (D,), to its centre
    root: Tensor  # (D, p), of its covariance
    gain: float  # what integrating over it adds to the log-loss, up to a constant
    information: Tensor  # (levels, D, D), summed over each level's nodes


def conditional(dataset: Dataset, model: Model) -> Conditional:
    """From Σ XᵀV⁻¹X. Another family is taken as the Gaussian with its moments, and not moved."""
    population = model.population._replace(prior=model.gaussian())
    score, information = sensitivities(dataset, population, summed=True)
    basis = torch.from_numpy(identified(dataset, dataset.encoding.effects.shared))
    root = basis @ _inverse_root(basis.T @ information[0] @ basis)
    pull = root.T @ score * isinstance(model.population.prior, NestedGaussian)
    volume = torch.linalg.slogdet(root.T @ root)[1]
    return Conditional(root @ pull, root, -float(volume + pull @ pull) / 2, information)


def with_spreads_free(dataset: Dataset, model: Model, form: Form, held: Conditional) -> Tensor:
    """A root of the mean's block of the inverse Hessian, with each Q solved again.

    For linear tasks the mean and the spreads are orthogonal, so holding those loses nothing.
    """
    prior = model.population.prior
    if dataset.summarized and GaussianPrior.of(
        dataset.placed(model.population).prior, len(held.root)
    ):
        return held.root
    if not isinstance(prior, NestedGaussian):
        return _from_own_curvature(dataset, model, held.root)
    groups = len(dataset.groups)
    frame = WhitenedCoordinates(model.population, form, dataset, held.information.numpy() / groups)
    size, count = len(frame.box.low), frame.sizes[0]
    if size > _MOST_COORDINATES:
        return held.root
    dataset.forget()
    objective = Objective(dataset, frame.population, PRECISE / 3)
    here, *moved = (objective(x).gradient for x in [np.zeros(size), *_STEP * np.eye(size)])
    hessian = torch.from_numpy((np.array(moved) - here) / _STEP)
    hessian = (hessian + hessian.T) / 2
    if not hessian.isfinite().all():
        return held.root
    values, vectors = torch.linalg.eigh(hessian[count:, count:])
    cross = hessian[:count, count:] @ vectors / values.clamp(min=_LEAST_CURVATURE).sqrt()
    marginal = hessian[:count, :count] - cross @ cross.T
    if (torch.linalg.eigvalsh(marginal) <= 0).any():  # not at an optimum
        return held.root
    return frame.loc_basis @ _inverse_root(marginal * groups)


def _from_own_curvature(dataset: Dataset, model: Model, root: Tensor) -> Tensor:
    """The same for another family, whose tails can make the mean much surer than its variance says.

    `root` is a first guess. Each difference spans a standard error to either side, since a
    Laplace prior's log-loss has kinks. The families are symmetric, so the spreads can be held.
    """
    prior, noise = model.population
    count, has_mean = root.shape[1], any(x.units == "loc" for *_, x in prior._hyperparameters())
    if not (has_mean and 0 < count <= _MOST_COORDINATES):
        return root

    def moved(along: Tensor, x: Tensor) -> Population:
        shift = along @ x

        def shifted(name: str, value: Tensor, field: Declaration) -> Tensor:
            if field.units != "loc":
                return value
            return value + shift.view(value.shape if value.numel() == len(shift) else shape)

        return Population(prior._map(shifted), noise)

    shape = model.encoding.shape
    for _ in range(_CURVATURE_ROUNDS):
        dataset.forget()
        objective = Objective(dataset, functools.partial(moved, root), ROUGH / 10)
        changes = [objective(x).gradient - objective(-x).gradient for x in np.eye(count)]
        hessian = torch.from_numpy(np.array(changes)) * len(dataset.groups) / 2
        hessian = (hessian + hessian.T) / 2
        if not hessian.isfinite().all() or (values := torch.linalg.eigvalsh(hessian)).min() <= 0:
            break  # It is not at an optimum.
        root = root @ _inverse_root(hessian)
        if values.log().abs().max() < 1:  # The steps were about a standard error long.
            break
    return root


def _inverse_root(precision: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(precision.nan_to_num(0.0, 0.0, 0.0))
    return vectors / values.clamp(min=1e-15 * max([1e-100, *values.tolist()])).sqrt()


def coefficient_table(
    dataset: Dataset, model: Model, root: Tensor | None
) -> dict[str, dict[str, float | None]]:
    """In the table's units. An error is None where the rows do not determine the effect."""
    encoding, (matrix, _) = model.encoding, model.encoding.to_table()
    errors = np.full(encoding.size, np.nan)
    if root is not None:
        shared, unit = encoding.effects.shared, encoding.to_table(standardized=True)[0]
        values, vectors = np.linalg.eigh(dataset.gram[np.ix_(shared, shared)])
        reading = unit[np.ix_(range(len(encoding.scale)), shared)]
        unseen = reading @ vectors[:, values <= 1e-13 * values.max(initial=0)]
        tied = np.linalg.norm(unseen, axis=1) > 1e-6 * np.linalg.norm(reading, axis=1)
        errors = np.linalg.norm(matrix @ root.numpy(), axis=1)
        errors[np.tile(tied, encoding.predictors)] = np.nan
    return tabulated(model, errors)


def tabulated(model: Model, errors: np.ndarray) -> dict[str, dict[str, float | None]]:
    encoding, estimates = model.encoding, model.in_table_units(model.moments[0]).ravel()
    return {
        encoding.weight_names[at]: {
            "estimate": float(estimates[at]),
            "standard_error": float(errors[at]) if np.isfinite(errors[at]) else None,
        }
        for at in encoding.positions(encoding.effects.shared)
    }
