"""What a report is made from, a run's files, and what it is made of, its sections."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from torchbounds.runs.documents import (
    Audit,
    Comparison,
    RankResult,
    Result,
    SearchResult,
    Settings,
)
from torchbounds.runs.folder import Run
from torchbounds.runs.stored import Stored, is_of_a_network


@dataclasses.dataclass(frozen=True)
class Section:
    """One part of the page. Everything in it is plain text, which the template escapes."""

    name: str  # its anchor on the page, and its figure's tag in TensorBoard
    title: str
    text: Sequence[str] = ()
    items: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()  # the header first
    figure: Figure | None = None
    caption: str = ""
    footnote: str = ""


@dataclasses.dataclass(frozen=True)
class Record:
    """The files of a run, finished or not. Each is None if it is absent.

    A network's prior is not `stored`: all that is shown of it is in its result.
    """

    folder: Path
    stored: Stored | None
    settings: Settings | None
    result: Result | None
    comparison: Comparison | None
    audit: Audit | None

    @classmethod
    def read(cls, folder: Path) -> "Record":
        run, compared, audited = Run(folder), folder / "comparison.json", folder / "audit.json"
        has_prior = (folder / "prior.json").exists() and not is_of_a_network(folder)
        files = (
            Stored.read(folder) if has_prior else None,
            run.settings() if run.begun else None,
            run.result() if run.finished else None,
            Comparison.read(compared) if compared.exists() else None,
            Audit.read(audited) if audited.exists() else None,
        )
        if not any(files):
            raise ValueError(f"{folder} is not a run folder: it has no prior.json or settings.json")
        return cls(folder, *files)

    @property
    def command(self) -> str | None:
        return self.settings.command if self.settings else None

    def searches(self) -> dict[str, "Record"]:
        """The run itself, or a ranking's runs with the winner's first, by family."""
        if self.settings is None or self.command != "rank":
            return {self.stored.prior.family if self.stored else "objective": self}
        names = self.settings.priors
        if isinstance(self.result, RankResult):
            names = [entry.name for entry in self.result.ranking]
        folders = {name: self.folder / Path(name).name for name in names}
        return {
            name: Record.read(folder)
            for name, folder in folders.items()
            if folder != self.folder and Run(folder).begun
        }

    def history(self) -> list[float]:
        """The objective at each step. An unfinished run has it only in its TensorBoard events."""
        if self.result:
            return self.result.history if isinstance(self.result, SearchResult) else []
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        return [
            value.simple_value
            for path in sorted(self.folder.glob("events.out.tfevents.*.job"))
            for event in LegacyEventFileLoader(str(path)).Load()
            for value in event.summary.value
            if value.tag == "objective"
        ]
