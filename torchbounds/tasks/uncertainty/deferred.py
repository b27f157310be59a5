"""What a fit works out only when it is first wanted, since it can take longer than the fit."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch

from torchbounds.devices import entry_point
from torchbounds.inference.population import NestedGaussian
from torchbounds.io import atomic
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.model import Model
from torchbounds.tasks.uncertainty import spreads
from torchbounds.tasks.uncertainty.draws import FEW_DRAWS, MOST_DRAWS, Draws, Evidence, drawn
from torchbounds.tasks.whitening import Form

_DRAWS_FILE, _NAMES_FILE = "draws.safetensors", "past_tasks.json"
_MOST_TASKS = {True: 4096, False: 512}  # to solve many times, with summaries and with rows


class Uncertainty:
    """Each part is None for a run that was stored without it."""

    def __init__(self, **sources: Callable[[], Any]) -> None:
        self._sources, self._found = sources, dict[str, Any]()

    @classmethod
    def of_fit(cls, dataset: Dataset, model: Model, form: Form, evidence: Evidence) -> Self:
        sample = dataset.sample(_MOST_TASKS[dataset.summarized])
        whole = sample is dataset and dataset.without_giants() is dataset
        sample = sample.without_giants()
        # Another family's rows take many times as long to solve, for each draw.
        quick = isinstance(model.population.prior, NestedGaussian) or model.encoding.target is None
        effort = dataset if whole and quick else None, MOST_DRAWS if quick else FEW_DRAWS
        return cls(
            spreads=functools.partial(spreads.profiled, sample, len(dataset.groups), model, form),
            draws=functools.partial(drawn, model, form, evidence, *effort),
            past=functools.partial(getattr, dataset.tasks, "names"),
        )

    @classmethod
    def stored(cls, folder: Path, result: dict[str, Any], model: Model) -> Self:
        path, names = folder / _DRAWS_FILE, folder / _NAMES_FILE
        draws = _read_draws(path, model) if path.exists() else None
        past = atomic.read_json(names).get("names") if names.exists() else None
        return _known(cls, {"spreads": result.get("spreads"), "draws": draws, "past": past})

    def store(self, folder: Path) -> Draws:
        draws: Draws = self._get("draws")
        tensors = {name: x.contiguous() for name, x in draws._asdict().items()}
        atomic.write_bytes(folder / _DRAWS_FILE, safetensors.torch.save(tensors))
        atomic.write_json(folder / _NAMES_FILE, {"names": self.past})
        return draws

    @entry_point
    def _get(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._sources[name]()
            del self._sources[name]
        return self._found[name]

    @property
    def spreads(self) -> spreads.Spreads | None:
        return self._get("spreads")

    @property
    def draws(self) -> Draws | None:
        return self._get("draws")

    @property
    def past(self) -> list[str] | None:
        """The past tasks' names."""
        return self._get("past")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the results, and not the table."""
        return _known, (type(self), {x: self._get(x) for x in [*self._found, *self._sources]})


def _known(kind: Any, found: dict[str, Any]) -> Any:
    uncertainty = kind()
    uncertainty._found = found
    return uncertainty


def _read_draws(path: Path, model: Model) -> Draws:
    try:
        draws = Draws(**safetensors.torch.load(path.read_bytes()))
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if draws.shifts.shape[1:] != (model.encoding.size,):
        raise ValueError(f"{path} belongs to another model")
    return draws
