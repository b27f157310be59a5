"""The results of `posterior`, `predict` and `compare`, for regression and for few-shot heads."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.devices import entry_point
from torchbounds.numerics.algebra import diagonal
from torchbounds.runs.readable import Readable

CLEAR = 2.0  # the standard errors by which one prior must beat another


@dataclasses.dataclass(frozen=True)
class Intervals:
    """Quantiles that are worked out on demand from the rows, which a pickle leaves behind."""

    quantiles: Callable[[list[float]], Tensor] | None = None  # at these levels, stacked

    def __reduce__(self) -> tuple[Any, ...]:
        return Intervals, ()


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Each task's weights given its rows, in the table's units, under the fitted prior.

    Attributes:
        names: The tasks, in order of first appearance.
        mean: (tasks, n), or (tasks, K, n) for a softmax. For few-shot heads it is the mode, to
            copy into `nn.Linear`, and a class that a task lacks has the intercept −∞.
        covariance: (tasks, n, n), or (tasks, K·n, K·n). None for few-shot heads.
        classes: A softmax's K classes, or None.
    """

    names: list[str] = dataclasses.field(repr=False)
    mean: Tensor
    covariance: Tensor | None
    classes: list[str] | None
    _labels: dict[str, np.ndarray] = dataclasses.field(repr=False)  # each task's, by task column
    _weight_names: list[str] = dataclasses.field(repr=False)
    _intervals: Intervals | None = dataclasses.field(default=None, repr=False)
    # What the shared effects' own uncertainty adds to each weight's variance.
    _shared_variance: Tensor | float = dataclasses.field(default=0.0, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Each weight's central quantiles, (low, high), shaped like `mean`.

        They average over the priors that the past tasks leave plausible, so they are wider than
        `covariance` says, and need not be centred on `mean`.
        """
        return _central(self._intervals, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each task: its labels, then each weight with `_deviation`, `_low`, `_high`.

        Unlike `covariance`, the deviation includes the uncertainty of the shared effects.
        Few-shot heads have a row for each class of each task: its labels, `class` and weights.
        """
        if self.covariance is None:
            return self._frame_of_heads()
        ends = "", "_deviation", "_low", "_high"
        names = [name + end for name in self._weight_names for end in ends]
        deviation = (diagonal(self.covariance).clamp(min=0) + self._shared_variance).sqrt()
        return _frame(self._labels, names, [self.mean, deviation, *self.interval(level)])

    def _frame_of_heads(self) -> pd.DataFrame:
        modes = self.mean.cpu()
        task, column = np.nonzero(modes[..., 0].isfinite().numpy())
        labels = pd.DataFrame({name: own[task] for name, own in self._labels.items()})
        classes = {"class": np.array(self.classes)[column]}
        heads = _frame(classes, self._weight_names, [modes[task, column]])
        return pd.concat([labels, heads], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The posterior predictive distribution of each row's target, in the table's units.

    Attributes:
        mean: (rows,): the target, its probability of being 1, or its rate. For a softmax,
            (rows, K): the probability of each class.
        deviation: The standard deviation of the target, with the noise and the uncertainty
            of the task's weights and of the shared effects. It has the shape of `mean`.
        classes: A softmax's K classes, or None.
    """

    mean: Tensor
    deviation: Tensor
    classes: list[str] | None
    _labels: dict[str, np.ndarray] = dataclasses.field(repr=False)  # each row's, by task column
    _intervals: Intervals | None = dataclasses.field(default=None, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Central quantiles, (low, high), shaped like `mean`, with the prior's own uncertainty.

        They are of the target itself if it is a number or a count, of the true value in a
        meta-analysis, and of the probability for logistic and softmax targets.
        """
        return _central(self._intervals, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each row: its task's labels, then `mean`, `deviation`, `low` and `high`.

        A softmax has those for each class, and few-shot heads have only each class's `mean`.
        """
        columns = {"mean": self.mean}
        if self._intervals is not None:
            low, high = self.interval(level)
            columns |= {"deviation": self.deviation, "low": low, "high": high}
        starts = [f"{label}: " for label in self.classes or ()] or [""]
        names = [start + name for start in starts for name in columns]
        return _frame(self._labels, names, list(columns.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison(Readable):
    """The result of `compare`.

    Attributes:
        results: Best first, each with its `name`, its held-out `log_loss` per task, its
            `difference` from the fitted prior's (positive is worse) and the paired
            `standard_error` of that. For few-shot heads they are per row, with an `accuracy`.
        helped: Whether the fitted prior beat N(0, 1), N(0, 2.5²) and complete pooling, each by
            more than two standard errors. Few-shot heads must beat both of their rivals.
        verdict: The conclusion in words.
        tasks, folds: How many there were.
        warnings: Reasons for doubt.
    """

    results: list[dict[str, Any]]
    helped: bool
    verdict: str
    tasks: int
    folds: int
    warnings: tuple[str, ...]

    def _lines(self) -> list[tuple[str, str]]:
        gap = "{difference:+.3g} ± {standard_error:.2g} from the fitted"
        text = "{log_loss:.6g} nats a task, " + gap
        if "accuracy" in self.results[0]:
            text = "{log_loss:.4g} nats a row, " + gap + "; {accuracy:.1%} right"
        ranked = [(entry["name"], text.format(**entry)) for entry in self.results]
        return [*ranked, ("Verdict", self.verdict), *(("Warning", w) for w in self.warnings)]


def conclude(
    rivals: list[dict[str, Any]], best_rival: str, unit: str, slack: float = 0.0
) -> tuple[bool, str]:
    """Whether the fitted prior clearly beat all these entries of `results`, and a sentence on it.

    `best_rival` introduces the first of them, and losses are in nats per `unit`. A gain within
    `slack` is only the searches' own tolerance.
    """
    close = [x for x in rivals if x["difference"] - CLEAR * x["standard_error"] <= slack]
    rival = (close or rivals)[0]
    name, gain = rival["name"], rival["difference"]
    gap = f"{abs(gain):.3g} ± {rival['standard_error']:.2g} nats a {unit}"
    if not close:
        return True, f"Tuning helped: the fitted prior beats {best_rival}, {name}, by {gap}."
    if gain < 0:
        return False, f"Tuning did not help: {name} does better, by {gap}."
    if gain == 0:
        return False, f"Tuning did not help: the fitted prior is the {name} one."
    return False, f"Tuning did not help measurably: its gain over {name}, {gap}, could be chance."


@entry_point
def _central(intervals: Intervals | None, level: float) -> tuple[Tensor, Tensor]:
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ValueError(f"level must be above 0 and below 1, such as 0.95; got {level!r}")
    if intervals is None or intervals.quantiles is None:
        raise ValueError("there are no intervals for a few-shot head, or for a pickled result")
    tail = (1 - float(level)) / 2
    low, high = intervals.quantiles([tail, 1 - tail])
    return low, high


def _frame(labels: dict[str, np.ndarray], names: list[str], values: list[Tensor]) -> pd.DataFrame:
    """The task columns, then the columns of the values (rows, k), taken from each in turn."""
    table = torch.stack([x.reshape(len(x), -1) for x in values], -1).flatten(1).cpu().numpy()
    return pd.concat([pd.DataFrame(labels), pd.DataFrame(table, columns=names)], axis=1)
