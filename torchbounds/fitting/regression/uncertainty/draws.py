"""Priors that the past tasks leave plausible, over which intervals are averaged.

With few tasks the fitted spread is often exactly 0, so neither it nor a bootstrap from it covers.
The likelihood nearly factorises along the axes that make both the covariance and the tasks'
information diagonal. So each axis's spread gets a posterior of its own, on a grid, under a nearly
flat prior. The mean is Gaussian given the spreads, and is never drawn: intervals are widened by it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.interface import warn_of
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.objective import Objective
from torchbounds.fitting.regression.request import Request
from torchbounds.fitting.regression.uncertainty.shared_effects import (
    Conditional,
    conditional,
    with_spreads_free,
)
from torchbounds.fitting.regression.whitening import Form, as_gaussian, remapped
from torchbounds.fitting.results import Intervals
from torchbounds.inference.population import Population
from torchbounds.inference.solution import Component
from torchbounds.inference.solve import Batch

MOST_DRAWS, FEW_DRAWS, _TASKS_BY_DRAWS = 32, 8, 16_000
_MOST_SOLVED = 16  # axes. Beyond, the posterior of equally long tasks stands in.
_NEGLIGIBLE, _RUNGS = 7.0, 14
_PRIOR_SCALE = 10.0  # of a half-Cauchy, in spreads of the tasks' own estimates
_LEAST = 1e-7
_NEGLIGIBLE_SHARE = 1e-6
_NO_DRAWS = (
    "this run was stored without the prior's own uncertainty, so its intervals are too narrow if "
    "the tasks were few; fit it again"
)


class Draws(NamedTuple):
    """K priors of equal weight. The factors of each are `directions` × its spreads[`axes`]."""

    directions: Tensor  # (levels, D, D)
    axes: Tensor  # (levels, D), each column's axis, or −1 if it stays
    spreads: Tensor  # (K, axes). Outside the whitened families, one stretch of every scale
    noise: Tensor  # (K,), a multiple of the fitted level
    shifts: Tensor  # (K, D), of the mean
    roots: Tensor  # (K, D, p), of the mean's covariance

    def population(
        self, model: MixedModel, spreads: Tensor, noise: float = 1, shift: Tensor | float = 0
    ) -> Population:
        prior, own, shared = model.population
        spreads = torch.nn.functional.pad(spreads, (0, 1), value=1.0)
        if model.is_whitened:
            factors = self.directions * spreads[self.axes].unsqueeze(1)
            prior = remapped(prior, factors, as_gaussian(prior).loc + shift)
        else:
            prior = prior._map(lambda _, x, field: x * spreads[0] if field.units == "scale" else x)
        return Population(prior, dataclasses.replace(own, level=own.level * noise), shared)

    def populations(self, model: MixedModel) -> Iterator[tuple[Population, Tensor]]:
        for spreads, noise, shift, root in zip(*self[2:], strict=True):
            yield self.population(model, spreads, float(noise), shift), root


class _Axis(NamedTuple):
    spread: float  # as fitted
    unit: float  # the deviation of a node's own estimate along it, spread and error together
    estimates: float  # how many there are


def only_the_fitted(model: MixedModel) -> Draws:
    directions, none = model.gaussian().factors, torch.zeros(1, 0, dtype=torch.float64)
    if model.is_whitened:
        directions = as_gaussian(model.population.prior).factors
    zeros, axes = none.new_zeros(1, model.encoding.size), torch.full(directions.shape[:2], -1)
    return Draws(directions, axes, none, none.new_ones(1), zeros, zeros[..., None])


class Evidence(NamedTuple):
    """What a fit's last pass over all the tasks found."""

    held: Conditional
    root: Tensor | None  # of the mean's covariance, if the mean was fitted
    node_counts: list[int]
    rows: int
    scales_move: bool

    @classmethod
    def of(
        cls, dataset: Dataset, model: MixedModel, form: Form, request: Request, precise: bool
    ) -> Self:
        encoding, scales_move = dataset.encoding, True
        means = encoding.effects.shared  # the features whose mean was fitted
        if not model.is_whitened:
            family = request.family(form.covariance or "", encoding)
            own = encoding.effects.varying if family.moves("loc") else []
            means, scales_move = sorted({*family.shared, *own}), family.moves("scale")
        held = conditional(dataset, model, means)
        root = held.root if means else None
        if precise and means:
            root = with_spreads_free(dataset, model, form, held, scales_move)
        return cls(held, root, dataset.node_counts, int(dataset.lengths.sum()), scales_move)


