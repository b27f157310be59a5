"""Choosing a stage's tile for the shape in hand, and launching it with Triton."""

import functools
import hashlib
import linecache
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.cuda.shared import MOST_SPLITS
from torchbounds.kernels.cuda.triton_code import TritonCode
from torchbounds.kernels.tracing.graph import COLUMN, ROW, sums_columns
from torchbounds.kernels.tracing.instructions import Format, Strided
from torchbounds.kernels.tracing.stages import Stage, cost

NAME = "cuda"
INTERLEAVED = False  # A warp's gathers touch fewer cache lines with each term kept apart.
_REPLICATED = 2**20  # A sum over rows has copies up to this size, so that atomics rarely collide.
_THREADS = 128
_WIDEST_RESIDENT = 4096
_BUDGET = 2400  # instructions for a thread's share of a tile, which bounds its registers too
_MOST_EACH = 32


def copies(rows: int, size: int) -> int:
    return max(1, min(64, rows // 64, _REPLICATED // size))


def scratch_rows(rows: int, copies: int) -> int:
    return rows


class Tile(NamedTuple):
    chunks: int
    rows: int
    lanes: int
    warps: int = _THREADS // 32
    resident: bool = False
    splits: int = 0  # programs that share each row, if rows are shared at all


@functools.cache
def processors(device: torch.device) -> int:
    is_card = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_card else 1


def choose_tile(each: int, passes: int, rows: int, columns: int, processors: int) -> Tile:
    """`each` is how many weights a thread can hold. Widths fall into a few classes."""
    side = min(each, 4)  # adjacent weights, which one instruction loads
    if passes == 0:
        return Tile(1, _THREADS, 1)
    if rows <= processors and columns >= 16 * _THREADS * each:
        # Two programs of this size fit on every processor at once, as their waiting needs.
        splits = min(2 * processors // rows, MOST_SPLITS, columns // (2 * _THREADS * each))
        return Tile(each // side, 1, 2 * _THREADS * side, 8, splits=splits)
    if passes > 1 and columns <= min(_WIDEST_RESIDENT, 8 * _THREADS * each):
        width = max(16, 1 << (columns - 1).bit_length())
        chunks, threads = min(each // side, width // 16), max(_THREADS, width // each)
        return Tile(chunks, threads * chunks * side // width, width // chunks, threads // 32, True)
    if columns <= 32:
        return Tile(1, _THREADS * side // 8, 8)
    if columns >= 1024 and rows < 64 * processors:
        return Tile(min(each // side, 2), 1, _THREADS * side)
    return Tile(min(each // side, 4), max(1, each // 16) * _THREADS * side // 32, 32)


@functools.cache
def _jitted(source: str) -> Any:
    name = f"<torchbounds stage {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it.
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return namespace["stage"]


def launch(
    kernel: Any, grid: tuple[int, ...], like: Tensor, *arguments: Any, **options: Any
) -> None:
    with dispatch.compiling("cuda"), torch.cuda.device_of(like):
        kernel[grid](*arguments, **options, enable_fp_fusion=True)


class Kernel:
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        self._code = functools.partial(TritonCode, stage, formats, narrow)
        self._variants: dict[bool, tuple[Any, list[tuple[str, int]]]] = {}
        streaming = self._code(resident=False)
        streaming.emit()
        self._passes, self._sums = streaming.passes, any(map(sums_columns, stage.nodes))
        varying = [x for x in stage.nodes if COLUMN in x.axes]
        reads = sum({"load": 12, "gather": 6}.get(x.op, 0) for x in varying if ROW in x.axes)
        size = (cost(varying) + reads) * (1 if narrow and ROW in stage.axes else 2)
        self._each = min(_MOST_EACH, 1 << max(0, (_BUDGET // max(size, 1)).bit_length() - 1))
        self._has_rows = ROW in stage.axes

    def _variant(self, resident: bool) -> tuple[Any, list[tuple[str, int]]]:
        if resident not in self._variants:
            code, fields = self._code(resident=resident), Strided._fields
            with dispatch.compiling("cuda"):
                kernel = _jitted(code.text())
            self._variants[resident] = kernel, [(t, fields.index(f)) for t, f in code.parameters]
        return self._variants[resident]

    def __call__(
        self, tensors: Mapping[str, Strided], sizes: tuple[int, int, int], rows: int, copies: int
    ) -> None:
        like = next(iter(tensors.values())).tensor
        tile = choose_tile(self._each, self._passes, rows, sizes[1], processors(like.device))
        height = tile.rows if self._has_rows else 1
        if triton.knobs.runtime.interpret:
            # The interpreter takes as long over a program of any size.
            height = min(triton.next_power_of_2(rows), max(1, 2**16 // (tile.chunks * tile.lanes)))
            # It runs them one after another, so they cannot wait for each other.
            tile = tile._replace(splits=min(tile.splits, 1 if self._sums else 2))
        kernel, parameters = self._variant(tile.resident)
        exchange, options = None, {}
        if tile.splits and self._sums:
            height, exchange = 1, like.new_zeros(rows, 1 + 2 * tile.splits, dtype=torch.int64)
            options = {"launch_cooperative_grid": True, "maxnreg": 128}
        arguments = rows, *sizes, copies, exchange, *(tensors[t][field] for t, field in parameters)
        grid, shape = (-(-rows // height), max(1, tile.splits)), (tile.chunks, height, tile.lanes)
        launch(kernel, grid, like, *arguments, *shape, num_warps=tile.warps, **options)
