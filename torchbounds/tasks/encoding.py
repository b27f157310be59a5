"""From a table's own units to the standardised ones in which fitting happens, and back."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.inference.population import NestedGaussian
from torchbounds.io.names import listed
from torchbounds.likelihoods import LIKELIHOODS, Likelihood, Linear
from torchbounds.tasks import columns
from torchbounds.tasks.estimates import refuse_oversize
from torchbounds.tasks.grouped import Tasks

_FEW_CATEGORIES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Standardised inputs are (x − center)/scale, and linear targets likewise.

    Attributes:
        categories: Each feature column's levels, or None for numbers. The first is the baseline.
        center, scale: One entry a feature, the intercept's 0 and 1 first.
        target: None if the tasks were given as coefficients, which get no intercept.
        standardized: If not, inputs and targets are only divided by `target_scale`, which leaves
            the weights in the table's units.
        nesting: The prior has a level for each task column ("table"), for the tasks alone
            ("none"), or also for a root that all tasks share ("rooted").
    """

    likelihood: str
    task: list[str]
    target: str | None
    categories: dict[str, list[str] | None]
    classes: list[str] | None
    center: np.ndarray
    scale: np.ndarray
    target_center: float = 0.0
    target_scale: float = 1.0
    standardized: bool = True
    nesting: str = "table"

    @classmethod
    def learn(cls, tasks: Tasks, likelihood: str, fitting: bool = True) -> Self:
        task, rows, kind = list(tasks.task), tasks._order, LIKELIHOODS[likelihood]
        if tasks._estimates is not None:
            if kind._has_classes:
                raise ValueError("coefficients need a linear, logistic or Poisson likelihood")
            scale = 1 / tasks._estimates.typical()
            return cls(
                likelihood, task, None, dict.fromkeys(tasks._columns), None, 0 * scale, scale
            )
        assert tasks.target is not None
        categories = {name: _levels(column, rows) for name, column in tasks._columns.items()}
        classes = None
        if kind._has_classes:
            classes = _levels(columns.labels(tasks._table, tasks.target), rows) or []
            if len(classes) < 2:
                raise ValueError(f"a softmax needs two classes; {tasks.target!r} has {classes}")
        _check_size(tasks, categories, classes)
        moments = [(0.0, 1.0)]
        for name, levels in categories.items():
            moments += [_moments(v) for v in _coded(tasks, name, levels, rows)]
        center, scale = np.array(moments).T
        target = (0.0, 1.0)
        if kind is Linear:
            values = columns.numbers(tasks._table, tasks.target)[rows]
            if fitting and values.min() == values.max():
                raise ValueError(f"the target {tasks.target!r} is {values[0]:g} in every row")
            target = _moments(values)
        found = cls(likelihood, task, tasks.target, categories, classes, center, scale, *target)
        for name, spread in zip(found.features, scale, strict=True):
            # A weight's variance goes as the square of this ratio, which must stay a float.
            if abs(math.log10(target[1]) - math.log10(spread)) > 140:
                raise ValueError(
                    f"the weight of {name!r} would be too large or too small to hold; "
                    "rescale that feature or the target"
                )
        return found

    @property
    def features(self) -> list[str]:
        if self.target is None:
            return list(self.categories)
        names = ["intercept"]
        for name, levels in self.categories.items():
            plain = name if name != "intercept" else "intercept (column)"
            names += [plain] if levels is None else [f"{name}={level}" for level in levels[1:]]
        return names

    @property
    def predictors(self) -> int:
        return len(self.classes) if self.classes else 1

    @property
    def size(self) -> int:
        return self.predictors * len(self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one task's weights."""
        return (self.predictors, len(self.scale)) if self.classes else (len(self.scale),)

    @property
    def has_noise(self) -> bool:
        return isinstance(self.distribution, Linear) and self.target is not None

    @functools.cached_property
    def distribution(self) -> Likelihood:
        return LIKELIHOODS[self.likelihood]()

    @property
    def levels(self) -> list[str]:
        """The names of the prior's levels, outermost first."""
        named = {"table": self.task, "none": self.task[-1:], "rooted": ["all tasks", *self.task]}
        return named[self.nesting]

    @property
    def applied(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The inputs' center and scale, and the target's center, that are in use."""
        if self.standardized:
            return self.center, self.scale, self.target_center
        return 0 * self.center, np.full_like(self.scale, self.target_scale), 0.0

    def from_standardized(self) -> tuple[Tensor, Tensor]:
        """A and b such that the encoded weights are A w + b, for standardised w."""
        parts = np.eye(self.size), np.zeros(self.size)
        if not self.standardized:
            parts = dataclasses.replace(self, standardized=True).to_table()
        return torch.from_numpy(parts[0]), torch.from_numpy(parts[1])

    def isotropic(self, scale: float, depth: int = 1) -> NestedGaussian:
        """N(0, scale² I) in standardised units, for each task independently."""
        matrix, offset = self.from_standardized()
        return NestedGaussian(torch.stack([*[0 * matrix] * (depth - 1), scale * matrix]), offset)

    def to_table(self) -> tuple[np.ndarray, np.ndarray]:
        """A and b such that the weights in the table's units are A w + b."""
        center, scale, target_center = self.applied
        matrix, offset = np.diag(1 / scale), np.zeros(self.size)
        matrix[0] -= center / scale
        offset[0] = target_center
        return np.kron(np.eye(self.predictors), matrix * self.target_scale), offset

    def loss_offsets(self, tasks: Tasks) -> np.ndarray:
        """What to add to each task's standardised log-loss for the one in the table's units."""
        if tasks._estimates is not None:
            return tasks._estimates.log_volumes()
        return tasks._lengths * math.log(self.target_scale)

    def inputs(self, tasks: Tasks, rows: np.ndarray) -> np.ndarray:
        """Standardised inputs (rows, n) at these positions in the table."""
        parts = [] if self.target is None else [np.ones(len(rows))]
        for name, levels in self.categories.items():
            parts += _coded(tasks, name, levels, rows)
        return (np.stack(parts, 1) - self.applied[0]) / self.applied[1]

    def targets(self, tasks: Tasks) -> np.ndarray:
        """Standardised targets or class numbers, for every position in the table."""
        table, name, used = tasks._table, tasks.target, np.sort(tasks._order)
        assert name is not None

        def require(valid: np.ndarray, what: str) -> None:
            _require(valid[used], used, table.place, name, table.frame[name].iloc, what)

        if self.classes:
            codes = columns.labels(table, name).set_categories(self.classes).codes
            require(codes >= 0, f"is not one of the classes {listed(self.classes)}")
            return codes.astype(np.float64)
        support = self.distribution._support
        values = (
            _binary(tasks, name) if support is constraints.boolean else columns.numbers(table, name)
        )
        require(
            support.check(torch.tensor(values, device="cpu")).numpy(), self.distribution._refusal
        )
        return (values - self.applied[2]) / self.target_scale

    def read(self, source: Any, *, targets: bool = True, unnamed: bool = False) -> Tasks:
        """New rows, read as the past ones were. If `unnamed`, one task needs no task column."""
        given = source if isinstance(source, Tasks) else None
        if given and len(given._columns) != len(self.categories):
            raise ValueError(
                f"the prior was fitted on the features {listed(list(self.categories))}, but these "
                f"tasks have {listed(list(given._columns))}"
            )
        if given and len(given.task) != len(self.task):
            raise ValueError(
                f"the prior was fitted on tasks named by {'/'.join(self.task)!r}, but these are "
                f"named by {'/'.join(given.task)!r}"
            )
        if targets and (self.target is None) != bool(given and given._estimates):
            kind = "coefficients" if self.target is None else "rows"
            raise ValueError(f"the prior was fitted on {kind}, so new tasks must be {kind} too")
        if given and given._estimates:
            if list(given._columns) != list(self.categories):
                raise ValueError(f"the coefficients must be {listed(self.features)}, in that order")
            return given
        table = given._table if given else columns.as_table(source)
        try:
            task = list(given.task) if given else [table.column(name) for name in self.task]
        except ValueError:
            if not unnamed or len(self.task) > 1:
                raise
            task = []
        target = table.column((given or self).target or "") if targets else None
        categorical = [name for name, levels in self.categories.items() if levels is not None]
        known = {table.column(name): self.categories[name] for name in categorical}
        for name, levels in (known | ({target: self.classes} if target else {})).items():
            table = columns.with_known_labels(table, name, levels) if levels else table
        features, classes = list(self.categories), self.classes or ()
        return Tasks._read(table, task, target, features, categorical, classes)


def _levels(column: columns.Column, rows: np.ndarray) -> list[str] | None:
    if not isinstance(column, pd.Categorical):
        return None
    return list(column.categories[np.unique(column.codes[rows])])


def _coded(tasks: Tasks, name: str, levels: list[str] | None, rows: np.ndarray) -> list[np.ndarray]:
    column = tasks._columns[name][rows]
    if levels is None:
        return [column]
    assert isinstance(column, pd.Categorical)
    codes = column.set_categories(levels).codes
    unseen = f"was not among the past tasks' values, {listed(levels)}"
    _require(codes >= 0, rows, tasks._table.place, name, tasks._columns[name], unseen)
    return [(codes == code).astype(np.float64) for code in range(1, len(levels))]


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation. A constant column becomes exactly 0."""
    if values.min() == values.max():
        return float(values[0]), 1.0
    center = float(values.mean())
    reach = float(np.abs(values - center).max())
    return center, reach * float(np.sqrt(np.mean(((values - center) / reach) ** 2)))


def _binary(tasks: Tasks, name: str) -> np.ndarray:
    """1, 0, or NaN for anything else."""
    column = tasks._table.frame[name]
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    found = columns.labels(tasks._table, name)
    known = dict.fromkeys(("1", "1.0", "yes", "true"), 1.0)
    known |= dict.fromkeys(("0", "0.0", "no", "false"), 0.0)
    values = [known.get(label.strip().lower(), np.nan) for label in found.categories]
    return np.array([*values, np.nan])[found.codes]


def _require(
    valid: np.ndarray,
    rows: np.ndarray,
    place: Callable[[int], str],
    name: str,
    cells: Any,
    what: str,
) -> None:
    if not valid.all():
        row = int(rows[valid.argmin()])
        raise ValueError(f"{place(row)}, column {name!r}: {columns.text(cells[row])!r:.80} {what}")


def _check_size(
    tasks: Tasks, categories: dict[str, list[str] | None], classes: list[str] | None
) -> None:
    sizes = {name: len(levels) for name, levels in categories.items() if levels is not None}
    features = 1 + len(categories) + sum(size - 2 for size in sizes.values())
    reasons = [f"{len(classes):,} classes"] if classes else []
    if sizes:
        widest = max(sizes, key=lambda name: sizes[name])
        reasons.append(f"{sizes[widest]:,} categories in {widest!r}")
        if sizes[widest] > max(tasks.rows / 2, _FEW_CATEGORIES):
            nearly = "" if sizes[widest] == tasks.rows else "nearly "
            raise ValueError(
                f"{widest!r} differs in {nearly}every row ({sizes[widest]:,} values in "
                f"{tasks.rows:,}, such as {listed(categories[widest] or [], 2)}); turn it into "
                "numbers, or leave it out of the features"
            )
    detail = f", from {' and '.join(reasons)}" if reasons else ""
    refuse_oversize(len(tasks), features * len(classes or [0]), detail)
