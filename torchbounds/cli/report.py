"""torchbounds report"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from torchbounds.cli import options, output


def command(
    run: Annotated[Path, Argument(help="A run folder, finished or not.")],
    as_json: options.Json = False,
) -> None:
    """Write RUN/report.html, one self-contained page, and add its figures to TensorBoard."""
    from torchbounds.report.page import write_report
    from torchbounds.runs.folder import Run
    from torchbounds.runs.lock import locked

    # A job that is still running writes other files, so only another report is kept out.
    with locked(run, name=".report.lock"):
        Run(run.parent if run.is_file() else run).require_undamaged()
        path = write_report(run)
    if as_json:
        output.show_json({"report": str(path)})
    else:
        output.show_result(("Report", path))
