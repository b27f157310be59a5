"""What a fit works out only when it is first wanted, since it can take longer than the fit."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchbounds import runs
from torchbounds.devices import entry_point
from torchbounds.fitting.interface import Spreads
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.memory import Memory, stored_memory
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.uncertainty import spreads
from torchbounds.fitting.regression.uncertainty.draws import (
    FEW_DRAWS,
    MOST_DRAWS,
    Draws,
    Evidence,
    drawn,
)
from torchbounds.fitting.regression.whitening import Form
from torchbounds.io import tensor_files
from torchbounds.runs.ownership import DRAWS, PAST_TASKS, TASK_SUMMARIES

_MOST_TASKS = {True: 4096, False: 512}  # to solve many times, with summaries and with rows
_MOST_PROFILED_ROWS = 8192  # Short tasks say little each, so a profile takes more of them.


class Uncertainty:
    """Each part is None for a run that was stored without it."""

    def __init__(self, **sources: Callable[[], Any]) -> None:
        self._sources, self._found = sources, dict[str, Any]()

    @classmethod
    def of_fit(cls, dataset: Dataset, model: MixedModel, form: Form, evidence: Evidence) -> Self:
        few = dataset.sample(_MOST_TASKS[dataset.summarized]) is dataset
        whole = few and dataset.without_giants() is dataset
        short = int(_MOST_PROFILED_ROWS / dataset.lengths.mean())
        most = np.clip(short, _MOST_TASKS[dataset.summarized], _MOST_TASKS[True])
        sample = dataset.sample(int(most)).without_giants()
        # Another family's rows take many times as long to solve, for each draw.
        quick = model.is_named_gaussian or model.encoding.target is None
        effort = dataset if whole and quick else None, MOST_DRAWS if quick else FEW_DRAWS
        return cls(
            spreads=functools.partial(spreads.profiled, sample, len(dataset.groups), model, form),
            draws=functools.partial(drawn, model, form, evidence, *effort),
            past=functools.partial(getattr, dataset.tasks, "names"),
            memory=functools.partial(Memory.of_fit, dataset, model, evidence.root),
        )

    @classmethod
    def stored(cls, folder: Path, result: dict[str, Any], model: MixedModel) -> Self:
        draws = _read_draws(folder / DRAWS, model) if (folder / DRAWS).exists() else None
        past = _read_names(folder / PAST_TASKS) if (folder / PAST_TASKS).exists() else None
        expected = result.get("sha256") or {}  # The earliest runs kept none.
        for name, digest in _digests(draws, past).items():
            if digest is not None and expected.get(name, digest) != digest:
                raise ValueError(
                    f"{folder / name} is damaged, or is another run's; restore it, or fit again"
                )

        def required_draws() -> Draws | None:
            if draws is None and "task_intervals" in result:  # so it once had them
                raise ValueError(
                    f"{folder / DRAWS} is missing, and intervals need it; restore it, or fit again"
                )
            return draws

        memory = stored_memory(folder / TASK_SUMMARIES, expected.get(TASK_SUMMARIES))
        if past is None and len(result.get("task_names", ())) == result["tasks"]:
            past = result["task_names"]
        return cls(
            spreads=lambda: result.get("spreads"),
            draws=required_draws,
            past=lambda: past,
            memory=lambda: memory,
        )

    def store(self, folder: Path) -> dict[str, str | None]:
        """Write the draws, names and summaries. `result.json` must keep the returned digests."""
        tensors = {name: x.contiguous() for name, x in self._get("draws")._asdict().items()}
        tensor_files.save(folder / DRAWS, tensors)
        runs.documents.PastTasks(names=self._get("past")).write(folder / PAST_TASKS)
        memory = self._get("memory")
        memory.save(folder / TASK_SUMMARIES)
        return _digests(self.draws, self.past) | {TASK_SUMMARIES: memory.digest()}

    @entry_point
    def _get(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._sources[name]()
            del self._sources[name]
        return self._found[name]

    @property
    def spreads(self) -> Spreads | None:
        return self._get("spreads")

    @property
    def draws(self) -> Draws | None:
        return self._get("draws")

    @property
    def past(self) -> list[str] | None:
        """The past tasks' names."""
        return self._get("past")

    @property
    def memory(self) -> Memory | None:
        return self._get("memory")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the results, and not the table."""
        return _known, (type(self), {x: self._get(x) for x in [*self._found, *self._sources]})


def _known(kind: Any, found: dict[str, Any]) -> Any:
    uncertainty = kind()
    uncertainty._found = found
    return uncertainty


def _digests(draws: Draws | None, past: list[str] | None) -> dict[str, str | None]:
    return {
        DRAWS: None if draws is None else tensor_files.digest_of_all(draws._asdict()),
        PAST_TASKS: None if past is None else tensor_files.digest_of_all({}, json.dumps(past)),
    }


def _read_names(path: Path) -> list[str]:
    return runs.documents.PastTasks.read(path).names


def _read_draws(path: Path, model: MixedModel) -> Draws:
    tensors = tensor_files.load(path)[0]
    if set(tensors) != set(Draws._fields):
        raise ValueError(f"{path} is damaged: it must hold {', '.join(Draws._fields)}")
    draws = Draws(**tensors)
    if draws.shifts.shape[1:] != (model.encoding.size,):
        raise ValueError(f"{path} belongs to another model")
    if not _could_be_drawn(draws):
        raise ValueError(f"{path} is damaged: no fit gives such draws")
    return draws


def _could_be_drawn(draws: Draws) -> bool:
    """The earliest files have no digest, so this is all that can be told of them."""
    same_count = len({len(x) for x in (draws.spreads, draws.noise, draws.shifts, draws.roots)}) == 1
    known_axes = ((draws.axes >= -1) & (draws.axes < draws.spreads.shape[-1])).all()
    positive = all(((x > 0) & x.isfinite()).all() for x in (draws.spreads, draws.noise))
    return bool(same_count and known_axes and positive)
