"""Which cells are numbers, and which numbers."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchbounds.io.tables.conventions import MISSING_AMONG_NUMBERS

T = TypeVar("T")
Text: TypeAlias = "pa.Array | pa.ChunkedArray"
BLANK, MISSING, NUMBER, TEXT = range(4)

_GAPS = sorted(MISSING_AMONG_NUMBERS)
_OTHER = {".": ",", ",": "."}
_SIGN, _SPACE = "[-+−]", r"[ \x{a0}\x{202f}]"
_PIECE = 2**16  # cells that are cast together


class Notation(NamedTuple):
    decimal: str
    grouped: bool  # whether the user chose it, so that the other mark can only separate thousands
    sure: bool = False  # whether some numbers show it beyond doubt
    usual: bool = False  # whether all do, and it is the one that goes with the delimiter


def _number(decimal: str) -> str:
    """The pattern of a number, which may have thousands marks and a currency or percent sign."""
    point, other = f"[{decimal}]", f"[{_OTHER[decimal]}]"
    plain = f"([0-9]+{point}?[0-9]*|{point}[0-9]+)"
    groups = f"[1-9][0-9]{{0,2}}(({other}|['’]|{_SPACE})[0-9]{{3}})+"
    lakhs = f"[1-9][0-9]?({other}[0-9]{{2}})+{other}[0-9]{{3}}" if decimal == "." else groups
    amount = f"({plain}|({groups}|{lakhs})({point}[0-9]*)?)"
    return (
        rf"{_SIGN}?({plain}e{_SIGN}?[0-9]+|inf|infinity|{amount}({_SPACE}?[%\p{{Sc}}])?)|"
        rf"({_SIGN}\p{{Sc}}{_SPACE}?|\p{{Sc}}{_SPACE}?{_SIGN}?){amount}"
    )


def matches(text: Text, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, f"(?i)^({pattern})$"))


def holding(chunks: Sequence[pa.Array], marks: str) -> pa.ChunkedArray:
    """The chunks in which any of these characters occurs. Most of a clean file is passed over."""
    raw = ((chunk, bytes(chunk.buffers()[2] or b"")) for chunk in chunks)
    marked = [chunk for chunk, data in raw if any(mark in data for mark in marks.encode())]
    return pa.chunked_array(marked, pa.large_string())


def count_numbers(cells: Sequence[str]) -> int:
    """How many are numbers, with either decimal mark."""
    return int(matches(pa.array(cells, pa.string()), f"{_number('.')}|{_number(',')}").sum())


def choose_notation(
    text: pa.ChunkedArray, decimal: str | None, delimiter: str | None
) -> tuple[Notation, str | None]:
    """The decimal mark that most numbers use, and a cell in which it may as well mark thousands."""
    if decimal is not None:
        if decimal not in _OTHER:
            raise ValueError(f"--decimal must be '.' or ','; got {decimal!r}")
        return Notation(decimal, grouped=True, sure=True), None
    marked = {mark: _numbers_with(text, mark) for mark in _OTHER}
    clear = {x: int((~matches(marked[x], _number(_OTHER[x]))).sum()) for x in _OTHER}
    mark = max(marked, key=lambda mark: (clear[mark], len(marked[mark])))
    usual = delimiter == {".": ",", ",": ";"}[mark] and clear[mark] > clear[_OTHER[mark]] == 0
    doubt = len(marked[mark]) and not clear[mark] and (len(marked[","]) or delimiter == ";")
    return Notation(mark, False, clear[mark] > 0, usual), marked[mark][0].as_py() if doubt else None


def _numbers_with(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    marked = holding(text.chunks, mark)
    marked = pc.utf8_trim_whitespace(marked.filter(pc.match_substring(marked, mark)))
    return marked.filter(matches(marked, _number(mark)))


def mapped(function: Callable[..., T], cells: int, *arguments: Iterable[Any]) -> list[T]:
    """As `map`, but on Arrow's count of threads if there are enough cells to repay them."""
    if cells <= _PIECE or pa.cpu_count() == 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, *arguments))


