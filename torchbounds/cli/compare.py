"""torchbounds compare"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from torchbounds.cli import fit_options, options, output, reading


def command(
    table: fit_options.TableFile = None,
    task: fit_options.Task = None,
    target: fit_options.Target = None,
    features: fit_options.Features = None,
    formula: fit_options.Formula = None,
    standard_error: fit_options.StandardError = None,
    weights: fit_options.Weights = None,
    likelihood: fit_options.Likelihood = None,
    prior: fit_options.Prior = "gaussian",
    freeze: options.Freeze = None,
    covariance: fit_options.Covariance = None,
    noise: fit_options.Noise = None,
    fallback: fit_options.Fallback = None,
    reml: fit_options.Reml = None,
    exchangeable: fit_options.Exchangeable = False,
    folds: Annotated[int, Option("--folds", min=2, help="How many folds of tasks.")] = 5,
    seed: options.Seed = 0,
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    encoding: reading.Encoding = None,
    header: reading.Header = None,
    sheet: reading.Sheet = None,
    device: options.Device = "auto",
    folder: Annotated[
        Path | None,
        Option("--run", metavar="DIR", help="Where to store comparison.json, such as a fit's run."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rank the fitted prior against simpler ones, on held-out tasks."""
    from torchbounds import runs
    from torchbounds.runs.ownership import require_replaceable
    from torchbounds.tasks import compare

    if folder is not None and folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, so it cannot be a run folder")
    if folder is not None:
        require_replaceable(folder, "comparison.json")
    likelihood = likelihood or ("softmax" if exchangeable else None)
    marks = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    roles = fit_options.Roles(task, target, features, formula, standard_error, weights)
    tasks, likelihood = fit_options.open_tasks(
        table, roles, likelihood, header=header, sheet=sheet, **marks
    )
    start, family = fit_options.open_prior(prior)
    model: dict[str, Any] = {
        "likelihood": likelihood,
        "task": list(tasks.task),
        "target": tasks.target,
    }
    model |= {"features": list(tasks._columns), "prior": family, "exchangeable": exchangeable}
    model |= {"formula": tasks._formula.text} if tasks._formula else {}
    if folder is not None and (folder / "prior.json").exists():
        _require_same_model(folder, model)
    place = options.take_device(device)
    with output.status() as say:
        result = compare(
            tasks,
            likelihood,
            covariance=covariance,
            noise=noise,
            fallback=fallback,
            reml=reml,
            exchangeable=exchangeable,
            prior=start,
            freeze=options.names_in(freeze),
            folds=folds,
            seed=seed,
            device=place,
            progress=say,
        )
    document = dataclasses.asdict(result) | {"assumptions": model}
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        runs.documents.Comparison.model_validate(document).write(folder / "comparison.json")
    if as_json:
        output.show_json(document)
        return
    if exchangeable:
        output.show_result(result)
        return
    output.show_table(
        ["Prior", "Log-loss a task", "Above the fitted"],
        (
            (
                entry["name"],
                f"{entry['log_loss']:.6g}",
                f"{entry['difference']:+.3g} ± {entry['standard_error']:.2g}"
                if entry["name"] != "fitted"
                else "",
            )
            for entry in result.results
        ),
    )
    held = f"{result.tasks:,} {likelihood} tasks in {result.folds} folds; nats, ± a standard error"
    output.show_facts([("Held out", held), ("Verdict", result.verdict)])


def _require_same_model(folder: Path, model: dict[str, Any]) -> None:
    """The run's report would give the verdict as its own."""
    from torchbounds.runs.stored import Stored
    from torchbounds.tasks.storing import read_model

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
        if sorted(value) != sorted(other) if name == "features" else value != other:
            raise ValueError(
                f"{folder} was fitted with {name} {other!r:.200}, and this comparison has "
                f"{value!r:.200}; store it in another folder"
            )
