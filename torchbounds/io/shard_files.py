"""The files behind a folder or a glob."""

import collections
import errno
import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchbounds.io.atomic import read_json
from torchbounds.io.formats import by_name
from torchbounds.io.names import listed, natural_order

# Hidden files, markers such as Spark's _SUCCESS, editors' leftovers, and downloads under way.
_NOT_A_SHARD = re.compile(
    r"[._~].*|.*~|(.*\.)?(partial|part|tmp|temp|crdownload|incomplete|crc|bak)|"
    r".*\.(partial|tmp|incomplete)\.\w+|(readme|licen[cs]e)(\.\w+)?",
    re.IGNORECASE,
)
_ONE_OF = re.compile(r"(.*?)(\d+)([-_.]of[-_.](\d+).*)")
_PART = re.compile(r"((?:.*[-_.])?(?:part|shard|chunk|rank|batch)[-_.]?)(\d+)(\D.*)", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D*)(\d+)(\D.*)")
_MODEL_FILES = (r"(?!optimizer).*\.safetensors", r"(.*_)?model(\W.*)?\.bin")


class Gap(NamedTuple):
    text: str
    is_clear: bool  # False where most numbers are absent, so that they may count something else


def find_files(location: str | os.PathLike[str], of: str) -> tuple[list[Path], list[str]]:
    """The files `of` "weights" or "rows" in natural order, and notes on those passed over."""
    path = Path(location)
    if is_index(path):
        return _indexed(path), []
    if path.is_file():
        return [path], []
    if path.is_dir():
        entries = _entries(path)
    elif path.exists():
        raise ValueError(
            f"{path} is a pipe or a device; weights are read more than once, so save them to a file"
        )
    elif re.search(r"[*?[]", str(path)):
        entries = [Path(name) for name in glob.glob(os.path.expanduser(path), recursive=True)]
        if not entries:
            raise ValueError(f"no file matches {path}")
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    entries.sort(key=lambda file: (natural_order(file), file))
    usable = [x for x in entries if not x.is_dir() and not _NOT_A_SHARD.fullmatch(x.name)]
    files = (path.is_dir() and _model_files(usable)) or [x for x in usable if by_name(x)]
    others = [f"{x.name}/" if x.is_dir() else x.name for x in sorted(set(entries) - set(files))]
    if not files:
        held = f", only {listed(others)}" if others else ""
        advice = "; a pattern with ** looks in subfolders" if of == "weights" else ""
        raise ValueError(f"{path} holds no file of {of}{held}{advice}")
    for file in files:
        if by_name(file) != by_name(files[0]):
            raise ValueError(
                f"{path} holds files of several formats, such as {files[0].name} and {file.name}; "
                f"choose with a pattern such as '*{files[0].suffix}'"
            )
    notes = [f"{path}: skipped {listed(others)}"] if others else []
    for gap in gaps_in(files):
        if gap.is_clear:
            remedy = "name the files one by one" if of == "weights" else "number them without a gap"
            raise ValueError(f"{path}: {gap.text}; if nothing is lost, {remedy}")
        notes.append(f"{path}: if the files' numbers count them, {gap.text}")
    return files, notes


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, and what its partitions such as `year=2024` hold."""
    if (folder / "_delta_log").is_dir():
        raise ValueError(f"{folder} is a Delta table, whose files include deleted rows; export it")
    entries = list(folder.iterdir())
    if any(x.is_file() and by_name(x) and not _NOT_A_SHARD.fullmatch(x.name) for x in entries):
        return entries
    return [y for x in entries for y in (_entries(x) if x.is_dir() and "=" in x.name else [x])]


def is_index(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith("index.json")


def _indexed(index: Path) -> list[Path]:
    """The shards that a checkpoint's index lists."""
    document = read_json(index)
    homes = document.get("weight_map") if isinstance(document, dict) else None
    if not (isinstance(homes, dict) and homes and all(isinstance(x, str) for x in homes.values())):
        raise ValueError(f"{index} is not a checkpoint's index: it has no weight_map of files")
    names = sorted(set(homes.values()), key=natural_order)
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise ValueError(f"{index} lists shards that are missing: {listed(missing)}")
    return [index.parent / name for name in names]


def _model_files(files: list[Path]) -> list[Path]:
    """In a saved model's folder, the weights among the tokenizer's and the trainer's files."""
    indexes = [x for x in files if re.fullmatch(r".*\.(safetensors|bin)\.index\.json", x.name)]
    if indexes:
        return _indexed(min(indexes, key=lambda x: "safetensors" not in x.name))
    if not any(x.name in ("config.json", "adapter_config.json") for x in files):
        return []
    kinds = ([x for x in files if re.fullmatch(pattern, x.name)] for pattern in _MODEL_FILES)
    return next(filter(None, kinds), [])


def are_one_set(files: Sequence[Path]) -> bool:
    return all(_ONE_OF.fullmatch(file.name) for file in files)


def gaps_in(files: Sequence[Path]) -> Iterator[Gap]:
    """What the files' numbers say is absent: 2-of-3, or part-2 between part-1 and part-3.

    A shard that lies beside them was left out on purpose.
    """
    kinds = {by_name(file) for file in files}
    beside = [x for folder in {file.parent for file in files} for x in _listing(folder)]
    on_disk = _numbered([x for x in beside if by_name(x) in kinds])
    for (folder, stem, total), numbers in _numbered(files).items():
        like = numbers[min(numbers)]
        expected = _expected(sorted(numbers), total, like.re is _PART)
        present = {at for at in [*numbers, *on_disk[folder, stem, total]] if at in expected}
        if absent := expected.stop - expected.start - len(present):
            gap = next(at for at in expected if at not in present)
            name = f"{stem}{gap:0{len(like[2])}}{like[3]}"
            text = f"{absent:,} of {absent + len(present):,} shards missing, starting with {name}"
            is_padded = len(like[2]) > len(str(min(numbers)))
            yield Gap(text, bool(total) or is_padded or absent <= len(present))


def _listing(folder: Path) -> list[Path]:
    """The finished files, if the folder may be listed."""
    entries = folder.iterdir() if os.access(folder, os.R_OK) else ()
    return [file for file in entries if not _NOT_A_SHARD.fullmatch(file.name)]


def _numbered(files: Sequence[Path]) -> dict[tuple[Path, str, int], dict[int, re.Match[str]]]:
    """By folder, stem and stated total (or 0), the files' names under their numbers."""
    sets: dict[tuple[Path, str, int], dict[int, re.Match[str]]] = collections.defaultdict(dict)
    for file in files:
        matches = (pattern.fullmatch(file.name) for pattern in (_ONE_OF, _PART, _NUMBERED))
        if match := next(filter(None, matches), None):
            total = int(match[4]) if match.re is _ONE_OF else 0
            sets[file.parent, match[1], total][int(match[2])] = match
    return sets


def _expected(numbers: list[int], total: int, are_parts: bool) -> range:
    """The numbers that a whole set would have, or none if they seem to count something else."""
    low, high = numbers[0], numbers[-1]
    if total:
        start = min(low, 1)
        return range(start, start + total)
    # Numbers that are all far apart are steps or offsets.
    if all(b - a > 3 for a, b in itertools.pairwise(numbers)):
        return range(0)
    if are_parts:
        return range(min(low, 1) if low <= len(numbers) else low, high + 1)
    # Without a word such as "part", they may also be years, ids or seeds.
    mostly_there = high - low + 1 <= 1.5 * len(numbers)
    return range(low, high + 1) if low <= 1 and mostly_there else range(0)