def drawn(
    model: MixedModel, form: Form, evidence: Evidence, dataset: Dataset | None, most: int
) -> Draws:
    """Without the dataset, nothing is solved again."""
    count = int(np.clip(_TASKS_BY_DRAWS // evidence.node_counts[0], 1, most))
    frame, axes = _axes(model, form, evidence)
    solved = dataset if len(axes) <= _MOST_SOLVED else None
    fitted = frame.noise.new_tensor([axis.spread for axis in axes])

    def given(spreads: Tensor, noise: float = 1.0) -> tuple[MixedModel, Conditional]:
        assert solved is not None
        other = dataclasses.replace(model, population=frame.population(model, spreads, noise))
        return other, conditional(solved, other, evidence.held.features)

    def energy(at: int, spread: float) -> float:
        if solved is None:
            axis = axes[at]
            variance = max(1 + (spread**2 - axis.spread**2) / axis.unit**2, 1e-12)
            return ((axis.estimates - 1) * math.log(variance) + axis.estimates / variance) / 2
        other, mean = given(fitted.index_fill(0, torch.tensor(at), spread))
        solved.forget()  # so that a quadrature's nodes suit this spread
        loss = Objective(solved, lambda _: other.population, 1e-3)(np.zeros(1)).parts["objective"]
        return loss + mean.gain * (evidence.root is not None)

    random, levels = np.random.default_rng(0), (np.arange(count) + 0.5) / count
    spreads = fitted.repeat(count, 1)
    for at, axis in enumerate(axes):
        quantiles = _quantiles(functools.partial(energy, at), axis, random.permutation(levels))
        spreads[:, at] = torch.from_numpy(quantiles)
    noise = _noise(model, evidence, axes, torch.from_numpy(random.permutation(levels)))
    shifts, roots = frame.shifts.repeat(count, 1), frame.roots.repeat(count, 1, 1)
    if evidence.root is not None and (solved is None or count == 1 or not model.is_named_gaussian):
        roots = evidence.root.repeat(count, 1, 1)
    elif evidence.root is not None:
        means = [given(x, float(y))[1] for x, y in zip(spreads, noise, strict=True)]
        shifts, roots = torch.stack([x.shift for x in means]), torch.stack([x.root for x in means])
    return Draws(frame.directions, frame.axes, spreads, noise, shifts, roots)


def _axes(model: MixedModel, form: Form, evidence: Evidence) -> tuple[Draws, list[_Axis]]:
    frame, axes, encoding = only_the_fitted(model), list[_Axis](), model.encoding
    factors, directions = frame.directions, torch.zeros_like(frame.directions)
    information = (
        evidence.held.information / factors.new_tensor(evidence.node_counts)[:, None, None]
    )
    if not model.is_whitened:
        mean = float((factors[-1] * (information[-1] @ factors[-1])).sum()) / encoding.size
        whole = _Axis(1.0, max(mean, 1e-100) ** -0.5, evidence.node_counts[-1] * encoding.size)
        return frame, [whole] * evidence.scales_move

    def add(level: int, columns: list[int], along: Tensor, spread: float) -> None:
        directions[level, :, columns] = along
        mean = float((along * (information[level] @ along)).sum()) / len(columns)
        if mean > 1e-10 * float(information[level].diagonal().max() * along.square().sum()):
            frame.axes[level, columns] = len(axes)
            axes.append(_Axis(spread, mean**-0.5, evidence.node_counts[level] * len(columns)))
        else:  # The rows say nothing of this direction.
            directions[level, :, columns] *= spread

    identity = torch.eye(encoding.size, dtype=torch.float64)
    for level, blocks in enumerate(encoding.effects.blocks):
        factor, varying = factors[level], encoding.positions([x for y in blocks for x in y])
        if form.covariance != "full":
            directions[level] = factor.diagonal().diag()
            for own in [varying] if form.covariance == "scalar" else [[x] for x in varying]:
                add(level, own, identity[:, own], abs(float(factor[own[0], own[0]])))
            continue
        for own in map(encoding.positions, blocks):
            values, vectors = torch.linalg.eigh(information[level][own][:, own])
            scales = values.clamp(min=1e-12 * float(values.max()) + 1e-300).sqrt()
            turn, spreads, _ = torch.linalg.svd((vectors * scales).T @ factor[own])
            for at, along, spread in zip(own, (vectors / scales @ turn).T, spreads, strict=True):
                add(level, [at], identity[:, own] @ along[:, None], float(spread))
    return frame._replace(directions=directions), axes


def _quantiles(energy: Callable[[float], float], axis: _Axis, levels: np.ndarray) -> np.ndarray:
    """Of one spread's posterior, by steps outwards in the variance of a node's own estimate."""
    grid: dict[float, float] = {}
    for side in 1, -1:
        reach, step = 0.0, min(math.sqrt(2 / axis.estimates), 1.0) / 2
        for _ in range(_RUNGS):
            square = axis.spread**2 + axis.unit**2 * math.expm1(side * reach)
            spread = max(math.sqrt(max(square, 0)), _LEAST * min(axis.unit, axis.spread or 1))
            if spread not in grid:
                prior = math.log1p((spread / axis.unit / _PRIOR_SCALE) ** 2)
                grid[spread] = float(np.nan_to_num(energy(spread) + prior, nan=1e300, posinf=1e300))
            if square <= 0 or grid[spread] > min(grid.values()) + _NEGLIGIBLE:
                break
            reach, step = reach + step, step * 1.25
    spreads, energies = np.array(sorted(grid.items())).T
    fine = np.interp(np.arange(0, len(spreads) - 0.99, 1 / 32), np.arange(len(spreads)), spreads)
    # Near 0 the energy is linear in the variance.
    density = np.exp(energies.min() - np.interp(fine**2, spreads**2, energies))
    mass = np.r_[0, np.cumsum((density[1:] + density[:-1]) * np.diff(fine))]
    return np.interp(levels * mass[-1], mass, fine)


def _noise(model: MixedModel, evidence: Evidence, axes: list[_Axis], levels: Tensor) -> Tensor:
    """ln noise is nearly Gaussian, given the rows that the weights leave over."""
    if not model.encoding.has_noise:
        return torch.ones_like(levels)
    shared = evidence.held.root.shape[1]
    used = shared + sum(axis.estimates * min(axis.spread / axis.unit, 1) ** 2 for axis in axes)
    spare = max(evidence.rows - used, 2.0)
    variance = 0.5 / spare + model.population.noise.spread**2 / evidence.node_counts[-1]
    return (1 / spare + math.sqrt(variance) * torch.special.ndtri(levels)).exp()


class DrawnPart(NamedTuple):
    """One part of each task's posterior, under one drawn prior."""

    share: Tensor  # (B,)
    part: Component
    loc: Tensor  # (D,), that prior's mean
    mean_root: Tensor  # (D, p), a root of the covariance of that mean


def parts_under_draws(
    dataset: Dataset, batch: Batch, model: MixedModel, draws: Draws
) -> Iterator[DrawnPart]:
    """The parts of each task's posterior under every drawn prior. Their shares add up to 1."""
    shifts = draws.shifts * model.is_whitened
    for (population, root), shift in zip(draws.populations(model), shifts, strict=True):
        posterior = batch.solve(dataset.placed(population, model.fallback), "bound", 1e-8).posterior
        loc = (torch.from_numpy(model.moments[0]) + shift).to(dataset.device)
        for share, part in zip(batch.shares(posterior), posterior, strict=True):
            if share.max() > _NEGLIGIBLE_SHARE:
                yield DrawnPart(share / len(draws.noise), part, loc, root.to(dataset.device))


def intervals_on_demand(
    model: MixedModel,
    draws: Callable[[], Draws | None],
    quantiles: Callable[[Draws, list[float]], Tensor],
) -> Intervals:
    """Intervals that average over the drawn priors, which are asked for only when needed."""

    def at_levels(levels: list[float]) -> Tensor:
        if (priors := draws()) is None:
            warn_of([_NO_DRAWS])
        return quantiles(priors or only_the_fitted(model), levels)

    return Intervals(at_levels)
