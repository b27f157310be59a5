"""What `Fitted` holds for regression tasks."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.interface import Coefficients, Spreads, Summary, warn_of
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.matching import about_forgotten_tasks, about_misspelt_tasks
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.posterior import posterior
from torchbounds.fitting.regression.prediction import Predictor, about_unseen_features
from torchbounds.fitting.regression.storing import read_model
from torchbounds.fitting.regression.uncertainty.deferred import Uncertainty
from torchbounds.fitting.regression.uncertainty.draws import Draws, only_the_fitted
from torchbounds.fitting.regression.uncertainty.shared_effects import tabulated
from torchbounds.fitting.regression.uncertainty.spreads import estimated_spreads
from torchbounds.fitting.regression.words import (
    coefficient_in_words,
    correlation_lines,
    spread_in_words,
)
from torchbounds.fitting.results import Posterior, Prediction
from torchbounds.io.names import listed
from torchbounds.priors.base import Prior
from torchbounds.runs import stored
from torchbounds.runs.folder import Run


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionModel:
    """The fitted mixed model, with what the past tasks say of its uncertainty. It is a `Model`."""

    prior: Prior
    summary: Summary
    mixed: MixedModel
    coefficients: Coefficients
    uncertainty: Uncertainty

    @classmethod
    def stored(cls, saved: stored.Stored) -> Self:
        mixed, document = read_model(saved), Run(saved.folder).result_of(runs.documents.FitResult)
        result, no_errors = document.plain(), np.full(mixed.encoding.size, np.nan)
        coefficients = result.get("coefficients", tabulated(mixed, no_errors))
        summary = Summary.stored(document, saved.folder)
        uncertainty = Uncertainty.stored(saved.folder, result, mixed)
        return cls(saved.prior, summary, mixed, coefficients, uncertainty)

    @property
    def encoding(self) -> Encoding:
        return self.mixed.encoding

    def estimates(self) -> dict[str, Any]:
        mixed = self.mixed
        return {
            "units": mixed.units,
            "loc": torch.from_numpy(mixed.in_table_units(mixed.moments[0])),
            "noise": mixed.noise,
            "noise_spread": mixed.population.noise.spread,
            "fallback": mixed.fallback,
            "coefficients": self.coefficients,
        }

    def for_a_learner(self) -> tuple[Tensor | None, int | None]:
        mixed, n = self.mixed, len(self.encoding.scale)
        if mixed.units == "table" and not mixed.is_shifted:
            return None, None
        (shape, picked, shift), (matrix, offset) = mixed.covered, self.encoding.to_table()
        offsets = (matrix @ shift + offset).reshape(-1, n).T
        offsets = offsets if mixed.is_shifted else offsets[:, :1]
        return torch.from_numpy(np.c_[(matrix @ picked)[:n, : shape[-1]], offsets]), shape[-1]

    def level_covariances(self) -> dict[str, Tensor]:
        return self.mixed.level_covariances()

    def spreads(self) -> Spreads:
        return self.uncertainty.spreads or estimated_spreads(self.mixed)

    def posterior(self, tasks: Tasks, device: torch.device) -> Posterior:
        dataset = self.mixed.dataset(tasks, device)
        warn_of(self._about_replaced_rows(dataset))
        return posterior(self.mixed, dataset, self._mean_root(), self._draws)

    def predict(
        self, asked: Tasks, given: Tasks | None, population: bool, point: bool, device: torch.device
    ) -> Prediction:
        if point:
            raise ValueError("point=True is for few-shot heads, from fit(…, exchangeable=True)")
        memory = self.uncertainty.memory
        if memory is not None:
            warn_of(about_unseen_features(self.encoding, asked, memory.unseen.numpy()))
        if population:
            memory = None
        elif memory is None:
            warn_of(about_forgotten_tasks(self.uncertainty.past, asked, given))
        else:
            warn_of(about_misspelt_tasks(memory, asked, given))
            if given:
                warn_of(self._about_replaced_rows(self.mixed.dataset(given, device)))
        predictor = Predictor(self.mixed, asked, given, memory, device)
        return predictor.predict(self._mean_root(), self._draws)

    def lines(self) -> list[tuple[str, str]]:
        noise, summary = self.mixed.noise, self.summary
        return [
            *((name, coefficient_in_words(x)) for name, x in self.coefficients.items()),
            *(
                (f"SD of {name} by {level}", spread_in_words(x))
                for level, own in self.spreads().items()
                for name, x in own.items()
            ),
            *correlation_lines(self.mixed),
            *([] if noise is None else [("Noise", f"{noise:.4g}")]),
            ("Log-loss", f"{summary.log_loss:.8g} nats on {summary.tasks:,} past tasks"),
        ]

    def document(self, **for_plots: Any) -> "runs.documents.FitResult":
        levels, estimates = self.level_covariances(), self.estimates()
        fields = estimates | {
            "prior": stored.describe(self.prior),
            "features": self.encoding.features,
            "classes": self.encoding.classes,
            "loc": estimates["loc"].tolist(),
            "covariance": _finite(functools.reduce(torch.add, levels.values())),
            "level_covariances": {level: _finite(own) for level, own in levels.items()},
            "spreads": self.spreads(),
            "assumptions": {"likelihood": self.encoding.likelihood},
        }
        return runs.documents.FitResult.model_validate(fields | self.summary.plain() | for_plots)

    def _about_replaced_rows(self, dataset: Dataset) -> list[str]:
        memory = self.uncertainty.memory
        if memory is None or not (names := memory.without_their_past(dataset)):
            return []
        return [
            f"the rows given for the past tasks {listed(names)} replace the rows that were "
            "fitted; to use both, pass the past rows too"
        ]

    def _mean_root(self) -> Tensor:
        """A root (D, p) of the shared effects' covariance. The earliest runs have none."""
        if (memory := self.uncertainty.memory) is not None:
            return memory.mean_root
        draws = None
        with contextlib.suppress(ValueError):  # A run that has lost its draws still predicts.
            draws = self._draws()
        roots = (draws or only_the_fitted(self.mixed)).roots
        return torch.cat([*roots], 1) / math.sqrt(len(roots))

    def _draws(self) -> Draws | None:
        return self.uncertainty.draws


def _finite(matrix: Tensor) -> list[list[float | None]]:
    """JSON has no infinity."""
    return [[x if x < math.inf else None for x in row] for row in matrix.tolist()]
