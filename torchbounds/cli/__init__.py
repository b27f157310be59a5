"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from torchbounds import __version__
from torchbounds.cli import output

COMMANDS = (
    "tune",
    "evaluate",
    "fit",
    "compare",
    "certify",
    "posterior",
    "predict",
    "audit",
    "export",
    "report",
)

app = typer.Typer(
    help="Pick priors for Bayesian learners by gradient descent on guaranteed bounds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    app.command(_name)(output.interruptible(importlib.import_module(f"{__name__}.{_name}").command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"torchbounds {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 on success, 2 on bad input, 1 if the machine failed us, and 130 on Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
            app(arguments, prog_name="torchbounds")
    except ValueError as error:
        _fail(str(error), 2)
    except (ConnectionError, MemoryError) as error:
        _fail(str(error) or "out of memory; try a smaller --memory", 1)
    except OSError as error:
        wrong_path = (
            FileNotFoundError,
            FileExistsError,
            IsADirectoryError,
            NotADirectoryError,
            PermissionError,
        )
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        _fail(message, 2 if isinstance(error, wrong_path) else 1)
    except RuntimeError as error:
        from torchbounds.devices import does_not_fit, is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail(str(does_not_fit(error)), 1)
    finally:
        signal.signal(signal.SIGTERM, previous)
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
