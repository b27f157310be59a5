"""Which cells are numbers, and which numbers."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BLANK, MISSING, NUMBER, TEXT = range(4)

_MISSING = ["na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "."]
_NUMBER = r"[-+−]?(([0-9]+{0}?[0-9]*|{0}[0-9]+)(e[-+−]?[0-9]+)?|inf|infinity)"
_GROUPED = r"[-+−]?[1-9][0-9]{{0,2}}({0}[0-9]{{3}})+({1}[0-9]*)?"
EITHER_NUMBER = re.compile(
    f"{_NUMBER.format('[.,]')}|{_GROUPED.format('[.,]', '[.,]')}", re.IGNORECASE
)
# A number in a spelling that is not read, such as (1.5), 15% or tensor(1.5): never a name.
DISGUISED = r"([^\pL\pN]*|[\w.]+\(-?)[0-9][0-9.,' ]*(e[-+]?[0-9]+)?[^\pL\pN]*"
_DIGITS = r"\p{Nd}+([.,'’ \x{a0}\x{202f}]\p{Nd}{3}|,\p{Nd}{2})*([.,]\p{Nd}+)?(e[-+]?[0-9]+)?"
_MONTH = (
    r"(jan|feb|f[eé]v|m[aä]r|a[pbv]r|ma[yi]|ju[nl]|jui|aug|sep|o[ck]t|nov|d[eé][cz])\pL{0,6}\.?"
)
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)? ?([ap]m)? ?(z|utc|[-+][0-9:]+)?"
_DAYS = (
    r"[12][0-9]{3}([-/.] ?[0-9]{1,2}[-/.] ?[0-9]{1,2}\.?|[-/](0[1-9]|1[0-2])|年.*[月日])",
    r"[0-9]{1,2}([-/.] ?[0-9]{1,2}[-/.] ?([0-9]{2}){1,2}|/(19|20)[0-9]{2})",
    rf"(\pL+,? )?[0-9]{{1,2}}(st|nd|rd|th|\.)?[- /]?{_MONTH}([-,/ ]*[0-9]{{2,4}})?",
    rf"(\pL+,? )?{_MONTH}([- /][0-9]{{1,2}}(st|nd|rd|th)?,?[- /]|[- /]?(19|20)|-)[0-9]{{2,4}}",
)
_DATE = rf"({'|'.join(_DAYS)})(,?[ t]{_CLOCK})?|([0-9]+ days?,? )?{_CLOCK}"
# A quantity in any spelling, read or not: (1.5), 5-, ="5", or a date.
UNREAD = rf"""[-+−–('="]*(\p{{Sc}} ?)?[-−(]?{_DIGITS}[\s\pZ]?[%‰\p{{Sc}}]?[-)"*]*|{_DATE}"""


class Notation(NamedTuple):
    decimal: str
    grouped: bool  # whether thousands may be marked, which is safe only once the user has chosen


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(text, f"(?i)^({pattern})$"))


def _mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def choose_notation(
    text: pa.Array, decimal: str | None, delimiter: str | None, name: str
) -> Notation:
    """The decimal mark that most numbers use, unless it may as well mark thousands."""
    if decimal is not None:
        if decimal not in (".", ","):
            raise ValueError(f"--decimal must be '.' or ','; got {decimal!r}")
        return Notation(decimal, grouped=True)
    commas = _numbers_with(text, ",")
    if not len(commas) and delimiter != ";":
        return Notation(".", grouped=False)
    marked = {".": _numbers_with(text, "."), ",": commas}
    clear = {
        mark: int((~matches(found, _GROUPED.format(f"[{mark}]", "_"))).sum())
        for mark, found in marked.items()
    }
    mark = max(marked, key=lambda mark: (clear[mark], len(marked[mark])))
    if len(marked[mark]) and not clear[mark]:
        raise ValueError(
            f"{name}: in {marked[mark][0].as_py()!r}, {mark!r} may mark decimals or thousands; "
            "give the decimal mark with --decimal . or --decimal ,"
        )
    return Notation(mark, grouped=False)


def _numbers_with(text: pa.Array, mark: str) -> pa.Array:
    found = text.filter(pc.match_substring(text, mark))
    return found.filter(matches(found, _NUMBER.format(f"[{mark}]")))


def parse(text: pa.Array, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's kind, and its value or NaN."""
    point = f"[{notation.decimal}]"
    thousands = f"[{'.' if notation.decimal == ',' else ','}' \u00a0\u202f]"
    pattern = _NUMBER.format(point)
    if notation.grouped:
        pattern += "|" + _GROUPED.format(thousands, point)
    numeric = matches(text, pattern)
    numbers, others = text.filter(numeric), text.filter(~numeric)
    if notation.grouped:
        numbers = pc.replace_substring_regex(numbers, thousands, "")
    if notation.decimal == ",":
        numbers = pc.replace_substring(numbers, ",", ".")
    if not _mask(pc.string_is_ascii(numbers)).all():
        numbers = pc.replace_substring(numbers, "−", "-")
    values, kinds = np.full(len(text), np.nan), np.full(len(text), NUMBER, np.uint8)
    values[numeric] = pc.cast(numbers, pa.float64()).to_numpy()
    missing = _mask(pc.is_in(pc.utf8_lower(others), pa.array(_MISSING, others.type)))
    kinds[~numeric] = np.select([_mask(pc.equal(others, "")), missing], [BLANK, MISSING], TEXT)
    return kinds, values


def not_a_number(place: str, column: str, cell: str, first_without_header: bool) -> ValueError:
    if first_without_header:
        advice = "; if this row names the columns, pass --header"
    elif matches(pa.array([cell]), _DATE)[0]:
        advice = " but a date or a time; turn it into real numbers, or leave the column out"
    elif re.fullmatch(r"[-+−]?[0-9]+([.,' \u00a0\u202f][0-9]+)+", cell):
        advice = "; give the decimal mark with --decimal . or --decimal ,"
    else:
        advice = "; correct it, or delete the row if it holds units, totals or a note"
    return ValueError(f"{place}, column {column!r}: {cell[:60]!r} is not a number{advice}")
