"""Matching the tasks that are asked about to those whose rows are given."""

import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np

from torchbounds.io.names import listed
from torchbounds.io.tables.labels import loosely
from torchbounds.tasks import columns
from torchbounds.tasks.grouped import Tasks, number_nodes
from torchbounds.tasks.model import Model


def sources(model: Model, asked: Tasks, given: Tasks | None) -> Iterator[tuple[Tasks, np.ndarray]]:
    """Tasks to solve, with the position of each asked task among them, or −1.

    A task of which nothing is given joins with no rows, so that it still learns from its group.
    """
    everyone = np.arange(len(asked))
    unseen = dataclasses.replace(asked, _lengths=0 * asked._lengths)
    if given is None:
        yield unseen, everyone
    elif not (asked.task and given.task):
        if len(given) > 1 or len(asked) > 1:
            raise ValueError(
                f"with several tasks, both tables need the column {model.encoding.task[0]!r}"
            )
        yield given, everyone
    else:
        pairs = zip(given._labels, asked._labels, strict=True)
        labels = [np.array([*map(columns.text, (*a, *b))], dtype=object) for a, b in pairs]
        nodes = number_nodes(labels)
        found = nodes[-1][len(given) :]
        new = found >= len(given)
        _refuse_near_matches(given, asked, new)
        if not np.isin(nodes[0, len(given) :], nodes[0, : len(given)]).any():
            warnings.warn(
                f"the given rows are of {listed(given.names)}, so they say nothing of "
                f"{listed(asked.names)}, which the prior alone predicts",
                stacklevel=5,
            )
        if given._estimates is None:
            kept = np.concatenate([np.ones(len(given), dtype=bool), new])
            lengths = np.concatenate([given._lengths, 0 * found[new]])
            joined = tuple(level[kept] for level in labels)
            yield dataclasses.replace(given, _labels=joined, _lengths=lengths), found
            return
        if not new.all():
            yield given, np.where(new, -1, found)
        if new.any():
            yield unseen, np.where(new, everyone, -1)


def _refuse_near_matches(given: Tasks, asked: Tasks, new: np.ndarray) -> None:
    """Labels such as 5 and 005 may be one task. If both are asked about, they are two."""
    unused = set(given.names).difference(asked.names) if new.any() else ()
    known = {loosely(name): name for name in sorted(unused)}
    names = asked._names(np.flatnonzero(new))
    if near := [name for name in names if loosely(name) in known]:
        raise ValueError(
            f"the tasks {listed(near)} get no given rows, which call them "
            f"{listed([known[loosely(name)] for name in near])}; spell the labels alike in both, "
            "or leave those rows out if they are of other tasks"
        )


def past_without_rows(past: list[str] | None, asked: Tasks, given: Tasks | None) -> list[str]:
    """A warning if past tasks are asked about, and their rows are not given."""
    nameless = not asked.task or (given and not given.task)
    if past is None or nameless or (asked._formula and not asked._formula.groups):
        return []
    missing = set(past).difference(given.names if given else ())
    if not (names := [name for name in asked.names if name in missing]):
        return []
    return [
        f"the rows of the past tasks {listed(names)} were not given, so they are predicted as new "
        "tasks, from the population; pass their rows as given to use what is known of them"
    ]
