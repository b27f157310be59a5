"""What fit, compare and certify share: their options, and reading the table."""

import importlib.resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from torchbounds.cli import output

if TYPE_CHECKING:
    from torchbounds.io.tables import Table
    from torchbounds.tasks import Tasks

TableFile = Annotated[
    Path | None,
    Argument(
        metavar="[TABLE]",
        help="CSV, TSV, xlsx or Parquet, one observation a row.  [default: the packaged example]",
    ),
]
Task = Annotated[
    str | None,
    Option("--task", metavar="COL", help="The column that names the task; nested, lea/school."),
]
Target = Annotated[str | None, Option("--target", metavar="COL", help="The column to predict.")]
Features = Annotated[
    list[str] | None,
    Option("--features", metavar="A,B", help="'' for none.  [default: all other columns]"),
]
Likelihood = Annotated[
    str | None,
    Option(
        "--likelihood",
        metavar="NAME",
        help="linear, logistic, poisson or softmax.  [default: linear]",
    ),
]
Prior = Annotated[
    str,
    Option(
        "--prior",
        metavar="PRIOR",
        help="gaussian, low-rank-gaussian, student-t, laplace, spike-and-slab, horseshoe, "
        "scale-mixture; if nested, hierarchical. Or a run folder, whose prior is the start.",
    ),
]
Covariance = Annotated[
    str | None,
    Option("--covariance", metavar="FORM", help="scalar, diagonal or full.  [default: chosen]"),
]
Noise = Annotated[
    str | None, Option("--noise", metavar="MODEL", help="pooled or per-task.  [default: chosen]")
]
Fallback = Annotated[
    float | None,
    Option(
        "--fallback",
        metavar="WEIGHT",
        help="The wide prior's weight.  [default: 1/(tasks + 1) under 30 tasks, otherwise 0]",
    ),
]


def open_prior(name: str) -> tuple[Any, str]:
    """A family's name or a stored prior, and the family under which its fit is stored."""
    from torchbounds.priors.base import FAMILIES
    from torchbounds.runs.stored import Stored

    if name in FAMILIES or not Path(name).exists():
        return name, "gaussian" if name == "multivariate-gaussian" else name
    stored = Stored.read(name)
    if stored.document.get("fit", {}).get("units") == "standardized":
        raise ValueError(
            f"{name} holds a prior in standardised units, and a start is in the table's"
        )
    return stored.prior, stored.prior.family


def open_table(path: Path, **reading: Any) -> "Table":
    from torchbounds.io.tables import read_table

    table = read_table(path, **reading)
    for note in table.notes:
        output.note(note)
    return table


def open_tasks(
    path: Path | None,
    task: str | None,
    target: str | None,
    features: list[str] | None,
    likelihood: str | None,
    **reading: Any,
) -> tuple["Tasks", str]:
    """The tasks, and the likelihood's name."""
    from torchbounds.io.names import listed
    from torchbounds.tasks import Tasks

    if path is None:
        output.note("no table given, so using the packaged example: 11 firms' yearly investment")
        path = Path(str(importlib.resources.files("torchbounds.examples") / "grunfeld.csv"))
        task, target = task or "firm", target or "log_investment"
    table = open_table(path, **reading)
    if task is None or target is None:
        columns = listed(list(table.frame.columns), 20)
        raise ValueError(f"give --task COL and --target COL; {table.name} has {columns}")
    names = None
    if features is not None:
        split = ([f] if f in table.frame.columns else f.split(",") for f in features)
        names = [name.strip() for entry in split for name in entry if name.strip()]
    tasks = Tasks.from_frame(table, task=task, target=target, features=names)
    if likelihood is None:
        output.note("no --likelihood given, so assuming linear")
        if table.frame[tasks.target].nunique() == 2:
            output.note(f"warning: {tasks.target!r} has two values; try --likelihood logistic")
    return tasks, likelihood or "linear"
