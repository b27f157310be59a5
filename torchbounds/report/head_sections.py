"""The sections of a run that fitted a prior for few-shot heads."""

from collections.abc import Iterator

from torchbounds.report.record import Record
from torchbounds.report.section import Section
from torchbounds.report.wording import number
from torchbounds.runs.stored import Stored


def sections(record: Record, stored: Stored) -> Iterator[Section]:
    columns, result = stored.document["heads"], record.result
    text = [
        f"In a new task, every class of “{columns['target']}” has the same zero-mean Gaussian "
        f"prior on its intercept and its {len(columns['features']):,} weights."
    ]
    if result:
        text.append(
            "Given the first rows of a past task, the posterior's mode loses "
            f"{number(result['log_loss'])} nats a row on its later ones."
        )
    footnote = "That is an estimate. No regret bound covers the mode."
    yield Section("prior", "The prior for few-shot heads", text, footnote=footnote)
    if result.get("choices"):
        yield Section("choices", "What was chosen", items=result["choices"])
