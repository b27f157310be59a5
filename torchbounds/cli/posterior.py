"""torchbounds posterior"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from torchbounds.cli import fit_options, frames, options, reading


def command(
    *,
    folder: fit_options.FittedRun,
    table: Annotated[
        Path, Argument(metavar="TABLE", help="Tasks' rows, with the columns that were fitted.")
    ],
    out: frames.Out = None,
    overwrite: options.Overwrite = False,
    level: frames.Level = 0.95,
    layout: reading.TableLayout,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Each task's weights given its rows, with intervals."""
    from torchbounds.fitting.fitted import Fitted

    frames.require_writable(out, overwrite, [table])
    fitted, rows = Fitted.load(folder), fit_options.open_table(table, layout)
    posterior = fitted.posterior(rows, device=options.take_device(device))
    frames.write(posterior.to_frame(level), out, overwrite, as_json)
