"""Which files in a folder are a run's own. Any other file is the user's, and is never replaced."""

import os
from pathlib import Path
from typing import Any

from torchbounds import runs

CHECKPOINT, INPUTS, FACTOR = "checkpoint.safetensors", "inputs.npy", "scale_tril.npy"
DRAWS, PAST_TASKS, CHOICE = "draws.safetensors", "past_tasks.json", "choice.json"
TASK_SUMMARIES, VECTORS = "task_summaries.safetensors", "network.npy"
TUNE_NETWORK = "tune-network"  # the command in the settings of `nn.tune`
_REPORT_MARK = b'<p class="quiet">Run '


def require_room_for_a_run(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder that has a file with a name that this new run would write."""
    names = ["prior.json", "result.json", CHECKPOINT]
    if settings["command"] == "fit":
        of_a_table = [DRAWS, PAST_TASKS, CHOICE, TASK_SUMMARIES]
        names += [FACTOR] if settings.get("exchangeable") else of_a_table
    elif settings["command"] == TUNE_NETWORK:
        names.append(VECTORS)
    elif settings.get("design") in ("inputs", None):  # A ranking's settings name no design.
        names.append(INPUTS)
    for name in ("settings.json", *names):
        if os.path.lexists(folder / name):
            raise ValueError(
                f"{folder} already holds a {name}, which this run would replace; "
                "choose a new folder"
            )


def require_replaceable(folder: Path, *names: str) -> None:
    """Refuse to replace these files unless `compare`, `audit` or `report` wrote them."""
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not _is_ours(path):
            raise ValueError(
                f"{path} is not as torchbounds writes it, so it will not be replaced; "
                "move it out of the folder"
            )


def _is_ours(path: Path) -> bool:
    try:
        if path.suffix == ".html":
            page = path.read_bytes()
            return _REPORT_MARK in page and "· torchbounds ".encode() in page
        kind = runs.documents.Audit if path.stem == "audit" else runs.documents.Comparison
        return bool(kind.read(path.with_suffix(".json")))  # audit.png is ours if audit.json is.
    except (ValueError, OSError):
        return False


def refuse_stored_array(path: Path, own_run: str | os.PathLike[str] | None) -> None:
    """Refuse an output with the name of an array that a run stores beside its `prior.json`."""
    folder = path.parent.resolve()
    in_own_run = own_run is not None and Path(own_run).resolve() == folder
    if path.name in (INPUTS, FACTOR, VECTORS) and (in_own_run or (folder / "prior.json").exists()):
        raise ValueError(f"{path} is part of the run in its folder; give another name")
