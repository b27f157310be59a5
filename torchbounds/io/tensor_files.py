"""Safetensors files that carry a digest of their contents, so that damage is noticed."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from torchbounds.io import atomic


def digest(tensor: Tensor | None) -> str | None:
    """SHA-256 of a tensor's shape and its values as float64."""
    if tensor is None:
        return None
    hashed = hashlib.sha256(repr(tuple(tensor.shape)).encode())
    for piece in tensor.detach().flatten().split(2**20):  # so that no whole copy is made
        hashed.update(piece.cpu().double().contiguous().numpy())
    return hashed.hexdigest()


def digest_of_all(tensors: dict[str, Tensor], facts: str = "null") -> str:
    parts = [(name, digest(tensors[name])) for name in sorted(tensors)]
    return hashlib.sha256(json.dumps([facts, parts]).encode()).hexdigest()


def save(path: Path, tensors: dict[str, Tensor], facts: Any = None) -> None:
    """`facts` is anything that JSON can hold."""
    text = json.dumps(facts)
    notes = {"facts": text, "sha256": digest_of_all(tensors, text)}
    atomic.write_bytes(path, safetensors.torch.save(tensors, notes))


def load(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the facts. The earliest files have no digest, so readers check shapes too."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        notes = read_notes(path)
        text = notes.get("facts", "null")
        facts = json.loads(text)
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    # Any second key counts, so that damage to the word "sha256" does not turn the check off.
    has_digest = "sha256" in notes or ("facts" in notes and len(notes) > 1)
    if has_digest and notes.get("sha256") != digest_of_all(tensors, text):
        raise ValueError(f"{path} is damaged: its contents do not match their SHA-256 digest")
    return tensors, facts


def read_notes(path: Path) -> dict[str, str]:
    """A file's metadata, once the library has checked its header against its size."""
    # Opened for torch, the whole file is mapped writable, which Linux refuses beyond its memory.
    with safetensors.safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})
