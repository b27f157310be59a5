"""Where a search for a Gaussian, Student-t or Laplace prior begins."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.numerics.algebra import diagonal
from torchbounds.priors import Laplace, StudentT
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.objective import LEAST_NOISE
from torchbounds.tasks.whitening import (
    LEAST_SCALE,
    Form,
    as_gaussian,
    identified,
    remapped,
    sensitivities,
)

_RUNGS = 32
_WORTH_TRYING = 3.0  # nats above the optimum, which moving everything else may win back
_MOST_BASINS = 2
_MOSTLY_UNSEEN = 0.1


def first_guess(dataset: Dataset, form: Form, simpler: Population | None = None) -> Population:
    """A Gaussian start for this form, from scratch or from the fit of a simpler one."""
    size, depth, encoding = dataset.encoding.size, dataset.depth, dataset.encoding
    own = _residual_noise(dataset) if form.noise else Noise()
    if simpler is None:
        loc = torch.zeros(size, dtype=torch.float64, device="cpu")
        scales, noise = loc.new_full((depth, size), 0.5 / math.sqrt(depth)), Noise(own.level)
        if not dataset.summarized and dataset.targets is not None and 0 in encoding.effects.shared:
            rows, exposure = dataset.tasks._order, dataset.tasks._exposure
            loc[0] = encoding.distribution._guess(torch.from_numpy(dataset.targets[rows])).mean()
            loc[0] -= exposure.offset[rows].mean() if exposure else 0
    else:
        gaussian, noise = as_gaussian(simpler.prior), simpler.noise
        loc, factors = gaussian.loc, gaussian.factors
        # A scale of 0 has no gradient, so each must start clear of it.
        scales = factors.norm(dim=2).clamp(
            min=0.1 * noise.level / math.sqrt(dataset.lengths.mean())
        )
        if form.covariance == "scalar":
            varies = diagonal(encoding.pattern)
            scales = (scales * varies).sum(1, keepdim=True) / varies.sum(1, keepdim=True).clamp(
                min=1
            )
    if form.noise == "per-task":
        noise = Noise(
            noise.level if noise.spread else own.level, max(abs(noise.spread), own.spread)
        )
    else:
        noise = Noise(noise.level)
    return Population(
        NestedGaussian(torch.diag_embed(scales * diagonal(encoding.pattern)), loc), noise
    )


def reshaped(start: Population, family: str, shape: tuple[int, ...]) -> Population:
    """A diagonal Gaussian start, with the tails of another family."""
    gaussian = as_gaussian(start.prior)
    scale, loc = gaussian.factors[0].diagonal().reshape(shape), gaussian.loc.view(shape)
    scale = scale.clamp(min=LEAST_SCALE)
    if family == StudentT.family:
        return start._replace(prior=StudentT(loc.new_tensor(6.0), scale, loc))
    return start._replace(prior=Laplace(scale, loc)) if family == Laplace.family else start


def _residual_noise(dataset: Dataset) -> Noise:
    """The noise and its spread as each task's own least squares suggests them."""
    leftover, spare = dataset.leftovers, dataset.lengths - dataset.encoding.size
    if not (spare > 0).any():
        return Noise(0.7, 0.2)
    level = math.sqrt(leftover[spare > 0].sum() / spare[spare > 0].sum())
    logs = np.log(leftover[spare > 4] / spare[spare > 4]) / 2
    spread = float(np.median(np.abs(logs - np.median(logs)))) if len(logs) else 0.0
    return Noise(max(level, 4 * LEAST_NOISE), float(np.clip(spread, 0.1, 1.0)))


def off_zero(fitted: Population, sample: Dataset, form: Form) -> Population:
    """A rough fit, moved off any scale of 0 that a closer look may not share."""
    noise, factors = fitted.noise, as_gaussian(fitted.prior).factors
    least = 0.02 * noise.level / math.sqrt(sample.lengths.mean())
    if form.covariance == "full":
        vectors, values, _ = torch.linalg.svd(factors)
        factors = vectors * values.clamp(min=least)[:, None] @ vectors.mT * sample.encoding.pattern
    elif form.covariance is not None:
        factors = factors.abs().maximum(least * diagonal(sample.encoding.pattern).diag_embed())
    spread = max(abs(noise.spread), 0.02) if noise.spread else 0.0
    return Population(remapped(fitted.prior, factors), dataclasses.replace(noise, spread=spread))


