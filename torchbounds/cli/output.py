"""Results go to standard output, and all else to standard error. Rank 0 alone speaks."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from torchbounds.io.names import visible

if TYPE_CHECKING:
    from torchbounds.runs.readable import Readable

_QUIET_SECONDS = 5.0  # between lines of progress where there is no terminal to redraw


def is_one_of_several_ranks() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _leads() -> bool:
    return not is_one_of_several_ranks() or os.environ["RANK"] == "0"


def note(text: str) -> None:
    if _leads():
        print(visible(text), file=sys.stderr, flush=True)


def show_json(result: dict[str, Any]) -> None:
    if _leads():
        print(json.dumps(result, allow_nan=False))


def _print(table: Any) -> None:
    from rich.console import Console

    if _leads():
        # Users' names are text, never markup; and a pipe has no width to wrap at.
        width = None if sys.stdout.isatty() else 10_000
        console = Console(markup=False, highlight=False, emoji=False, width=width)
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_facts(facts: Iterable[tuple[str, str | None]]) -> None:
    """Labelled lines. Those without a value are left out."""
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        if value is not None:
            table.add_row(visible(label), visible(value))
    if table.row_count:
        _print(table)


class Tabulated(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[str]]


def show_result(*parts: "Readable | tuple[str, object] | Tabulated") -> None:
    """Print a command's result, from these parts in turn.

    A `Readable` prints as it does in Python, but for its warnings, which have gone to standard
    error. A (label, value) is one more line, which is left out if the value is None.
    """
    lines: list[tuple[str, str | None]] = []
    for part in parts:
        if isinstance(part, Tabulated):
            show_facts(lines)
            show_table(*part)
            lines = []
        elif not isinstance(part, tuple):
            lines += [line for line in part._lines() if line[0] != "Warning"]
        elif part[1] is not None:
            lines.append((part[0], str(part[1])))
    show_facts(lines)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(visible(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(visible, row))
    _print(table)


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """A line of progress: redrawn in a terminal, and otherwise printed now and then."""
    from rich.console import Console
    from rich.text import Text

    if sys.stderr.isatty() and _leads():
        with Console(stderr=True).status("starting") as line:
            yield lambda text: line.update(Text(visible(text)))
        return
    due = 0.0

    def update(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            note(text)
            due = time.monotonic() + _QUIET_SECONDS

    yield update


def interruptible(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except KeyboardInterrupt as interruption:
            best = getattr(interruption, "prior", None)
            note(
                f"interrupted; the run keeps the best prior so far, {best!r}"
                if best
                else "interrupted"
            )
            if best or kwargs.get("run"):
                note("to continue, repeat the command with --run FOLDER --resume")
            raise typer.Exit(130) from None

    return run
