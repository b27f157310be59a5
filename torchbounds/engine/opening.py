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

_WIDEST_KERNEL = 16


def choose_device(
    device: str | torch.device, source: Any, resumed: str | os.PathLike[str] | None
) -> torch.device:
    """As `resolve_device`, but "auto" stays on the CPU to resume a run whose rows it drew."""
    drawn = isinstance(source, Sampler) and device == "auto"
    if drawn and resumed is not None and Run(Path(resumed)).draws == "cpu":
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
    tidy = _tidier()
    if items is source and all(hasattr(item, "iloc") for item in items):
        source = [as_tensor(tidy(item), "theta") for item in items]
    source = map(tidy, source) if isinstance(source, Iterator) else tidy(source)
    weights = is_array(source) or (items is source and is_plain(source))
    if weights or not isinstance(source, Iterable):
        theta = as_tensor(source, "theta")
        _refuse_a_convolution(theta.shape, axes, isinstance(source, torch.nn.Parameter))
        return Ranges(InMemory("theta", theta), axes, chosen)
    return Iterated(source, axes, chosen)


def _refuse_a_convolution(shape: torch.Size, axes: int, is_parameter: bool) -> None:
    """Other tensors may have any number of axes in front of those that one bound covers."""
    square_kernel = len(shape) > 3 and shape[-2] == shape[-1] <= _WIDEST_KERNEL
    if square_kernel or (is_parameter and len(shape) > axes + 1):
        raise ValueError(
            f"theta has shape {tuple(shape)}, so it may be a convolution. Pass theta.flatten(1) for "
            f"one row for each output channel, or theta.flatten(0, {-axes - 1}) for rows of shape "
            f"{tuple(shape[-axes:])}"
        )


def mapped_files(source: Any) -> list[Path]:
    """The files behind arrays from `numpy.load(…, mmap_mode="r")`."""
    items = source if isinstance(source, list | tuple) else [source]
    return [Path(x.filename) for x in items if isinstance(x, np.memmap) and x.filename]


def _tidier() -> Callable[[Any], Any]:
    """A function that takes the weights out of pandas objects, and leaves all else as it is."""

    @functools.cache
    def weights() -> Callable[[Any], Any]:
        from torchbounds.io.tables.frame_weights import FrameWeights

        return FrameWeights()

    return lambda item: weights()(item) if hasattr(item, "iloc") else item
