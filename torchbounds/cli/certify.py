"""torchbounds certify"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from torchbounds.cli import fit_options, options, output, reading

_SHOWN = 20


def command(
    *,
    folder: fit_options.FittedRun,
    table: Annotated[
        Path, Argument(metavar="TABLE", help="New tasks, with the columns that were fitted.")
    ],
    layout: reading.TableLayout,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Bound the learner's cumulative log-loss on new tasks, from above."""
    from torchbounds.fitting.certify import certify
    from torchbounds.io.names import counted
    from torchbounds.runs.stored import Stored

    assumptions = Stored.read(folder).assumptions
    rows = fit_options.open_table(table, layout)
    result = certify(folder, rows, device=options.take_device(device))
    each = result.per_task.tolist()
    if as_json:
        output.show_json(vars(result) | {"per_task": each, "assumptions": assumptions})
        return
    worst = sorted(zip(result.names, each, strict=True), key=lambda pair: -pair[1])[:_SHOWN]
    title = "Task" if len(each) == result.tasks else "Group"
    if len(each) > _SHOWN:
        title += f" (the highest {_SHOWN}; --json gives all)"
    output.show_result(
        output.Tabulated([title, "Log-loss"], [(name, _rounded_up(loss)) for name, loss in worst]),
        ("Log-loss", f"{'' if result.exact else 'at most '}{_rounded_up(result.log_loss)} nats"),
        ("Covers", f"{counted(result.rows, 'row')} of {counted(result.tasks, 'task')}"),
        ("Assumptions", f"{assumptions['likelihood']} regression; these rows, in any order"),
    )


def _rounded_up(bound: float) -> str:
    return f"{-(-bound * 1e4 // 1) / 1e4:.4f}"
