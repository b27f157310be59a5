"""torchbounds predict"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchbounds.cli import fit_options, frames, options, reading


def command(
    *,
    folder: fit_options.FittedRun,
    table: Annotated[Path, Argument(metavar="TABLE", help="The rows to predict.")],
    given: Annotated[
        Path | None,
        Option("--given", metavar="TABLE", help="Those tasks' earlier rows, with their targets."),
    ] = None,
    population: Annotated[
        bool, Option("--population", help="Ignore what the fit learned of past tasks and groups.")
    ] = False,
    point: Annotated[
        bool, Option("--point", help="For few-shot heads, use the posterior's mode.")
    ] = False,
    out: frames.Out = None,
    overwrite: options.Overwrite = False,
    level: frames.Level = 0.95,
    layout: reading.TableLayout,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Predict each row's target, with an interval."""
    from torchbounds.fitting.fitted import Fitted

    frames.require_writable(out, overwrite, [table, given])
    fitted, rows = Fitted.load(folder), fit_options.open_table(table, layout)
    seen = None if given is None else fit_options.open_table(given, layout)
    place = options.take_device(device)
    prediction = fitted.predict(rows, seen, population, point=point, device=place)
    frames.write(prediction.to_frame(level), out, overwrite, as_json)
