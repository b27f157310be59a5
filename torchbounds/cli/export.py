"""torchbounds export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from torchbounds.cli import options, output


def command(
    run: Annotated[Path, Argument(help="A run folder, or its prior.json.")],
    to: Annotated[
        str,
        Option(
            "--to",
            metavar="TARGET",
            help="torch, pyro, numpyro, pymc, bambi, stan, brms or sklearn.",
        ),
    ],
    shape: Annotated[
        str | None,
        Option("--shape", metavar="N", help="The weights' shape, N or K,N.  [default: the run's]"),
    ] = None,
    model: Annotated[
        bool,
        Option("--model", help="A fit's whole model of a table of new tasks, with the likelihood."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Print a run's prior as code for another tool."""
    from torchbounds.export.targets import export
    from torchbounds.runs.stored import Stored

    code = export(Stored.read(run), to.lower(), None if shape is None else _sizes(shape), model)
    if as_json:
        output.show_json({"target": to.lower(), "code": code})
    else:
        # Source files are UTF-8, whatever the terminal's encoding is.
        echo(code.encode(), nl=False)


def _sizes(text: str) -> list[int]:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) > 2 or 0 in sizes:
        raise ValueError(f"--shape must be N or K,N, in positive whole numbers; got {text!r}")
    return sizes
