"""What kind of file this is: by its first bytes where they say, and otherwise by its name."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from torchbounds.io import limits
from torchbounds.io.names import listed

_SUFFIXES = {
    "npy": ".npy",
    "npz": ".npz",
    "safetensors": ".safetensors",
    "torch": ".pt .pth .ckpt .bin .pt.tar .pth.tar .ckpt.tar",
    "parquet": ".parquet .pq .parq",
    "workbook": ".xlsx .xlsm",
    "text": ".csv .tsv .tab .txt .dat .gz .bz2 .xz .zst .lz4 .csv.zip .tsv.zip",
}
_PICKLE = "holds pickled Python objects, which are never loaded"
_UNREAD_SUFFIXES = {
    _PICKLE: ".pkl .pickle .joblib",
    "is JSON": ".json .jsonl .ndjson",
    "is an old Excel workbook": ".xls",
    "is an R data file": ".rds .rdata .rda",
    "is a statistics package's own file": ".dta .sav .sas7bdat .xpt .mat",
    "is a model in another framework's format": ".onnx .pb .tflite .msgpack",
}
# The first that matches counts. A key is a format that is read, or what to say of the file.
_SIGNATURES = {
    "safetensors": rb".{4}\0{4}\{",
    "npy": rb"\x93NUMPY",
    "torch": rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46",
    "parquet": rb"PAR1[\0-\x1f]",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY|\x17)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    _PICKLE: rb"\x80[\x02-\x05]",
    "is a tar, 7z or RAR archive, so unpack it first": rb".{257}ustar[\0 ]|7z\xbc|Rar!\x1a",
    "is an HDF5 or netCDF file": rb"\x89HDF|CDF[\x01\x02]",
    "is an old Excel workbook, or one with a password": rb"\xd0\xcf\x11\xe0",
    "is an Arrow, Avro or ORC file": rb"ARROW1\0|FEA1\0|\xff{4}|Obj\x01|ORC[\0-\x08]",
    "is a SQLite database": rb"SQLite format 3\0",
    "is a GGUF model": rb"GGUF.\0",
    "is an R data file": rb"RD[XA][23]\n|X\n\0\0",
    "is a statistics package's own file": rb"<stata_dta>|\$FL[23]@|MATLAB \d\.\d MAT",
    "is a PDF or a picture": rb"%PDF-|\x89PNG|\xff\xd8\xff",
    "is a web page or XML": rb"\s*(?i:<!doctype html|<html|<\?xml)",
    "is a Git LFS pointer, whose data `git lfs pull` fetches": rb"version https://git-lfs",
}
_MEMBERS = {
    "workbook": r"xl/[^/]*\.xml",
    "torch": r"[^/]*/data\.pkl",
    "is a spreadsheet in another format than xlsx": r"xl/workbook\.bin|content\.xml|Index/.*\.iwa",
}
_HEAD = 4096


def by_name(path: Path, suffixes: dict[str, str] = _SUFFIXES) -> str | None:
    name = path.name.lower()
    return next((kind for kind, x in suffixes.items() if name.endswith(tuple(x.split()))), None)


def identify(path: Path) -> str:
    """The format to read a file as, or a ValueError that says what else it is."""
    kind, named = None, by_name(path)
    if path.is_file():  # A pipe can be read only once.
        with path.open("rb") as file:
            kind = _by_signature(file.read(_HEAD))
    if kind == "zip":
        kind = _by_members(path) or named or "text"
    elif kind in _UNPACKERS:
        kind = "text"
    kind = kind or by_name(path, _UNREAD_SUFFIXES) or named or "text"
    if kind not in _SUFFIXES:
        raise _refusal(str(path), kind)
    return kind


def _by_signature(head: bytes) -> str | None:
    return next((kind for kind, x in _SIGNATURES.items() if re.match(x, head, re.DOTALL)), None)


def _by_members(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        return None
    for kind, pattern in _MEMBERS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return kind
    return "npz" if any(name.endswith(".npy") for name in names) else "text"


def _refusal(name: str, kind: str) -> ValueError:
    return ValueError(f"{name} {kind}; give CSV, xlsx or Parquet, or weights as .npy")


def read_text_bytes(path: Path) -> bytes:
    """A text file's bytes, unpacked if it is compressed."""
    name = str(path)
    limits.refuse_oversize(name, path.stat().st_size, limits.MAX_TEXT_BYTES)
    data = path.read_bytes()
    if (packing := _by_signature(data[:_HEAD])) in _UNPACKERS:
        data, name = _unpacked(path, packing), f"{path}, unpacked from {packing},"
    head = data[:_HEAD]
    if kind := _by_signature(head):
        raise _refusal(name, kind if " " in kind else f"is in {kind} format, and must be a file")
    # Text may have a control character or two, and in UTF-16 or UTF-32 has a mark and any bytes.
    controls = set(re.findall(rb"[\x01-\x08\x0e-\x1f]", head))
    if (len(controls) > 2 or b"\0" * 6 in head) and not head.startswith(_WIDE_MARKS):
        raise _refusal(name, "is a binary file of an unknown kind")
    return data


def _unpacked(path: Path, packing: str) -> bytes:
    try:
        with _UNPACKERS[packing](path) as file:
            size = 0  # Counting first keeps nothing, so the size is known before it is held.
            while piece := file.read(2**22):
                size += len(piece)
                limits.refuse_oversize(str(path), size, limits.MAX_TEXT_BYTES)
        with _UNPACKERS[packing](path) as file:
            return bytes(file.read())
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.error) as error:
        raise ValueError(f"{path} is truncated or damaged, as a {packing} file: {error}") from error


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not re.search(r"/$|(^|/)\.|^__MACOSX", x)]
        if len(names) != 1:
            raise ValueError(f"{path} is a zip archive of {listed(names) or 'nothing'}; unpack it")
        return archive.open(names[0])


def _arrow_stream(codec: str) -> Callable[[Path], Any]:
    def opened(path: Path) -> Any:
        import pyarrow as pa

        return pa.input_stream(path, codec)

    return opened


_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zip": _only_member,
    "zstd": _arrow_stream("zstd"),
    "lz4": _arrow_stream("lz4"),
}
