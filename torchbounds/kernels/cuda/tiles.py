"""Choosing how a stage's rows and columns are dealt to a GPU's programs and threads."""

from typing import NamedTuple

from torchbounds.kernels.tracing.graph import COLUMN, ROW, repeats_passes
from torchbounds.kernels.tracing.instructions import SHORT_ROW
from torchbounds.kernels.tracing.stages import Stage, cost

MOST_SPLITS = 512
_WARP, _THREADS = 32, 128
_WIDEST_RESIDENT = 4096
_BUDGET = 2400  # instructions for a thread's share of a tile, which bounds its registers too
_MOST_EACH = 32
_HELD = {"load": 12, "gather": 6, "scatter": 100}  # counted in that budget, for their addresses
_BUSY = 16  # programs for each processor, which keep the memory busy and end close together


class Tile(NamedTuple):
    """A program takes `rows` rows, and `chunks` × `lanes` of their columns at a time."""

    chunks: int
    rows: int
    lanes: int
    warps: int = _THREADS // _WARP
    resident: bool = False  # whether that is all of the columns
    splits: int = 1  # programs that share each row
    needs_registers: bool = False  # all that a thread can have, which suits only a small program


class Needs(NamedTuple):
    """What a stage asks of its tile."""

    each: int  # weights that a thread can hold at once without running out of registers
    passes: int  # over the columns, with one in a loop counted twice
    has_series: bool  # of passes, which brings much arithmetic for each row

    @classmethod
    def of(cls, stage: Stage, narrow: bool, passes: int) -> "Needs":
        varying = [x for x in stage.nodes if COLUMN in x.axes]
        memory = sum(_HELD.get(x.op, 0) for x in varying if ROW in x.axes)
        size = (cost(varying) + memory) * (1 if narrow and ROW in stage.axes else 2)
        each = min(_MOST_EACH, 1 << max(0, (_BUDGET // max(size, 1)).bit_length() - 1))
        return cls(each, passes, any(x.op == "sum" and repeats_passes(x) for x in stage.nodes))


def choose_tile(needs: Needs, rows: int, columns: int, processors: int) -> Tile:
    """Widths fall into a few classes, so that few tiles are ever compiled."""
    side = min(needs.each, 4)  # adjacent weights, which one instruction loads
    chunks, program = min(needs.each // side, 4), _THREADS * needs.each
    if needs.passes == 0:
        return Tile(1, _THREADS, 1)
    if 2 * rows <= _BUSY * processors and columns >= 16 * program:
        splits = min(-(-_BUSY * processors // rows), MOST_SPLITS, columns // (2 * program))
        return Tile(chunks, 1, _THREADS * side, splits=splits)
    widest = program if needs.has_series else min(_WIDEST_RESIDENT, 8 * program)
    if columns <= SHORT_ROW or (needs.passes > 1 and columns <= widest):
        return _resident(needs.each, side, columns)
    if columns <= 32:
        return Tile(chunks, _THREADS * side // 8, 8)
    if needs.has_series and rows >= _BUSY * processors:  # One warp a row repeats the least.
        tile = Tile(chunks, _THREADS // _WARP, _WARP * side)
    elif columns >= 1024 and rows < 64 * processors:
        tile = Tile(min(chunks, 2), 1, _THREADS * side)
    else:
        tile = Tile(chunks, _THREADS * side // 32, 32)
    return tile._replace(needs_registers=needs.passes > 1)


def _resident(each: int, side: int, columns: int) -> Tile:
    width = max(SHORT_ROW, 1 << (columns - 1).bit_length())
    # Threads that share a longer row load whole 32-byte sectors between them.
    chunks = min(each // side, width // (side if width == SHORT_ROW else 8))
    threads = max(_THREADS, width // each)
    tile = Tile(chunks, threads * chunks * side // width, width // chunks, threads // _WARP, True)
    return tile._replace(needs_registers=threads == _THREADS and tile.lanes > _WARP)
