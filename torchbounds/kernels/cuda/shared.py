"""Triton functions that the generated kernels call."""

import triton
import triton.language as tl

MOST_SPLITS = 512
_MOST = tl.constexpr(MOST_SPLITS)


@triton.jit
def exponent(x):
    if x.dtype == tl.float64:
        found = ((x.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023).to(tl.float64)
    else:
        found = ((x.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
    return found


@triton.jit
def power_of_two(k):
    if k.dtype == tl.float64:
        found = ((k.to(tl.int32) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    else:
        found = ((k.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return found


@triton.jit
def across_programs(part, exchange, turn, LARGEST: tl.constexpr):
    """The sum or the maximum of `part` over the programs that share a row, in each of them.

    They wait for each other, so the launch must be cooperative. A row's `exchange` holds a count
    of arrivals and two lists of parts, used in turn so that a fast program overwrites nothing.
    """
    splits, others = tl.num_programs(1), tl.arange(0, _MOST)
    arrivals = exchange + tl.program_id(0) * (1 + 2 * splits)
    parts = arrivals + 1 + turn % 2 * splits
    tl.store(parts + tl.program_id(1), tl.sum(part).to(tl.int64, bitcast=True))
    tl.debug_barrier()
    arrived = tl.atomic_add(arrivals, 1) + 1
    while arrived < turn * splits:
        arrived = tl.atomic_add(arrivals, 0)
    tl.debug_barrier()
    every = tl.load(parts + others, others < splits, 0, volatile=True).to(tl.float64, bitcast=True)
    whole = tl.max(tl.where(others < splits, every, float("-inf"))) if LARGEST else tl.sum(every)
    return tl.zeros_like(part) + whole
