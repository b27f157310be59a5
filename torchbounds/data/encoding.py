"""From a table's own units to the standardised ones in which fitting happens, and back."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.data import columns
from torchbounds.data.estimates import refuse_oversize
from torchbounds.data.formulas.coding import Effects, Product, coded, feature_name
from torchbounds.data.formulas.formula import Formula, log_binomial
from torchbounds.data.targets import read_targets, require, require_formula_suits, trials_of
from torchbounds.data.tasks import Tasks
from torchbounds.inference.population import NestedGaussian
from torchbounds.io.names import listed
from torchbounds.likelihoods import LIKELIHOODS, Likelihood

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
        correlated: If given, whether a level's varying terms are, whatever the formula says.
        covariates: Without a formula, the columns whose effect is shared and does not vary.
        weight_scale: The weight of a linear row that has the standardised noise.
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
    formula: Formula | None = None
    correlated: bool | None = None
    covariates: list[str] = dataclasses.field(default_factory=list)
    weight_scale: float = 1.0

    @classmethod
    def learn(
        cls,
        tasks: Tasks,
        likelihood: str,
        fitting: bool = True,
        covariates: bool = False,
        correlated: bool | None = None,
    ) -> Self:
        """The encoding that standardises these tasks.

        `covariates` makes a column's effect shared if it is constant within every task.
        """
        task, rows, kind = list(tasks.task), tasks._order, LIKELIHOODS[likelihood]
        if tasks._estimates is not None:
            if kind._has_classes:
                raise ValueError("coefficients need a linear, logistic or Poisson likelihood")
            scale = 1 / tasks._estimates.typical()
            return cls(
                likelihood, task, None, dict.fromkeys(tasks._columns), None, 0 * scale, scale
            )
        assert tasks.target is not None
        require_formula_suits(tasks, kind())
        categories = {name: _levels(column, rows) for name, column in tasks._columns.items()}
        classes = None
        if kind._has_classes:
            classes = _classes(tasks, tasks.target)
            if len(classes) < 2:
                raise ValueError(f"a softmax needs two classes; {tasks.target!r} has {classes}")
        _check_size(tasks, categories, classes)
        encoding = cls(
            likelihood, task, tasks.target, categories, classes, np.zeros(0), np.zeros(0)
        )
        if tasks._formula:
            encoding = dataclasses.replace(encoding, formula=tasks._formula, correlated=correlated)
        elif covariates:
            encoding = dataclasses.replace(encoding, covariates=constant_within_tasks(tasks))
        refuse_oversize(len(tasks), len(encoding.products) * encoding.predictors)
        return encoding._with_units(tasks, fitting)

    def _with_units(self, tasks: Tasks, fitting: bool) -> Self:
        rows, exposure, effects = tasks._order, tasks._exposure, self.effects
        inputs = enumerate(self._unscaled(tasks, rows, self.products[1:]), 1)
        center, scale = np.array(
            [(0, 1), *(_moments(x, effects.can_center(at)) for at, x in inputs)]
        ).T
        shift, unit, weight = 0.0, 1.0, 1.0
        if self.distribution._has_noise:
            values = columns.numbers(tasks._table, self.target or "")[rows]
            values = values - exposure.offset[rows] if exposure else values
            if fitting and self.has_noise and values.min() == values.max():
                raise ValueError(f"the target {self.target!r} is {values[0]:g} in every row")
            shift, unit = _moments(values, 0 in effects.shared)
            if exposure:
                weight = float(exposure.weight[rows].mean()) if self.has_noise else unit**-2
        for name, spread in zip(self.features, scale, strict=True):
            # A weight's variance goes as the square of this ratio, which must stay a float.
            if not abs(math.log10(unit) - math.log10(spread)) <= 140:
                raise ValueError(
                    f"the weight of {name!r} would be too large or too small to hold; "
                    "rescale that feature or the target"
                )
        return dataclasses.replace(
            self,
            center=center,
            scale=scale,
            target_center=shift,
            target_scale=unit,
            weight_scale=weight,
        )

    @functools.cached_property
    def _layout(self) -> tuple[list[Product], Effects]:
        if self.formula:
            return self.formula.layout(self.categories, self.correlated)
        terms: list[tuple[str, ...]] = [(name,) for name in self.categories]
        if self.target is not None:
            terms.insert(0, ())  # the intercept
        products = list(coded(terms, self.categories))
        varying = [x for x in products if not (x and x[0][0] in self.covariates)]
        return products, Effects.of(products, products, [[varying]] * len(self.task))

    @property
    def products(self) -> list[Product]:
        return self._layout[0]

    @property
    def effects(self) -> Effects:
        return self._layout[1]

    def positions(self, features: list[int]) -> list[int]:
        """Where these features' weights lie in the flat vector of all weights."""
        return [row * len(self.scale) + at for row in range(self.predictors) for at in features]

    @functools.cached_property
    def pattern(self) -> Tensor:
        """1 where a level's covariance may be other than 0, (levels, D, D)."""
        pattern = np.zeros((len(self.task), self.size, self.size))
        for level, blocks in zip(pattern, self.effects.blocks, strict=True):
            for own in map(self.positions, blocks):
                level[np.ix_(own, own)] = 1
        return torch.from_numpy(pattern)

    @functools.cached_property
    def features(self) -> list[str]:
        return list(self.categories if self.target is None else map(feature_name, self.products))

    @functools.cached_property
    def weight_names(self) -> list[str]:
        return [f"{x}: {y}" for x in self.classes or () for y in self.features] or self.features

    @property
    def predictors(self) -> int:
        return len(self.classes) if self.classes else 1

    @property
    def size(self) -> int:
        return self.predictors * len(self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one task's weights."""
        return (self.predictors, len(self.scale)) if self.classes else (len(self.scale),)

    @property
    def has_noise(self) -> bool:
        known = self.target is None or (self.formula and self.formula.standard_error)
        return self.distribution._has_noise and not known

    @property
    def noise_scale(self) -> float:
        """The standardised noise's unit, for a row of weight 1."""
        return self.target_scale * math.sqrt(self.weight_scale)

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
            parts = self.to_table(standardized=True)
        return torch.from_numpy(parts[0]), torch.from_numpy(parts[1])

    def isotropic(self, scale: float, depth: int = 1) -> NestedGaussian:
        """N(0, scale² I) in standardised units, for each task independently."""
        matrix, offset = self.from_standardized()
        return NestedGaussian(torch.stack([*[0 * matrix] * (depth - 1), scale * matrix]), offset)

    def to_table(self, standardized: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A and b such that the weights in the table's units are A w + b, for encoded w."""
        own = self.center, self.scale, self.target_center
        center, scale, target_center = own if standardized else self.applied
        matrix, offset = np.diag(1 / scale), np.zeros(self.size)
        matrix[0] -= center / scale
        offset[0] = target_center
        return np.kron(np.eye(self.predictors), matrix * self.target_scale), offset

    def loss_offsets(self, tasks: Tasks) -> np.ndarray:
        """What to add to each task's standardised log-loss for the one in the table's units."""
        if tasks._estimates is not None:
            return tasks._estimates.log_volumes()
        offsets, rows = tasks._lengths * math.log(self.target_scale), tasks._order
        if tasks._exposure is None or tasks.target is None:
            return offsets
        weight = tasks._exposure.weight[rows]
        if self.distribution._has_noise:
            return (
                offsets
                - np.bincount(tasks._owners, np.log(weight / self.weight_scale), len(tasks)) / 2
            )
        if (trials := trials_of(tasks, self.distribution)) is None:
            return offsets
        orders = log_binomial(self.targets(tasks)[rows], trials[rows]) * weight / trials[rows]
        return offsets - np.bincount(tasks._owners, orders, len(tasks))

    def inputs(self, tasks: Tasks, rows: np.ndarray) -> np.ndarray:
        """Standardised inputs (rows, n) at these positions in the table."""
        parts = list(self._unscaled(tasks, rows, self.products))
        return (np.stack(parts, 1) - self.applied[0]) / self.applied[1]

    def _unscaled(
        self, tasks: Tasks, rows: np.ndarray, products: list[Product]
    ) -> Iterator[np.ndarray]:
        codes = {name: _codes(tasks, name, x, rows) for name, x in self.categories.items() if x}
        for product in products:
            parts = [
                tasks._columns[name][rows]
                if level is None
                else 1.0 * (codes[name] == (self.categories[name] or []).index(level))
                for name, level in product
            ]
            yield functools.reduce(np.multiply, parts) if parts else np.ones(len(rows))

    def targets(self, tasks: Tasks) -> np.ndarray:
        """Standardised targets or class numbers, for every position in the table."""
        values = read_targets(tasks, self.distribution, self.classes)
        return (values - self.applied[2]) / self.target_scale


def _levels(column: columns.Column, rows: np.ndarray) -> list[str] | None:
    if not isinstance(column, pd.Categorical):
        return None
    return list(column.categories[np.unique(column.codes[rows])])


def _classes(tasks: Tasks, target: str) -> list[str]:
    """A softmax's classes: those in the rows, or all that a `category` column declares."""
    dtype = tasks._table.frame[target].dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return list(dict.fromkeys(map(columns.text, dtype.categories)))
    return _levels(columns.labels(tasks._table, target), tasks._order) or []


def _codes(tasks: Tasks, name: str, levels: list[str], rows: np.ndarray) -> np.ndarray:
    column = tasks._columns[name][rows]
    assert isinstance(column, pd.Categorical)
    codes = column.set_categories(levels).codes
    unseen = f"was not among the past tasks' values, {listed(levels)}"
    require(codes >= 0, rows, tasks._table.place, name, tasks._columns[name], unseen)
    return codes


def constant_within_tasks(tasks: Tasks) -> list[str]:
    """The columns that differ between tasks, and never within one."""
    constant, task_ends = [], np.cumsum(tasks._lengths)[:-1] - 1
    for name, column in tasks._columns.items():
        values = column.codes if isinstance(column, pd.Categorical) else column
        if np.ptp(values[tasks._order[: tasks._lengths[0]]]):  # This spares most columns a pass.
            continue
        changes = np.diff(values[tasks._order]) != 0
        only_between_tasks = changes.sum() == changes[task_ends].sum()
        if changes.any() and only_between_tasks:
            constant.append(name)
    return constant


def _moments(values: np.ndarray, centered: bool) -> tuple[float, float]:
    """The mean and standard deviation, or 0 and the root mean square. A constant becomes 0."""
    if values.min() == values.max() and (centered or not values[0]):
        return float(values[0]), 1.0
    center = float(values.mean()) if centered else 0.0
    reach = float(np.abs(values - center).max())
    return center, reach * float(np.sqrt(np.mean(((values - center) / reach) ** 2)))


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
