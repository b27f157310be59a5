"""Triton functions that the generated kernels call."""

import triton
import triton.language as tl

from torchbounds.kernels.cuda.tiles import MOST_SPLITS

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
def four_terms(address):
    """Four adjacent terms of each element's own entry in a table, on NVIDIA's cards.

    `tl.load` would take four instructions, and deal the elements to other threads to do it.
    """
    if address.dtype.element_ty == tl.float64:
        terms = tl.inline_asm_elementwise(
            "ld.global.nc.v2.f64 {$0, $1}, [$4]; ld.global.nc.v2.f64 {$2, $3}, [$4+16];",
            "=d,=d,=d,=d,l", [address.to(tl.int64)],
            (tl.float64, tl.float64, tl.float64, tl.float64), True, 1,
        )  # fmt: skip
    else:
        terms = tl.inline_asm_elementwise(
            "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=f,=f,=f,=f,l", [address.to(tl.int64)],
            (tl.float32, tl.float32, tl.float32, tl.float32), True, 1,
        )  # fmt: skip
    return terms


@triton.jit
def across_launches(part, partials, parts, turn, known, until, LARGEST: tl.constexpr):
    """The sum or the maximum over a row that several programs share, for its pass number `turn`.

    The kernel is launched again for each pass. It skips the first `known` passes, whose `partials`
    earlier launches stored, and makes those up to `until`. A program with the row to itself keeps
    its own `part`. For any other, whatever follows the pass is left to the next launch.
    """
    tl.store(partials + tl.program_id(1), tl.sum(part), (turn == known) & (turn == until))
    others = tl.arange(0, _MOST)
    stored = (others < parts) & (turn < known)
    if LARGEST:
        whole = tl.max(tl.load(partials + others, stored, float("-inf")))
    else:
        whole = tl.sum(tl.load(partials + others, stored, 0.0))
    return tl.where(turn < known, whole, part)
