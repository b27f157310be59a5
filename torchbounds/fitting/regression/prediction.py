"""What a fitted prior says of new rows, given any earlier rows of their tasks."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.interface import warn_of
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.matching import sources
from torchbounds.fitting.regression.memory import Memory
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.uncertainty.draws import (
    Draws,
    intervals_on_demand,
    parts_under_draws,
)
from torchbounds.fitting.results import Prediction
from torchbounds.inference.solution import Factored
from torchbounds.inference.solve import Batch
from torchbounds.io.names import counted, listed
from torchbounds.likelihoods import Likelihood
from torchbounds.priors.common.covariance import Covariance, Diagonal

_SKEWED = 10
_ENTRIES = 2**22  # in the largest array of one block of rows


class _Part(NamedTuple):
    """One Gaussian in the posterior of each task in a batch."""

    share: Tensor  # (B,)
    mean: Tensor  # (B, D)
    covariance: Covariance
    shared_doubt: Covariance  # what the shared effects' own uncertainty adds to that
    noise_variance: Tensor  # (B,)


class _Mixture(NamedTuple):
    """Some rows' predictors, with the parts along the first axis."""

    to: Tensor  # the rows' places in the result
    shares: Tensor  # (parts, rows)
    mean: Tensor  # (parts, rows, K)
    covariance: Tensor  # (parts, rows, K, K)
    shared_doubt: Tensor  # (parts, rows, K, K)
    likelihood: Likelihood
    ends_in_fallback: bool  # whether the last part is the wide prior's


