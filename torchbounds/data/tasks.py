"""Rows grouped into tasks."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from torchbounds.data import columns, estimates
from torchbounds.data.formulas.formula import Exposure, Formula
from torchbounds.devices import entry_point
from torchbounds.inference.summaries import Remembered
from torchbounds.io import pairing
from torchbounds.io.names import counted, listed
from torchbounds.io.tables import Table, read_table
from torchbounds.io.tables.frames import from_columns
from torchbounds.numerics.tensors import TensorLike, as_tensor


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tasks:
    """Past or new tasks, each with any number of rows. Build one with a `from_…` method.

    Tasks are kept in order of first appearance. The intercept, the scaling and the coding of
    categories are left to `fit`, so that new tasks can be read the way the past ones were.

    Attributes:
        task: The columns that name a task, outermost first.
        target: The column to predict.
        warnings: What was left out on reading, and what may have been misread.

    Example:
        >>> table = {"school": ["a", "a", "b"], "hours": [1.0, 2.5, 4.0], "score": [3, 5, 8]}
        >>> tasks = tb.Tasks.from_frame(table, task="school", target="score")
        >>> len(tasks), tasks.rows
        (2, 3)
    """

    task: tuple[str, ...]
    target: str | None
    warnings: tuple[str, ...]
    _table: Table
    _columns: dict[str, columns.Column]
    _labels: tuple[np.ndarray, ...]  # each task's label at each level
    _lengths: np.ndarray
    _order: np.ndarray  # positions in the table, sorted by task
    _estimates: estimates.Estimates | None = None
    _formula: Formula | None = None
    _exposure: Exposure | None = None
    _remembered: Remembered | None = None

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        task: str | Sequence[str],
        target: str,
        features: str | Sequence[str] | None = None,
    ) -> Self:
        """Tasks from a data frame with one row an observation.

        Args:
            task: The column that names each row's task. For nested tasks, several from the
                outermost in, as a list or as "lea/school". A label is read within its parent.
            target: The column to predict.
            features: By default all other columns but a row index and ids. Text and `category`
                columns are categorical. An empty list leaves the intercept alone.

        Rows with a missing value are left out, and `fit`, `compare` and `certify` warn of it.
        """
        table = columns.as_table(frame)
        levels, target = task_columns(table, task), table.column(str(target))
        if not levels:
            raise ValueError("task must name at least one column")
        notes: list[str] = []
        if features is None:
            chosen, notes = columns.default_features(table, (*levels, target))
        else:
            given = [features] if isinstance(features, str) else features
            chosen = [table.column(str(name)) for name in given]
        roles = pd.Index([*levels, target, *chosen])
        if roles.has_duplicates:
            raise ValueError(
                f"{roles[roles.duplicated()][0]!r} is named twice among the task, the target and "
                "the features"
            )
        tasks = cls._read(table, levels, target, chosen)
        return dataclasses.replace(tasks, warnings=(*notes, *tasks.warnings))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        task: str | Sequence[str],
        target: str,
        features: str | Sequence[str] | None = None,
        **reading: Any,
    ) -> Self:
        """`from_frame` for CSV, TSV, xlsx or Parquet.

        `reading` may give `delimiter`, `decimal`, `encoding`, `header` and `sheet`.
        """
        table = read_table(path, **reading)
        for note in table.notes:
            logging.getLogger("torchbounds").info(note)
        return cls.from_frame(table, task=task, target=target, features=features)

    @classmethod
    def from_formula(
        cls, formula: str, table: Any, standard_error: str | None = None, weights: str | None = None
    ) -> Self:
        """Tasks and their model in lme4's syntax: "score ~ age * sex + (1 + age | lea/school)".

        Terms outside the bars have one effect for all tasks, and those inside vary. `||` leaves
        out the correlations. `offset(…)` and `cbind(successes, failures)` are as in lme4.

        Args:
            table: A frame or a path.
            standard_error: The column with each target's known error, for a meta-analysis. If the
                formula names no group, each row is a task.
            weights: The column that divides a linear row's noise variance. Any other row counts
                that many times, so a logistic target may be the share of so many trials.
        """
        table = columns.as_table(table)
        model = Formula.checked(formula, table, standard_error, weights)
        table, exposure = model.applied(table, targets=True)
        task, target = task_columns(table, model.task), table.column(model.target)
        tasks = cls._read(table, task, target, list(model.syntax.variables), exposure=exposure)
        return dataclasses.replace(tasks, _formula=model)

    @classmethod
    @entry_point
    def from_arrays(
        cls, x: TensorLike, y: Any, task: Any, *, features: Sequence[str] | None = None
    ) -> Self:
        """Tasks from inputs (rows, n) with no intercept, targets (rows,) and labels (rows,).

        For nested tasks, `task` is (rows, levels), outermost first. Features are x1, x2, … unless
        named, here or by a frame; the other columns are called "y" and "task", or "task1",
        "task2", … if nested. A masked entry is missing.
        """
        if isinstance(x, pd.DataFrame) and features is not None:
            x = pairing.with_columns_of(features, x, "x")
        elif isinstance(x, pd.DataFrame) and all(isinstance(name, str) for name in x.columns):
            features = list(x.columns)
        rows = next((v for v in (x, y, task) if isinstance(v, pd.DataFrame | pd.Series)), None)
        if not isinstance(x, pd.DataFrame | pd.Series | np.ma.MaskedArray):
            x = as_tensor(x, "x").detach().cpu().double()
        inputs, targets, owners = (
            from_columns(pairing.with_rows_of(rows, values, name), name)
            for name, values in (("x", x), ("y", y), ("task", task))
        )
        if targets.shape[1] != 1 or not len(inputs) == len(targets) == len(owners):
            raise ValueError(
                "x must be (rows, n), y (rows,) and task (rows,) or (rows, levels); got "
                f"{tuple(np.shape(x))}, {tuple(np.shape(y))} and {tuple(np.shape(task))}"
            )
        names, levels = estimates.feature_names(features, inputs.shape[1]), _levels(owners, task)
        if taken := [name for name in names if name in (*levels, "y")]:
            raise ValueError(f"a feature cannot be called {taken[0]!r} here; use from_frame")
        frame = inputs.set_axis(names, axis=1).assign(y=targets[0], **levels)
        return cls.from_frame(frame, task=list(levels), target="y", features=names)

    @classmethod
    @entry_point
    def from_coefficients(
        cls,
        coefficients: TensorLike,
        *,
        standard_errors: TensorLike | None = None,
        covariances: TensorLike | None = None,
        features: Sequence[str] | None = None,
        task: Any = None,
    ) -> Self:
        """Tasks known only by estimates ŵ ~ N(w, C), for rows that cannot be shared.

        Args:
            coefficients: (tasks, n). Nothing is added: an intercept is one of the n.
            standard_errors, covariances: One of the two, of shape (tasks, n) or (tasks, n, n).
            features: The n names. A frame's column names are used by default.
            task: Distinct labels (tasks,), or (tasks, levels) if nested.

        Frames and Series are paired by their labels. A log-loss is that of the estimates, and no
        noise is fitted.
        """
        own, arguments = estimates.aligned(coefficients, standard_errors, covariances)
        known = estimates.Estimates.checked(*arguments)
        count, n = known.values.shape
        if features is None and isinstance(coefficients, pd.DataFrame):
            features = own
        names = estimates.feature_names(features, n)
        if (order := pairing.order_of(names, own, "coefficients")) != sorted(order):
            known = known.reordered(order)
        task = (
            np.arange(count) if task is None else pairing.with_rows_of(coefficients, task, "task")
        )
        if len(owners := from_columns(task, "task")) != count:
            raise ValueError(
                f"task must label all {count} tasks; got shape {tuple(np.shape(task))}"
            )
        levels = _levels(owners, task)
        tasks = cls._read(columns.as_table(levels), task_columns(None, list(levels)), None, [])
        if len(tasks) != count:
            raise ValueError("task must give each row of coefficients a label of its own")
        values = dict(zip(names, known.values.T, strict=True))
        return dataclasses.replace(tasks, _columns=values, _estimates=known)

    @classmethod
    def _read(
        cls,
        table: Table,
        task: Sequence[str],
        target: str | None,
        features: Sequence[str],
        categorical: Collection[str] | None = None,
        classes: Collection[str] = (),
        exposure: Exposure | None = None,
    ) -> Self:
        """Group a table's rows into tasks, leaving out those with a missing value.

        For new rows, `categorical` names the fit's columns of labels, and `classes` its classes.
        """
        table = functools.reduce(columns.with_distinct_labels, task, table)
        frame, values = table.frame, dict[str, columns.Column]()
        if not len(frame):
            raise ValueError(f"{table.name} has no rows")
        if task and target is not None:
            columns.refuse_outline(table, task[0])
        for name in features:
            read = columns.labels if name in (categorical or ()) else columns.numbers
            values[name] = (columns.numbers_or_labels if categorical is None else read)(
                table, table.column(name)
            )
        gaps = {name: np.asarray(pd.isna(column)) for name, column in values.items()}
        gaps |= {name: frame[name].isna().to_numpy() for name in task}
        if target is not None:
            gaps[target] = _missing_targets(table, target) & ~frame[target].isin(classes).to_numpy()
        if exposure is not None:
            gaps["the offset"] = np.isnan(exposure.offset)
            gaps["the weight, error or trials (or 0 there)"] = ~(exposure.weight > 0)
        missing = functools.reduce(np.logical_or, gaps.values(), np.zeros(len(frame), dtype=bool))
        kept, empty = np.flatnonzero(~missing), [name for name in gaps if gaps[name].any()]
        if not len(kept):
            raise ValueError(f"every row of {table.name} has a missing value, in {listed(empty)}")
        levels = [frame[name].iloc[kept].to_numpy() for name in task] or [np.zeros(len(kept), int)]
        owner = number_nodes(levels)[-1]
        order, lengths = np.argsort(owner, kind="stable"), np.bincount(owner)
        first = order[np.cumsum(lengths) - lengths]
        notes = (_missing_note(table, task, missing, empty),) if empty else ()
        labels = tuple(level[first] for level in levels)
        tasks = cls(tuple(task), target, notes, table, values, labels, lengths, kept[order])
        tasks = dataclasses.replace(tasks, _exposure=exposure)
        return tasks if target is None else tasks._with_doubts(fresh=categorical is None)

    def _with_doubts(self, fresh: bool) -> Self:
        """With warnings of labels that may be gaps, and of `fresh` features that may be numbers."""
        features = {
            name: column.categories
            for name, column in self._columns.items()
            if fresh and isinstance(column, pd.Categorical)
        }
        labelled = dict[str, Any](zip(self.task, self._labels, strict=False)) | features
        targets = self._table.frame[self.target].iloc[self._order]
        if fresh and targets.dtype.kind == "O":
            labelled[str(self.target)] = targets.astype(str).unique()
        doubts = (*columns.label_notes(labelled), *columns.code_notes(self._table, features))
        return dataclasses.replace(self, warnings=(*self.warnings, *doubts))

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        sizes = f"{counted(len(self), 'task')}, {counted(self.rows, 'row')}"
        return f"Tasks({sizes}, target={self.target!r}, features={self.features})"

    @property
    def rows(self) -> int:
        """How many rows are used."""
        return len(self._order)

    @property
    def features(self) -> list[str]:
        """The columns that predict the target, before any coding of categories."""
        return list(self._columns)

    @property
    def formula(self) -> str | None:
        """The model in lme4's syntax, if the tasks were read with one."""
        return self._formula.text if self._formula else None

    @property
    def names(self) -> list[str]:
        """Each task's label. Nested labels are joined by "/"."""
        return self._names(np.arange(len(self)))

    def _names(self, tasks: np.ndarray, depth: int | None = None) -> list[str]:
        levels = [map(columns.text, level[tasks]) for level in self._labels[:depth]]
        return ["/".join(path) for path in zip(*levels, strict=True)]

    @property
    def _owners(self) -> np.ndarray:
        """The task index of each row in `_order`, of shape (rows,)."""
        return np.repeat(np.arange(len(self)), self._lengths)

    def _label_columns(self, tasks: np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        """These tasks' labels, by the name of each task column."""
        return {name: labels[tasks] for name, labels in zip(self.task, self._labels, strict=False)}

    def _with_rows(self, kept: np.ndarray) -> Self:
        """The tasks with only the `kept` rows of `_order`. A task that has none is dropped."""
        lengths = np.bincount(self._owners[kept], minlength=len(self))
        labels, order = tuple(level[lengths > 0] for level in self._labels), self._order[kept]
        return dataclasses.replace(
            self, _labels=labels, _lengths=lengths[lengths > 0], _order=order
        )

    @functools.cached_property
    def _nodes(self) -> np.ndarray:
        """Each task's node at each level of nesting, of shape (levels, tasks)."""
        return number_nodes(self._labels)


def task_columns(table: Table | None, task: str | Sequence[str]) -> list[str]:
    if isinstance(task, str):
        task = [task] if table and task in table.frame.columns else task.split("/")
    names = [str(name) for name in (task if isinstance(task, Sequence) else [task])]
    columns.refuse_deep_nesting(len(names))
    return [table.column(name) for name in names] if table else names


def number_nodes(levels: Sequence[np.ndarray]) -> np.ndarray:
    """Labels as numbers in order of first appearance, each read within its parent."""
    nodes: list[np.ndarray] = []
    for level in levels:
        codes, distinct = pd.factorize(level)
        if distinct.dtype == object:
            codes = pd.factorize(np.array(list(map(columns.text, distinct)), object))[0][codes]
        nodes.append(pd.factorize(nodes[-1] * len(distinct) + codes)[0] if nodes else codes)
    return np.stack(nodes)


def _levels(owners: pd.DataFrame, given: Any) -> dict[str, pd.Series]:
    if owners.shape[1] == 1 and np.ndim(given) == 1:
        return {"task": owners[0]}
    return {f"task{depth + 1}": owners[depth] for depth in owners}


def _missing_targets(table: Table, target: str) -> np.ndarray:
    try:
        return np.isnan(columns.numbers(table, target))
    except ValueError:
        # Whether text is a class or a mistake depends on the likelihood, which comes later.
        return table.frame[target].isna().to_numpy()


def _missing_note(table: Table, task: Sequence[str], missing: np.ndarray, empty: list[str]) -> str:
    owners = table.frame.loc[missing, list(task)].dropna().drop_duplicates()
    names = ["/".join(map(columns.text, path)) for path in owners.itertuples(index=False)]
    return (
        f"left out {counted(int(missing.sum()), 'row')} of {len(missing):,} with missing values "
        f"in {listed(empty)}"
        + (f", from the tasks {listed(names)}" if names else "")
        + f"; the first is {table.place(int(missing.argmax()))}"
    )
