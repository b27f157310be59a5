"""torchbounds predict"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchbounds.cli import fit_options, frames, options, reading


def command(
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
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    encoding: reading.Encoding = None,
    header: reading.Header = None,
    sheet: reading.Sheet = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Predict each row's target, with an interval."""
    from torchbounds.tasks import Fitted

    frames.require_writable(out, overwrite, [table, given])
    fitted, marks = (
        Fitted.load(folder),
        {"delimiter": delimiter, "decimal": decimal, "encoding": encoding},
    )
    rows, seen = (
        path and fit_options.open_table(path, header=header, sheet=sheet, **marks)
        for path in (table, given)
    )
    found = fitted.predict(rows, seen, population, point=point, device=options.take_device(device))
    frames.write(found.to_frame(level), out, overwrite, as_json)
