"""Telling which kind of source a user has passed."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchbounds.devices import HOST, resolve_device
from torchbounds.engine.iterated import Iterated, is_plain
from torchbounds.engine.sampler import Sampler
from torchbounds.engine.sources import Ranges, Source
from torchbounds.io.rows import InMemory, Rows
from torchbounds.io.weights import open_weights
from torchbounds.numerics.tensors import as_tensor, is_array
from torchbounds.runs.folder import Run


def choose_device(
    device: str | torch.device, source: Any, resumed: str | os.PathLike[str] | None
) -> torch.device:
    """As `resolve_device`, but "auto" stays on the CPU to resume a run whose rows it drew."""
    if isinstance(source, Sampler) and device == "auto" and resumed is not None:
        run = Run(Path(resumed))
        if run.begun and run.settings().draws == "cpu":
            return HOST
    return resolve_device(device)


def open_source(
    source: Any,
    axes: int,
    device: str | torch.device | None,
    resumed: str | os.PathLike[str] | None = None,
) -> Source:
    """A tensor, array, path, list of paths, `Sampler` or iterable of chunks, as a `Source`.

    `axes` is how many trailing axes one bound covers. `resumed` is the run being continued.
    """
    chosen = None if device is None else choose_device(device, source, resumed)
    items = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) for item in items):
        source = open_weights(items)
        for note in source.notes:
            logging.getLogger("torchbounds").info(note)
    if isinstance(source, Rows):
        return Ranges(source, axes, chosen)
    unframed = _frame_reader()
    if items is source and all(hasattr(item, "iloc") for item in items):
        source = [as_tensor(unframed(item), "theta") for item in items]
    source = map(unframed, source) if isinstance(source, Iterator) else unframed(source)
    weights = is_array(source) or (items is source and is_plain(source))
    if weights or not isinstance(source, Iterable):
        opened: Source = Ranges(InMemory("theta", as_tensor(source, "theta")), axes, chosen)
    else:
        opened = Iterated(source, axes, chosen)
    _refuse_a_convolution(opened.row_shape, axes, isinstance(source, torch.nn.Parameter))
    return opened


def _refuse_a_convolution(row_shape: tuple[int, ...], axes: int, is_parameter: bool) -> None:
    """Rows of shape (K, n) are K tasks' weights, unless they are a layer's."""
    if len(row_shape) > (axes if is_parameter else 2):
        raise ValueError(
            f"theta has rows of shape {row_shape}, so it may be a convolution. Pass "
            "theta.flatten(1) for one row for each output channel, or "
            f"theta.flatten(0, {-axes - 1}) for rows of shape {row_shape[-axes:]}"
        )


def mapped_files(source: Any) -> list[Path]:
    """The files behind arrays from `numpy.load(…, mmap_mode="r")`."""
    items = source if isinstance(source, list | tuple) else [source]
    return [Path(x.filename) for x in items if isinstance(x, np.memmap) and x.filename]


def _frame_reader() -> Callable[[Any], Any]:
    """A function that takes the weights out of pandas objects, and leaves all else as it is."""

    @functools.cache
    def weights() -> Callable[[Any], Any]:
        from torchbounds.io.tables.weight_columns import FrameWeights

        return FrameWeights()

    return lambda item: weights()(item) if hasattr(item, "iloc") else item
