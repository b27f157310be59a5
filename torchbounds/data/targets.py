"""A table's targets, as the numbers that a likelihood takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.distributions import constraints

from torchbounds.data import columns
from torchbounds.data.tasks import Tasks
from torchbounds.io.names import listed
from torchbounds.io.tables.conventions import YES_NO
from torchbounds.likelihoods import Likelihood

_ROUNDED_SHARE = 0.0051  # A share may have been written to two decimals.


def read_targets(tasks: Tasks, likelihood: Likelihood, classes: list[str] | None) -> np.ndarray:
    """Values or class numbers, for every position in the table."""
    table, name, used = tasks._table, tasks.target, np.sort(tasks._order)
    assert name is not None

    def refuse_unless(valid: np.ndarray, what: str) -> None:
        require(valid[used], used, table.place, name, table.frame[name].iloc, what)

    if classes:
        codes = columns.labels(table, name).set_categories(classes).codes
        refuse_unless(codes >= 0, f"is not one of the classes {listed(classes)}")
        return codes.astype(np.float64)
    binary = likelihood._support is constraints.boolean
    values = _binary(tasks, name) if binary else columns.numbers(table, name)
    valid = likelihood._support.check(torch.tensor(values, device="cpu")).numpy()
    if (trials := trials_of(tasks, likelihood)) is not None:
        whole = np.clip((values * trials).round(), 0, trials) / trials.clip(min=1e-300)
        shares = ~valid & (np.abs(whole - values) < _ROUNDED_SHARE) & (trials % 1 == 0)
        values, valid = np.where(shares, whole, values), valid | shares
    refuse_unless(valid, likelihood._refusal)
    return values


def counts_successes(tasks: Tasks) -> bool:
    """Whether the target is a formula's cbind(successes, failures)."""
    return bool(tasks._formula and tasks._formula.failures)


def has_two_values(tasks: Tasks) -> bool:
    """Whether the target takes exactly two values, as numbers or as labels."""
    assert tasks.target is not None
    try:
        values = columns.numbers(tasks._table, tasks.target)
    except ValueError:
        values = columns.labels(tasks._table, tasks.target).codes
    return len(np.unique(values[tasks._order])) == 2


def trials_of(tasks: Tasks, likelihood: Likelihood) -> np.ndarray | None:
    binary = likelihood._support is constraints.boolean
    return tasks._exposure.trials if binary and tasks._exposure else None


def require_formula_suits(tasks: Tasks, likelihood: Likelihood) -> None:
    formula, name = tasks._formula, likelihood.name
    if counts_successes(tasks) and likelihood._support is not constraints.boolean:
        raise ValueError(f"cbind(successes, failures) needs the logistic likelihood; got {name}")
    if formula and formula.standard_error and not likelihood._has_noise:
        raise ValueError(f"estimates with standard errors need the linear likelihood; got {name}")
    if formula and formula.offsets and likelihood._has_classes:
        raise ValueError("an offset shifts every class alike, so it means nothing in a softmax")


def _binary(tasks: Tasks, name: str) -> np.ndarray:
    """1, 0, or NaN for anything else."""
    column = tasks._table.frame[name]
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    labels = columns.labels(tasks._table, name)
    known = YES_NO | {"1": 1.0, "1.0": 1.0, "0": 0.0, "0.0": 0.0}
    values = [known.get(label.strip().lower(), np.nan) for label in labels.categories]
    return np.array([*values, np.nan])[labels.codes]


def require(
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
