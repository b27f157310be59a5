"""torchbounds posterior"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from torchbounds.cli import fit_options, frames, options, reading


def command(
    folder: fit_options.FittedRun,
    table: Annotated[
        Path, Argument(metavar="TABLE", help="Tasks' rows, with the columns that were fitted.")
    ],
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
    """Each task's weights given its rows, with intervals."""
    from torchbounds.fitting.fitted import Fitted

    frames.require_writable(out, overwrite, [table])
    fitted, marks = (
        Fitted.load(folder),
        {"delimiter": delimiter, "decimal": decimal, "encoding": encoding},
    )
    rows = fit_options.open_table(table, header=header, sheet=sheet, **marks)
    found = fitted.posterior(rows, device=options.take_device(device))
    frames.write(found.to_frame(level), out, overwrite, as_json)
