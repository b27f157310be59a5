"""A run's files. Each appears by write and rename, and `result.json` marks it finished."""

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from torch import Tensor

from torchbounds.design import Design
from torchbounds.io import atomic, tensor_files
from torchbounds.priors.base import Prior
from torchbounds.runs import ownership, schema, stored
from torchbounds.runs.events import Events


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
    path: Path

    @classmethod
    def start(
        cls, location: str | os.PathLike[str] | None, settings: dict[str, Any], resume: bool
    ) -> "Run | None":
        """A new run, or with `resume` the existing one if its settings are the same.

        The caller holds the folder, through `locked`, for as long as it writes there.
        """
        if location is None:
            if resume:
                raise ValueError("resume needs the run folder to continue")
            return None
        run = cls(Path(location))
        settings = json.loads(json.dumps({"format": stored.FORMAT, **settings}))
        if run.path.exists() and not run.path.is_dir():
            raise ValueError(f"{run.path} is a file, so it cannot be a run folder")
        if not run.begun or not (resume or run._has_our_settings()):
            ownership.require_room_for_a_run(run.path, settings)
            run.path.mkdir(parents=True, exist_ok=True)
            atomic.write_json(run.path / "settings.json", settings)
        elif not resume:
            state = "a finished" if run.finished else "an unfinished"
            raise ValueError(
                f"{run.path} already holds {state} run; choose a new folder, or resume it "
                "(--resume)"
            )
        else:
            run._require_same(settings)
            run.require_whole()
        return run

    def _has_our_settings(self) -> bool:
        try:
            return bool(self.read("settings.json"))
        except ValueError:
            return False

    def _require_same(self, settings: dict[str, Any]) -> None:
        before = self.read("settings.json")
        was, now = before.get("draws"), settings.get("draws")
        if was and now and was != now:
            raise ValueError(
                f"cannot resume {self.path} on {now}: its rows were drawn on {was}, and each kind "
                f"of device draws its own; resume it there (--device {was}), or start a new run"
            )
        self.require_same_data(before.get("data") == settings.get("data"))
        for name in before | settings:
            # Older runs do not record their draws, and there the checksums tell.
            if name != "draws" and before.get(name) != settings.get(name):
                raise ValueError(
                    f"cannot resume {self.path} with different settings: {name} was "
                    f"{before.get(name)!r:.200} and is now {settings.get(name)!r:.200}"
                )

    def require_same_data(self, same: bool) -> None:
        if not same:
            raise ValueError(f"cannot resume {self.path}: it was started on different data")

    @property
    def draws(self) -> str | None:
        """The kind of device that would have drawn a `Sampler`'s rows, if the run has begun."""
        return self.read("settings.json").get("draws", "cpu") if self.begun else None

    @property
    def begun(self) -> bool:
        return (self.path / "settings.json").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    def read(self, name: str) -> dict[str, Any]:
        return schema.read(self.path / name)

    def require_whole(self) -> None:
        """Raise a ValueError that names any damaged JSON file, here or in a ranking's runs."""
        found = {name: self.read(name) for name in schema.NAMES if (self.path / name).exists()}
        settings = found.get("settings.json", {})
        if (self.path / "prior.json").exists() or (settings and self.finished):
            saved = stored.Stored.read(self.path)
            if settings.get("command") in ("tune", "rank", "evaluate") and saved.design() is None:
                raise ValueError(f"{self.path / 'prior.json'} is damaged: it has no design")
        if settings.get("command") in ("tune", "rank") and self.finished:
            self._require_tuned(found["result.json"], settings.get("priors", []))
        if settings.get("command") == "rank":
            for inner in self.path.glob("*/settings.json"):
                Run(inner.parent).require_whole()

    def _require_tuned(self, result: dict[str, Any], families: list[str]) -> None:
        damaged = f"{self.path / 'result.json'} is damaged"
        if sorted(entry["name"] for entry in result.get("ranking", [])) != sorted(families):
            raise ValueError(f"{damaged}: its ranking is not of {', '.join(families)}")
        try:
            stored.build(result["prior"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{damaged}: {error}") from error

    def events(self) -> Events:
        return Events.replacing(self.path)

    def save_checkpoint(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        tensor_files.save(self.path / ownership.CHECKPOINT, tensors, facts)

    def load_checkpoint(
        self, is_whole: Callable[[dict[str, Tensor], Any], bool]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the facts, which are empty if nothing has been saved.

        Older checkpoints have no digest, so their reader's `is_whole` has the last word.
        """
        path = self.path / ownership.CHECKPOINT
        if not path.exists():
            return {}, {}
        advice = "move it out of the folder, and the run starts again"
        try:
            is_ours = "facts" in tensor_files.read_notes(path)
            tensors, facts = tensor_files.load(path) if is_ours else ({}, {})
        except (safetensors.SafetensorError, ValueError) as error:
            raise ValueError(f"{path} is damaged; {advice}") from error
        if not is_ours:
            raise ValueError(f"{path} was not written by torchbounds; {advice}")
        if not is_whole(tensors, facts):
            raise ValueError(f"{path} is damaged; {advice}")
        return tensors, facts

    def save_prior(
        self, prior: Prior, assumptions: dict[str, Any], design: Design | None = None, **more: Any
    ) -> None:
        arrays = {}
        if design is not None and design.inputs is not None:
            arrays[ownership.INPUTS] = design.inputs
        self.save_document({**stored.describe(prior), "assumptions": assumptions, **more}, arrays)

    def save_document(self, document: dict[str, Any], arrays: dict[str, Tensor]) -> None:
        """Write `prior.json`, and beside it the arrays that are too large for it, by file name."""
        path = self.path / "prior.json"
        digests = {name: tensor_files.digest(array) for name, array in arrays.items()}
        if arrays:
            # A job killed between the writes must not leave the old digests beside new arrays.
            path.unlink(missing_ok=True)
            document = document | {"sha256": digests}
        for name, array in arrays.items():
            buffer = io.BytesIO()
            np.save(buffer, array.detach().cpu().double().numpy())
            atomic.write_bytes(self.path / name, buffer.getvalue())
        atomic.write_json(path, {"format": stored.FORMAT, **document})

    def finish(self, result: dict[str, Any]) -> None:
        atomic.write_json(self.path / "result.json", result)