def parse(text: Text, notation: Notation, columns: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The kind of each cell of columns that lie end to end, and its value or NaN."""
    kinds, values = np.full(len(text), NUMBER, np.uint8), np.empty(len(text))
    chunks = getattr(text, "chunks", [text])
    pieces = [chunk.slice(at, _PIECE) for chunk in chunks for at in range(0, len(chunk), _PIECE)]
    ends = itertools.accumulate(map(len, pieces), initial=0)
    places = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def cast_or_encode(piece: pa.Array, place: slice) -> pa.DictionaryArray | None:
        plain = _cast(piece, notation.decimal, kinds[place], values[place])
        return None if plain else piece.dictionary_encode()

    encoded = mapped(cast_or_encode, len(text), pieces, places)
    left = [
        (piece, place) for piece, place in zip(encoded, places, strict=True) if piece is not None
    ]
    if not left:
        return kinds, values
    distinct = pc.utf8_trim_whitespace(pa.concat_arrays([piece.dictionary for piece, _ in left]))
    its_kinds, its_values = _read_each(distinct, notation.decimal)
    styles = _styles(distinct, its_kinds == NUMBER, notation)
    style, start = np.zeros(len(text), styles.dtype), 0
    for piece, place in left:
        own, start = slice(start, start + len(piece.dictionary)), start + len(piece.dictionary)
        if (its_kinds[own] == TEXT).all():
            kinds[place], values[place] = TEXT, np.nan
            continue
        for into, of_distinct in (kinds, its_kinds), (values, its_values), (style, styles):
            into[place] = of_distinct[own].take(piece.indices)
    if styles.any():
        shape = columns, -1
        numeric, whole = kinds.reshape(shape) == NUMBER, ~(np.floor(values) < values).reshape(shape)
        odd = _out_of_style(style.reshape(shape), numeric, whole, notation).ravel()
        kinds[odd], values[odd] = TEXT, np.nan
    return kinds, values


def _cast(cells: pa.Array, decimal: str, kinds: np.ndarray, values: np.ndarray) -> bool:
    """Fill in the kinds and values if Arrow reads every cell as a plain number or a gap."""
    for tidied in False, True:
        with contextlib.suppress(pa.ArrowInvalid):
            for text in cells[:16], cells:  # Failing takes Arrow longer than succeeding.
                text = plain = pc.ascii_trim_whitespace(text) if tidied else text
                if tidied:
                    plain = pc.if_else(pc.is_in(text, pa.array(_GAPS, text.type)), None, text)
                if decimal == ",":
                    plain = pc.replace_substring(pc.replace_substring(plain, ".", "x"), ",", ".")
                values[: len(text)] = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if (gaps := np.isnan(values)).any():
                kinds[gaps] = np.where(np.asarray(pc.binary_length(text))[gaps], MISSING, BLANK)
            return True
    return False


def _read_each(text: pa.Array, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    numeric = matches(text, _number(decimal))
    marks = rf"[{_OTHER[decimal]}'’\p{{Sc}}]|{_SPACE}"
    numbers = pc.replace_substring_regex(text.filter(numeric), marks, "")
    for written, plain in (",", "."), ("−", "-"), ("%", "e-2"):
        numbers = pc.replace_substring(numbers, written, plain)
    values = np.full(len(text), np.nan)
    values[numeric] = numbers.cast(pa.float64())
    missing = np.asarray(pc.is_in(pc.ascii_lower(text), pc.ascii_lower(pa.array(_GAPS, text.type))))
    blank = np.asarray(pc.binary_length(text)) == 0
    kinds = np.select([numeric, blank, missing], [NUMBER, BLANK, MISSING], TEXT)
    return kinds.astype(np.uint8), values


_DOUBTFUL, _GROUPED, _UNIT = 1, 2, 4


def _styles(text: pa.Array, numeric: np.ndarray, notation: Notation) -> np.ndarray:
    """For each number, its unit's code times `_UNIT`, plus how it marks thousands."""
    numbers, styles = text.filter(numeric), np.zeros(len(text), np.uint16)
    if not len(numbers):
        return styles
    units = pc.replace_substring_regex(numbers, r"[^%\p{Sc}]+", "")
    known = pa.array(sorted({"", *units.unique().to_pylist()}), text.type)
    other = _OTHER[notation.decimal]
    doubtful = matches(numbers, rf"\D*\d+[{other} ]\d+\D*") & (not notation.grouped)
    grouped = matches(numbers, rf".*\d([{other}'’]|{_SPACE})\d.*")
    marking = np.select([doubtful, grouped], [_DOUBTFUL, _GROUPED])
    styles[numeric] = _UNIT * np.asarray(pc.index_in(units, known)) + marking
    return styles


def _out_of_style(
    styles: np.ndarray, numeric: np.ndarray, whole: np.ndarray, notation: Notation
) -> np.ndarray:
    """The numbers that their column, a row of `styles`, leaves in doubt.

    One has another unit than most, or is like 1,250 with nothing to show that it is not 1.25.
    """
    units, marking = np.divmod(styles, _UNIT)
    counts = [(numeric & (units == unit)).sum(1) for unit in range(units.max() + 1)]
    shown = (marking == _GROUPED).any(1) | (whole.all(1) & notation.usual)
    foreign = units != np.argmax(counts, 0)[:, None]
    return np.asarray(numeric & (foreign | ((marking == _DOUBTFUL) & ~shown[:, None])))
