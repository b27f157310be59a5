"""What a fitted prior says of new rows, given any earlier rows of their tasks."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.inference.solution import Component
from torchbounds.inference.solve import Batch
from torchbounds.io.names import counted
from torchbounds.likelihoods import Likelihood, Linear, Poisson
from torchbounds.numerics import records
from torchbounds.tasks import intervals
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.matching import sources
from torchbounds.tasks.model import Model
from torchbounds.tasks.uncertainty.draws import Draws

_SKEWED = 10
_ENTRIES = 2**22  # in the largest array of one block of rows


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
    _intervals: intervals.Intervals | None = dataclasses.field(default=None, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Central quantiles, (low, high), shaped like `mean`, with the prior's own uncertainty.

        They are of the target itself if it is a number or a count, of the true value in a
        meta-analysis, and of the probability for logistic and softmax targets.
        """
        return intervals.central(self._intervals, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each row: its task's labels, then `mean`, `deviation`, `low` and `high`."""
        source = intervals.required(self._intervals)
        starts = [f"{label}: " for label in source.model.encoding.classes or ()] or [""]
        names = [[x + end for end in ("mean", "deviation", "low", "high")] for x in starts]
        return intervals.frame(source, names, [self.mean, self.deviation, *self.interval(level)])


class _Mixture(NamedTuple):
    """Some rows' predictors, with the parts along the first axis."""

    to: Tensor  # the rows' places in the result
    shares: Tensor  # (parts, rows)
    mean: Tensor  # (parts, rows, K)
    covariance: Tensor  # (parts, rows, K, K)
    likelihood: Likelihood


class Predictor:
    def __init__(
        self, model: Model, asked: Tasks, given: Tasks | None, device: torch.device
    ) -> None:
        self.model, self.asked, self.device = model, asked, device
        order = np.argsort(asked._order)
        self.rows, self.owner = asked._order[order], asked._owners[order]
        self.sources: list[tuple[Dataset, np.ndarray]] = []
        for tasks, found in sources(model, asked, given):
            dataset = model.dataset(tasks, device)
            self.sources.append((dataset.subset(dataset.nodes[0, found[found >= 0]]), found))

    def predict(self, draws: Callable[[], Draws | None]) -> Prediction:
        mean, variance, skewed = *self._blank(2), 0
        for to, shares, center, covariance, likelihood in self._mixtures(None):
            means, variances = likelihood._predictive(center, covariance)
            weights = shares.unsqueeze(-1)
            mean[to] = middle = (weights * means).where(weights > 0, 0).sum(0)
            spread = weights * (variances + (means - middle).square())
            variance[to] = spread.where(weights > 0, 0).sum(0)
            if isinstance(likelihood, Poisson):
                typical = (weights * center).where(weights > 0, 0).sum(0)
                skewed += int((middle.log() > typical + math.log(_SKEWED)).sum())
        _warn_of_tails(self.model, skewed)
        deviation = variance.sqrt().squeeze(-1) * self.model.encoding.target_scale
        later = intervals.Intervals(self.model, draws, self.quantiles, self._labels)
        return Prediction(self._in_table_units(mean), deviation, later)

    def quantiles(self, draws: Draws, levels: list[float]) -> Tensor:
        found = self._blank(len(levels))
        for to, shares, mean, covariance, likelihood in self._mixtures(draws):
            for at, level in enumerate(levels):
                found[at, to] = likelihood._quantile(shares, mean, covariance, level)
        return self._in_table_units(found)

    def _labels(self) -> pd.DataFrame:
        return self.asked._label_frame(self.owner)

    def _blank(self, count: int) -> Tensor:
        shape = count, len(self.rows), self.model.encoding.predictors
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def _in_table_units(self, targets: Tensor) -> Tensor:
        encoding = self.model.encoding
        return (targets * encoding.target_scale + encoding.applied[2]).squeeze(-1)

    def _mixtures(self, draws: Draws | None) -> Iterator[_Mixture]:
        """Under the fitted prior, or under all the draws."""
        encoding = self.model.encoding
        for dataset, found in self.sources:
            for batch in dataset.batches:
                shares, parts = self._posterior(dataset, batch, draws)
                local = pd.Index(batch.tasks).get_indexer(found)[self.owner]
                wanted, each = np.flatnonzero(local >= 0), 1024 * len(encoding.classes or ())
                block = max(1, _ENTRIES // (encoding.size**2 + (64 + each) * len(parts)))
                for some in np.array_split(wanted, 1 + len(wanted) // block):
                    at, to = (torch.as_tensor(a, device=self.device) for a in (local[some], some))
                    yield _Mixture(to, shares[:, at], *self._predictors(self.rows[some], parts, at))

    def _posterior(
        self, dataset: Dataset, batch: Batch, draws: Draws | None
    ) -> tuple[Tensor, Sequence[Component]]:
        model = self.model
        if draws is None:
            parts = batch.solve(dataset.placed(model.population, model.fallback), "bound").posterior
            return batch.shares(parts), parts
        shares, parts = zip(*intervals.averaged(dataset, batch, model, draws), strict=True)
        return torch.stack(shares), parts

    def _predictors(
        self, rows: np.ndarray, parts: Sequence[Component], at: Tensor
    ) -> tuple[Tensor, Tensor, Likelihood]:
        encoding, exposure, classes = (
            self.model.encoding,
            self.asked._exposure,
            self.model.encoding.predictors,
        )
        x = torch.as_tensor(encoding.inputs(self.asked, rows), device=self.device)
        weights = torch.stack([part.mean[at] for part in parts]).unflatten(-1, (classes, -1))
        mean, likelihood = (weights * x[:, None]).sum(-1), encoding.distribution
        covariance = torch.stack([part.covariance.of_predictors(x, at, classes) for part in parts])
        covariance.diagonal(dim1=-2, dim2=-1).clamp_(min=0)
        if exposure:
            mean += (
                torch.as_tensor(exposure.offset[rows, None], device=x.device)
                / encoding.target_scale
            )
        if isinstance(likelihood, Linear):
            variance = torch.stack([part.noise_variance[at] for part in parts])
            if exposure:
                variance /= (
                    torch.as_tensor(exposure.weight[rows], device=x.device) / encoding.weight_scale
                )
            # Only a held-out estimate comes with its standard error.
            noisy = encoding.has_noise or self.asked.target is not None
            likelihood = records.changed(likelihood, noise=variance.sqrt() * noisy)
        return mean, covariance, likelihood


def _warn_of_tails(model: Model, rows: int) -> None:
    if rows:
        remedy = ", or fit with fallback=0" if model.fallback else ""
        warnings.warn(
            f"for {counted(rows, 'row')}, rare huge rates make the mean over {_SKEWED} times the "
            f"typical rate; use interval(), or give more of each task's rows{remedy}",
            stacklevel=5,
        )
