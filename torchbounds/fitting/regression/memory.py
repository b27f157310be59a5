"""What a fit remembers of its table, so that it can predict for past tasks without their rows."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.data import columns
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.regression.dataset import Dataset, fallback_for
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.inference.population import Population
from torchbounds.inference.summaries import Summaries
from torchbounds.io import tensor_files
from torchbounds.numerics.algebra import times

_SUMMARY = "root", "target", "leftover", "rows"
_OTHERS = "fingerprints", "mean_root", "unseen"


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """Each past task's log-loss as a quadratic in its D encoded weights, and two facts of the fit.

    The quadratic is exact for linear tasks. For others it is the one that gives the posterior
    which the rows gave.

    Attributes:
        labels: For each task column, the label of each of T tasks.
        summaries: With a `root` of shape (T, r, D), where r counts the weights that vary.
        under_fallback: The same again where the wide prior needs quadratics of its own.
        fingerprints: (T,), 16 bits that tell whether some rows include a task's first one.
        mean_root: (D, p), a root of the covariance of the p shared effects.
        unseen: (n, k), the combinations of the shared features that were 0 in every row.
    """

    labels: list[list[str]]
    summaries: Summaries
    under_fallback: Summaries | None
    fingerprints: Tensor
    mean_root: Tensor
    unseen: Tensor

    @classmethod
    def of_fit(cls, dataset: Dataset, model: MixedModel, mean_root: Tensor | None) -> Self:
        tasks, size = dataset.tasks, model.encoding.size
        # Tasks without labels can never be asked for again.
        order = np.argsort(dataset.chosen)[: None if has_labels(tasks) else 0]

        def summarized(population: Population) -> Summaries:
            placed = dataset.placed(population)
            parts = [_reduced(batch.summarized(placed), model) for batch in dataset.batches]
            return Summaries(*(torch.cat(x).cpu()[order] for x in zip(*parts, strict=True)))

        summaries, under_fallback = summarized(model.population), None
        if model.fallback and not dataset.summarized:
            wide = fallback_for(model.population, model.encoding, dataset.depth)
            under_fallback = summarized(Population(wide))
        labels = [list(map(columns.text, level[: len(order)])) for level in tasks._labels]
        first_rows = tasks._order[np.cumsum(tasks._lengths) - tasks._lengths][: len(order)]
        fingerprints = torch.from_numpy(_fingerprints(dataset, first_rows))
        if mean_root is None:
            mean_root = torch.zeros(size, 0, dtype=torch.float64, device="cpu")
        unseen = torch.from_numpy(dataset.directions(model.encoding.effects.shared)[1])
        return cls(labels, summaries, under_fallback, fingerprints, mean_root, unseen)

    @functools.cached_property
    def _index(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays(self.labels)

    def positions(self, tasks: Tasks) -> np.ndarray:
        """Where each of these tasks is among the past ones, or −1."""
        if not (has_labels(tasks) and self.labels[0]):
            return np.full(len(tasks), -1)
        labels = [list(map(columns.text, level)) for level in tasks._labels]
        return self._index.get_indexer(pd.MultiIndex.from_arrays(labels))

    def in_the_groups_of(self, tasks: Tasks) -> np.ndarray:
        """The positions of the past tasks that share an outermost group with any of these."""
        return np.flatnonzero(self._index.isin(list(map(columns.text, tasks._labels[0])), level=0))

    def without_their_past(self, dataset: Dataset) -> list[str]:
        """The past tasks in the dataset whose rows there do not include those that were fitted."""
        tasks, positions = dataset.tasks, self.positions(dataset.tasks)
        if tasks._estimates is not None or not (is_past := positions >= 0).any():
            return []
        rows = is_past[tasks._owners]
        owners = tasks._owners[rows]
        expected = self.fingerprints.numpy()[positions[owners]]
        has_first_row = np.zeros(len(tasks), dtype=bool)
        has_first_row[owners[_fingerprints(dataset, tasks._order[rows]) == expected]] = True
        has_enough = tasks._lengths >= self.summaries.rows.numpy()[positions]
        return tasks._names(np.flatnonzero(is_past & ~(has_first_row & has_enough)))

    def _arrays(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self, name) for name in _OTHERS}
        for prefix, own in ("", self.summaries), ("fallback_", self.under_fallback):
            arrays |= {prefix + name: getattr(own, name) for name in _SUMMARY if own}
        return {name: array.contiguous() for name, array in arrays.items()}

    def digest(self) -> str:
        return tensor_files.digest_of_all(self._arrays(), json.dumps(self.labels))

    def save(self, path: Path) -> None:
        tensor_files.save(path, self._arrays(), {"labels": self.labels})

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, facts = tensor_files.load(path)
        try:
            own, under_fallback = Summaries(*(arrays[name] for name in _SUMMARY)), None
            if "fallback_root" in arrays:
                under_fallback = Summaries(*(arrays[f"fallback_{name}"] for name in _SUMMARY))
            return cls(facts["labels"], own, under_fallback, *(arrays[name] for name in _OTHERS))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: it lacks its labels or an array") from error


def stored_memory(path: Path, digest: str | None) -> Memory | None:
    """A run's summaries, given their digest in its result. An older run has neither."""
    if digest is None or not path.exists():
        return None
    memory = Memory.load(path)
    if memory.digest() != digest:
        raise ValueError(f"{path} is damaged, or is another run's; restore it, or fit again")
    return memory


def has_labels(tasks: Tasks) -> bool:
    """A meta-analysis that names no group only numbers its rows, which says nothing of them."""
    return bool(tasks.task) and not (tasks._formula and not tasks._formula.groups)


def _reduced(whole: Summaries, model: MixedModel) -> tuple[Tensor, ...]:
    """The fields of `Summaries`, without what the rows say of the shared effects alone."""
    varies, size = model.varies.any(0), model.encoding.size
    if model.fallback or varies.all():  # Under the fallback every weight varies.
        return whole.root, whole.target, whole.leftover, whole.rows
    order, kept = np.argsort(~varies, kind="stable"), int(varies.sum())
    table = torch.cat([whole.root[..., order], whole.target.unsqueeze(-1)], -1)
    # These directions span the columns of the weights that vary.
    basis = torch.linalg.qr(table[..., :kept]).Q
    reduced = basis.mT @ table
    rest, loc = table - basis @ reduced, table.new_tensor(model.moments[0][order])
    leftover = whole.leftover + (rest[..., size] - times(rest[..., :size], loc)).square().sum(-1)
    return reduced[..., np.argsort(order)], reduced[..., size], leftover, whole.rows


def _fingerprints(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Of the rows at these positions in the table. Single precision survives a CSV file."""
    if dataset.targets is None:
        return np.zeros(len(rows), dtype=np.int32)
    values = np.c_[dataset.encoding.inputs(dataset.tasks, rows), dataset.targets[rows]]
    mixed = np.zeros(len(rows), dtype=np.uint64)
    for bits in (values + 0.0).astype(np.float32).view(np.uint32).T:
        mixed = (mixed + bits) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(48)).astype(np.int32)
