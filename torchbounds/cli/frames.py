"""Writing the table that a command made."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torchbounds.cli import output

if TYPE_CHECKING:
    import pandas as pd

Out = Annotated[
    Path | None,
    Option("--out", metavar="FILE", help="A .csv or .parquet file.  [default: CSV, printed]"),
]
Level = Annotated[float, Option("--level", help="The probability that an interval holds.")]


def require_writable(out: Path | None, inputs: list[Path | None]) -> None:
    """Before the work, so that none is lost."""
    if out is None:
        return
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise ValueError(f"--out must end in .csv or .parquet; got {out}")
    if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out would overwrite the input {out}; give another name")
    out.parent.mkdir(parents=True, exist_ok=True)


def write(frame: "pd.DataFrame", out: Path | None, as_json: bool) -> None:
    from torchbounds.io import atomic

    if out is not None:
        is_csv = out.suffix.lower() == ".csv"
        content = frame.to_csv(index=False).encode() if is_csv else frame.to_parquet(index=False)
        atomic.write_bytes(out, content)
        output.note(f"wrote {len(frame):,} rows to {out}")
    if as_json:
        table = frame.to_json(orient="split", index=False, double_precision=15, date_format="iso")
        output.show_json({"out": str(out), "rows": len(frame)} if out else json.loads(table))
    elif out is None:
        frame.to_csv(sys.stdout, index=False, lineterminator="\n")
