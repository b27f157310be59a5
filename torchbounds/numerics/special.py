"""Special functions in forms that keep their digits, and their first two derivatives."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbounds.numerics.primitives import is_narrow, polynomial, sum_up, surrogate

SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
LOG_2_PI = math.log(2 * math.pi)
_SETTLED = 3.6  # Beyond this y, what folding loses is within 5e-8 of its limit.
_EULER = 0.5772156649015329


def ratio_gap(ratio: Tensor) -> Tensor:
    """r − 1 − ln r: twice the KL between centred Gaussians whose variances have the ratio r.

    Near 1 the subtraction r − 1 is exact and ln r cannot round above it, so this is never negative.
    """
    return (ratio - 1) - ratio.log()


def summed_ratio_gaps(ratio: Tensor, features: int) -> Tensor:
    """Σᵢ (rᵢ − 1 − ln rᵢ), kept, plus a bound on its rounding."""
    gap = ratio_gap(ratio)
    return sum_up(gap, features, lambda: gap + (ratio - 1).abs())


def log1p_gap(x: Tensor) -> Tensor:
    """x − ln(1 + x), to full relative precision."""
    small = x.abs() < (0.08 if is_narrow(x) else 1e-3)
    y = torch.where(small, x, 0.0)
    series = y * y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y / 7)))))
    return torch.where(small, series, x - x.log1p())


def one_minus_exp(x: Tensor) -> Tensor:
    """1 − e^(−x) for x ≥ 0, through tanh because torch.compile rewrites expm1 as exp − 1."""
    half = torch.tanh(x / 2)
    return 2 * half / (1 + half)


def stirling_remainder(x: Tensor) -> Tensor:
    """ln Γ(x) − [(x − ½) ln x − x + ½ ln 2π], which stays small where ln Γ is huge."""
    large = x > 15
    near = torch.where(large, 1.0, x)
    direct = near.lgamma() - (near - 0.5) * near.log() + near - LOG_2_PI / 2
    return torch.where(large, stirling_series(torch.where(large, x, 15.0)), direct)


def stirling_series(x: Tensor) -> Tensor:
    """`stirling_remainder` by its series, which needs x ≥ 15."""
    inverse = 1 / x
    y = inverse * inverse
    return inverse * (1 / 12 - y * (1 / 360 - y * (1 / 1260 - y * (1 / 1680 - y / 1188))))


def folded_mean(mean: Tensor, deviation: Tensor) -> Tensor:
    """E|w| for w ~ N(mean, deviation²)."""
    return deviation * SQRT_2_OVER_PI + folded_gain(mean, deviation)


def folded_gain(mean: Tensor, deviation: Tensor) -> Tensor:
    """What the mean adds to E|w|, in the erf form, whose curvature is right at mean 0.

    Its rounding error is relative to |mean|.
    """
    y = mean * (math.sqrt(0.5) / deviation)
    gain = mean * torch.erf(y) + deviation * SQRT_2_OVER_PI * torch.expm1(-(y * y))
    if not is_narrow(y):
        return gain
    # A polynomial costs a third as much. The loss rises with y, so stopping y errs upward.
    near = y.abs().clamp(max=_SETTLED)
    coefficients = [torch.full_like(near, c) for c in _folding_loss()]
    loss = near * polynomial(near - _SETTLED / 2, coefficients)
    return surrogate(mean.abs() - loss * (deviation * math.sqrt(2)), gain)


@functools.cache
def _folding_loss() -> list[float]:
    """Coefficients for 1 − gain/|mean| = erfc y + (1 − e^(−y²))/(y√π), about y's midpoint."""

    def loss(offset: float) -> float:
        y = offset + _SETTLED / 2
        return math.erfc(y) - math.expm1(-y * y) / (y * math.sqrt(math.pi))

    return chebyshev_fit(loss, -_SETTLED / 2, _SETTLED / 2, 14)


@functools.cache
def chebyshev_fit(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """A polynomial's coefficients, from the constant upward, for a function on [low, high]."""

    def interpolated(values: Callable[[np.ndarray], np.ndarray]) -> np.polynomial.Polynomial:
        series = np.polynomial.Chebyshev.interpolate(values, degree, (low, high))
        return series.convert(kind=np.polynomial.Polynomial)

    fit = interpolated(exact := np.vectorize(function))
    rounding = interpolated(lambda x: exact(x) - fit(x))
    return list(map(float, (fit + rounding).coef))


def scaled_exponential_integral(x: Tensor) -> Tensor:
    """eˣ E₁(x) for x ≥ 0: a power series up to 2, and a continued fraction beyond."""
    small, large = x.clamp(max=2), x.clamp(min=2)
    series, fraction = torch.zeros_like(x), torch.zeros_like(x)
    for k in range(24, 0, -1):
        series = small / k * (1 / k - series)
    for k in range(44, 0, -1):
        fraction = k * k / (large + 2 * k + 1 - fraction)
    near = small.exp() * (series - small.log() - _EULER)
    return torch.where(x < 2, near, 1 / (large + 1 - fraction))
