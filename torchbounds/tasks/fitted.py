"""The result of `fit`."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.devices import entry_point, resolve_device
from torchbounds.io.names import listed
from torchbounds.priors.base import Prior
from torchbounds.runs import stored
from torchbounds.runs.folder import Run
from torchbounds.runs.readable import Readable
from torchbounds.tasks.correlations import correlation_lines
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.matching import about_forgotten_tasks, about_misspelt_tasks
from torchbounds.tasks.model import Model
from torchbounds.tasks.new_rows import read_like
from torchbounds.tasks.posterior import Posterior, posterior
from torchbounds.tasks.prediction import Prediction, Predictor, about_unseen_features
from torchbounds.tasks.storing import read_model
from torchbounds.tasks.uncertainty import spreads
from torchbounds.tasks.uncertainty.deferred import Uncertainty
from torchbounds.tasks.uncertainty.draws import Draws, only_the_fitted
from torchbounds.tasks.uncertainty.shared_effects import tabulated
from torchbounds.tasks.words import coefficient_in_words, spread_in_words

_SEARCH_FACTS = ("log_loss", "tasks", "rows", "converged", "message", "covariance_model")


def warn_of(diagnostics: Iterable[str], depth: int = 0) -> None:
    """Warn on behalf of whoever called the entry point, which is `depth` above the caller."""
    for warning in diagnostics:
        warnings.warn(warning, stacklevel=4 + depth)


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted(Readable):
    """A prior tuned on past tasks' rows. Its tensors are float64, on the CPU.

    Attributes:
        prior: The prior as a value for the rest of the library, with any fallback mixed in.
            A hierarchical one leaves it out, and for other nested tasks it is one task's prior.
        units: Those of `prior`: "table" for the gaussian family or a given `Prior`, and otherwise
            "standardized".
            Everything else is always in the table's units.
        features: The weights' names, the intercept first.
        classes: A softmax's K classes, or None.
        loc: The mean of the tuned component, (n,) or (K, n).
        covariance: Its full covariance, (n, n) or (K·n, K·n). Heavy tails can make it infinite.
            For a wrapped prior or your own, both are those of the nearest Gaussian.
        level_covariances: For each task column, the part of `covariance` that its level adds.
        noise: A linear model's standard deviation (the median task's), or None.
        noise_spread: The standard deviation of ln noise between tasks, which is 0 when pooled.
        fallback: The weight of the wide prior.
        log_loss: The learner's total on the past tasks, as `certify` gives it. Nested tasks are
            learned together within each outermost group.
        tasks, rows: How many were used.
        converged: False if the steps ran out, or the optimum lies at infinity or at zero noise.
            A singular covariance is an ordinary optimum.
        message: How the search ended.
        covariance_model: "scalar", "diagonal" or "full".
        choices: What was chosen and why.
        warnings: Reasons for doubt.
        run: The run folder, if there is one.
        coefficients: Each shared effect's `estimate` and `standard_error`, which is None if the
            effect was not fitted or the rows cannot tell it from another.

    Example:
        >>> table = pd.DataFrame({"school": list("aabbcc"), "score": [1, 3, 4, 6, 7, 9]})
        >>> fitted = tb.fit(tb.Tasks.from_formula("score ~ (1 | school)", table), "linear")
        >>> round(fitted.coefficients["intercept"]["estimate"], 3)  # the grand mean
        5.0
        >>> round(fitted.covariance.item(), 2)  # ANOVA's (18 − 2)/2
        8.0
    """

    prior: Prior
    units: str
    features: list[str]
    classes: list[str] | None
    loc: Tensor
    covariance: Tensor = dataclasses.field(repr=False)
    level_covariances: dict[str, Tensor] = dataclasses.field(repr=False)
    noise: float | None
    noise_spread: float
    fallback: float
    log_loss: float
    tasks: int
    rows: int
    converged: bool
    message: str
    covariance_model: str
    choices: tuple[str, ...]
    warnings: tuple[str, ...]
    run: Path | None
    coefficients: dict[str, dict[str, float | None]] = dataclasses.field(repr=False)
    _model: Model = dataclasses.field(repr=False)
    _uncertainty: Uncertainty = dataclasses.field(repr=False)

    @property
    def spreads(self) -> spreads.Spreads:
        """For each level and each weight that varies, its standard deviation between tasks.

        Each has an `estimate`, and the `low` and `high` of a 95% profile interval. Those are None
        beyond 12 spreads, and for priors other than the named Gaussians.
        """
        return self._uncertainty.spreads or spreads.estimates(self._model)

    def _lines(self) -> list[tuple[str, str]]:
        return [
            *((name, coefficient_in_words(x)) for name, x in self.coefficients.items()),
            *(
                (f"SD of {name} by {level}", spread_in_words(x))
                for level, own in self.spreads.items()
                for name, x in own.items()
            ),
            *correlation_lines(self._model),
            *([] if self.noise is None else [("Noise", f"{self.noise:.4g}")]),
            ("Log-loss", f"{self.log_loss:.8g} nats on {self.tasks:,} past tasks"),
            *(("Choice", choice) for choice in self.choices),
            ("Search", self.message),
            *(("Warning", warning) for warning in self.warnings),
        ]

    @classmethod
    @entry_point
    def load(cls, run: str | os.PathLike[str]) -> "Fitted":
        """The result that a finished `fit` stored in its run folder."""
        saved = stored.Stored.read(run)
        if saved.document.heads:
            from torchbounds.heads.fitted import FittedHeads

            return FittedHeads._stored(saved)
        model = read_model(saved)
        result = Run(saved.folder).result_of(runs.documents.FitResult).plain()
        facts = {name: result[name] for name in _SEARCH_FACTS}
        facts |= {name: tuple(result[name]) for name in ("choices", "warnings")}
        unknown = tabulated(model, np.full(model.encoding.size, np.nan))
        facts["coefficients"] = result.get("coefficients", unknown)
        facts["_uncertainty"] = Uncertainty.stored(saved.folder, result, model)
        return cls._of(model, saved.prior, run=saved.folder, **facts)

    @classmethod
    def _of(cls, model: Model, prior: Prior, **facts: Any) -> Self:
        encoding, levels = model.encoding, model.level_covariances()
        return cls(
            prior=prior,
            units=model.units,
            features=encoding.features,
            classes=encoding.classes,
            loc=torch.from_numpy(model.in_table_units(model.moments[0])),
            covariance=torch.stack([*levels.values()]).sum(0),
            level_covariances=levels,
            noise=model.noise,
            noise_spread=model.population.noise.spread,
            fallback=model.fallback,
            _model=model,
            **facts,
        )

    @entry_point
    def posterior(self, rows: Any, *, device: str | torch.device = "cpu") -> Posterior:
        """The mean and covariance of each new task's weights, given its rows.

        `rows` is a frame, a path or a `Tasks` with the columns that were fitted. One task needs no
        task column. The moments are exact where `certify` is, and otherwise those of the best Q.
        Only these rows count, so to update a past task, pass its past rows along with the new.
        """
        tasks = read_like(self._model.encoding, rows, unnamed=True)
        dataset = self._model.dataset(tasks, resolve_device(device))
        warn_of([*tasks.warnings, *self._about_replaced_rows(dataset)])
        return posterior(self._model, dataset, self._mean_root(), self._draws)

    @entry_point
    def predict(
        self,
        rows: Any,
        given: Any = None,
        population: bool = False,
        *,
        point: bool = False,
        device: str | torch.device = "cpu",
    ) -> Prediction:
        """The predictive mean and standard deviation of each row's target.

        Args:
            rows: A frame or a path with the features. Any target in it is ignored.
            given: Rows already seen, as for `posterior`, matched to `rows` by the task column.
                They take the place of what the fit learned of their tasks. A past task with none
                is predicted from what the fit learned, as is a new task in a past group.
            population: Ignore what the fit learned of single tasks and groups, so that a task
                without given rows is predicted as a new one. It is lme4's `re.form = NA`.
            point: For few-shot heads, use the posterior's mode alone.
        """
        if point:
            raise ValueError("point=True is for few-shot heads, from fit(…, exchangeable=True)")
        encoding = self._model.encoding
        asked = read_like(encoding, rows, targets=False, unnamed=True)
        if asked.warnings:
            problem = asked.warnings[0].removeprefix("left out ")
            raise ValueError(f"cannot predict {problem}")
        nothing = given is None or (isinstance(given, pd.DataFrame) and not len(given))
        seen = None if nothing else read_like(encoding, given, unnamed=True)
        warn_of(seen.warnings if seen else ())
        place, memory = resolve_device(device), self._uncertainty.memory
        if memory is not None:
            warn_of(about_unseen_features(encoding, asked, memory.unseen.numpy()))
        if population:
            memory = None
        elif memory is None:
            warn_of(about_forgotten_tasks(self._uncertainty.past, asked, seen))
        else:
            warn_of(about_misspelt_tasks(memory, asked, seen))
            warn_of(self._about_replaced_rows(self._model.dataset(seen, place)) if seen else ())
        predictor = Predictor(self._model, asked, seen, memory, place)
        return predictor.predict(self._mean_root(), self._draws)

    def _about_replaced_rows(self, dataset: Dataset) -> list[str]:
        memory = self._uncertainty.memory
        if memory is None or not (names := memory.without_their_past(dataset)):
            return []
        return [
            f"the rows given for the past tasks {listed(names)} replace the rows that were "
            "fitted; to use both, pass the past rows too"
        ]

    def _mean_root(self) -> Tensor:
        """A root (D, p) of the shared effects' covariance. The earliest runs have none."""
        if (memory := self._uncertainty.memory) is not None:
            return memory.mean_root
        draws = None
        with contextlib.suppress(ValueError):  # A run that has lost its draws still predicts.
            draws = self._draws()
        roots = (draws or only_the_fitted(self._model)).roots
        return torch.cat([*roots], 1) / math.sqrt(len(roots))

    def _draws(self) -> Draws | None:
        return self._uncertainty.draws

    def _document(self, **for_plots: Any) -> "runs.documents.FitResult":
        names = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        fields = {name: getattr(self, name) for name in names} | {
            "prior": stored.describe(self.prior),
            "loc": self.loc.tolist(),
            "covariance": _finite(self.covariance),
            "level_covariances": {k: _finite(v) for k, v in self.level_covariances.items()},
            "spreads": self.spreads,
            "run": self.run and str(self.run),
            "assumptions": {"likelihood": self._model.encoding.likelihood},
        }
        return runs.documents.FitResult.model_validate(fields | for_plots)


def _finite(matrix: Tensor) -> list[list[float | None]]:
    """JSON has no infinity."""
    return [[x if x < math.inf else None for x in row] for row in matrix.tolist()]
