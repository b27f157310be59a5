"""The certified rows, and which of them are new.

A bound falls with the number of independent examples, so a copy must never count as one. Two rows
are copies if they are equal, or if the dataset gives equal items for them once its random
augmentation is held still. A loader that is built to repeat its examples is refused.
"""

import bisect
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from torchbounds.devices import HOST, as_the_caller
from torchbounds.nn import batches, randomness
from torchbounds.nn.batches import Inputs
from torchbounds.nn.fingerprints import fingerprint

_MOST_NUMBERS = 2**24  # that are moved to the model's device at once
_ONCE = "which would make the certificate too low; give a loader that takes each example once"


class Examples:
    """One sample from `data`, to be gone through once."""

    def __init__(self, data: Any, module: nn.Module, independent_rows: bool) -> None:
        self._module, self._are_independent = module, independent_rows
        self._seen: set[bytes] = set()
        self._items: list[list[bytes]] | None = None  # their fingerprints, batch by batch
        if not isinstance(data, DataLoader):
            self._source: Any = [data]
        elif isinstance(data.dataset, IterableDataset):
            if data.num_workers > 1:
                raise ValueError(
                    "each worker may give the same examples of an IterableDataset, which would "
                    "make the certificate too low; use num_workers=0 or 1"
                )
            self._source = _checking_its_batches(data)
        else:
            order = _checked_order(data)
            self._source = _checking_its_batches(data, order)
            if data.batch_sampler is not None:
                self._items = self._fingerprints_of_items(data.dataset, order)
            elif all(map(np.ndim, order)):  # The dataset is asked for whole batches.
                singly = [[[index] for index in entry] for entry in order]
                self._items = self._fingerprints_of_items(data.dataset, singly)

    def count(self) -> int:
        """How many rows there will be. A stream must be read to find that out."""
        if self._items is None:
            return sum(len(labels) for _, labels in self._batches())
        return sum(map(len, self._items))

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Some inputs and their labels, and which of these rows are no copy of an earlier one."""
        listed = iter(self._items or ())
        for inputs, labels in self._batches():
            items = None if self._items is None else next(listed, [])
            _require_no_more(len(labels), None if items is None else len(items))
            are_new = self._are_new(inputs, labels, items)
            step = max(1, _MOST_NUMBERS // max(inputs.size, 1))
            for start in range(0, len(labels), step):
                rows = slice(start, start + step)
                yield inputs[rows], labels[rows], are_new[rows]

    def _are_new(self, inputs: Inputs, labels: Tensor, items: list[bytes] | None) -> Tensor:
        if self._are_independent:
            return torch.ones(len(labels), dtype=torch.bool)
        are_new = [self._is_new(row) for row in batches.row_fingerprints(inputs, labels)]
        are_new_items = [self._is_new(b"item" + item) for item in items or ()]
        if len(are_new_items) > len(labels):  # Some were dropped, so assume that no copy was.
            are_new_items = sorted(are_new_items)[: len(labels)]
        if items and sum(are_new_items) < sum(are_new):
            are_new = [row and item for row, item in zip(are_new, are_new_items, strict=True)]
        return torch.tensor(are_new, dtype=torch.bool)

    def _is_new(self, key: bytes) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _batches(self) -> Iterator[tuple[Inputs, Tensor]]:
        with as_the_caller():
            source, end = iter(self._source), object()
        while True:
            with as_the_caller():
                batch = next(source, end)
            if batch is end:
                return
            yield batches.read(batch, self._module)

    def _fingerprints_of_items(self, dataset: Any, order: list[Any]) -> list[list[bytes]]:
        def held_still(index: Any) -> bytes:
            if self._are_independent:
                return b""
            randomness.reset(HOST)
            item = dataset[index]
            # None is how a dataset says that it failed to load one, and is no example.
            return fingerprint([index] if item is None else item)

        with randomness.set_aside(HOST), as_the_caller():
            return [[held_still(index) for index in entry] for entry in order]


@dataclasses.dataclass(frozen=True)
class _CheckedCollate:
    """A `collate_fn` that may not make more rows than it was given examples."""

    collate: Callable[[Any], Any]
    takes_items: bool  # and not a whole batch

    def __call__(self, given: Any) -> Any:
        examples = len(given) if self.takes_items else batches.count_rows(given)
        batch = self.collate(given)
        _require_no_more(batches.count_rows(batch), examples)
        return batch


def _require_no_more(rows: int | None, examples: int | None) -> None:
    if rows is not None and examples is not None and rows > examples:
        raise ValueError(
            f"the loader repeats its examples, as {rows} rows from {examples}, {_ONCE}"
        )


def _checking_its_batches(loader: DataLoader, order: list[Any] | None = None) -> DataLoader:
    """A copy of the loader, which keeps to `order` if that is given."""
    own = copy.copy(loader)
    collate = _CheckedCollate(loader.collate_fn, takes_items=loader.batch_sampler is not None)
    vars(own).update(collate_fn=collate, in_order=True, persistent_workers=False, _iterator=None)
    if order is not None:
        vars(own)[_sampler_name(loader)] = order
    return own


def _sampler_name(loader: DataLoader) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def _checked_order(loader: DataLoader) -> list[Any]:
    """One epoch's indices, batch by batch."""
    batch_sampler = getattr(loader, _sampler_name(loader))
    with as_the_caller():
        order = list(batch_sampler)
    sources = [_source(loader.dataset, i) for entry in order for i in np.ravel(entry).tolist()]
    sampler = getattr(batch_sampler, "sampler", loader.sampler)
    is_biased = isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False)
    if is_biased or len(set(sources)) < len(sources):
        raise ValueError(f"the loader repeats or weights its examples, {_ONCE}")
    return order


def _source(dataset: Any, index: Any) -> tuple[int, Any]:
    """The innermost dataset that an index leads to, and the index there."""
    if isinstance(index, int) and index < 0:
        index += len(dataset)
    if isinstance(dataset, Subset):
        return _source(dataset.dataset, np.asarray(dataset.indices[index]).item())
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _source(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return id(dataset), index
