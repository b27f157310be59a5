"""Spelling labels alike, and telling them from numbers and dates that could not be read."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from torchbounds.io.tables import numerals
from torchbounds.io.tables.conventions import surely_says_yes_or_no

# Digits that a float would merge with another label's: 007, or an id past 2⁵³.
IDENTIFIER = r"0[0-9]+|-?[0-9]{16,}"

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
_CURRENCY = r"([a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|kr\.?|rs\.?)"
_AMOUNT = rf"{_CURRENCY}[\s\pZ]*([-−(]?{_DIGITS}(k|m|bn?)?|-)|{_DIGITS}[\s\pZ]?([%‰]|{_CURRENCY})?"
# A quantity in any spelling, read or not: (1.5), 5-, ="5", USD 5, or a date.
_UNREAD = rf"""[-+−–('="]*({_AMOUNT})[-)"*]*|{_DATE}"""
# As str() writes a list, an array or a tensor, or as numbers are joined into one cell.
SPELT_VECTOR = (
    r"([\w.]+\()?[\[({]+\s*[-+]?[0-9]+[.,](?s:.*)|([-+]?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?[\s,;|]*){3,}"
)
# Numbers that no table of weights has as names: (1.5), tensor(1.5) or [0.5, 1.5].
DISGUISED = rf"([^\pL\pN]*|[\w.]+\(-?)[0-9][0-9.,' ]*(e[-+]?[0-9]+)?[^\pL\pN]*|{SPELT_VECTOR}"
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.(\d*?)0*)?")
_MEASURE = re.compile(r"(?:[<>≤≥~≈]=?)?\s?([-+−]?\d[\d.,']*)\s?(?:[^\d\s]{1,8}[23]?|±.*|\(.*\))?")
_MOST_STEPS = 12  # as in 5 mg, 10 mg and 20 mg, or 1st to 12th


def text(label: Any) -> str:
    """One spelling of a label, whether it was stored as 3, 3.0 or "3", and likewise a date."""
    if isinstance(label, bytes):
        decoded = label.decode(errors="surrogateescape")
        return decoded if decoded.isprintable() else label.hex()
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    written = str(int(label) if whole else label)
    if not (moment := _MOMENT.fullmatch(written)):
        return written
    day, time, fraction = moment.groups()
    return f"{day} {time}.{fraction}" if fraction else f"{day} {time}".removesuffix(" 00:00:00")


def loosely(label: str) -> str:
    """What labels share that differ only in case, spaces, a last full stop or padding zeros."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".,; ").split())
    plain = re.sub(r"(?<=\d)\.0+$", "", plain).removesuffix(".")
    return re.sub(r"(?<![\d.,])0+(?=\d)", "", plain)


def meant_as_numbers(names: Sequence[str], counts: np.ndarray, notation: numerals.Notation) -> bool:
    """Whether a column is numbers and not categories, from its distinct cells and their counts.

    Numbers that cannot be read count, and so do dates, so that they are refused and not coded.
    """
    cells = pa.array([name.strip() for name in names], pa.large_string())
    kinds = numerals.parse(cells, notation)[0]
    numeric = (kinds == numerals.NUMBER) | numerals.matches(cells, _UNREAD)
    words = (kinds == numerals.TEXT) & ~numeric
    if counts[numeric].sum() > counts[words].sum():
        return True
    if not numeric.any() and all(map(surely_says_yes_or_no, cells.filter(words).to_pylist())):
        return True
    amounts = {match[1] for name in names if (match := _MEASURE.fullmatch(name.strip()))}
    return len(amounts) > max(_MOST_STEPS, len(names) / 2)


def not_a_number(place: str, column: str, cell: str, first_without_header: bool) -> ValueError:
    if first_without_header:
        advice = "; if this row names the columns, pass --header"
    elif numerals.matches(pa.array([cell]), _DATE)[0]:
        advice = " but a date or a time; turn it into real numbers, or leave the column out"
    elif re.fullmatch(r"[-+−]?[0-9]+([.,' \u00a0\u202f][0-9]+)+", cell):
        advice = "; give the decimal mark with --decimal . or --decimal ,"
    elif numerals.count_numbers([cell]):
        advice = " like the others; write the whole column in one unit, with one decimal mark"
    else:
        advice = "; correct it, or delete the row if it holds units, totals or a note"
    return ValueError(f"{place}, column {column!r}: {cell[:60]!r} is not a number{advice}")
