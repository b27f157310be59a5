"""What the commands on a table of tasks share: their options, and reading the table."""

import importlib.resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from torchbounds.cli import options, output, reading

if TYPE_CHECKING:
    from torchbounds.data.tasks import Tasks
    from torchbounds.io.tables import Table

TableFile = Annotated[
    Path | None,
    Argument(
        metavar="[TABLE]",
        help="CSV, TSV, xlsx or Parquet, one observation a row.  [default: the packaged example]",
    ),
]
FittedRun = Annotated[Path, Argument(metavar="RUN", help="The run folder of a fit.")]


class Roles(NamedTuple):
    """The options that say what each column is."""

    task: Annotated[
        str | None,
        Option("--task", metavar="COL", help="The column that names the task; nested, lea/school."),
    ] = None
    target: Annotated[
        str | None, Option("--target", metavar="COL", help="The column to predict.")
    ] = None
    features: Annotated[
        list[str] | None,
        Option("--features", metavar="A,B", help="'' for none.  [default: all other columns]"),
    ] = None
    formula: Annotated[
        str | None,
        Option(
            "--formula",
            metavar="TEXT",
            help="The model as in lme4, 'y ~ x + (1 + x | group)', in place of the three above.",
        ),
    ] = None
    standard_error: Annotated[
        str | None,
        Option(
            "--standard-error", metavar="COL", help="Each target's known error: a meta-analysis."
        ),
    ] = None
    weights: Annotated[
        str | None, Option("--weights", metavar="COL", help="Each row's weight, as in lme4.")
    ] = None


class ModelChoices(NamedTuple):
    """The options that say what to fit."""

    likelihood: Annotated[
        str | None,
        Option(
            "--likelihood",
            metavar="NAME",
            help="linear, logistic, poisson or softmax.  "
            "[default: linear, but asks for two values]",
        ),
    ] = None
    prior: Annotated[
        str,
        Option(
            "--prior",
            metavar="PRIOR",
            help="gaussian, low-rank-gaussian, student-t, laplace, spike-and-slab, horseshoe, "
            "scale-mixture; if nested, hierarchical. Or a run folder, whose prior is the start.",
        ),
    ] = "gaussian"
    freeze: options.Freeze = None
    covariance: Annotated[
        str | None,
        Option("--covariance", metavar="FORM", help="scalar, diagonal or full.  [default: chosen]"),
    ] = None
    noise: Annotated[
        str | None,
        Option("--noise", metavar="MODEL", help="pooled or per-task.  [default: chosen]"),
    ] = None
    fallback: Annotated[
        float | None,
        Option(
            "--fallback",
            metavar="WEIGHT",
            help="The wide prior's weight.  [default: 1/(tasks + 1) under 30 tasks, otherwise 0]",
        ),
    ] = None
    reml: Annotated[
        bool | None,
        Option(
            "--reml/--no-reml",
            help="Estimate the spreads by REML.  [default: for a linear formula, if Gaussian]",
        ),
    ] = None
    exchangeable: Annotated[
        bool,
        Option("--exchangeable", help="Few-shot heads: class labels mean nothing across tasks."),
    ] = False

    def keywords(self) -> dict[str, Any]:
        """For `fit` and `compare`, all but the likelihood and the prior, which must be opened."""
        given = self._asdict() | {"freeze": options.names_in(self.freeze)}
        return {name: x for name, x in given.items() if name not in ("likelihood", "prior")}


def open_prior(name: str) -> tuple[Any, str]:
    """A family's name or a stored prior, and the family under which its fit is stored."""
    from torchbounds.priors.base import FAMILIES
    from torchbounds.runs.stored import Stored

    if name in FAMILIES or not Path(name).exists():
        return name, "gaussian" if name == "multivariate-gaussian" else name
    stored = Stored.read(name)
    if stored.document.fit and stored.document.fit.units == "standardized":
        raise ValueError(
            f"{name} holds a prior in standardised units, and a start is in the table's"
        )
    return stored.prior, stored.prior.family


def open_table(path: Path, layout: reading.TableLayout) -> "Table":
    from torchbounds.io.tables import read_table

    table = read_table(path, **layout._asdict())
    for note in table.notes:
        output.note(note)
    return table


def open_tasks(
    path: Path | None, roles: Roles, model: ModelChoices, layout: reading.TableLayout
) -> tuple["Tasks", str]:
    """The tasks, and the likelihood's name."""
    from torchbounds.data import targets

    if roles.formula is not None and any(x is not None for x in roles[:3]):
        raise ValueError(
            "--formula names the columns, so leave out --task, --target and --features"
        )
    if path is None:
        output.note("no table given, so using the packaged example: 11 firms' yearly investment")
        path = Path(str(importlib.resources.files("torchbounds.examples") / "grunfeld.csv"))
        roles = roles._replace(task=roles.task or "firm", target=roles.target or "log_investment")
    tasks = _tasks(open_table(path, layout), roles)
    if model.likelihood or model.exchangeable:
        return tasks, model.likelihood or "softmax"
    if targets.counts_successes(tasks):
        return tasks, "logistic"
    if not roles.standard_error:
        if targets.has_two_values(tasks):
            raise ValueError(
                f"the target {tasks.target!r} has only two values, so give --likelihood: logistic "
                "for a yes or no, or linear to fit it as a number"
            )
        output.note("no --likelihood given, so assuming linear")
    return tasks, "linear"


def _tasks(table: "Table", roles: Roles) -> "Tasks":
    from torchbounds.data import columns
    from torchbounds.data.tasks import Tasks, task_columns
    from torchbounds.io.names import listed

    task, target, features, formula, error, weights = roles
    if formula is not None:
        return Tasks.from_formula(formula, table, error, weights)
    if target is None or (task is None and error is None):
        present = listed(list(table.frame.columns), 20)
        raise ValueError(
            f"give --task COL and --target COL, or --formula; {table.name} has {present}"
        )
    names = None
    if features is not None:
        split = ([f] if f in table.frame.columns else f.split(",") for f in features)
        names = [name.strip() for entry in split for name in entry if name.strip()]
    if task is not None and error is None and weights is None:
        return Tasks.from_frame(table, task=task, target=target, features=names)
    levels = task_columns(table, task) if task else []
    if names is None and error is None:
        taken = [*levels, *map(table.column, (target, weights or ""))]
        names, notes = columns.default_features(table, taken)
        for note in notes:
            output.note(f"warning: {note}")
    terms = " + ".join(["1", *(f"`{name}`" for name in names or ())])
    groups = "/".join(f"`{name}`" for name in levels)
    varying = f" + ({1 if error else terms} | {groups})" if levels else ""
    formula = f"`{target}` ~ {terms}{varying}"
    output.note(f"fitting the formula {formula}")
    return Tasks.from_formula(formula, table, error, weights)
