"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import functools
import importlib
import inspect
import io
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer

from torchbounds import __version__
from torchbounds.cli import output
from torchbounds.io.names import visible
from torchbounds.runs.lock import locked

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
# The commands that write in a run folder, and the parameter that names it.
_WRITERS = {"tune": "run", "evaluate": "run", "fit": "run", "compare": "folder", "audit": "run"}

app = typer.Typer(
    help="Pick priors for Bayesian learners by gradient descent on guaranteed bounds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _command(name: str) -> Callable[..., None]:
    """The command, which first takes its run folder. Ranks take theirs once they have met.

    A parameter that is a `NamedTuple` of options stands for them all, so commands can share them.
    """
    command = importlib.import_module(f"{__name__}.{name}").command
    groups, flags = {}, list[inspect.Parameter]()
    for parameter in inspect.signature(command).parameters.values():
        if hasattr(parameter.annotation, "_fields"):
            groups[parameter.name] = parameter.annotation
            flags += inspect.signature(parameter.annotation).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def holding(**given: Any) -> None:
        for key, group in groups.items():
            given[key] = group(*map(given.pop, group._fields))
        is_rank = name in ("tune", "evaluate") and output.is_one_of_several_ranks()
        with locked(given[_WRITERS[name]] if name in _WRITERS and not is_rank else None):
            command(**given)

    keywords = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    holding.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    holding.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return output.interruptible(holding)


for _name in COMMANDS:
    app.command(_name)(_command(_name))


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, it has no θ.
        sys.stdout.reconfigure(errors="backslashreplace")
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
    print(f"error: {visible(message)}", file=sys.stderr)
    sys.exit(status)
