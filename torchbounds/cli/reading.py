"""Options that say how to read a file."""

from typing import Annotated, NamedTuple

from typer import Option

Key = Annotated[
    list[str] | None,
    Option("--key", metavar="NAME", help="Which tensors or columns to read. May be a pattern."),
]
Flatten = Annotated[
    bool | None,
    Option(
        "--flatten/--no-flatten",
        help="Whether all axes but the first hold one θ*, as in a convolution.",
        show_default=False,
    ),
]
Delimiter = Annotated[
    str | None,
    Option("--delimiter", metavar="MARK", help="What separates fields: a character, tab or space."),
]
Decimal = Annotated[
    str | None, Option("--decimal", metavar="MARK", help="The decimal mark: '.' or ','.")
]
Encoding = Annotated[
    str | None, Option("--encoding", metavar="NAME", help="A text file's encoding, as in cp1251.")
]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header", help="Whether the first row names the columns.", show_default=False
    ),
]
Sheet = Annotated[
    str | None, Option("--sheet", metavar="NAME", help="A workbook's sheet, by name or number.")
]
Index = Annotated[
    bool | None,
    Option(
        "--index/--no-index", help="Whether the first column is a row index.", show_default=False
    ),
]


class TableLayout(NamedTuple):
    """The keywords of `read_table`."""

    delimiter: Delimiter = None
    decimal: Decimal = None
    encoding: Encoding = None
    header: Header = None
    sheet: Sheet = None
