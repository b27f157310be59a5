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
from torchbounds.report import bound_sections, network_sections, plots, task_sections
from torchbounds.report.record import Record, Section
from torchbounds.runs.documents import HeadsResult, NetworkResult, SearchResult, TuneResult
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
    """Write RUN/report.html, and return its path.

    >>> design = tb.Design.ball(100, tb.Logistic())
    >>> _ = tb.evaluate(tb.Gaussian(1.0), torch.ones(4, 3), design, run="bounds")
    >>> write_report(Path("bounds")).name
    'report.html'
    """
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
    page = templates.get_template("report.html").render(
        title=_title(record),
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


def _title(record: Record) -> str:
    if isinstance(record.result, NetworkResult):
        return "A prior for a network, from past fine-tunes"
    if record.stored is None:
        return "A run without a prior"
    return _TITLES.get(record.command or "", "A {} prior").format(record.stored.prior.family)


def _alerts(record: Record) -> Iterator[str]:
    if record.settings and not record.result and not (record.comparison and not record.stored):
        kept = "The prior below is the best so far." if record.stored else "It has saved no prior."
        yield f"This run has not finished. {kept} To continue, repeat its command with --resume."
    search = record.result if isinstance(record.result, SearchResult) else None
    warnings = [f"Warning: {warning}." for warning in search.warnings] if search else []
    if isinstance(search, TuneResult) and search.beats_guessing is False:
        yield from warnings[:1]  # It says so, and matters more than how the search ended.
        warnings = warnings[1:]
    if search and not search.converged:
        holds = "" if isinstance(search, HeadsResult | NetworkResult) else " The bound still holds."
        yield f"The search did not converge: {search.message}.{holds}"
    if record.audit and record.audit.violations:
        yield "The audit found regret above the bound."
    yield from warnings


def _sections(record: Record) -> Iterator[Section]:
    if isinstance(record.result, NetworkResult):
        yield from network_sections.sections(record.result)
    if stored := record.stored:
        if stored.document.heads:
            yield from task_sections.head_sections(record, stored.document.heads)
        elif stored.document.fit:
            yield from task_sections.sections(record, stored, stored.document.fit)
        else:
            yield from bound_sections.sections(record, stored)
    if comparison := record.comparison:
        results = comparison.results
        unit = "task" if results[0].accuracy is None else "row"
        titles = ["Prior", f"Log-loss per {unit}", "Above the fitted prior"]
        yield Section(
            "comparison",
            "On held-out tasks",
            [*_compared(comparison.assumptions), comparison.verdict],
            table=[titles, *(bound_sections.ranked_row(x, x.log_loss) for x in results)],
            figure=plots.differences(results, f"nats per {unit} above the fitted prior"),
            caption="Lower is better. The bars span two paired standard errors.",
        )
    yield from _convergence(record)
    if record.audit:
        yield Section(
            "audit",
            "The audit",
            [record.audit.summary],
            figure=plots.audit(record.audit.curve.plain()),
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
            ending = f"unfinished after {len(history) - 1} steps"
            if isinstance(search.result, SearchResult):
                ending = search.result.message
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
