"""A `NetworkPrior` in a run folder: its tensors in `prior.json`, and its vectors in one .npy."""

import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.io.arrays import open_npy
from torchbounds.priors.network import BaseTensor, NetworkPrior
from torchbounds.runs.ownership import VECTORS

SEGMENT = 2**22  # weights of one tensor. The checksum depends on it, so it is part of the format.


class Checksum:
    """The sum of the CRC-32s of each vector's segments, so that ranks can share the writing.

    Each CRC starts from its segment's place in the array, modulo 2³².
    """

    def __init__(self) -> None:
        self._crcs: dict[int, int] = {}

    def add(self, tensor_start: int, start: int, values: np.ndarray) -> None:
        """A piece of one segment, `start` weights into its tensor. Pieces must come in order."""
        place = tensor_start + start - start % SEGMENT
        self._crcs[place] = zlib.crc32(values.data, self._crcs.get(place, place % 2**32))

    def total(self) -> int:
        return sum(self._crcs.values())


def mapped(path: Path) -> Tensor:
    """A write to the tensor never reaches the file."""
    try:
        return torch.from_numpy(np.load(path, mmap_mode="c"))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_description(folder: Path, prior: NetworkPrior) -> None:
    entry = runs.documents.BaseTensorEntry
    runs.documents.NetworkFile(
        format=1,
        family=prior.family,
        rank=prior.rank,
        checksum=prior.checksum,
        moving=[entry(**vars(tensor)) for tensor in prior.moving],
        fixed=[entry(**vars(tensor)) for tensor in prior.fixed],
    ).write(folder / "prior.json")


def read_network_prior(run: Path) -> NetworkPrior:
    """From a run folder or its `prior.json`. The vectors are read once, to check them."""
    path = run if run.is_file() else run / "prior.json"
    document, file = runs.documents.NetworkFile.read(path), path.with_name(VECTORS)
    moving, fixed = (
        tuple(BaseTensor(tuple(x.names), tuple(x.shape), tuple(x.sample), x.scale) for x in entries)
        for entries in (document.moving, document.fixed)
    )
    if not file.is_file():
        raise ValueError(f"{path} needs {VECTORS} beside it, which holds its mean and directions")
    rows, shape = open_npy(file), (1 + document.rank, sum(tensor.size for tensor in moving))
    if (rows.shape, rows.dtype) != (shape, torch.float32):
        raise ValueError(f"{file} is damaged: it should hold float32 of shape {shape}")
    checksum, room, tensor_start = (
        Checksum(),
        torch.empty(SEGMENT, dtype=torch.float32, device="cpu"),
        0,
    )
    for tensor in moving * shape[0]:
        for start in range(0, tensor.size, SEGMENT):
            rows.read_values(tensor_start + start, piece := room[: tensor.size - start])
            checksum.add(tensor_start, start, piece.numpy())
        tensor_start += tensor.size
    if checksum.total() != document.checksum:
        raise ValueError(f"{file} is damaged: its contents do not match their checksum")
    return NetworkPrior(moving, fixed, mapped(file), document.checksum)
