"""Opening weights in any supported format: files, a folder of shards or a glob."""

import fnmatch
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbounds.devices import entry_point
from torchbounds.io import arrays, checkpoints, formats
from torchbounds.io.names import counted
from torchbounds.io.rows import Rows, Shards, flattened
from torchbounds.io.shard_files import are_one_set, find_files, gaps_in
from torchbounds.io.tensor_choice import Entry, choose

Location = str | os.PathLike[str]

_CHECKPOINTS = {
    "npz": checkpoints.npz_entries,
    "safetensors": checkpoints.safetensors_entries,
    "torch": checkpoints.torch_entries,
}
_LAYER = re.compile(r"\[(.*conv.*|(.*\.)?(weight|kernel)(, …)?)\]$", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv(?![a-z])|convolution", re.IGNORECASE)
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
    flatten: bool | None = None,
) -> Rows:
    """Weights with one θ* a row. `.notes` says what was read and what was skipped.

    Args:
        where: Files, folders of shards, globs, or a sharded checkpoint's index.
        key: Names or patterns that choose a checkpoint's tensors or a table's columns.
        delimiter, decimal, encoding, header, sheet: As for `read_table`.
        index: Whether a table's first column is a row index.
        flatten: Whether all axes but the first hold one θ*, as in a convolution's output channel.
            None refuses what may be a convolution.
    """
    locations = [where] if isinstance(where, str | os.PathLike) else list(where)
    if not locations:
        raise ValueError("no file of weights was named")
    keys = [key] if isinstance(key, str) else key
    layout: dict[str, Any] = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    layout |= {"header": header, "sheet": sheet}
    files, notes = [], []
    for location in locations:
        own_files, passed_over = find_files(location, "weights")
        files += own_files
        notes += passed_over
    for gap in gaps_in(files):
        if gap.is_clear:  # A folder or a pattern has been refused, so these were named one by one.
            warnings.warn(f"{locations[0]}: {gap.text}", stacklevel=2)
    kinds = [formats.identify(file) for file in files]
    held = {x: _CHECKPOINTS[k](x) for x, k in zip(files, kinds, strict=True) if k in _CHECKPOINTS}
    if len(held) == len(files) > 1 and (joined := _one_checkpoint(held, keys)):
        parts = [choose(str(locations[0]), joined, keys, bool(flatten))]
    else:
        parts = [
            choose(str(file), held[file], keys, bool(flatten))
            if file in held
            else _open_file(file, kind, keys, index, layout)
            for file, kind in zip(files, kinds, strict=True)
        ]
    parts = [flattened(part) if flatten else part for part in parts]
    if flatten is None:
        for part in parts:
            _refuse_a_convolution(part)
    notes += [note for part in parts for note in part.notes]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more notes on what was skipped"]
    rows = parts[0]
    if len(parts) > 1:
        name = f"{locations[0]} and others" if len(locations) > 1 else str(locations[0])
        rows = Shards(name, parts)
        rows.details = [f"{len(parts):,} files, from {parts[0].name} to {parts[-1].name}"]
    rows.paths = list(dict.fromkeys([*rows.paths, *files]))
    rows.notes = [_summary(rows), *notes]
    if len(rows.shape) == 2 and rows.shape[0] > rows.shape[1] == 1:
        rows.notes.append(f"{rows.name}: each row is a θ* of one weight; a vector goes on one line")
    return rows


def _one_checkpoint(
    held: dict[Path, dict[str, Entry]], key: Sequence[str] | None
) -> dict[str, Entry] | None:
    """All the tensors, if the files divide a model's tensors and not each tensor's rows."""
    joined = {name: entry for entries in held.values() for name, entry in entries.items()}
    if len(joined) < sum(map(len, held.values())):
        return None
    everywhere = all(fnmatch.filter(entries, x) for entries in held.values() for x in key or ())
    return joined if are_one_set(list(held)) or not everywhere else None


def _refuse_a_convolution(rows: Rows) -> None:
    """Three axes are K tasks' weights, unless a name says that they are a layer's."""
    is_layer = _LAYER.search(rows.name) or _CONVOLUTION.search(rows.paths[0].name)
    if len(rows.shape) > 3 or (len(rows.shape) == 3 and is_layer):
        raise ValueError(
            f"{rows.name} has shape {rows.shape}, so it may be a convolution. Pass --flatten for "
            f"one row of {math.prod(rows.shape[1:]):,} weights for each output channel, or "
            f"--no-flatten for vectors of {rows.shape[-1]:,}. In Python, load the tensor and pass "
            "tensor.flatten(1) or tensor.flatten(0, -2)"
        )


def _open_file(
    path: Path, kind: str, key: Sequence[str] | None, index: bool | None, layout: dict[str, Any]
) -> Rows:
    if kind == "npy":
        if key:
            raise ValueError(f"{path} holds one array, so there is nothing for --key to choose")
        return arrays.open_npy(path)
    if kind == "parquet":
        from torchbounds.io.tables.parquet_weights import open_parquet

        return open_parquet(path, key, index)
    from torchbounds.io.tables.body import read_body
    from torchbounds.io.tables.text_weights import weights_of

    return weights_of(read_body(path, kind, **layout), path, key, index)


def _summary(rows: Rows) -> str:
    count, *row = (1, *rows.shape) if len(rows.shape) == 1 else rows.shape
    weights = counted(row[0], "weight") if len(row) == 1 else f"{' × '.join(map(str, row))} weights"
    how = ", ".join(rows.details) or str(rows.dtype).removeprefix("torch.")
    return f"{rows.name}: read {counted(count, 'row')} of {weights} ({how})"
