"""Assembling the page, and sending its figures to TensorBoard."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from torchbounds import __version__
from torchbounds.devices import entry_point
from torchbounds.io import atomic
from torchbounds.report import bound_sections, head_sections, plots, task_sections
from torchbounds.report.record import Record
from torchbounds.report.section import Section
from torchbounds.runs.events import Events
from torchbounds.runs.ownership import require_replaceable

_TITLES = {
    "tune": "A tuned {} prior",
    "rank": "A {} prior, best of a ranking",
    "evaluate": "Bounds under a {} prior",
    "fit": "A prior fitted to past tasks",
}


@entry_point
def write_report(run: Path) -> Path:
    """Write RUN/report.html, and return its path."""
    record = Record.read(run.parent if run.name == "prior.json" else run)
    require_replaceable(record.folder, "report.html")
    with plots.style():
        try:
            sections, alerts = list(_sections(record)), list(_alerts(record))
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(f"a JSON file in {record.folder} is damaged: {error!r}") from error
        pictures = {part.name: plots.render(part.figure) for part in sections if part.figure}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("torchbounds.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    title = _TITLES.get(record.command or "", "A {} prior")
    page = templates.get_template("report.html").render(
        title=title.format(record.prior.family) if record.prior else "A run without a prior",
        run=record.folder.resolve().name,
        version=__version__,
        alerts=alerts,
        sections=sections,
        pictures=pictures,
        encoded={name: base64.b64encode(x.svg).decode() for name, x in pictures.items()},
    )
    path = record.folder / "report.html"
    atomic.write_bytes(path, page.encode(errors="replace"))
    with Events(record.folder, "report") as events:
        for name, picture in pictures.items():
            events.image(f"report/{name}", picture.png, picture.width, picture.height)
    return path


def _alerts(record: Record) -> Iterator[str]:
    if record.settings and not record.result and not (record.comparison and not record.stored):
        kept = "The prior below is the best so far." if record.stored else "It has saved no prior."
        yield f"This run has not finished. {kept} To continue, repeat its command with --resume."
    if record.result.get("converged") is False:
        holds = "" if record.settings.get("exchangeable") else " The bound still holds."
        yield f"The search did not converge: {record.result['message']}.{holds}"
    if record.audit.get("violations"):
        yield "The audit found regret above the bound."
    for warning in record.result.get("warnings", ()):
        yield f"Warning: {warning}."


def _sections(record: Record) -> Iterator[Section]:
    if record.stored and "heads" in record.stored.document:
        yield from head_sections.sections(record, record.stored)
    elif record.stored:
        yield from (task_sections if record.fit else bound_sections).sections(record, record.stored)
    if record.comparison:
        results = record.comparison["results"]
        unit = "row" if "accuracy" in results[0] else "task"
        titles = ["Prior", f"Log-loss a {unit}", "Above the fitted prior"]
        yield Section(
            "comparison",
            "On held-out tasks",
            [*_compared(record.comparison.get("assumptions")), record.comparison["verdict"]],
            table=bound_sections.ranked_table(results, "log_loss", titles),
            figure=plots.differences(results, f"nats a {unit} above the fitted prior"),
            caption="Lower is better. The bars span two paired standard errors.",
        )
    yield from _convergence(record)
    if record.audit:
        yield Section(
            "audit",
            "The audit",
            [record.audit["summary"]],
            figure=plots.audit(record.audit["curve"]),
            caption="The exact learner's regret against an adversary, beside its bound.",
        )


def _compared(model: dict[str, Any] | None) -> Iterator[str]:
    if model:
        yield (
            f"This is for a {model['prior']} prior, and {model['likelihood']} regression of "
            f"“{model['target']}” within each “{' / '.join(model['task'])}”."
        )


def _convergence(record: Record) -> Iterator[Section]:
    histories, endings = {}, []
    for name, search in record.searches().items():
        if history := [value for value in search.history() if np.isfinite(value)]:
            histories[name] = history
            ending = search.result.get("message", f"unfinished after {len(history) - 1} steps")
            endings.append(
                f"{name}: {ending}."
                if record.command == "rank"
                else f"{ending[:1].upper()}{ending[1:]}."
            )
    if histories:
        yield Section(
            "convergence",
            "Convergence",
            endings,
            figure=plots.convergence(histories, "objective, nats"),
            caption="The objective at each step of the search, and how far it still had to fall.",
        )
