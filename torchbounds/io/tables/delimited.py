"""Cells from CSV, TSV and text aligned with spaces."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchbounds.io import formats, limits
from torchbounds.io.tables.cells import Cells, Sheet, collect
from torchbounds.io.tables.numerals import count_numbers, holding, matches

# In order of preference: a comma comes late because it also appears inside numbers.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
# No one-byte code page is among them, as nothing in a table tells "Москва" from "Ìîñêâà".
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_SAMPLE_LINES, _SAMPLE_WIDTH = 200, 2000
_ARROW_WIDTH = 2**12  # Arrow takes 10 kB and 20 µs for each column.


def read_delimited(
    path: Path, delimiter: str | None, decimal: str | None, encoding: str | None
) -> Sheet:
    name = str(path)
    data = formats.read_text_bytes(path)
    text, encoding = _decode(data, encoding, name)
    declared = re.match(r'"?sep=(.)"?[\r\n]', text, re.IGNORECASE)  # Excel's convention
    if delimiter is not None:
        delimiter = DELIMITERS.get(delimiter.lower(), delimiter.replace("\\t", "\t"))
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError(
                f"--delimiter must be one character, or one of {', '.join(DELIMITERS)}; "
                f"got {delimiter!r}"
            )
    else:
        delimiter = declared[1] if declared else _find_delimiter(text, decimal, name)

    def below(line: int, width: int) -> Cells:
        above = "".join(itertools.islice(_lines(text), line - 1)).encode()
        utf8 = data if text.isascii() and len(data) == len(text) else text.encode()
        regular = _regular_rows(name, utf8, len(above), delimiter, line, width)
        return regular or collect(name, _rows(name, text, delimiter, line), delimiter, width)

    head = collect(name, _rows(name, text, delimiter, 2 if declared else 1), delimiter)
    called = {mark: word for word, mark in DELIMITERS.items()}.get(delimiter, repr(delimiter))
    details = [f"{called}-separated"]
    return Sheet(head, below, details if encoding == "utf_8" else [*details, encoding])


def _regular_rows(
    name: str, utf8: bytes, start: int, delimiter: str, line: int, width: int
) -> Cells | None:
    """The rows from a byte on as Arrow parses them, if each is one line of `width` fields."""
    if width > _ARROW_WIDTH or not delimiter.isascii():
        return None
    if len(utf8) > limits.MAX_CELLS:
        limits.refuse_large_table(name, utf8.count(b"\n", start), width)
    names, quoted = list(map(str, range(width))), utf8.find(b'"', start) >= 0
    # Where even plain words are quoted, as R writes them, a bare NA is no label.
    quotes_words = quoted and re.search(rb'"\w+"', utf8[: start + 2**16]) is not None
    reading = pyarrow.csv.ReadOptions(column_names=names, block_size=max(2**20, width * 2**13))
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=quoted
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.large_string()),
        null_values=["NA"],
        strings_can_be_null=quotes_words,
        quoted_strings_can_be_null=False,
        check_utf8=False,
    )
    try:
        table = pyarrow.csv.read_csv(pa.py_buffer(utf8)[start:], reading, parsing, converting)
    except pa.ArrowInvalid:
        return None
    chunks = [x.fill_null("<NA>") if x.null_count else x for c in table.columns for x in c.chunks]
    # Arrow counts no lines, takes a quote after a space for text, and closes one left open.
    if quoted and (
        matches(holding(chunks, '"\r\n'), r'(?s:\s+".*|.*[\r\n].*)').any()
        or utf8.count(b'"', utf8.rfind(b"\n") + 1) % 2
    ):
        return None
    if delimiter == " " and not all(np.all(pc.binary_length(x).to_numpy()) for x in chunks):
        return None  # Spaces that align the columns are no empty fields.
    widths, lines = np.broadcast_to(width, len(table)), np.arange(line, line + len(table))
    return Cells(name, pa.chunked_array(chunks), widths, lines, delimiter)


def _decode(data: bytes, encoding: str | None, name: str) -> tuple[str, str]:
    # Judging by one character keeps statistics out of it: valid UTF-8 is always read as UTF-8.
    decoded = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if decoded is None or "\0" in str(decoded)[:4]:
        raise ValueError(
            f"{name} is not text in {encoding or 'UTF-8 or UTF-16'}; if it is a table, save it as "
            "UTF-8, or name its code page with --encoding (in Python, encoding=). Excel saves "
            "Western European text as cp1252, Central European as cp1250 and Cyrillic as cp1251"
        )
    return str(decoded), decoded.encoding


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n", text))


def _reader(lines: Iterable[str], delimiter: str) -> "csv._reader":  # type: ignore[name-defined]
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _rows(name: str, text: str, delimiter: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Rows of any lengths from a line on, each with the line on which it starts."""
    # The added empty line comes back as an empty row, unless an open quote has swallowed it.
    lines = itertools.chain(itertools.islice(_lines(text), first - 1, None), ["\n"])
    reader, start, line = _reader(lines, delimiter), first, first
    row: list[str] = []
    try:
        for row in reader:
            yield line, row
            start, line = line, first + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {line}: {error}; look for an unclosed quote, or pass --delimiter"
        ) from error
    if row:
        raise ValueError(f"{name}, line {start}: a quote is never closed; is the file truncated?")


def _find_delimiter(text: str, decimal: str | None, name: str) -> str:
    """The mark that cuts most lines, into the most numbers."""
    filled = (line[:_SAMPLE_WIDTH].strip("\r\n") for line in _lines(text) if line.strip())
    sample = list(itertools.islice(filled, _SAMPLE_LINES))
    sample = [line for line in sample if not line.startswith("#")] or sample
    numbers, words = {}, {}
    for mark in DELIMITERS.values():
        rows = [row for line in sample for row in _reader([line], mark) if len(row) > 1]
        if mark != decimal and 2 * len(rows) >= len(sample):
            cells = [cell.strip() for row in rows for cell in row]
            numbers[mark] = count_numbers(cells)
            words[mark] = len(cells) - numbers[mark]
    only_commas_cut_all = all("," in x for x in sample) and not all(" " in x for x in sample)
    if any(numbers.get(mark) for mark in "\t;|" + "," * only_commas_cut_all):
        numbers.pop(" ", None)  # spaces are then part of labels, such as "site 1"
    if not numbers:
        return "\t"
    best = max(numbers, key=numbers.__getitem__)
    if best == "," and " " in numbers and not words[" "]:
        return " "
    pairs = [line for line in sample if "," in line]
    if best == "," and not decimal and all(re.fullmatch(r"-?\d+,\d+(e.\d+)?", x) for x in pairs):
        raise ValueError(
            f"{name}: {pairs[0]!r} may be one number or two; pass --decimal , for one, "
            "or --delimiter , for two"
        )
    return best
