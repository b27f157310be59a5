"""What a fitted prior says of new tasks, given any of their rows."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.inference.solution import Component
from torchbounds.io.names import counted, listed
from torchbounds.likelihoods import Linear, Poisson
from torchbounds.numerics import records
from torchbounds.numerics.algebra import outer
from torchbounds.tasks import columns
from torchbounds.tasks.grouped import Tasks, number_nodes
from torchbounds.tasks.model import Model

_SKEWED = 10
_ENTRIES = 2**22  # in the largest array of one block of rows


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Each task's weights given its rows, in the table's units.

    Attributes:
        names: The tasks, in order of first appearance.
        mean: (tasks, n), or (tasks, K, n) for a softmax.
        covariance: (tasks, n, n), or (tasks, K·n, K·n).
    """

    names: list[str] = dataclasses.field(repr=False)
    mean: Tensor
    covariance: Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The posterior predictive distribution of each row's target, in the table's units.

    Attributes:
        mean: (rows,): the target, its probability of being 1, or its rate. For a softmax,
            (rows, K): the probability of each class.
        deviation: The standard deviation of the target, with the weights' uncertainty and the
            noise both included. It has the shape of `mean`.
    """

    mean: Tensor
    deviation: Tensor


def posterior(model: Model, tasks: Tasks, device: torch.device) -> Posterior:
    dataset, means, covariances = model.dataset(tasks, device), [], []
    for batch, found in dataset.solutions(model.population, model.fallback, "bound"):
        mean, shares = batch.posterior_mean(found.posterior), batch.shares(found.posterior)
        parts = (
            share[:, None, None]
            * (part.covariance.dense() + outer(part.mean - mean, part.mean - mean))
            for share, part in zip(shares, found.posterior, strict=True)
        )
        means.append(mean)
        covariances.append(functools.reduce(torch.add, parts))
    matrix, offset = (torch.as_tensor(a, device=device) for a in model.encoding.to_table())
    order = torch.as_tensor(np.argsort(dataset.chosen), device=device)
    mean = (torch.cat(means)[order] @ matrix.T + offset).view(-1, *model.encoding.shape)
    return Posterior(tasks.names, mean, matrix @ torch.cat(covariances)[order] @ matrix.T)


def predict(model: Model, asked: Tasks, given: Tasks | None, device: torch.device) -> Prediction:
    encoding = model.encoding
    owner = np.empty(asked.rows, dtype=int)
    owner[asked._order] = np.repeat(np.arange(len(asked)), asked._lengths)
    mean = torch.zeros(asked.rows, encoding.predictors, dtype=torch.float64, device=device)
    variance, log_rate = torch.zeros_like(mean), torch.zeros_like(mean[:, 0])
    block = max(1, _ENTRIES // (encoding.size**2 + 1024 * len(encoding.classes or ())))
    for tasks, found in _sources(model, asked, given):
        dataset = model.dataset(tasks, device)
        dataset = dataset.subset(dataset.nodes[0, found[found >= 0]])
        for batch, solution in dataset.solutions(model.population, model.fallback, "bound"):
            local = pd.Index(batch.tasks).get_indexer(found)[owner]
            shares, wanted = batch.shares(solution.posterior), np.flatnonzero(local >= 0)
            for rows in np.array_split(wanted, 1 + len(wanted) // block):
                x = torch.as_tensor(encoding.inputs(asked, rows), device=device)
                at, to = (torch.as_tensor(a, device=device) for a in (local[rows], rows))
                parts = [_moments(model, x, part, at) for part in solution.posterior]
                means, variances = (torch.stack(part) for part in zip(*parts, strict=True))
                weights = shares[:, at, None]
                mean[to] = center = (weights * means).where(weights > 0, 0).sum(0)
                spread = weights * (variances + (means - center).square())
                variance[to] = spread.where(weights > 0, 0).sum(0)
                if isinstance(encoding.distribution, Poisson):
                    log_rate[to] = (batch.posterior_mean(solution.posterior)[at] * x).sum(-1)
    if isinstance(encoding.distribution, Poisson):
        _warn_of_tails(model, int((mean[:, 0].log() > log_rate + math.log(_SKEWED)).sum()))
    mean = mean * encoding.target_scale + encoding.applied[2]
    return Prediction(mean.squeeze(-1), variance.sqrt().squeeze(-1) * encoding.target_scale)


def _warn_of_tails(model: Model, rows: int) -> None:
    if rows:
        remedy = ", or fit with fallback=0" if model.fallback else ""
        warnings.warn(
            f"for {counted(rows, 'row')}, rare huge rates make the mean over {_SKEWED} times the "
            f"typical rate; give more of each task's rows{remedy}",
            stacklevel=6,
        )


def _sources(model: Model, asked: Tasks, given: Tasks | None) -> Iterator[tuple[Tasks, np.ndarray]]:
    """Tasks to solve, with the position of each asked task among them, or −1.

    A task of which nothing is given joins with no rows, so that it still learns from its group.
    """
    everyone = np.arange(len(asked))
    unseen = dataclasses.replace(asked, _lengths=0 * asked._lengths)
    if given is None:
        yield unseen, everyone
    elif not (asked.task and given.task):
        if len(given) > 1 or len(asked) > 1:
            raise ValueError(
                f"with several tasks, both tables need the column {model.encoding.task[0]!r}"
            )
        yield given, everyone
    else:
        pairs = zip(given._labels, asked._labels, strict=True)
        labels = [np.array([*map(columns.text, (*a, *b))], dtype=object) for a, b in pairs]
        nodes = number_nodes(labels)
        found = nodes[-1][len(given) :]
        new = found >= len(given)
        if not np.isin(nodes[0, len(given) :], nodes[0, : len(given)]).any():
            warnings.warn(
                f"the given rows are of {listed(given.names)}, so they say nothing of "
                f"{listed(asked.names)}, which the prior alone predicts",
                stacklevel=6,
            )
        if given._estimates is None:
            kept = np.concatenate([np.ones(len(given), dtype=bool), new])
            lengths = np.concatenate([given._lengths, 0 * found[new]])
            joined = tuple(level[kept] for level in labels)
            yield dataclasses.replace(given, _labels=joined, _lengths=lengths), found
            return
        if not new.all():
            yield given, np.where(new, -1, found)
        if new.any():
            yield unseen, np.where(new, everyone, -1)


def _moments(model: Model, x: Tensor, part: Component, at: Tensor) -> tuple[Tensor, Tensor]:
    """The target's mean and variance (rows, K) under one Gaussian part of the posterior."""
    encoding, likelihood = model.encoding, model.encoding.distribution
    center = (part.mean[at].unflatten(1, (encoding.predictors, -1)) * x[:, None]).sum(-1)
    covariance = part.covariance.of_predictors(x, at, encoding.predictors)
    covariance.diagonal(dim1=-2, dim2=-1).clamp_(min=0)
    if isinstance(likelihood, Linear):
        noise = part.noise_variance[at].sqrt() * encoding.has_noise
        likelihood = records.changed(likelihood, noise=noise)
    return likelihood._predictive(center, covariance)