class Predictor:
    """Predicts the `asked` rows from those `given`, and from any `memory` of the past tasks."""

    def __init__(
        self,
        model: MixedModel,
        asked: Tasks,
        given: Tasks | None,
        memory: Memory | None,
        device: torch.device,
    ) -> None:
        self.model, self.asked, self.device = model, asked, device
        order = np.argsort(asked._order)
        self.rows, self.owner = asked._order[order], asked._owners[order]
        self.sources: list[tuple[MixedModel, Dataset, np.ndarray]] = []
        # The fallback is insurance for a task whose rows turn out odd. It has no say before any.
        without_fallback = dataclasses.replace(model, fallback=0.0)
        for tasks, places in sources(model, asked, given, memory):
            dataset, has_evidence = model.dataset(tasks, device), tasks._lengths > 0
            if tasks._remembered is not None:
                has_evidence |= tasks._remembered.positions >= 0
            groups = np.unique(dataset.nodes[0, places[places >= 0]])
            informed = np.isin(groups, dataset.nodes[0, has_evidence])
            for own, chosen in (model, groups[informed]), (without_fallback, groups[~informed]):
                if len(chosen):
                    self.sources.append((own, dataset.subset(chosen), places))

    def predict(self, mean_root: Tensor | None, draws: Callable[[], Draws | None]) -> Prediction:
        """`mean_root` is a root (D, p) of the shared effects' covariance, for the deviations."""
        (mean, variance), skewed = self._blank(2), 0
        root = mean.new_zeros(self.model.encoding.size, 0) if mean_root is None else mean_root
        for mixture in self._mixtures(root.to(self.device), None):
            likelihood = mixture.likelihood
            if mixture.ends_in_fallback and likelihood._mean_grows_with_variance:
                mixture = _with_tamed_fallback(mixture)
            to, shares, center, covariance, shared_doubt, *_ = mixture
            means, variances = likelihood._predictive(center, covariance)
            variances = variances + likelihood._added_variance(center, covariance, shared_doubt)
            weights = shares.unsqueeze(-1)
            mean[to] = middle = (weights * means).where(weights > 0, 0).sum(0)
            spread = weights * (variances + (means - middle).square())
            variance[to] = spread.where(weights > 0, 0).sum(0)
            if likelihood._mean_grows_with_variance:
                typical = (weights * center).where(weights > 0, 0).sum(0)
                skewed += int((middle.log() > typical + math.log(_SKEWED)).sum())
        _warn_of_tails(skewed)
        deviation = variance.sqrt().squeeze(-1) * self.model.encoding.target_scale
        later = intervals_on_demand(self.model, draws, self.quantiles)
        classes, labels = self.model.encoding.classes, self.asked._label_columns(self.owner)
        return Prediction(self._in_table_units(mean), deviation, classes, labels, later)

    def quantiles(self, draws: Draws, levels: list[float]) -> Tensor:
        targets = self._blank(len(levels))
        for to, shares, mean, covariance, shared_doubt, likelihood, _ in self._mixtures(
            None, draws
        ):
            for at, level in enumerate(levels):
                targets[at, to] = likelihood._quantile(
                    shares, mean, covariance + shared_doubt, level
                )
        return self._in_table_units(targets)

    def _blank(self, count: int) -> Tensor:
        shape = count, len(self.rows), self.model.encoding.predictors
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def _in_table_units(self, targets: Tensor) -> Tensor:
        encoding = self.model.encoding
        return (targets * encoding.target_scale + encoding.applied[2]).squeeze(-1)

    def _mixtures(self, mean_root: Tensor | None, draws: Draws | None) -> Iterator[_Mixture]:
        """Under all the draws, or without any under the fitted prior."""
        encoding = self.model.encoding
        for model, dataset, places in self.sources:
            for batch in dataset.batches:
                parts = list(_parts(model, dataset, batch, mean_root, draws))
                local = pd.Index(batch.tasks).get_indexer(places)[self.owner]
                wanted, each = np.flatnonzero(local >= 0), 1024 * len(encoding.classes or ())
                block = max(1, _ENTRIES // (encoding.size**2 + (64 + each) * len(parts)))
                for start in range(0, len(wanted), block):
                    some = wanted[start : start + block]
                    at, to = (torch.as_tensor(a, device=self.device) for a in (local[some], some))
                    shares = torch.stack([part.share[at] for part in parts])
                    predictors = self._predictors(self.rows[some], parts, at)
                    yield _Mixture(to, shares, *predictors, model.fallback > 0 and draws is None)

    def _predictors(
        self, rows: np.ndarray, parts: Sequence[_Part], at: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Likelihood]:
        encoding, exposure = self.model.encoding, self.asked._exposure
        classes, likelihood = encoding.predictors, encoding.distribution
        x = torch.as_tensor(encoding.inputs(self.asked, rows), device=self.device)
        weights = torch.stack([part.mean[at] for part in parts]).unflatten(-1, (classes, -1))
        mean = (weights * x[:, None]).sum(-1)
        covariance = torch.stack([part.covariance.of_predictors(x, at, classes) for part in parts])
        covariance.diagonal(dim1=-2, dim2=-1).clamp_(min=0)
        doubt = torch.stack([part.shared_doubt.of_predictors(x, at, classes) for part in parts])
        if exposure:
            mean += x.new_tensor(exposure.offset[rows, None]) / encoding.target_scale
        if likelihood._has_noise:
            variance = torch.stack([part.noise_variance[at] for part in parts])
            if exposure:
                variance /= x.new_tensor(exposure.weight[rows]) / encoding.weight_scale
            # Only a held-out estimate comes with its standard error.
            noisy = encoding.has_noise or self.asked.target is not None
            likelihood = likelihood._with_noise(variance.sqrt() * noisy)
        return mean, covariance, doubt, likelihood


def _parts(
    model: MixedModel, dataset: Dataset, batch: Batch, mean_root: Tensor | None, draws: Draws | None
) -> Iterator[_Part]:
    if draws is None:
        assert mean_root is not None
        posterior = batch.solve(dataset.placed(model.population, model.fallback), "bound").posterior
        for share, part in zip(batch.shares(posterior), posterior, strict=True):
            doubt = Factored(part.transfer(mean_root))
            yield _Part(share, part.mean, part.covariance, doubt, part.noise_variance)
        return
    for share, part, _, root in parts_under_draws(dataset, batch, model, draws):
        doubt = Factored(part.transfer(root))
        if part.marginals is None or model.varies.sum() > 1:
            yield _Part(share, part.mean, part.covariance, doubt, part.noise_variance)
            continue
        # With one varying weight, its own posterior is the whole of it.
        for own, mean, deviation in zip(*part.marginals(), strict=True):
            yield _Part(share * own[:, 0], mean, Diagonal(deviation), doubt, part.noise_variance)


def _with_tamed_fallback(mixture: _Mixture) -> _Mixture:
    """For a mean of exp(η), which the fallback's tails would decide at any share.

    The fallback counts as far as the task's rows make it more probable than not, and it is
    taken to be no wider than the fitted prior's parts.
    """
    shares, covariance = mixture.shares.clone(), mixture.covariance.clone()
    shares[-1] = (2 * shares[-1] - 1).clamp(min=0)
    covariance[-1] = covariance[-1].minimum(covariance[:-1].amax(0))
    return mixture._replace(shares=shares / shares.sum(0), covariance=covariance)


def _warn_of_tails(rows: int) -> None:
    if rows:
        message = (
            f"for {counted(rows, 'row')}, rare huge rates make the mean over {_SKEWED} times the "
            "typical rate; use interval(), or give more of each task's rows"
        )
        warn_of([message])


def about_unseen_features(encoding: Encoding, asked: Tasks, unseen: np.ndarray) -> list[str]:
    """A warning of rows that need an effect of which the past rows say nothing.

    `unseen` holds the combinations of features that were 0 in every past row, as columns.
    """
    if not unseen.size:
        return []
    rows = np.sort(asked._order)
    x = encoding.inputs(asked, rows)
    outside = x @ unseen @ unseen.T
    is_new = np.abs(outside) > 1e-5 * np.linalg.norm(x, axis=1, keepdims=True)
    if not is_new.any():
        return []
    names, affected = [encoding.features[at] for at in np.flatnonzero(is_new.any(0))], is_new.any(1)
    return [
        f"no past row had the combination of {listed(names)} that {counted(affected.sum(), 'row')} "
        f"here have, first {asked._table.place(int(rows[affected.argmax()]))}. Its effect is "
        "unknown, so those predictions and their intervals are arbitrary"
    ]
