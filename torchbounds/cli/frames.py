"""Writing the table that a command made."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torchbounds.cli import output
from torchbounds.io.names import visible
from torchbounds.io.overwriting import require_free

if TYPE_CHECKING:
    import pandas as pd

Out = Annotated[
    Path | None,
    Option("--out", metavar="FILE", help="A .csv or .parquet file.  [default: CSV, printed]"),
]
Level = Annotated[float, Option("--level", help="The probability that an interval holds.")]


def require_writable(out: Path | None, overwrite: bool, inputs: list[Path | None]) -> None:
    """Before the work, so that none is lost."""
    if out is None:
        return
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise ValueError(f"--out must end in .csv or .parquet; got {out}")
    named = [path for path in inputs if path is not None]
    # A folder's shards may be links to files that lie elsewhere.
    shards = [file for path in named if path.is_dir() for file in path.rglob("*") if file.is_file()]
    require_free(out, overwrite, named + shards)
    out.parent.mkdir(parents=True, exist_ok=True)


def write(frame: "pd.DataFrame", out: Path | None, overwrite: bool, as_json: bool) -> None:
    from torchbounds.io import atomic
    from torchbounds.io.tables.writing import to_csv

    if out is not None:
        is_csv = out.suffix.lower() == ".csv"
        content = to_csv(frame).encode() if is_csv else frame.to_parquet(index=False)
        require_free(out, overwrite)  # A file may have appeared during the work.
        atomic.write_bytes(out, content)
        output.note(f"wrote {len(frame):,} rows to {out}")
    if as_json:
        table = frame.to_json(orient="split", index=False, double_precision=15, date_format="iso")
        output.show_json({"out": str(out), "rows": len(frame)} if out else json.loads(table))
    elif out is None:
        # A pipe may end at a terminal too, but a label's line breaks and tabs do no harm there.
        kept = "" if sys.stdout.isatty() else "\r\n\t"
        sys.stdout.write(to_csv(frame, lambda label: visible(label, kept)))
