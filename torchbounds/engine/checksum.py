"""A fingerprint of θ that is the same however the rows are cut into chunks or shared by ranks."""

import contextlib

import torch
from torch import Tensor

from torchbounds.devices import HOST

MODULUS = 2**64
_BLOCK = {"cpu": 2**17, "cuda": 2**24}


def checksum(theta: Tensor, start: int) -> int:
    """The part of the fingerprint from rows `start` on. Parts add, modulo `MODULUS`.

    It guards against mistakes, such as an edited or reordered file, and not against forgery.
    """
    if theta.is_cuda:
        with contextlib.suppress(torch.OutOfMemoryError):
            return _checksum_on(theta.device, theta, start)
    return _checksum_on(HOST, theta, start)


def _checksum_on(device: torch.device, theta: Tensor, start: int) -> int:
    narrow = theta.element_size() == 2
    step, sums, columns = max(1, _BLOCK[device.type] // theta[0].numel()), [], None
    for block in theta.split(step):
        words = (
            block.to(device).reshape(-1).contiguous().view(torch.int16 if narrow else torch.int32)
        )
        words = words.view(len(block), -1).long()
        if columns is None:
            columns = _scramble(torch.arange(words.shape[1], device=device)) | 1
        sums.append(words.mul_(columns).sum(1))
    rows = torch.arange(start, start + len(theta), device=device)
    return int(_scramble(torch.cat(sums) + _scramble(rows)).sum())


def _scramble(x: Tensor) -> Tensor:
    for _ in range(3):
        x = (x + 1) * 0x5851F42D4C957F2D
        x = x ^ (x >> 29)
    return x