def other_basins(dataset: Dataset, fitted: Population, form: Form) -> Iterator[Population]:
    """Starts near any other local optimum, as when precise tasks agree and noisy ones do not.

    Adding variance δ along one direction changes a task's loss by ½[ln(1 + δI) − δs²/(1 + δI)],
    for its score s and information I there. So one pass gives the whole profile of each direction.
    """
    gaussian = as_gaussian(fitted.prior)
    factor, size = gaussian.factors[0], len(gaussian.loc)
    directions, present = torch.eye(size).to(factor), factor.diagonal().square()
    if form.covariance == "full":
        vectors, values, _ = torch.linalg.svd(factor)
        directions = torch.cat([vectors, directions], 1)
        present = torch.cat([values.square(), 0 * present])
    pattern, encoding = dataset.encoding.pattern[0], dataset.encoding
    if not set(encoding.effects.varying) <= set(encoding.effects.shared):
        # A spread about a mean of 0 can stand in for that mean, or other effects can.
        yield fitted._replace(prior=remapped(fitted.prior, gaussian.factors / 30))
    inside = (directions * (pattern @ directions.square() > 0.99) * directions).sum(0) > 0.99
    # Along a direction that moves no prediction, such as a shift of all a softmax's classes, the
    # profile is only rounding error, and its dips lie at absurd spreads.
    seen = torch.linalg.qr(torch.from_numpy(identified(dataset))).Q
    inside &= (seen.T @ directions).square().sum(0) > _MOSTLY_UNSEEN
    directions, present = directions[:, inside], present[inside]
    if not len(present):
        return
    sample = dataset.sample(min(2048, 2**14 // size))
    scores, information = sensitivities(sample, fitted, summed=False)
    scores, information = scores @ directions, (information[:, 0] @ directions * directions).sum(1)
    # What each task would know of a direction with no variance in it.
    own = information / (1 - present * information).clamp(min=1e-12)
    narrowest, widest = (
        0.03 / own.amax(0),
        3 * (scores / information).nan_to_num(0, 0, 0).square().amax(0),
    )
    if form.covariance == "scalar":
        narrowest, widest = narrowest.amin().expand_as(present), widest.amax().expand_as(present)
    ladder = narrowest * (widest / narrowest) ** torch.linspace(0, 1, _RUNGS).to(own)[:, None]
    profile, shifts = _profiles(scores, information, ladder - present)
    if form.covariance == "scalar":
        profile = profile.sum(1, keepdim=True)
    for rung, column in _other_dips(profile, (ladder < present).sum(0)):
        moved = slice(None) if form.covariance == "scalar" else slice(column, column + 1)
        along, factors = directions[:, moved], gaussian.factors.clone()
        covariance = factor @ factor.T + along * (ladder[rung] - present)[moved] @ along.T
        if form.covariance == "full":
            values, vectors = torch.linalg.eigh(covariance)
            factors[0] = vectors * values.clamp(min=0).sqrt() @ vectors.T * pattern
        else:
            factors[0] = covariance.diagonal().clamp(min=0).sqrt().diag()
        loc, shared = gaussian.loc.clone(), encoding.positions(encoding.effects.shared)
        loc[shared] += (along @ shifts[rung, moved])[shared]
        yield fitted._replace(prior=remapped(fitted.prior, factors, loc))


def _profiles(scores: Tensor, information: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """The loss after each change of variance (rungs, directions), at the best shift of the mean."""
    shrink = 1 / (1 + changes[:, None] * information).clamp(min=1e-12)
    pull = (scores * shrink).sum(1)
    shifts = pull / (information * shrink).sum(1)
    own = -(shrink.log() + changes[:, None] * scores.square() * shrink).sum(1)
    return (own - pull * shifts) / 2, shifts


def _other_dips(profile: Tensor, here: Tensor) -> list[tuple[int, int]]:
    """The lowest points that a rise separates from the present one, as (rung, direction)."""
    found = []
    for column, (losses, at) in enumerate(zip(profile.T.numpy(), here.tolist(), strict=False)):
        for side in np.arange(at, _RUNGS), np.arange(at - 1, -1, -1):
            rise = losses[side] - np.minimum.accumulate(losses[side]).clip(max=0)
            beyond = side[np.maximum.accumulate(rise) > rise + 0.01]
            beyond = beyond[losses[beyond] < _WORTH_TRYING]
            if len(beyond):
                found.append((losses[beyond].min(), beyond[losses[beyond].argmin()], column))
    return [(int(rung), column) for _, rung, column in sorted(found)[:_MOST_BASINS]]
