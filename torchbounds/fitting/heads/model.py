"""What `Fitted` holds for few-shot heads, and its place in a run folder."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.heads import prediction
from torchbounds.fitting.heads.episodes import Episodes, embeddings
from torchbounds.fitting.interface import Spreads, Summary
from torchbounds.fitting.results import Posterior, Prediction
from torchbounds.io.names import listed
from torchbounds.priors import MultivariateGaussian
from torchbounds.runs import stored
from torchbounds.runs.folder import Run
from torchbounds.runs.ownership import FACTOR

ASSUMPTIONS = {"likelihood": "softmax", "exchangeable": True}
NO_BOUND = "No regret bound covers a few-shot head"


class Columns(NamedTuple):
    task: list[str]
    target: str
    features: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class HeadModel:
    """One zero-mean Gaussian prior for the 1 + n weights of every class. It is a `Model`."""

    prior: MultivariateGaussian
    summary: Summary
    columns: Columns
    temperature: float

    @classmethod
    def stored(cls, saved: stored.Stored) -> Self:
        result = Run(saved.folder).result_of(runs.documents.HeadsResult)
        prior, columns = read_prior(saved)
        return cls(prior, Summary.stored(result, saved.folder), columns, result.temperature)

    @functools.cached_property
    def encoding(self) -> Encoding:
        """It only reads tables, so it has no classes and changes no units."""
        task, target, features = self.columns
        ones = np.ones(1 + len(features))
        return Encoding("softmax", task, target, dict.fromkeys(features), None, 0 * ones, ones)

    def estimates(self) -> dict[str, Any]:
        loc = torch.zeros_like(self.prior.scale_tril[0])
        return {"units": "table", "loc": loc, "exchangeable": True, "temperature": self.temperature}

    def for_a_learner(self) -> tuple[None, None]:
        return None, None

    def level_covariances(self) -> dict[str, Tensor]:
        return {self.columns.task[-1]: self.prior.scale_tril @ self.prior.scale_tril.T}

    def spreads(self) -> Spreads:
        return {}

    def lines(self) -> list[tuple[str, str]]:
        shape, features = self.summary.covariance_model, len(self.columns.features)
        loss = self.summary.log_loss
        return [
            ("Prior", f"{shape} covariance for heads on {features:,} features"),
            ("Log-loss", f"{loss:.4g} nats a row on past tasks' later rows, not a bound"),
        ]

    def document(self, **for_plots: Any) -> "runs.documents.HeadsResult":
        """Without the matrices, which can have millions of entries."""
        fields = {"units": "table", "features": self.encoding.features, **self.summary.plain()}
        fields |= {"temperature": self.temperature, "assumptions": ASSUMPTIONS}
        return runs.documents.HeadsResult(**fields, **for_plots)

    def posterior(self, tasks: Tasks, device: torch.device) -> Posterior:
        episodes = Episodes.of(tasks)
        modes = prediction.modes(self.prior.scale_tril.to(device), episodes)
        classes, labels = list(episodes.labels.categories), tasks._label_columns()
        return Posterior(tasks.names, modes, None, classes, labels, self.encoding.features)

    def predict(
        self, asked: Tasks, given: Tasks | None, population: bool, point: bool, device: torch.device
    ) -> Prediction:
        if given is None:
            raise ValueError("a head learns its classes from examples, so pass them as given=")
        task_of_row = self._match(asked, given)[asked._owners]
        factor, episodes = self.prior.scale_tril.to(device), Episodes.of(given)
        temperature = 0.0 if point else self.temperature
        chances = prediction.chances(factor, episodes, embeddings(asked), task_of_row, temperature)
        order = np.argsort(asked._order)
        mean = chances[torch.as_tensor(order, device=device)]
        deviation = (mean * (1 - mean)).clamp(min=0).sqrt()
        labels = asked._label_columns(asked._owners[order])
        return Prediction(mean, deviation, list(episodes.labels.categories), labels)

    def _match(self, asked: Tasks, seen: Tasks) -> np.ndarray:
        """The position of each asked task among those that have given rows."""
        if asked.task and seen.task:
            match = pd.Index(seen.names).get_indexer(pd.Index(asked.names))
        elif len(asked) == len(seen) == 1:
            match = np.zeros(1, int)
        else:
            raise ValueError(
                f"with several tasks, both tables need the column {self.columns.task[0]!r}"
            )
        if lacking := [name for name, at in zip(asked.names, match, strict=True) if at < 0]:
            raise ValueError(
                f"no rows are given for {listed(lacking)}, so there are no classes to predict; "
                f"the given rows are of {listed(seen.names)}"
            )
        return match


def write_prior(run: Run, prior: MultivariateGaussian, columns: Columns, converged: bool) -> None:
    """The factor is too large for JSON, so it has a file beside `prior.json`."""
    document = {
        "family": prior.family,
        "parameters": {},
        "files": {"scale_tril": FACTOR},
        "assumptions": ASSUMPTIONS,
        "converged": converged,
        "heads": columns._asdict(),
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
