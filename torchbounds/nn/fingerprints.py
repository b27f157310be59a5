"""Telling whether two values are equal, without keeping either."""

import hashlib
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.nn import holdings


def fingerprint(value: Any) -> bytes:
    """A SHA-256 of the numbers and text in a tensor, an array, or any nest of them.

    Floats count as float32, so that a model may move between that and float64.
    """
    digest = hashlib.sha256()
    _add(digest, value, set())
    return digest.digest()


def _add(digest: Any, value: Any, enclosing: set[int]) -> None:
    if isinstance(value, Tensor):
        tensor = value.detach().cpu().to_dense()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        narrow = value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value
        digest.update(narrow.tobytes())
    elif isinstance(value, holdings.SCALARS):
        digest.update(f"{value!r},".encode())
    elif id(value) not in enclosing and not holdings.is_code(value):
        for member in _parts(value):
            _add(digest, member, enclosing | {id(value)})


def _parts(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    held = value if isinstance(value, Mapping) else holdings.members(value)
    if held is not None:
        return [part for pair in held.items() for part in pair]
    # An address says nothing of the contents, so such an object equals no other.
    return [uuid.uuid4().hex if " at 0x" in repr(value) else repr(value)]


def as_digits(fingerprints: list[bytes]) -> Tensor:
    """The first 7 bytes of each, as floats from 0 to 255, of shape (fingerprints, 7).

    These survive a cast to half precision, and the rounding in an average of equal models.
    """
    digits = [list(whole[:7]) for whole in fingerprints]
    return torch.tensor(digits, dtype=torch.float32, device="cpu").reshape(-1, 7)
