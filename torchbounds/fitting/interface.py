"""What regression and few-shot heads both give to `Fitted`, and the checks that they share."""

import dataclasses
import inspect
import numbers
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.results import Posterior, Prediction
from torchbounds.priors import Prior

Coefficients = dict[str, dict[str, float | None]]
Spreads = dict[str, Coefficients]


@dataclasses.dataclass(frozen=True)
class Summary:
    """How a fit went. `Fitted` describes each field."""

    log_loss: float
    tasks: int
    rows: int
    converged: bool
    message: str
    covariance_model: str
    choices: tuple[str, ...]
    warnings: tuple[str, ...]
    run: Path | None

    @classmethod
    def stored(cls, result: "runs.documents.FitResult", folder: Path) -> Self:
        saved = {field.name: getattr(result, field.name, None) for field in dataclasses.fields(cls)}
        lists = {"choices": tuple(result.choices), "warnings": tuple(result.warnings)}
        return cls(**dict[str, Any](saved, **lists, run=folder))

    def plain(self) -> dict[str, Any]:
        """The fields as `result.json` holds them."""
        return vars(self) | {"run": self.run and str(self.run)}


class Model(Protocol):
    """A `RegressionModel` or a `HeadModel`. `Fitted` describes the members that it passes on."""

    @property
    def prior(self) -> Prior: ...

    @property
    def summary(self) -> Summary: ...

    @property
    def encoding(self) -> Encoding: ...

    def estimates(self) -> dict[str, Any]:
        """The fields of `Fitted` that differ from their defaults, with `units` and `loc`."""

    def for_a_learner(self) -> tuple[Tensor | None, int | None]:
        """The `units` and `varying` of a `LearnerSpec`."""

    def level_covariances(self) -> dict[str, Tensor]: ...

    def spreads(self) -> Spreads: ...

    def posterior(self, tasks: Tasks, device: torch.device) -> Posterior: ...

    def predict(
        self, asked: Tasks, given: Tasks | None, population: bool, point: bool, device: torch.device
    ) -> Prediction: ...

    def lines(self) -> list[tuple[str, str]]:
        """The estimates and the log-loss, each with a label, for the printout."""

    def document(self, **for_plots: Any) -> "runs.documents.FitResult":
        """The content of `result.json`."""


def warn_of(messages: Iterable[str]) -> None:
    """Issue each warning at the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("torchbounds."):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, stacklevel=level)


def require_one_of(value: object, name: str, allowed: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        words = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise ValueError(f"{name} must be {words}; got {value!r:.80}")


def require_tasks(tasks: Any) -> None:
    if not isinstance(tasks, Tasks):
        raise ValueError(
            f"tasks must be a Tasks, as from Tasks.from_frame; got {type(tasks).__name__}"
        )


def require_whole(value: Any, name: str, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")
