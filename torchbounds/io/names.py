"""Finding a name as it was meant, and listing names in messages."""

import difflib
import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Sequence

# Control characters, line separators, and the marks that reverse the text after them.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def fold(name: object) -> str:
    """The name in lower case, without spaces or underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def visible(text: str, kept: str = "") -> str:
    """The text with its control characters spelt as in Python, apart from those `kept`."""
    return _CONTROLS.sub(lambda mark: mark[0] if mark[0] in kept else repr(mark[0])[1:-1], text)


def listed(names: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def did_you_mean(name: str, choices: Sequence[str]) -> str:
    """A sentence to end a message with, if one of the choices is near."""
    return "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, choices, 1))


def suggestion(name: str, names: Sequence[str]) -> str:
    folded = {fold(known): known for known in names}
    nearest = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.5)
    guess = f"; did you mean {folded[nearest[0]]!r}?" if nearest else "."
    return f"{guess} It has {listed(names, 20)}"


def match_column(name: str, columns: Iterable[str], where: str, kind: str = "column") -> str:
    """The column called `name`, ignoring letter case, spaces and underscores.

    >>> match_column("unit_price", ["Shop", "Unit Price"], "sales.csv")
    'Unit Price'
    """
    names = list(columns)
    if name in names:
        return name
    matches = [known for known in names if fold(known) == fold(name)]
    if len(matches) > 1:
        raise ValueError(f"{where}: {name!r} could be {listed(matches)}; spell it exactly")
    if not matches:
        raise ValueError(f"{where} has no {kind} {name!r}{suggestion(name, names)}")
    return matches[0]


def select(patterns: Sequence[str], names: Sequence[str], where: str, kind: str) -> list[str]:
    """The names that `--key` asks for: pattern by pattern, each in the order of `names`."""
    chosen: list[str] = []
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        chosen += matches or [match_column(pattern, names, where, kind)]
    return list(dict.fromkeys(chosen))


def natural_order(name: object) -> list[str | int]:
    """A sort key under which part-2 comes before part-10."""
    pieces = re.split(r"([0-9]+)", str(name))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
