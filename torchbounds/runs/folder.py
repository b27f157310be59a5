"""A run's files. Each appears by write and rename, and `result.json` marks it finished."""

import contextlib
import io
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
from torch import Tensor

from torchbounds import runs
from torchbounds.design import Design
from torchbounds.io import atomic, tensor_files
from torchbounds.numerics.tensors import result_dtype
from torchbounds.priors.base import Prior
from torchbounds.runs import ownership, stored
from torchbounds.runs.events import Events

D = TypeVar("D", bound="runs.documents.Document")


@contextlib.contextmanager
def or_new(
    given: Path | None,
    label: str,
    from_leader: Callable[[Callable[[], Path]], Path] = lambda make: make(),
) -> Iterator[Path]:
    """The given folder, or a new one under runs/, which is removed again if it stays empty."""
    path = given or from_leader(lambda: _new_folder(label))
    try:
        yield path
    finally:
        if given is None:
            with contextlib.suppress(OSError):
                path.rmdir()


def _new_folder(label: str) -> Path:
    stem, attempt = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}", 1
    while True:
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            attempt += 1
        else:
            return path


@dataclass(frozen=True)
class Run:
    """A run folder. Whoever writes in it must hold its lock, as `run_job` does."""

    path: Path

    @property
    def begun(self) -> bool:
        return (self.path / "settings.json").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    def settings(self) -> "runs.documents.Settings":
        return runs.documents.Settings.read(self.path / "settings.json")

    def result(self) -> "runs.documents.Result":
        settings = self.settings() if self.begun else None
        return runs.documents.read_result(self.path / "result.json", settings)

    def result_of(self, kind: type[D]) -> D:
        """The result, for a caller that knows which job made it."""
        if not self.finished:
            job = self.settings().command if self.begun else "job"
            raise ValueError(f"{self.path} has no result.json; resume the {job} to finish it")
        return kind.read(self.path / "result.json")

    def start(self, settings: dict[str, Any], resume: bool) -> None:
        """Begin a new run, or with `resume` check that the one here has the same settings."""
        settings = json.loads(json.dumps({"format": stored.FORMAT, **settings}))
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, so it cannot be a run folder")
        if resume and self.begun:
            self._require_same(settings)
            self.require_undamaged()
        elif self._has_our_settings():
            state = "a finished" if self.finished else "an unfinished"
            raise ValueError(
                f"{self.path} already holds {state} run; choose a new folder, or resume it "
                "(--resume)"
            )
        else:
            ownership.require_room_for_a_run(self.path, settings)
            self.path.mkdir(parents=True, exist_ok=True)
            runs.documents.Settings(**settings).write(self.path / "settings.json")

    def abandon(self) -> None:
        """Undo `start`, so that the folder can take a new run."""
        for name in ownership.CHECKPOINT, "settings.json":
            (self.path / name).unlink(missing_ok=True)

    def _has_our_settings(self) -> bool:
        try:
            return self.begun and bool(self.settings())
        except ValueError:
            return False

    def _require_same(self, settings: dict[str, Any]) -> None:
        before = self.settings().plain()
        was, now = before.get("draws"), settings.get("draws")
        if was and now and was != now:
            raise ValueError(
                f"cannot resume {self.path} on {now}: its rows were drawn on {was}, and each kind "
                f"of device draws its own; resume it there (--device {was}), or start a new run"
            )
        self.require_same_data(before.get("data") == settings.get("data"))
        for name in before | settings:
            # Older runs do not record where rows were drawn. Their checksums catch a change.
            if name != "draws" and before.get(name) != settings.get(name):
                raise ValueError(
                    f"cannot resume {self.path} with different settings: {name} was "
                    f"{before.get(name)!r:.200} and is now {settings.get(name)!r:.200}"
                )

    def require_same_data(self, same: bool) -> None:
        if not same:
            raise ValueError(f"cannot resume {self.path}: it was started on different data")

    def require_undamaged(self) -> None:
        """Raise a ValueError that names any damaged JSON file, here or in a ranking's runs."""
        documents = runs.documents
        settings = self.settings() if self.begun else documents.Settings(command="")
        result = self.result() if self.finished else None
        for name, kind in (
            ("comparison.json", documents.Comparison),
            ("audit.json", documents.Audit),
        ):
            if (self.path / name).exists():
                kind.read(self.path / name)
        has_prior = (self.path / "prior.json").exists() or (self.begun and self.finished)
        if has_prior and not stored.is_of_a_network(self.path):
            saved = stored.Stored.read(self.path)
            if settings.command in ("tune", "rank", "evaluate") and saved.design() is None:
                raise ValueError(f"{self.path / 'prior.json'} is damaged: it has no design")
        if self.begun and result is not None:
            try:
                _require_agreement(result, settings)
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{self.path / 'result.json'} is damaged: {error}") from error
        if settings.command == "rank":
            for inner in self.path.glob("*/settings.json"):
                Run(inner.parent).require_undamaged()

    def events(self) -> Events:
        return Events.replacing(self.path)

    def save_checkpoint(
        self, tensors: dict[str, Tensor], progress: "runs.documents.Document"
    ) -> None:
        tensor_files.save(self.path / ownership.CHECKPOINT, tensors, progress.plain())

    def load_checkpoint(
        self, kind: type[D], tensors_fit: Callable[[dict[str, Tensor], D], bool]
    ) -> tuple[dict[str, Tensor], D | None]:
        """The saved tensors and progress, or ({}, None) if nothing has been saved.

        Older checkpoints have no digest, so `tensors_fit` checks what it can of their contents.
        """
        path = self.path / ownership.CHECKPOINT
        if not path.exists():
            return {}, None
        advice = "move it out of the folder, and the run starts again"
        try:
            if "facts" not in tensor_files.read_notes(path):
                raise ValueError(f"{path} was not written by torchbounds")
            tensors, content = tensor_files.load(path)
            progress = kind.parse(content, path)
            if not tensors_fit(tensors, progress):
                raise ValueError(f"{path} is damaged: its tensors are not this job's")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged; {advice}") from error
        except ValueError as error:
            raise ValueError(f"{error}; {advice}") from error
        return tensors, progress

    def save_prior(
        self, prior: Prior, assumptions: dict[str, Any], design: Design | None = None, **more: Any
    ) -> None:
        """Write `prior.json`, with `more` of the fields of `PriorFile`."""
        arrays = {}
        if design is not None and design.inputs is not None:
            arrays[ownership.INPUTS] = design.inputs
        self.save_document({**stored.describe(prior), "assumptions": assumptions, **more}, arrays)

    def save_document(self, fields: dict[str, Any], arrays: dict[str, Tensor]) -> None:
        """Write `prior.json`, and beside it the arrays that are too large for it, by file name."""
        path = self.path / "prior.json"
        if arrays:
            fields = fields | {"sha256": {x: tensor_files.digest(arrays[x]) for x in arrays}}
            # A job killed between the writes must not leave the old digests beside new arrays.
            path.unlink(missing_ok=True)
        for name, array in arrays.items():
            buffer = io.BytesIO()
            np.save(buffer, array.detach().cpu().to(result_dtype(array)).numpy())
            atomic.write_bytes(self.path / name, buffer.getvalue())
        runs.documents.PriorFile(format=stored.FORMAT, **fields).write(path)


def _require_agreement(
    result: "runs.documents.Result", settings: "runs.documents.Settings"
) -> None:
    """Raise unless the result could have come from a job with these settings."""
    documents = runs.documents
    if isinstance(result, documents.TuneResult):
        stored.build(result.prior.plain())
    if isinstance(result, documents.GridResult) and result.grid != settings.grid:
        raise ValueError("its grid is not the one in settings.json")
    if isinstance(result, documents.RankResult):
        ranked = sorted(entry.name for entry in result.ranking)
        if ranked != sorted(settings.priors):
            raise ValueError(f"its ranking is not of {', '.join(settings.priors)}")
