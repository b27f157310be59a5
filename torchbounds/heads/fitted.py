"""The result of `fit(…, exchangeable=True)`, and its place in a run folder."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.devices import entry_point, resolve_device
from torchbounds.heads import prediction
from torchbounds.heads.episodes import Episodes, embeddings
from torchbounds.io.names import listed
from torchbounds.priors import MultivariateGaussian
from torchbounds.runs import stored
from torchbounds.runs.folder import Run
from torchbounds.runs.ownership import FACTOR
from torchbounds.tasks.encoding import Encoding
from torchbounds.tasks.fitted import Fitted, warn_of
from torchbounds.tasks.new_rows import read_like

ASSUMPTIONS = {"likelihood": "softmax", "exchangeable": True}
NO_BOUND = "No regret bound covers a few-shot head"


@dataclasses.dataclass(frozen=True)
class Columns:
    task: list[str]
    target: str
    features: list[str]

    @property
    def encoding(self) -> Encoding:
        """It only reads tables, so it has no classes and changes no units."""
        ones, numeric = np.ones(1 + len(self.features)), dict.fromkeys(self.features)
        return Encoding("softmax", self.task, self.target, numeric, None, 0 * ones, ones)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The fields of `FittedHeads` that `result.json` holds."""

    log_loss: float
    temperature: float
    tasks: int
    rows: int
    converged: bool
    message: str
    covariance_model: str
    choices: tuple[str, ...]
    warnings: tuple[str, ...]


