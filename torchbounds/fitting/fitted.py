"""The result of `fit`."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from torchbounds.data.new_rows import read_like
from torchbounds.devices import entry_point, resolve_device
from torchbounds.fitting.heads.model import HeadModel
from torchbounds.fitting.interface import Coefficients, Model, Spreads, warn_of
from torchbounds.fitting.regression.model import RegressionModel
from torchbounds.fitting.results import Posterior, Prediction
from torchbounds.inference.online.model import LearnerSpec
from torchbounds.priors.base import Prior
from torchbounds.runs.readable import Readable
from torchbounds.runs.stored import Stored


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(Readable):
    """A prior tuned on past tasks' rows. Its tensors are float64, on the CPU.

    For few-shot heads, every class of a new task has the same zero-mean Gaussian prior. `prior`,
    `loc` and `covariance` are then of one class's weights, and `log_loss` is no bound: it is in
    nats per row, on the past tasks' later rows given their first.

    Attributes:
        prior: The prior as a value for the rest of the library, with any fallback mixed in.
            A hierarchical one leaves it out, and for other nested tasks it is one task's prior.
            A sparse or given prior covers only the weights that vary. If it has no mean of its
            own, it is the prior of their departures from `loc`.
        units: Those of `prior`: "table" for the gaussian family or a given `Prior`, and otherwise
            "standardized". Everything else is always in the table's units.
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
        exchangeable: Whether this is a prior for few-shot heads.
        temperature: For few-shot heads, what multiplies the covariance of Laplace's approximation
            when predictions average over it. Otherwise None.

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
    noise: float | None = None
    noise_spread: float = 0.0
    fallback: float = 0.0
    log_loss: float
    tasks: int
    rows: int
    converged: bool
    message: str
    covariance_model: str
    choices: tuple[str, ...]
    warnings: tuple[str, ...]
    run: Path | None
    coefficients: Coefficients = dataclasses.field(default_factory=dict, repr=False)
    exchangeable: bool = dataclasses.field(default=False, repr=False)
    temperature: float | None = dataclasses.field(default=None, repr=False)
    _model: Model = dataclasses.field(repr=False)

    # A head's covariance can have millions of entries, so these wait until they are read.
    @functools.cached_property
    def level_covariances(self) -> dict[str, Tensor]:
        return self._model.level_covariances()

    @functools.cached_property
    def covariance(self) -> Tensor:
        return functools.reduce(torch.add, self.level_covariances.values())

    @property
    def spreads(self) -> Spreads:
        """For each level and each weight that varies, its standard deviation between tasks.

        Each has an `estimate`, and the `low` and `high` of a 95% profile interval. Those are None
        beyond 12 spreads, and for priors other than the named Gaussians.
        """
        return self._model.spreads()

    def _lines(self) -> list[tuple[str, str]]:
        return [
            *self._model.lines(),
            *(("Choice", choice) for choice in self.choices),
            ("Search", self.message),
            *(("Warning", warning) for warning in self.warnings),
        ]

    @classmethod
    @entry_point
    def load(cls, run: str | os.PathLike[str]) -> "Fitted":
        """The result that a finished `fit` stored in its run folder."""
        saved = Stored.read(run)
        if saved.document.heads:
            return cls._of(HeadModel.stored(saved))
        return cls._of(RegressionModel.stored(saved))

    @classmethod
    def _of(cls, model: Model) -> Self:
        return cls(
            prior=model.prior,
            features=model.encoding.features,
            classes=model.encoding.classes,
            **model.estimates(),
            **vars(model.summary),
            _model=model,
        )

    @entry_point
    def posterior(self, rows: Any, *, device: str | torch.device = "cpu") -> Posterior:
        """The mean and covariance of each new task's weights, given its rows.

        `rows` is a frame, a path or a `Tasks` with the columns that were fitted. One task needs no
        task column. The moments are exact where `certify` is, and otherwise those of the best Q.
        Only these rows count, so to update a past task, pass its past rows along with the new.
        Few-shot heads get the posterior's mode alone.
        """
        tasks = read_like(self._model.encoding, rows, unnamed=True)
        warn_of(tasks.warnings)
        return self._model.posterior(tasks, resolve_device(device))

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

        Few-shot heads learn from `given` alone, and give each row's probability of each of its
        classes, in sorted order. A class that a task's own given rows lack has probability 0.

        Args:
            rows: A frame or a path with the features. Any target in it is ignored.
            given: Rows already seen, as for `posterior`, matched to `rows` by the task column.
                They take the place of what the fit learned of their tasks. A past task with none
                is predicted from what the fit learned, as is a new task in a past group.
            population: Ignore what the fit learned of single tasks and groups, so that a task
                without given rows is predicted as a new one. It is lme4's `re.form = NA`.
            point: For few-shot heads, use the posterior's mode, for which the prior was tuned.
                Otherwise average over Laplace's approximation, narrowed by `temperature`.
        """
        encoding = self._model.encoding
        asked = read_like(encoding, rows, targets=False, unnamed=True)
        if asked.warnings:
            problem = asked.warnings[0].removeprefix("left out ")
            raise ValueError(f"cannot predict {problem}")
        nothing = given is None or (isinstance(given, pd.DataFrame) and not len(given))
        seen = None if nothing else read_like(encoding, given, unnamed=True)
        warn_of(seen.warnings if seen else ())
        return self._model.predict(asked, seen, population, point, resolve_device(device))

    def _learner_spec(self) -> LearnerSpec:
        units, varying = self._model.for_a_learner()
        return LearnerSpec(
            prior=self.prior,
            likelihood=self._model.encoding.likelihood,
            features=list(self.features),
            classes=self.classes,
            noise=self.noise,
            noise_spread=self.noise_spread,
            units=units,
            varying=varying,
            exchangeable=self.exchangeable,
        )
