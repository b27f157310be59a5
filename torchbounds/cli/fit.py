"""torchbounds fit"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from torchbounds.cli import fit_options, options, output, reading

if TYPE_CHECKING:
    from torchbounds.fitting.fitted import Fitted
    from torchbounds.fitting.regression.mixed_model import MixedModel

_SHOWN, _WIDTH = 12, 28


def command(
    *,
    context: Context,
    table: fit_options.TableFile = None,
    roles: fit_options.Roles,
    model: fit_options.ModelChoices,
    max_steps: Annotated[int, Option("--max-steps", min=1, help="When to give up.")] = 1000,
    seed: options.Seed = 0,
    layout: reading.TableLayout,
    device: options.Device = "auto",
    run: options.RunFolder = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Tune a prior on past tasks' rows."""
    from torchbounds.fitting.fit import fit
    from torchbounds.fitting.fitted import Fitted
    from torchbounds.runs import folder

    if run and options.asks_only_for_the_result(context, "fit"):
        return _print(Fitted.load(run), as_json)
    if resume and run is None:
        raise ValueError("--resume needs --run DIR, the folder to continue")
    tasks, likelihood = fit_options.open_tasks(table, roles, model, layout)
    start, _ = fit_options.open_prior(model.prior)
    place = options.take_device(device)
    with folder.or_new(run, "fit") as path, output.status() as say:
        result = fit(
            tasks,
            likelihood,
            **model.keywords(),
            prior=start,
            run=path,
            resume=resume,
            max_steps=max_steps,
            seed=seed,
            device=place,
            progress=lambda text: say(f"{path}: {text}"),
        )
    _print(result, as_json)


def _print(result: "Fitted", as_json: bool) -> None:
    from torchbounds.fitting.regression.model import RegressionModel

    if as_json:
        for choice in result.choices:
            output.note(choice)
        output.show_json(result._model.document().plain())
    elif isinstance(result._model, RegressionModel):
        output.show_result(*_regression(result, result._model.mixed))
    else:
        output.show_result(result, ("Run", result.run))


def _regression(
    result: "Fitted", model: "MixedModel"
) -> Iterator[tuple[str, object] | output.Tabulated]:
    """What Python prints, with the estimates as a table, and what only a run folder holds."""
    from torchbounds.fitting.regression import words
    from torchbounds.io.atomic import read_json

    likelihood, formula = model.encoding.likelihood, model.encoding.formula
    yield "Prior", f"{model.family}, {result.covariance_model} covariance, for {likelihood} tasks"
    yield "Formula", formula.text if formula else None
    if result.noise is not None:
        spread = f"per task, with a spread of {result.noise_spread:.3g} in its logarithm"
        yield "Noise", f"{result.noise:.4g}, {spread if result.noise_spread else 'pooled'}"
    size = f"{result.tasks:,} tasks of {result.rows:,} rows in all"
    yield "Log-loss", f"{result.log_loss:.8g} nats on the past {size}"
    yield from (("Choice", choice) for choice in result.choices)
    yield "Search", result.message
    yield "Run", result.run
    estimates = {"coefficients": result.coefficients, "spreads": result.spreads}
    header, *rows = words.coefficient_rows(estimates)
    yield output.Tabulated(header, rows)
    yield from words.correlation_lines(model)
    stored = read_json(result.run / "result.json") if result.run else {}
    if (tasks := stored.get("task_intervals")) and tasks["weights"]:
        weight, intervals = next(iter(tasks["weights"].items()))
        heading = f"Departure in {weight}" if tasks.get("departures") else weight
        yield _caterpillar(tasks["names"], heading, intervals)
    if stored.get("calibration"):
        yield "Calibration", " ".join(words.calibration_in_words(stored["calibration"]))


def _caterpillar(
    names: list[str], weight: str, intervals: dict[str, list[float]]
) -> output.Tabulated:
    """Tasks at evenly spaced ranks, each with its interval drawn in text."""
    ranked = sorted(
        zip(intervals["median"], intervals["low"], intervals["high"], names, strict=True)
    )
    last, count = len(ranked) - 1, min(len(ranked), _SHOWN)
    shown = [ranked[round(last * at / max(count - 1, 1))] for at in range(count)]
    least, most, rows = min(x[1] for x in shown), max(x[2] for x in shown), []
    for *values, name in shown:
        middle, low, high = (round(_WIDTH * (x - least) / (most - least or 1)) for x in values)
        line = "." * low + "-" * (middle - low) + "o" + "-" * (high - middle)
        rows.append([name, *(f"{x:.4g}" for x in values), line.ljust(_WIDTH + 1, ".")])
    title = "Task" if count == len(ranked) else f"{count} tasks, by rank"
    return output.Tabulated([title, weight, "2.5%", "97.5%", ""], rows)
