"""Counting weights by size, with one atomic addition of whole numbers for each.

A bin is the float32 numbers that share their leading bits, and is under 5e-4 wide, relatively. Its
counter holds how many fell in it, above the sum of their other bits, which gives their mean.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbounds.kernels.cuda import launch

_LOW_BITS, _COUNT_BITS = 12, 25  # A counter then stays below 2⁶³.
_BINS = 2 ** (31 - _LOW_BITS)
_FEWEST_COPIES = 4  # of the counters, so that the additions to one bin do not all queue
_TILE = 2048


def count(x: Tensor, loc: Tensor | None) -> Tensor:
    """Each bin's count and sum of |x − loc|, as (2, bins), for x of shape (rows, n)."""
    rows, columns = x.shape
    lanes = min(_TILE, max(16, triton.next_power_of_2(columns)))
    grid = triton.cdiv(rows, _TILE // lanes) * triton.cdiv(columns, lanes), 1
    copies = max(_FEWEST_COPIES, triton.cdiv(grid[0], 2**_COUNT_BITS // _TILE))
    counters = x.new_zeros(copies, _BINS, dtype=torch.int64)
    loc = None if loc is None else loc.reshape(-1).expand(columns).contiguous()
    sizes = rows, columns, *x.stride(), copies, _LOW_BITS, _COUNT_BITS
    launch.launch(_count, grid, x, x, loc, counters, *sizes, 1, _TILE // lanes, lanes)

    counts = (counters >> (_LOW_BITS + _COUNT_BITS)).sum(0).double()
    steps = (counters & (2 ** (_LOW_BITS + _COUNT_BITS) - 1)).sum(0)
    first = torch.arange(_BINS, dtype=torch.int32, device=x.device) << _LOW_BITS
    low, following = (bits.view(torch.float32).double() for bits in (first, first + 1))
    sums = torch.where(counts > 0, counts * low + steps * (following - low), 0.0)
    counts[0] += x.numel() - counts.sum()  # the zeros
    return torch.stack([counts, sums])


@triton.jit(do_not_specialize=["rows", "copies"])
def _count(
    x, loc, counters, rows, columns, row_stride, column_stride, copies,
    LOW_BITS: tl.constexpr, COUNT_BITS: tl.constexpr,
    CHUNKS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(columns, LANES)
    row = program // strips * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % strips * LANES + tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (column < columns)
    offset = tl.load(x + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    if loc is not None:
        center = tl.load(loc + column, column < columns, 0.0)
        leading = center.to(tl.float32)
        offset = (offset - leading) - (center - leading.to(tl.float64)).to(tl.float32)
    bits = offset.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    place = counters + (program % copies << (31 - LOW_BITS)) + (bits >> LOW_BITS)
    addend = (bits & ((1 << LOW_BITS) - 1)).to(tl.int64) + (1 << (LOW_BITS + COUNT_BITS))
    # Sparse weights would all queue at one counter, so zeros are left to be found by subtraction.
    tl.atomic_add(place, addend, inside & (bits != 0), sem="relaxed")
