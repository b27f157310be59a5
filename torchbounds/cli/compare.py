"""torchbounds compare"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from torchbounds.cli import fit_options, options, output, reading


def command(
    *,
    table: fit_options.TableFile = None,
    roles: fit_options.Roles,
    model: fit_options.ModelChoices,
    folds: Annotated[int, Option("--folds", min=2, help="How many folds of tasks.")] = 5,
    seed: options.Seed = 0,
    layout: reading.TableLayout,
    device: options.Device = "auto",
    folder: Annotated[
        Path | None,
        Option("--run", metavar="DIR", help="Where to store comparison.json, such as a fit's run."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rank the fitted prior against simpler ones, on held-out tasks."""
    from torchbounds import runs
    from torchbounds.fitting.compare import compare
    from torchbounds.runs.ownership import require_replaceable

    if folder is not None and folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, so it cannot be a run folder")
    if folder is not None:
        require_replaceable(folder, "comparison.json")
    tasks, likelihood = fit_options.open_tasks(table, roles, model, layout)
    start, family = fit_options.open_prior(model.prior)
    assumptions: dict[str, Any] = {
        "likelihood": likelihood,
        "task": list(tasks.task),
        "target": tasks.target,
        "features": tasks.features,
        "prior": family,
        "exchangeable": model.exchangeable,
    }
    if tasks.formula:
        assumptions["formula"] = tasks.formula
    if folder is not None and (folder / "prior.json").exists():
        _require_same_model(folder, assumptions)
    place = options.take_device(device)
    with output.status() as say:
        result = compare(
            tasks,
            likelihood,
            **model.keywords(),
            prior=start,
            folds=folds,
            seed=seed,
            device=place,
            progress=say,
        )
    document = dataclasses.asdict(result) | {"assumptions": assumptions}
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        runs.documents.Comparison.model_validate(document).write(folder / "comparison.json")
    if as_json:
        output.show_json(document)
    else:
        held_out = f"{result.tasks:,} {likelihood} tasks in {result.folds} folds"
        output.show_result(result, ("Held out", f"{held_out}; ± is a standard error"))


def _require_same_model(folder: Path, model: dict[str, Any]) -> None:
    """The run's report would give the verdict as its own."""
    from torchbounds.fitting.regression.storing import read_model
    from torchbounds.runs.stored import Stored

    saved = Stored.read(folder)
    if saved.document.heads:
        theirs = saved.assumptions | saved.document.heads.plain()
        theirs |= {"prior": "gaussian", "formula": None}
    else:
        fitted = read_model(saved)
        theirs = vars(fitted.encoding) | {"features": list(fitted.encoding.categories)}
        theirs |= {"prior": fitted.family, "exchangeable": False}
        theirs["formula"] = fitted.encoding.formula and fitted.encoding.formula.text
    for name, value in dict[str, Any]({"formula": None} | model).items():
        other = theirs[name]
        is_same = sorted(value) == sorted(other) if name == "features" else value == other
        if not is_same:
            raise ValueError(
                f"{folder} was fitted with {name} {other!r:.200}, and this comparison has "
                f"{value!r:.200}; store it in another folder"
            )
