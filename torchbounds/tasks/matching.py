"""Matching the tasks that are asked about to given rows, and to the past tasks of a fit."""

import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np

from torchbounds.inference.summaries import Remembered
from torchbounds.io.names import listed
from torchbounds.io.tables.labels import loosely
from torchbounds.tasks import columns
from torchbounds.tasks.grouped import Tasks, number_nodes
from torchbounds.tasks.memory import Memory, has_labels
from torchbounds.tasks.model import Model

Source = tuple[Tasks, np.ndarray]
"""Tasks to solve together, and the position among them of each asked task, or −1."""


def sources(
    model: Model, asked: Tasks, given: Tasks | None, memory: Memory | None
) -> Iterator[Source]:
    """Each asked task is in exactly one of these.

    A past task that has given rows is predicted from `given` alone. Any other task also learns
    from the past tasks in its group that have none, which include the task itself.
    """
    everyone = np.arange(len(asked))
    if given is not None and model.encoding.formula and not model.encoding.formula.groups:
        warnings.warn(
            "the formula names no group, so each row is a new study, and the given rows say "
            "nothing of it; for the past studies' own effects, use posterior",
            stacklevel=5,
        )
        given = None
    if given is not None and not (asked.task and given.task):
        if len(given) > 1 or len(asked) > 1:
            raise ValueError(
                f"with several tasks, both tables need the column {model.encoding.task[0]!r}"
            )
        yield given, everyone
        return
    if not has_labels(asked) or asked._estimates is not None:
        memory = None
    from_given_alone = np.zeros(len(asked), dtype=bool)
    if given is not None:
        places = _places_among_given(asked, given)
        if given._estimates is not None:  # Estimates cannot be joined by tasks without any.
            from_given_alone, alone, given = places >= 0, given, None
        elif memory is not None:
            from_given_alone, alone = (places >= 0) & (memory.positions(asked) >= 0), given
        if from_given_alone.any():
            yield alone, np.where(from_given_alone, places, -1)
    if not from_given_alone.all():
        joined, places = _joined(model, asked, given, memory)
        yield joined, np.where(from_given_alone, -1, places)


def _labels_as_text(*tables: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """Each level's labels, for the tasks of one table after another."""
    return [
        np.array([columns.text(label) for own in level for label in own], dtype=object)
        for level in zip(*tables, strict=True)
    ]


def _places_among_given(asked: Tasks, given: Tasks) -> np.ndarray:
    nodes = number_nodes(_labels_as_text(given._labels, asked._labels))
    places = nodes[-1, len(given) :]
    is_new = places >= len(given)
    if near := _near_matches(given.names, asked, is_new):
        raise ValueError(
            f"the tasks {listed(list(near))} get no given rows, which call them "
            f"{listed(list(near.values()))}; spell the labels alike in both, "
            "or leave those rows out if they are of other tasks"
        )
    if not np.isin(nodes[0, len(given) :], nodes[0, : len(given)]).any():
        warnings.warn(
            f"the given rows are of {listed(given.names)}, so they say nothing of "
            f"{listed(asked.names)}",
            stacklevel=6,
        )
    return np.where(is_new, -1, places)


def _joined(model: Model, asked: Tasks, given: Tasks | None, memory: Memory | None) -> Source:
    """The given tasks, then the past ones that matter, then the other asked ones, each once."""
    count, past = len(given) if given else 0, np.zeros(0, dtype=int)
    tables = [given._labels] if given else []
    if memory is not None:
        shares_a_root = model.encoding.nesting == "rooted"
        past = np.arange(len(memory.labels[0])) if shares_a_root else memory.in_the_groups_of(asked)
        tables.append(tuple(np.array([level[at] for at in past]) for level in memory.labels))
    labels = _labels_as_text(*tables, asked._labels)
    numbers = number_nodes(labels)[-1]
    firsts = np.unique(numbers, return_index=True)[1]
    lengths = np.zeros(len(firsts), dtype=int)
    lengths[:count] = given._lengths if given else 0
    remembered = None
    if memory is not None and len(past):
        positions = np.r_[np.full(count, -1), past, np.full(len(asked), -1)]
        remembered = Remembered(memory.summaries, memory.under_fallback, positions[firsts])
    joined = dataclasses.replace(
        given or asked,
        _labels=tuple(level[firsts] for level in labels),
        _lengths=lengths,
        _remembered=remembered,
    )
    return joined, numbers[-len(asked) :]


def _near_matches(known: list[str], asked: Tasks, is_new: np.ndarray) -> dict[str, str]:
    """Labels such as 5 and 005 may be one task. If both are asked about, they are two."""
    unused = set(known).difference(asked.names) if is_new.any() else ()
    spellings = {loosely(name): name for name in sorted(unused)}
    names = asked._names(np.flatnonzero(is_new))
    return {name: spellings[loosely(name)] for name in names if loosely(name) in spellings}


def about_misspelt_tasks(memory: Memory, asked: Tasks, given: Tasks | None) -> list[str]:
    """A warning if a task that is taken for a new one is spelt nearly as a past one is."""
    is_new = (memory.positions(asked) < 0) & ~np.isin(asked.names, given.names if given else [])
    if not (has_labels(asked) and is_new.any()):
        return []
    past = ["/".join(path) for path in zip(*memory.labels, strict=True)]
    if not (near := _near_matches(past, asked, is_new)):
        return []
    return [
        f"{listed(list(near))} are predicted as new tasks; if they are the past tasks "
        f"{listed(list(near.values()))}, spell the labels alike"
    ]


def about_forgotten_tasks(past: list[str] | None, asked: Tasks, given: Tasks | None) -> list[str]:
    """For a run without summaries, a warning if it is asked about its own tasks or groups.

    `past` has their names, or is None if the run did not keep those either.
    """
    if not has_labels(asked) or (given and not given.task):
        return []
    names, with_rows = asked.names, set(given.names if given else ())
    if past is None:
        wanted = [name for name in names if name not in with_rows]
    else:
        nested = len(asked.task) > 1

        def group(name: str) -> str:
            return name.partition("/")[0] if nested else name

        forgotten = {group(name) for name in past if name not in with_rows}
        wanted = [name for name in names if group(name) in forgotten and name not in with_rows]
    if not wanted:
        return []
    return [
        "this run has no summaries of its past tasks, so what it learned of them is "
        f"not used for {listed(wanted)}; pass the past rows as given, or fit again"
    ]
