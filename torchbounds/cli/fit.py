"""torchbounds fit"""

from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from torchbounds.cli import fit_options, options, output, reading

if TYPE_CHECKING:
    from torchbounds.tasks import Fitted

_SHOWN, _WIDTH = 12, 28


def command(
    context: Context,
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
    max_steps: Annotated[int, Option("--max-steps", min=1, help="When to give up.")] = 1000,
    seed: options.Seed = 0,
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    encoding: reading.Encoding = None,
    header: reading.Header = None,
    sheet: reading.Sheet = None,
    device: options.Device = "auto",
    run: options.RunFolder = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Tune a prior on past tasks' rows."""
    from torchbounds.runs import folder
    from torchbounds.tasks import Fitted, fit

    if run and options.asks_only_for_the_result(context, "fit"):
        return _print(Fitted.load(run), as_json)
    if resume and run is None:
        raise ValueError("--resume needs --run DIR, the folder to continue")
    likelihood = likelihood or ("softmax" if exchangeable else None)
    marks = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    roles = fit_options.Roles(task, target, features, formula, standard_error, weights)
    tasks, likelihood = fit_options.open_tasks(
        table, roles, likelihood, header=header, sheet=sheet, **marks
    )
    start, _ = fit_options.open_prior(prior)
    place = options.take_device(device)
    with folder.or_new(run, "fit") as path, output.status() as say:
        result = fit(
            tasks,
            likelihood,
            covariance=covariance,
            noise=noise,
            fallback=fallback,
            reml=reml,
            exchangeable=exchangeable,
            prior=start,
            freeze=options.names_in(freeze),
            run=path,
            resume=resume,
            max_steps=max_steps,
            seed=seed,
            device=place,
            progress=lambda text: say(f"{path}: {text}"),
        )
    _print(result, as_json)


def _print(result: "Fitted", as_json: bool) -> None:
    from torchbounds.heads.fitted import FittedHeads

    if as_json:
        for choice in result.choices:
            output.note(choice)
        output.show_json(result._document().plain())
    elif isinstance(result, FittedHeads):
        output.show_result(result, ("Run", result.run))
    else:
        _show(result, result._model.family, result._model.encoding.likelihood)


def _show(result: "Fitted", family: str, likelihood: str) -> None:
    from torchbounds.io.atomic import read_json
    from torchbounds.tasks import words
    from torchbounds.tasks.correlations import correlation_lines

    noise, formula = None, result._model.encoding.formula
    if result.noise is not None:
        spread = f"per task, with a spread of {result.noise_spread:.3g} in its logarithm"
        noise = f"{result.noise:.4g}, {spread if result.noise_spread else 'pooled'}"
    size = f"{result.tasks:,} tasks of {result.rows:,} rows in all"
    output.show_facts(
        [
            ("Prior", f"{family}, {result.covariance_model} covariance, for {likelihood} tasks"),
            ("Formula", formula.text if formula else None),
            ("Noise", noise),
            ("Log-loss", f"{result.log_loss:.8g} nats on the past {size}"),
            *(("Choice", choice) for choice in result.choices),
            ("Search", result.message),
            ("Run", str(result.run)),
        ]
    )
    header, *rows = words.coefficient_rows(
        {"coefficients": result.coefficients, "spreads": result.spreads}
    )
    output.show_table(header, rows)
    if correlations := correlation_lines(result._model):
        output.show_facts(correlations)
    stored = read_json(result.run / "result.json") if result.run else {}
    if (tasks := stored.get("task_intervals")) and tasks["weights"]:
        weight, ends = next(iter(tasks["weights"].items()))
        heading = f"Departure in {weight}" if tasks.get("departures") else weight
        output.show_table(*_caterpillar(tasks["names"], heading, ends))
    if stored.get("calibration"):
        output.show_facts(
            [("Calibration", " ".join(words.calibration_in_words(stored["calibration"])))]
        )


def _caterpillar(
    names: list[str], weight: str, found: dict[str, list[float]]
) -> tuple[list[str], list[list[str]]]:
    """Tasks at evenly spaced ranks, each with its interval drawn in text."""
    ranked = sorted(zip(found["median"], found["low"], found["high"], names, strict=True))
    last, count = len(ranked) - 1, min(len(ranked), _SHOWN)
    shown = [ranked[round(last * at / max(count - 1, 1))] for at in range(count)]
    least, most, rows = min(x[1] for x in shown), max(x[2] for x in shown), []
    for *values, name in shown:
        middle, low, high = (round(_WIDTH * (x - least) / (most - least or 1)) for x in values)
        line = "." * low + "-" * (middle - low) + "o" + "-" * (high - middle)
        rows.append([name, *(f"{x:.4g}" for x in values), line.ljust(_WIDTH + 1, ".")])
    title = "Task" if count == len(ranked) else f"{count} tasks, by rank"
    return [title, weight, "2.5%", "97.5%", ""], rows
