"""One way to run any job in a run folder: lock it, start or resume, compute, and store."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from torchbounds import runs
from torchbounds.engine.ranks import Ranks
from torchbounds.runs.folder import Run
from torchbounds.runs.lock import locked

R = TypeVar("R")
_ALONE = Ranks()
Store = Callable[[Run], "runs.documents.Document"]
"""Writes `prior.json` and whatever else a job keeps, and returns the content of `result.json`."""


@dataclass(frozen=True)
class Job(Generic[R]):
    """What differs between `tune`, `evaluate`, `fit` and a ranking.

    Attributes:
        settings: Gives all that must be unchanged for a run to resume. It is called only if there
            is a run, and once that is locked, since it may take a pass over the data.
        compute: Does the work, with its checkpoints in the folder if there is one. It gives the
            result, and the function that stores it.
        load: Gives the result of a finished run. With None the job is computed again, which lets
            it check its data and its output files against its checkpoints.
    """

    settings: Callable[[], dict[str, Any]]
    compute: Callable[[Run | None], tuple[R, Store]]
    load: Callable[[Run], R] | None = None


def run_job(
    job: Job[R], path: str | os.PathLike[str] | None, resume: bool, ranks: Ranks = _ALONE
) -> R:
    """The job's result. With a `path`, it is stored there, and `resume` continues that run.

    Every rank must make the same call, and only the leading rank writes. `result.json` is written
    last, so a job that is stopped at any moment leaves a run that can be resumed.
    """
    if path is None:
        if resume:
            raise ValueError("resume needs the run folder to continue")
        return job.compute(None)[0]
    folder = Run(Path(path))
    with locked(path, ranks.from_leader):
        settings = job.settings()
        ranks.from_leader(lambda: folder.start(settings, resume))
        finished, load = ranks.from_leader(lambda: folder.finished), job.load
        if finished and load is not None:
            return ranks.from_leader(lambda: load(folder))
        result, store = job.compute(folder)
        if ranks.leads and not finished:
            store(folder).write(folder.path / "result.json")
    return result
