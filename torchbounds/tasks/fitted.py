"""The result of `fit`."""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from torchbounds.devices import entry_point, resolve_device
from torchbounds.io.atomic import read_json
from torchbounds.priors.base import Prior
from torchbounds.runs import stored
from torchbounds.runs.readable import Readable
from torchbounds.tasks import prediction
from torchbounds.tasks.model import Model
from torchbounds.tasks.storing import read_model

_SEARCH_FACTS = ("log_loss", "tasks", "rows", "converged", "message", "covariance_model")


def warn_of(diagnostics: Iterable[str], wrappers: int = 1) -> None:
    """Warn on behalf of the caller's caller, beyond the caller's decorators."""
    for warning in diagnostics:
        warnings.warn(warning, stacklevel=3 + wrappers)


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
    _model: Model = dataclasses.field(repr=False)

    def _lines(self) -> list[tuple[str, str]]:
        names = [
            f"{label}: {n}" for label in self.classes or () for n in self.features
        ] or self.features
        weights = zip(names, self.loc.flatten(), self.covariance.diagonal().sqrt(), strict=True)
        return [
            *((name, f"mean {mean:.4g}, deviation {spread:.4g}") for name, mean, spread in weights),
            *([] if self.noise is None else [("Noise", f"{self.noise:.4g}")]),
            ("Log-loss", f"{self.log_loss:.8g} nats on {self.tasks:,} past tasks"),
            *(("Choice", choice) for choice in self.choices),
            ("Search", self.message),
            *(("Warning", warning) for warning in self.warnings),
        ]

    @classmethod
    @entry_point
    @torch.inference_mode(False)
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """The result that a finished `fit` stored in its run folder."""
        saved = stored.Stored.read(run)
        model, path = read_model(saved), saved.folder / "result.json"
        if not path.exists():
            raise ValueError(f"{saved.folder} has no result.json; resume the fit to finish it")
        result = read_json(path)
        try:
            facts = {name: result[name] for name in _SEARCH_FACTS}
            facts |= {name: tuple(result[name]) for name in ("choices", "warnings")}
        except KeyError as error:
            raise ValueError(f"{path} lacks the key {error}") from error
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
    @torch.inference_mode(False)
    def posterior(self, rows: Any, *, device: str | torch.device = "cpu") -> prediction.Posterior:
        """The mean and covariance of each new task's weights, given its rows.

        `rows` is a frame, a path or a `Tasks` with the columns that were fitted. One task needs no
        task column. The moments are exact where `certify` is, and otherwise those of the best Q.
        """
        tasks = self._model.encoding.read(rows, unnamed=True)
        warn_of(tasks.warnings, wrappers=2)
        return prediction.posterior(self._model, tasks, resolve_device(device))

    @entry_point
    @torch.inference_mode(False)
    def predict(
        self, rows: Any, given: Any = None, *, device: str | torch.device = "cpu"
    ) -> prediction.Prediction:
        """The predictive mean and standard deviation of each row's target.

        Args:
            rows: A frame or a path with the features. Any target in it is ignored.
            given: Rows already seen, as for `posterior`, matched to `rows` by the task column.
                A task with none is predicted from the prior, and from its group's rows if nested.
                The past tasks' rows are not kept, so pass them here to predict for those tasks.
        """
        encoding = self._model.encoding
        asked = encoding.read(rows, targets=False, unnamed=True)
        if asked.warnings:
            problem = asked.warnings[0].removeprefix("left out ")
            raise ValueError(f"cannot predict {problem}")
        nothing = given is None or (isinstance(given, pd.DataFrame) and not len(given))
        seen = None if nothing else encoding.read(given, unnamed=True)
        warn_of(seen.warnings if seen else (), wrappers=2)
        return prediction.predict(self._model, asked, seen, resolve_device(device))


def _finite(matrix: Tensor) -> list[list[float | None]]:
    """JSON has no infinity."""
    return [[x if x < math.inf else None for x in row] for row in matrix.tolist()]


def as_json(result: Fitted) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result) if field.name != "_model"]
    return {name: getattr(result, name) for name in names} | {
        "prior": stored.describe(result.prior),
        "loc": result.loc.tolist(),
        "covariance": _finite(result.covariance),
        "level_covariances": {k: _finite(v) for k, v in result.level_covariances.items()},
        "run": result.run and str(result.run),
        "assumptions": {"likelihood": result._model.encoding.likelihood},
    }