class FittedHeads(Fitted):
    """One zero-mean Gaussian prior for the weights of every class of a new task.

    `prior`, `loc` and `covariance` are of one class's 1 + n weights, and `classes` is None.
    `log_loss` is in nats a row, on the past tasks' later rows given their first. It is no bound.
    `temperature` multiplies the covariance of Laplace's approximation when predictions average.
    """

    exchangeable = True
    prior: MultivariateGaussian
    temperature: float
    _columns: Columns

    def __init__(
        self, prior: MultivariateGaussian, columns: Columns, outcome: Outcome, run: Path | None
    ) -> None:
        vars(self).update(
            vars(outcome),
            prior=prior,
            units="table",
            features=columns.encoding.features,
            classes=None,
            loc=torch.zeros_like(prior.scale_tril[0]),
            noise=None,
            noise_spread=0.0,
            fallback=0.0,
            run=run,
            coefficients={},
            _columns=columns,
        )

    def __repr__(self) -> str:
        return f"FittedHeads({self.covariance_model} covariance of {len(self.features):,} weights)"

    @functools.cached_property
    def covariance(self) -> Tensor:
        return self.prior.scale_tril @ self.prior.scale_tril.T

    @property
    def level_covariances(self) -> dict[str, Tensor]:
        return {self._columns.task[-1]: self.covariance}

    @property
    def spreads(self) -> dict[str, Any]:
        return {}

    @property
    def _model(self) -> NoReturn:
        raise ValueError(f"{NO_BOUND}, and its classes are not fixed; use predict with given rows")

    def _lines(self) -> list[tuple[str, str]]:
        features = len(self._columns.features)
        return [
            ("Prior", f"{self.covariance_model} covariance for heads on {features:,} features"),
            ("Log-loss", f"{self.log_loss:.4g} nats a row on past tasks' later rows, not a bound"),
            *(("Choice", choice) for choice in self.choices),
            ("Search", self.message),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def _document(self, **for_plots: Any) -> "runs.documents.HeadsResult":
        """Without the matrices, which can have millions of entries."""
        names = ["units", "features", *(field.name for field in dataclasses.fields(Outcome))]
        facts = {name: getattr(self, name) for name in names}
        facts |= {"run": self.run and str(self.run), "assumptions": ASSUMPTIONS}
        return runs.documents.HeadsResult(**facts, **for_plots)

    @classmethod
    def _stored(cls, saved: stored.Stored) -> Self:
        result = Run(saved.folder).result_of(runs.documents.HeadsResult)
        facts = {field.name: getattr(result, field.name) for field in dataclasses.fields(Outcome)}
        facts |= {name: tuple(facts[name]) for name in ("choices", "warnings")}
        return cls(*read_prior(saved), Outcome(**facts), saved.folder)

    @entry_point
    def posterior(  # type: ignore[override]
        self, rows: Any, *, device: str | torch.device = "cpu"
    ) -> prediction.Modes:
        """The mode of each new task's weights, which is a head to copy into `nn.Linear`."""
        tasks = read_like(self._columns.encoding, rows, unnamed=True)
        warn_of(tasks.warnings)
        given = Episodes.of(tasks)
        found = prediction.modes(self.prior.scale_tril.to(resolve_device(device)), given)
        columns = tasks._label_frame(), self.features
        return prediction.Modes(tasks.names, list(given.labels.categories), found, columns)

    @entry_point
    def predict(
        self,
        rows: Any,
        given: Any = None,
        population: bool = False,
        *,
        point: bool = False,
        device: str | torch.device = "cpu",
    ) -> prediction.Chances:
        """Each row's probability of each class of `given`, in sorted order.

        Args:
            rows, given: `Tasks`, frames or paths, matched by the task column. A class that is not
                among a task's own given rows has probability 0 there.
            population: Changes nothing, as a head is always learned from `given` alone.
            point: Use the posterior's mode, for which the prior was tuned. Otherwise average over
                Laplace's approximation to the posterior, narrowed by `temperature`.
        """
        if given is None:
            raise ValueError("a head learns its classes from examples, so pass them as given=")
        encoding = self._columns.encoding
        asked = read_like(encoding, rows, targets=False, unnamed=True)
        if asked.rows < len(asked._table.frame):
            raise ValueError(f"cannot predict {asked.warnings[0].removeprefix('left out ')}")
        seen = read_like(encoding, given, unnamed=True)
        warn_of(seen.warnings)
        if asked.task and seen.task:
            match = pd.Index(seen.names).get_indexer(pd.Index(asked.names))
        elif len(asked) == len(seen) == 1:
            match = np.zeros(1, int)
        else:
            raise ValueError(
                f"with several tasks, both tables need the column {encoding.task[0]!r}"
            )
        if lacking := [name for name, at in zip(asked.names, match, strict=True) if at < 0]:
            raise ValueError(
                f"no rows are given for {listed(lacking)}, so there are no classes to predict; "
                f"the given rows are of {listed(seen.names)}"
            )
        factor, episodes = self.prior.scale_tril.to(resolve_device(device)), Episodes.of(seen)
        x, temperature = embeddings(asked), 0.0 if point else self.temperature
        found = prediction.chances(factor, episodes, x, match[asked._owners], temperature)
        order = np.argsort(asked._order)
        mean = found[torch.as_tensor(order, device=found.device)]
        return prediction.Chances(
            mean,
            (mean * (1 - mean)).clamp(min=0).sqrt(),
            classes=list(episodes.labels.categories),
            _labels=asked._label_frame(asked._owners[order]),
        )


def write_prior(run: Run, prior: MultivariateGaussian, columns: Columns, converged: bool) -> None:
    """The factor is too large for JSON, so it has a file beside `prior.json`."""
    document = {
        "family": prior.family,
        "parameters": {},
        "files": {"scale_tril": FACTOR},
        "assumptions": ASSUMPTIONS,
        "converged": converged,
        "heads": vars(columns),
    }
    run.save_document(document, {FACTOR: prior.scale_tril})


def read_prior(saved: stored.Stored) -> tuple[MultivariateGaussian, Columns]:
    path, prior, heads = saved.folder / "prior.json", saved.prior, saved.document.heads
    if heads is None:
        raise ValueError(f"{path} is damaged: it lacks the key 'heads'")
    columns = Columns(heads.task, heads.target, heads.features)
    shape = (1 + len(columns.features),) * 2
    if not isinstance(prior, MultivariateGaussian) or prior.scale_tril.shape != shape:
        raise ValueError(f"{path} is damaged: its features do not match {FACTOR}")
    return prior, columns
