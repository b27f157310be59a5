"""Reading a clean CSV, beside pandas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Bench
from torchbounds.io.tables import read_table


def csv(bench: Bench) -> None:
    """A million rows of a label, a count and three floats, one of them rounded."""
    rows, random = max(2, 10**6 // bench.shrink), np.random.default_rng(0)
    frame = pd.DataFrame({"site": [f"site {row // 20}" for row in range(rows)]}).assign(
        count=random.integers(100, size=rows),
        a=random.normal(size=rows),
        b=random.normal(size=rows).round(3),
        y=random.normal(size=rows),
    )
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        path = Path(folder) / "table.csv"
        frame.to_csv(path, index=False)
        pd.testing.assert_frame_equal(read_table(path).frame, frame, check_exact=True)
        times = bench.time(
            {"read_table": lambda: read_table(path), "pandas.read_csv": lambda: pd.read_csv(path)}
        )
    bench.target("a CSV's time over pandas'", times["read_table"] / times["pandas.read_csv"], 2)
