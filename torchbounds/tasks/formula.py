"""A formula, applied to a table."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from torchbounds.formulas.coding import Categories, Effects, Product, coded
from torchbounds.formulas.expressions import Expression
from torchbounds.formulas.syntax import Syntax, Term, parse
from torchbounds.io.tables import Table
from torchbounds.tasks import columns
from torchbounds.tasks.estimates import MAX_WEIGHTS, refuse_oversize

ROW = "row"  # the task column of a meta-analysis that names none
LOGICAL = "False", "True"  # the levels of a true/false factor


class Exposure(NamedTuple):
    """What a formula adds to each position in the table."""

    offset: np.ndarray
    weight: np.ndarray  # with the trials, or one over the squared standard error, multiplied in
    trials: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """All that is stored of a formula.

    Attributes:
        groups: The columns that name each level's groups, outermost first.
        scalings: The mean and deviation that each `scale(…)` took from the past rows.
        logical: The variables that are true or false, which are coded as factors.
    """

    text: str
    standard_error: str | None
    weights: str | None
    groups: list[list[str]]
    scalings: dict[str, list[float]]
    logical: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def checked(cls, text: str, table: Table, standard_error: Any, weights: Any) -> Self:
        if standard_error is not None and weights is not None:
            raise ValueError("give standard_error or weights: a standard error is a weight already")
        groups = list({frozenset(x.group): list(x.group) for x in parse(text).varying}.values())
        if not groups and standard_error is None:
            raise ValueError(
                f"the formula must name the tasks, as in '{text:.200} + (1 | group)'; only with a "
                "standard error is each row a task of its own"
            )
        columns.refuse_deep_nesting(len(groups))
        named = [None if x is None else table.column(str(x)) for x in (standard_error, weights)]
        plain = cls(text, named[0], named[1], _nested(table, groups), {})
        logical = [name for name, x in plain.syntax.variables.items() if _is_logical(table, x)]
        return dataclasses.replace(plain, logical=plain._needing_both_levels(logical))

    def _needing_both_levels(self, logical: list[str]) -> list[str]:
        """Where a factor loses its first level, 1 and 0 code it already, under its own name."""
        categories = {name: LOGICAL if name in logical else None for name in self.syntax.variables}
        parts = [self.syntax.shared, *(part.terms for part in self.syntax.varying)]
        coding = (itertools.islice(coded(terms, categories), 100 * MAX_WEIGHTS) for terms in parts)
        used = {pair for products in coding for product in products for pair in product}
        return [name for name in logical if (name, LOGICAL[0]) in used]

    @classmethod
    def restored(cls, described: dict[str, Any]) -> Self:
        """A scaling that was lost would be taken from the new rows, without a word."""
        formula, needed = cls(**described), dict[str, list[float]]()
        syntax = formula.syntax
        for expression in (syntax.target, *syntax.offsets, *syntax.variables.values()):
            expression.evaluate(lambda name: np.zeros(2), needed)
        if lost := needed.keys() - formula.scalings.keys():
            raise ValueError(f"it lacks the mean and deviation of {min(lost)}")
        return formula

    @functools.cached_property
    def syntax(self) -> Syntax:
        return parse(self.text)

    @property
    def offsets(self) -> list[str]:
        return [offset.name for offset in self.syntax.offsets]

    @property
    def failures(self) -> str | None:
        return None if self.syntax.failures is None else self.syntax.failures.name

    @property
    def task(self) -> list[str]:
        """A name for each level, without the columns that name its parent."""
        pairs = zip([[], *self.groups], self.groups, strict=False)
        return [":".join(x for x in own if x not in outer) for outer, own in pairs] or [ROW]

    @property
    def target(self) -> str:
        name = self.syntax.target.name
        return name if self.failures is None else f"cbind({name}, {self.failures})"

    def describe(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: x for name, x in fields.items() if x or name != "logical"}

    def layout(
        self, categories: Categories, correlated: bool | None
    ) -> tuple[list[Product], Effects]:
        """The features, with an intercept first even if the formula leaves it at 0."""

        def features(terms: Sequence[Term]) -> list[Product]:
            found = list(itertools.islice(coded(terms, categories), 100 * MAX_WEIGHTS))
            refuse_oversize(0, len(found), " or more")
            return found

        shared, levels = features(self.syntax.shared), list[list[list[Product]]]()
        for group in map(set, self.groups):
            blocks: list[list[Product]] = []
            for part in (x for x in self.syntax.varying if set(x.group) == group):
                own = features(part.terms)
                blocks += [own] if part.correlated else [[x] for x in own]
            whole = [x for block in blocks for x in block]
            if len(set(whole)) < len(whole) or not whole:
                raise ValueError(
                    f"each of the terms that vary by {':'.join(sorted(group))!r} must be given "
                    "once, and there must be one; (x | g) has an intercept, and (0 + x | g) none"
                )
            levels.append({None: blocks, True: [whole], False: [[x] for x in whole]}[correlated])
        levels = levels or [[[()]]]
        products = list(dict.fromkeys([(), *shared, *(x for y in levels for z in y for x in z)]))
        return products, Effects.of(products, shared, levels)

    def applied(
        self, table: Table, targets: bool, usual_weight: float = 1.0
    ) -> tuple[Table, Exposure]:
        """The table with a column for each computed variable and each joint label.

        The exposure is NaN where anything that it needs is missing. Rows to predict that come
        without their weights get the `usual_weight`.
        """
        syntax, size = self.syntax, len(table.frame)
        made = {
            name: self._values(table, variable)
            for name, variable in syntax.variables.items()
            if variable.is_labels or not variable.is_column
        }
        made |= {name: self._truth(table, syntax.variables[name]) for name in self.logical}
        offset = sum((self._numbers(table, x) for x in syntax.offsets), np.zeros(size))
        weight, trials = np.ones(size), None
        if targets and self.standard_error:
            weight = _checked(table, self.standard_error, "above 0", lambda x: x > 1e-150) ** -2.0
        elif self.weights and (targets or self.weights in table.frame.columns):
            weight = trials = _checked(table, self.weights, "0 or more", lambda x: x >= 0)
            weight = weight if targets else np.where(weight > 0, weight, usual_weight)
        elif self.weights:
            weight = usual_weight * weight
        if targets and syntax.failures is not None:
            counts = [self._numbers(table, x) for x in (syntax.target, syntax.failures)]
            for count, name in zip(counts, (syntax.target.name, self.failures), strict=True):
                _require(table, str(name), count, (count >= 0) & (count % 1 == 0), "a count")
            trials = counts[0] + counts[1]
            made[self.target], weight = counts[0] / np.maximum(trials, 1), weight * trials
        elif targets and not syntax.target.is_column:
            made[self.target] = self._numbers(table, syntax.target)
        elif targets and syntax.target.is_labels:
            made[self.target] = self._values(table, syntax.target)
        frame = table.frame.assign(**made, **self._joint_labels(table))
        return dataclasses.replace(table, frame=frame), Exposure(offset, weight, trials)

    def _joint_labels(self, table: Table) -> dict[str, Any]:
        if not self.groups:
            return {ROW: np.arange(1, len(table.frame) + 1)}
        found = {}
        for name, outer, own in zip(self.task, [[], *self.groups], self.groups, strict=False):
            parts = [x for x in own if x not in outer]
            if len(parts) > 1 and all(_has(table, x) for x in parts):
                quoted = (_labels(table, x).rename_categories(_quoted) for x in parts)
                first, *others = (pd.Series(labels).astype(object) for labels in quoted)
                found[name] = first.str.cat(others, sep=":").to_numpy()
        return found

    def _truth(self, table: Table, variable: Expression) -> pd.Categorical:
        values = self._numbers(table, variable)
        _require(table, variable.name, values, np.isin(values, (0, 1)), "true or false")
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), LOGICAL)

    def _values(self, table: Table, variable: Expression) -> Any:
        if variable.is_labels:
            return _labels(table, variable.columns[0])
        return self._numbers(table, variable)

    def _numbers(self, table: Table, variable: Expression) -> np.ndarray:
        read = {name: columns.numbers(table, table.column(name)) for name in variable.columns}
        present = ~np.isnan([np.zeros(len(table.frame)), *read.values()]).any(0)
        values = np.broadcast_to(variable.evaluate(read.__getitem__, self.scalings), present.shape)
        if (bad := present & ~(np.abs(values) < 1e150)).any():
            row = int(bad.argmax())
            given = ", ".join(f"{name} = {x[row]:g}" for name, x in read.items())
            raise ValueError(f"{table.place(row)}: {variable.name} is {values[row]:g} at {given}")
        return np.where(present, values, np.nan)


def log_binomial(share: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """ln of the number of orders in which the successes can come."""
    counts = torch.from_numpy(np.stack([trials, share * trials, (1 - share) * trials]))
    whole, successes, failures = (counts + 1).lgamma().numpy()
    return whole - successes - failures


def _quoted(label: str) -> str:
    """A label that may be joined to others by colons, and still be told from them."""
    needs_quotes = ":" in label or label.startswith('"')
    return '"' + label.replace('"', '""') + '"' if needs_quotes else label


def _is_logical(table: Table, variable: Expression) -> bool:
    """Whether it is a comparison, or a column of true and false that is read as 1 and 0."""
    if not variable.is_column or variable.is_labels:
        return variable.is_comparison
    name = table.column(variable.columns[0])
    if table.frame[name].dtype.kind in "iuf":
        return False
    values = columns.numbers_or_labels(table, name)
    if isinstance(values, pd.Categorical):
        return False
    return all(label.strip().isalpha() for label in columns.labels(table, name).categories)


def _has(table: Table, name: str) -> bool:
    try:
        return bool(table.column(name))
    except ValueError:
        return False


def _labels(table: Table, name: str) -> pd.Categorical:
    name = table.column(name)
    return columns.labels(columns.with_distinct_labels(table, name), name)


def _checked(table: Table, name: str, what: str, valid: Any) -> np.ndarray:
    values = columns.numbers(table, table.column(name))
    _require(table, name, values, valid(values), what)
    return values


def _require(table: Table, name: str, values: np.ndarray, valid: np.ndarray, what: str) -> None:
    if (bad := ~valid & ~np.isnan(values)).any():
        row = int(bad.argmax())
        raise ValueError(f"{table.place(row)}: {name} must be {what}; got {values[row]:g}")


def _nested(table: Table, groups: list[list[str]]) -> list[list[str]]:
    """The groupings from the outermost in, if each lies within the one before."""
    if len(groups) < 2:
        return groups
    codes = pd.DataFrame({name: _labels(table, name).codes for own in groups for name in own})
    codes = codes[(codes >= 0).all(axis=1)]

    def count(names: Iterable[str]) -> int:
        return len(codes.drop_duplicates(list(set(names))))

    groups = sorted(groups, key=lambda own: (count(own), len(own)))
    for outer, inner in itertools.pairwise(groups):
        if count(outer + inner) > count(inner):
            a, b = ":".join(outer), ":".join(inner)
            raise ValueError(
                f"{a!r} and {b!r} are crossed: one {b} occurs under more than one {a}. Tasks are "
                f"independent here, so use lme4 for crossed factors. If the labels of {b!r} only "
                f"mean something within {a!r}, write (… | {a}/{b})"
            )
    return groups
