"""Opening weights in any supported format: files, a folder of shards or a glob."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbounds.devices import entry_point
from torchbounds.io import arrays, checkpoints
from torchbounds.io.names import counted
from torchbounds.io.rows import Rows, Shards
from torchbounds.io.shard_files import find_files

Location = str | os.PathLike[str]

_SUFFIXES = {
    "npy": ".npy",
    "npz": ".npz",
    "safetensors": ".safetensors",
    "torch": ".pt .pth .ckpt .bin",
    "parquet": ".parquet .pq .parq",
    "workbook": ".xlsx .xlsm",
    "text": ".csv .tsv .tab .txt .dat .gz",
}
_CHECKPOINTS = {
    "npz": checkpoints.npz_entries,
    "safetensors": checkpoints.safetensors_entries,
    "torch": checkpoints.torch_entries,
}
_MOST_NOTES = 12


@entry_point
def open_weights(
    where: Location | Sequence[Location],
    key: str | Sequence[str] | None = None,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    index: bool | None = None,
) -> Rows:
    """Weights with one θ* a row. `.notes` says what was read and what was skipped.

    Args:
        where: Files, folders of shards, or globs.
        key: Names or patterns that choose a checkpoint's tensors or a table's columns.
        delimiter, decimal, encoding, header, sheet: As for `read_table`.
        index: Whether a table's first column is a row index.
    """
    locations = [where] if isinstance(where, str | os.PathLike) else list(where)
    if not locations:
        raise ValueError("no file of weights was named")
    keys = [key] if isinstance(key, str) else key
    layout: dict[str, Any] = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    layout |= {"header": header, "sheet": sheet}
    parts, notes = [], []
    for location in locations:
        files, passed_over = find_files(location, _format_of)
        parts += [_open_file(file, keys, index, layout) for file in files]
        notes += passed_over
    notes += [note for part in parts for note in part.notes]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more notes on what was skipped"]
    rows = parts[0]
    if len(parts) > 1:
        rows = Shards(f"{locations[0]}{' and others' * (len(locations) > 1)}", parts)
        rows.details = [f"{len(parts):,} files, from {parts[0].name} to {parts[-1].name}"]
    rows.notes = [_summary(rows), *notes]
    if len(rows.shape) == 2 and rows.shape[0] > rows.shape[1] == 1:
        rows.notes.append(f"{rows.name}: each row is a θ* of one weight; a vector goes on one line")
    return rows


def _format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes.split()), None)


def _open_file(
    path: Path, key: Sequence[str] | None, index: bool | None, layout: dict[str, Any]
) -> Rows:
    kind = _format_of(path)
    if kind == "npy":
        if key:
            raise ValueError(f"{path} holds one array, so there is nothing for --key to choose")
        return arrays.open_npy(path)
    if kind in _CHECKPOINTS:
        return checkpoints.choose(path, _CHECKPOINTS[kind](path), key)
    if kind == "parquet":
        from torchbounds.io.tables.parquet_weights import open_parquet

        return open_parquet(path, key, index)
    from torchbounds.io.tables.body import read_body
    from torchbounds.io.tables.text_weights import weights_of

    return weights_of(read_body(path, **layout), path, key, index)


def _summary(rows: Rows) -> str:
    count, *row = (1, *rows.shape) if len(rows.shape) == 1 else rows.shape
    weights = counted(row[0], "weight") if len(row) == 1 else f"{' × '.join(map(str, row))} weights"
    how = ", ".join(rows.details) or str(rows.dtype).removeprefix("torch.")
    return f"{rows.name}: read {counted(count, 'row')} of {weights} ({how})"
