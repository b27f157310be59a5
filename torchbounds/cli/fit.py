"""torchbounds fit"""

from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from torchbounds.cli import fit_options, options, output, reading

if TYPE_CHECKING:
    from torchbounds.tasks import Fitted


def command(
    context: Context,
    table: fit_options.TableFile = None,
    task: fit_options.Task = None,
    target: fit_options.Target = None,
    features: fit_options.Features = None,
    likelihood: fit_options.Likelihood = None,
    prior: fit_options.Prior = "gaussian",
    freeze: options.Freeze = None,
    covariance: fit_options.Covariance = None,
    noise: fit_options.Noise = None,
    fallback: fit_options.Fallback = None,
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
    marks = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    tasks, likelihood = fit_options.open_tasks(
        table, task, target, features, likelihood, header=header, sheet=sheet, **marks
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
    from torchbounds.tasks import fitted

    if as_json:
        for choice in result.choices:
            output.note(choice)
        output.show_json(fitted.as_json(result))
    else:
        _show(result, result._model.family, result._model.encoding.likelihood)


def _show(result: "Fitted", family: str, likelihood: str) -> None:
    noise = None
    if result.noise is not None:
        spread = f"per task, with a spread of {result.noise_spread:.3g} in its logarithm"
        noise = f"{result.noise:.4g}, {spread if result.noise_spread else 'pooled'}"
    size = f"{result.tasks:,} tasks of {result.rows:,} rows in all"
    output.show_facts(
        [
            ("Prior", f"{family}, {result.covariance_model} covariance, for {likelihood} tasks"),
            ("Noise", noise),
            ("Log-loss", f"{result.log_loss:.8g} nats on the past {size}"),
            *(("Choice", choice) for choice in result.choices),
            ("Search", result.message),
            ("Run", str(result.run)),
        ]
    )
    names = result.features
    if result.classes:
        names = [f"{label}: {name}" for label in result.classes for name in names]
    levels = result.level_covariances
    columns = [result.loc.flatten(), *(level.diagonal().sqrt() for level in levels.values())]
    output.show_table(
        ["Weight", "Mean", *(f"SD by {name}" for name in levels)],
        ([name, *(f"{column[at]:.4g}" for column in columns)] for at, name in enumerate(names)),
    )
