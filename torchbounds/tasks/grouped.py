"""Rows grouped into tasks."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from torchbounds.devices import entry_point
from torchbounds.io.names import counted, listed
from torchbounds.io.tables import Table, read_table
from torchbounds.numerics.tensors import TensorLike, as_tensor
from torchbounds.tasks import columns, estimates

MAX_DEPTH = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tasks:
    """Past or new tasks, each with any number of rows. Build one with a `from_…` method.

    Tasks are kept in order of first appearance. The intercept, the scaling and the coding of
    categories are left to `fit`, so that new tasks can be read the way the past ones were.

    Attributes:
        task: The columns that name a task, outermost first.
        target: The column to predict.
        warnings: What was left out on reading.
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
            features: By default all other columns but a row index. Text and `category` columns
                are categorical. An empty list leaves the intercept alone.

        Rows with a missing value are left out, and `fit`, `compare` and `certify` warn of it.
        """
        table = columns.as_table(frame)
        levels, target = task_columns(table, task), table.column(str(target))
        if not levels:
            raise ValueError("task must name at least one column")
        notes = []
        if features is None:
            others = [name for name in table.frame.columns if name not in (*levels, target)]
            chosen = [name for name in others if not columns.is_row_index(table, name)]
            skipped = [name for name in others if name not in set(chosen)]
            notes = [f"{listed(skipped)} looks like a row index, so it is not a feature"]
            notes = notes if skipped else []
        else:
            given = [features] if isinstance(features, str) else features
            chosen = [table.column(str(name)) for name in given]
        roles = pd.Index([*levels, target, *chosen])
        if roles.has_duplicates:
            raise ValueError(
                f"{roles[roles.duplicated()][0]!r} is named twice among the task, the target and "
                "the features"
            )
        found = cls._read(table, levels, target, chosen)
        return dataclasses.replace(found, warnings=(*notes, *found.warnings))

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
        return cls.from_frame(table, task=task, target=target, features=features)

    @classmethod
    @entry_point
    def from_arrays(
        cls, x: TensorLike, y: Any, task: Any, *, features: Sequence[str] | None = None
    ) -> Self:
        """Tasks from inputs (rows, n) with no intercept, targets (rows,) and labels (rows,).

        For nested tasks, `task` is (rows, levels), outermost first. Features are x1, x2, … unless
        named; the other columns are called "y" and "task", or "task1", "task2", … if nested.
        """
        inputs = as_tensor(x, "x").detach().cpu().double().numpy()
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
        targets, owners = _array(y), _array(task)
        shapes_fit = inputs.ndim == 2 and targets.ndim == 1 and owners.ndim in (1, 2)
        if not shapes_fit or not len(inputs) == len(targets) == len(owners):
            raise ValueError(
                "x must be (rows, n), y (rows,) and task (rows,) or (rows, levels); got "
                f"{inputs.shape}, {targets.shape} and {owners.shape}"
            )
        names, levels = estimates.feature_names(features, inputs.shape[1]), _levels(owners)
        if taken := [name for name in names if name in (*levels, "y")]:
            raise ValueError(f"a feature cannot be called {taken[0]!r} here; use from_frame")
        frame = pd.DataFrame(inputs, columns=names, copy=False).assign(y=targets, **levels)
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

        A log-loss is then that of the estimates, and no noise is fitted.
        """
        if features is None and isinstance(coefficients, pd.DataFrame):
            features = [str(name) for name in coefficients.columns]
        known = estimates.Estimates.checked(coefficients, standard_errors, covariances)
        count, n = known.values.shape
        owners = np.arange(count) if task is None else _array(task)
        if owners.ndim not in (1, 2) or len(owners) != count:
            raise ValueError(f"task must label all {count} tasks; got shape {owners.shape}")
        levels = _levels(owners)
        found = cls._read(columns.as_table(levels), task_columns(None, list(levels)), None, [])
        if len(found) != count:
            raise ValueError("task must give each row of coefficients a label of its own")
        values = dict(zip(estimates.feature_names(features, n), known.values.T, strict=True))
        return dataclasses.replace(found, _columns=values, _estimates=known)

    @classmethod
    def _read(
        cls,
        table: Table,
        task: Sequence[str],
        target: str | None,
        features: Sequence[str],
        categorical: Collection[str] | None = None,
        classes: Collection[str] = (),
    ) -> Self:
        """`categorical` names the columns of labels, and `classes` a softmax's, once a fit has."""
        table = functools.reduce(columns.with_distinct_labels, task, table)
        frame, found = table.frame, dict[str, columns.Column]()
        if not len(frame):
            raise ValueError(f"{table.name} has no rows")
        for name in features:
            read = columns.labels if name in (categorical or ()) else columns.numbers
            found[name] = (columns.numbers_or_labels if categorical is None else read)(
                table, table.column(name)
            )
        gaps = {name: np.asarray(pd.isna(column)) for name, column in found.items()}
        gaps |= {name: frame[name].isna().to_numpy() for name in task}
        if target is not None:
            gaps[target] = _missing_targets(table, target) & ~frame[target].isin(classes).to_numpy()
        missing = functools.reduce(np.logical_or, gaps.values(), np.zeros(len(frame), dtype=bool))
        kept, empty = np.flatnonzero(~missing), [name for name in gaps if gaps[name].any()]
        if not len(kept):
            raise ValueError(f"every row of {table.name} has a missing value, in {listed(empty)}")
        levels = [frame[name].to_numpy()[kept] for name in task] or [np.zeros(len(kept), int)]
        owner = number_nodes(levels)[-1]
        order, lengths = np.argsort(owner, kind="stable"), np.bincount(owner)
        first = order[np.cumsum(lengths) - lengths]
        notes = (_missing_note(table, task, missing, empty),) if empty else ()
        labels = tuple(level[first] for level in levels)
        return cls(tuple(task), target, notes, table, found, labels, lengths, kept[order])

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        sizes = f"{counted(len(self), 'task')}, {counted(self.rows, 'row')}"
        return f"Tasks({sizes}, target={self.target!r}, features={list(self._columns)})"

    @property
    def rows(self) -> int:
        """How many rows are used."""
        return len(self._order)

    @property
    def names(self) -> list[str]:
        """Each task's label. Nested labels are joined by "/"."""
        return self._names(np.arange(len(self)))

    def _names(self, tasks: np.ndarray, depth: int | None = None) -> list[str]:
        levels = [map(columns.text, level[tasks]) for level in self._labels[:depth]]
        return ["/".join(path) for path in zip(*levels, strict=True)]

    @functools.cached_property
    def _nodes(self) -> np.ndarray:
        return number_nodes(self._labels)


def task_columns(table: Table | None, task: str | Sequence[str]) -> list[str]:
    if isinstance(task, str):
        task = [task] if table and task in table.frame.columns else task.split("/")
    names = [str(name) for name in (task if isinstance(task, Sequence) else [task])]
    if len(names) > MAX_DEPTH:
        raise ValueError(f"tasks are nested {len(names)} deep; the limit is {MAX_DEPTH}")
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


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)


def _levels(owners: np.ndarray) -> dict[str, Any]:
    if owners.ndim == 1:
        return {"task": owners}
    return {f"task{depth}": level for depth, level in enumerate(owners.T, 1)}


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
