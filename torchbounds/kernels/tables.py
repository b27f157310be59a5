"""Costly smooth functions of one number, computed at some points and interpolated.

The function stays in torch, so its mathematics is written once and autograd reaches its
hyperparameters through the coefficients. Panels are cut by the leading bits of x + origin: they
are even near zero, geometric beyond, and found without a logarithm. A table is built on the
device without a look at any value, so on a GPU it covers a fixed range.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.numerics import records
from torchbounds.numerics.primitives import (
    LookupTable,
    exponent,
    look_up,
    polynomial,
    power_of_two,
)
from torchbounds.numerics.tensors import centered

TERMS = 8
OCTAVES = 48  # above the origin
FEWEST_USES = 1.0  # of each point, on average, for a table to be worth building
_MOST_ENTRIES = 2**24  # float32 counts no further
_SAFETY = 16  # The last two Chebyshev terms, times this, exceed the error even at a kink.


@functools.cache
def basis() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chebyshev points on [−1, 1], and maps from values there to two kinds of coefficient."""
    points = np.polynomial.chebyshev.chebpts2(TERMS)
    to_powers = np.linalg.inv(np.polynomial.polynomial.polyvander(points, TERMS - 1))
    return points, to_powers, np.linalg.inv(np.polynomial.chebyshev.chebvander(points, TERMS - 1))


def unit_points(bits: int, octaves: int) -> np.ndarray:
    """The interpolation points for an origin of 1, as (TERMS, panels)."""
    octave, position = np.divmod(np.arange(octaves << bits), 2**bits)
    within = (position + (basis()[0][:, None] + 1) / 2) / 2**bits
    return (2.0**octave - 1) + 2.0**octave * within


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    """A tensor that may be kept, and used in any later mode."""
    with torch.inference_mode(False):
        return torch.from_numpy(values.copy()).to(device)


def _grid(
    bits: int, octaves: int, options: tuple[float, ...], ndim: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    points, each = np.broadcast_arrays(unit_points(bits, octaves)[..., None], np.array(options))
    shape = -1, *(1,) * (ndim - 1)
    return constant(points.reshape(shape), device), constant(each.reshape(shape), device)


# A CUDA graph goes on reading a grid, so none on a GPU is ever dropped.
_GRIDS = {"cpu": functools.lru_cache(64)(_grid), "cuda": functools.cache(_grid)}


@dataclass(frozen=True, eq=False)
class Interpolant:
    """Polynomials for each panel, option, column and output, in that order."""

    table: LookupTable
    origin: Tensor  # a power of two
    bits: int  # each octave of x + origin has 2**bits panels
    outputs: int

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The panel of x ≥ 0, and the position in [−1, 1] there. Out of range, that is NaN."""
        return _locate(x, self.origin, self.bits)

    def at(self, entry: Tensor, position: Tensor, output: int) -> Tensor:
        return polynomial(position, look_up(entry * self.outputs + output, self.table))


records.register(Interpolant, ["table", "origin"])


def _locate(x: Tensor, origin: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    x = x / origin
    octave = exponent(x + 1)
    stretch = power_of_two(bits - octave)
    step = ((x + 1) * stretch).detach().floor()
    position = torch.where(octave < OCTAVES, 2 * (x * stretch - (step - stretch)) - 1, math.nan)
    return step + (octave - 1) * 2**bits, position


def origin_below(resolution: Tensor) -> Tensor:
    return power_of_two(exponent(resolution.detach().amin(-1, keepdim=True)))


def tabulate(
    function: Callable[[Tensor, Tensor], Tensor],
    data: Tensor,
    loc: Tensor | None,
    origin: Tensor,
    *,
    bits: int,
    options: tuple[float, ...] = (1.0,),
    columns: int = 1,
) -> Interpolant | None:
    """A table over the range of |data − loc|, or None where one would not pay.

    function(points / origin, options) maps two tensors (m, …, 1) to (outputs, m, …, columns), and
    has no detail finer than `origin`. Its estimated error is added, so that it errs upward.
    """
    backend = dispatch.backend_for(data)
    if backend == "reference":
        return None
    size = TERMS * 2**bits * len(options) * columns
    # Without a table, the function is computed for each weight and each option.
    most_points = data.numel() * len(options) / FEWEST_USES
    if size > most_points:
        return None
    octaves = _octaves(data, loc, origin) if backend == "cpu" else OCTAVES
    if octaves > OCTAVES or size * octaves > min(most_points, _MOST_ENTRIES):
        return None
    values = function(*_GRIDS[data.device.type](bits, octaves, options, data.ndim, data.device))
    by_term = values.view(len(values), TERMS, -1)
    coefficients = fused(_coefficients, by_term, like=by_term, axes=2)
    return Interpolant(LookupTable(coefficients.transpose(1, 3)), origin, bits, len(values))


def _octaves(data: Tensor, loc: Tensor | None, origin: Tensor) -> int:
    """How many octaves the data span. A CPU can afford to look, as it has no queue to drain."""
    reach = fused(_largest, data.detach() if data.requires_grad else data, loc, like=data)
    largest = dispatch.load("cpu", "launch").largest
    ratio = largest(reach) / largest(origin)
    return math.ceil(math.log2(2 + min(ratio, 2.0**OCTAVES) * 1.001))


def _largest(data: Tensor, loc: Tensor | None) -> Tensor:
    return centered(data, loc).detach().abs().amax(-1, keepdim=True)


def _combined(values: Tensor, weights: np.ndarray) -> Tensor:
    # Fitting the differences keeps rounding proportional to a panel's variation.
    base, *others = (values[:, k : k + 1, :] for k in range(TERMS))
    terms = [(x - base) * float(weight) for x, weight in zip(others, weights[1:], strict=True)]
    return sum(terms[1:], terms[0])


def interpolation_error(values: Tensor) -> Tensor:
    """For values of shape (…, TERMS, panels), a limit on each panel's, as (…, 1, panels)."""
    last, before = (_combined(values, weights).abs() for weights in basis()[2][:-3:-1])
    return _SAFETY * (last + before)


def _coefficients(values: Tensor) -> Tensor:
    first, *higher = (_combined(values, weights) for weights in basis()[1])
    error = interpolation_error(values).detach()  # Its slope is rounding, and none of the bound's.
    return torch.stack([values[:, :1, :] + first + error, *higher])
