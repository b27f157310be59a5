"""The certified rows, each of which must come exactly once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from torchbounds.devices import as_the_caller


def count(data: Any) -> int:
    """How many examples there are. A loader that could repeat one is refused."""
    if not isinstance(data, DataLoader):
        return len(_pair(data)[1])
    if isinstance(data.dataset, IterableDataset):
        if data.num_workers > 1:
            raise ValueError(
                "each worker may give the same examples of an IterableDataset, which would make "
                "the certificate too low; use num_workers=0 or 1"
            )
        return sum(len(y) for _, y in batches(data))
    with as_the_caller():
        listed = list(data.sampler if data.batch_sampler is None else data.batch_sampler)
    indices = [i for entry in listed for i in np.ravel(entry).tolist()]
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    is_biased = isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False)
    if is_biased or len(set(indices)) < len(indices):
        raise ValueError(
            "the loader repeats or weights its examples, which would make the certificate too low; "
            "give one that takes each example once"
        )
    return len(indices)


def batches(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    with as_the_caller():
        items, end = iter(data if isinstance(data, DataLoader) else [data]), object()
    while True:
        with as_the_caller():
            item = next(items, end)
        if item is end:
            return
        yield _pair(item)


def _pair(item: Any) -> tuple[Tensor, Tensor]:
    wanted = "data must be a pair (x, y) of tensors or arrays, or a DataLoader of such pairs"
    try:
        x, y = (torch.as_tensor(part) for part in item if isinstance(item, list | tuple))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{wanted}; got {item!r:.80}") from error
    if x.ndim == 0 or y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"y must hold one label for each row of x; got shapes {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    return x, y.reshape(-1)
