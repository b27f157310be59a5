"""Files of named tensors: .safetensors, .npz and PyTorch's .pt. Nothing in them is ever run."""

import contextlib
import errno
import functools
import json
import math
import os
import pickle
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from torchbounds.io import arrays, limits, tensor_files
from torchbounds.io.rows import InMemory, Rows, Unpacked
from torchbounds.io.tensor_choice import Entry

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SETTINGS_AND_METRICS = re.compile(r"(argparse|datetime|numpy)\..*|pathlib\..*Path")
_ZIP_ENTRY = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def safetensors_entries(path: Path) -> dict[str, Entry]:
    try:
        tensor_files.read_notes(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)

    def open_one(key: str) -> Rows:
        name, about = f"{path} [{key}]", header[key]
        if about["dtype"] not in _FLOATS:
            raise _not_floats(name, about["dtype"])
        offset = 8 + length + about["data_offsets"][0]
        return arrays.Packed(name, path, offset, tuple(about["shape"]), _FLOATS[about["dtype"]])

    return {
        key: Entry(
            tuple(about["shape"]),
            about["dtype"],
            about["dtype"] in _FLOATS,
            functools.partial(open_one, key),
        )
        for key, about in header.items()
    }


def _not_floats(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} holds {dtype}; weights must be floats of 16, 32 or 64 bits")


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{path} is truncated, damaged or not {path.suffix}: {error}") from error


def npz_entries(path: Path) -> dict[str, Entry]:
    entries = {}
    with _archive(path) as archive:
        if "indptr.npy" in archive.namelist() or "format.npy" in archive.namelist():
            raise ValueError(f"{path} is a SciPy sparse matrix; save matrix.toarray() instead")
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            name = f"{path} [{key}]"
            with archive.open(member) as file:
                shape, _, stored = arrays.npy_header(file, name)
            opener = functools.partial(_open_member, name, path, member)
            entries[key] = Entry(shape, str(stored), stored.kind == "f", opener)
    return entries


def _open_member(name: str, path: Path, member: zipfile.ZipInfo) -> Rows:
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as raw:
            raw.seek(member.header_offset)
            start = member.header_offset + _ZIP_ENTRY.size
            start += sum(_ZIP_ENTRY.unpack(raw.read(_ZIP_ENTRY.size)))
        return arrays.npy_within(name, path, start, member.file_size)
    limits.refuse_oversize(name, member.file_size, limits.MAX_UNPACKED_BYTES)
    with _archive(path) as archive, archive.open(member) as file:
        shape, _, stored = arrays.npy_header(file, name)
        arrays.require_numbers(name, shape, stored, member.file_size - file.tell())
    dtype = arrays.wide_enough(stored)
    limits.refuse_oversize(name, math.prod(shape) * dtype.itemsize, limits.MAX_UNPACKED_BYTES)

    def load() -> Tensor:
        with _archive(path) as archive, archive.open(member) as file:
            array = np.lib.format.read_array(file)
        return torch.from_numpy(array.astype(f"f{dtype.itemsize}", copy=False))

    return Unpacked(name, shape, dtype, path, load)


def torch_entries(path: Path) -> dict[str, Entry]:
    return entries_of(torch_content(path), str(path), [path])


class Unloaded:
    """Takes the place of a trainer's settings and metrics in a pickle, so that nothing is run."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def torch_content(path: Path, of_a_trainer: bool = False) -> Any:
    """A trainer's tensors stay in the file where they can, and its settings are `Unloaded`."""
    size, mapped = path.stat().st_size, False
    if zipfile.is_zipfile(path):
        with _archive(path) as archive:
            members = archive.infolist()
        size = sum(member.file_size for member in members)
        mapped = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        mapped &= path.suffix != ".safetensors"  # torch.load would believe the name
    if not mapped:
        limits.refuse_oversize(str(path), size, limits.MAX_UNPACKED_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if not mapped:
                return torch.load(file, "cpu", weights_only=True)
            if not of_a_trainer:
                return _mapped(path)
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            harmless = filter(_SETTINGS_AND_METRICS.fullmatch, unknown)
            with torch.serialization.safe_globals([(Unloaded, name) for name in harmless]):
                return torch.load(file, "meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds pickled Python objects, which are never loaded, or is not a PyTorch "
            "file; save tensors alone, as in torch.save(model.state_dict(), path)"
        ) from error
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise ValueError(
            f"{path} is truncated, or is not tensors from torch.save: {str(error)[:200]}"
        ) from error


def entries_of(content: Any, name: str, paths: list[Path]) -> dict[str, Entry]:
    """The tensors in nested dictionaries and lists, which may have come from a file."""
    return {
        key: Entry(
            tuple(tensor.shape),
            str(tensor.dtype),
            tensor.dtype in _FLOATS.values(),
            functools.partial(_open_tensor, f"{name} [{key}]" if key else name, paths, tensor),
        )
        for key, tensor in _tensors(content)
    }


def _mapped(path: Path) -> Any:
    """The file's content; or, if it is too large to map, tensors that only say where they lie."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except RuntimeError as error:
        # torch maps the whole file writable, which Linux refuses beyond its memory.
        if os.strerror(errno.ENOMEM) not in str(error):
            raise
    return torch.load(path, "meta", weights_only=True)


def _tensors(content: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested dictionaries and lists, under a dotted name."""
    pending, seen = [("", content)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            pending += [(f"{name}.{key}" if name else str(key), item) for key, item in items[::-1]]


def _open_tensor(name: str, paths: list[Path], tensor: Tensor) -> Rows:
    if tensor.dtype not in _FLOATS.values():
        raise _not_floats(name, tensor.dtype)
    size = tensor.numel() * tensor.dtype.itemsize
    if tensor.layout != torch.strided or size > tensor.untyped_storage().nbytes():
        limits.refuse_oversize(name, size, limits.MAX_UNPACKED_BYTES)
    if tensor.is_meta:
        return _streamed(name, paths, tensor)
    return InMemory(name, tensor.to_dense(), paths)


def _streamed(name: str, paths: list[Path], tensor: Tensor) -> Rows:
    """The rows of a tensor whose values were left in the file."""
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse, so it cannot be streamed; save tensor.to_dense()")
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or not paths:
        raise ValueError(
            f"{name} holds no values, or none that fit in memory; save the weights as .safetensors"
        )
    offset = start + int(tensor.storage_offset()) * tensor.dtype.itemsize
    if tensor.is_contiguous():
        return arrays.Packed(name, paths[0], offset, tuple(tensor.shape), tensor.dtype)
    if tensor.untyped_storage().nbytes() > limits.MAX_UNPACKED_BYTES:  # It is mapped whole.
        raise ValueError(
            f"{name} is large and transposed, so it cannot be streamed; save tensor.contiguous()"
        )
    return arrays.Strided(name, paths[0], offset, tensor)
