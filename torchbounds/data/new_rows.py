"""Reading new rows as the past ones were read."""

import dataclasses
from typing import Any

from torchbounds.data import columns
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.io.names import listed


def read_like(
    encoding: Encoding, source: Any, *, targets: bool = True, unnamed: bool = False
) -> Tasks:
    """New rows as tasks with the past ones' columns and categories.

    If `unnamed`, a table without the task column is read as one task.
    """
    given = source if isinstance(source, Tasks) else None
    if given and encoding.formula and not given._estimates:
        source, given = given._table, None
    if given and given._formula:
        raise ValueError("the prior was fitted without a formula, so give the table itself")
    if given and len(given._columns) != len(encoding.categories):
        raise ValueError(
            f"the prior was fitted on the features {listed(list(encoding.categories))}, but these "
            f"tasks have {listed(list(given._columns))}"
        )
    if given and len(given.task) != len(encoding.task):
        raise ValueError(
            f"the prior was fitted on tasks named by {'/'.join(encoding.task)!r}, but these are "
            f"named by {'/'.join(given.task)!r}"
        )
    if targets and (encoding.target is None) != bool(given and given._estimates):
        kind = "coefficients" if encoding.target is None else "rows"
        raise ValueError(f"the prior was fitted on {kind}, so new tasks must be {kind} too")
    if given and given._estimates:
        if list(given._columns) != list(encoding.categories):
            raise ValueError(f"the coefficients must be {listed(encoding.features)}, in that order")
        return given
    table = given._table if given else columns.as_table(source)
    exposure = None
    if encoding.formula:
        table, exposure = encoding.formula.applied(table, targets, encoding.weight_scale)
    try:
        task = list(given.task) if given else [table.column(name) for name in encoding.task]
    except ValueError:
        if not unnamed or len(encoding.task) > 1:
            raise
        task = []
    target = table.column((given or encoding).target or "") if targets else None
    categorical = [name for name, levels in encoding.categories.items() if levels is not None]
    known = {table.column(name): encoding.categories[name] for name in categorical}
    for name, levels in (known | ({target: encoding.classes} if target else {})).items():
        table = columns.with_known_labels(table, name, levels) if levels else table
    features, classes = list(encoding.categories), encoding.classes or ()
    tasks = Tasks._read(table, task, target, features, categorical, classes, exposure)
    return dataclasses.replace(tasks, _formula=encoding.formula)
