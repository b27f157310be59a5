"""The same bounds as a user would write them, for any of torch, NumPy and jax.numpy."""

import math
from collections.abc import Callable
from typing import Any

BUDGET = 250.0  # of a logistic loss with horizon 1000
PEAK = math.sqrt(2 / math.pi)


def gaussian(xp: Any, theta: Any) -> Any:
    n = theta.shape[-1]
    squares = (
        xp.einsum("ij,ij->i", theta, theta) if xp.__name__ == "numpy" else (theta * theta).sum(-1)
    )
    return squares / 2 + n / 2 * math.log1p(BUDGET / n)


def exact_laplace(xp: Any, erf: Callable[[Any], Any], theta: Any) -> Any:
    """β = 1, with three Newton steps from the closed φ."""
    n = theta.shape[-1]
    phi = 2 * n / (n * PEAK + math.sqrt((n * PEAK) ** 2 + 4 * BUDGET * n))
    for _ in range(3):
        z2 = (theta / phi) ** 2
        bell = PEAK * xp.exp(-z2 / 2)
        slope = BUDGET * phi + bell.sum(-1)[:, None] - n / phi
        phi = phi - slope / (BUDGET + (bell * z2).sum(-1)[:, None] / phi + n / phi**2)
    z = theta / phi
    folded = (theta * erf(z / math.sqrt(2)) + phi * PEAK * xp.exp(-z * z / 2)).sum(-1)
    return folded + (BUDGET * phi**2 / 2 + n * (xp.log(PEAK / phi) - 0.5))[:, 0]


def exact_student_t(xp: Any, theta: Any, df: float = 4.0) -> Any:
    """σ = 1, with three Newton steps from the closed φ, and 40 nodes in E ln(1 + W)'s integral.

    It is in float64 after the sum of squares, since terms of size n ln n cancel.
    """
    n = theta.shape[-1]
    squares = (theta * theta).sum(-1, keepdim=True).double()
    middle = BUDGET + df * n / (df + squares)
    variance = 2 * n / (middle + xp.sqrt(middle**2 + 4 * BUDGET * n * n / (df + squares)))
    t = xp.arange(40, dtype=squares.dtype, device=theta.device) / 4 - 3
    weights = (1 + xp.exp(-t)) / 4

    def nodes(variance: Any) -> tuple[Any, Any, Any, Any]:
        u = xp.exp(t - xp.exp(-t)) / (df + squares + n * variance)
        shrink = 1 / (1 + 2 * u * variance)
        return u, shrink, xp.exp(n / 2 * xp.log(shrink) - u * (squares * shrink + df)), 1 / variance

    for _ in range(3):
        u, shrink, transform, precision = nodes(variance)
        rate = u * shrink * (n - 2 * u * squares * shrink)
        bend = 2 * (u * shrink) ** 2 * (4 * u * squares * shrink - n) - rate**2
        first, second = ((weights * transform * x).sum(-1, keepdim=True) for x in (rate, bend))
        slope = BUDGET - n * precision + (df + n) * first
        variance = variance - slope / (n * precision**2 + (df + n) * second)
    u, _, transform, _ = nodes(variance)
    reach = df + squares + n * variance
    gap = (weights * (transform - xp.exp(-u * reach))).sum(-1, keepdim=True)
    constant = math.lgamma(df / 2) - math.lgamma((df + n) / 2) + n / 2 * (math.log(df / 2) - 1)
    tail = (df + n) / 2 * (xp.log(reach / df) - gap)
    return (constant + BUDGET * variance / 2 - n / 2 * xp.log(variance) + tail)[:, 0]


def student_t_grid(xp: Any, lgamma: Callable[[Any], Any], theta: Any, df: Any, scale: Any) -> Any:
    """The mean and the largest closed bound for each setting. df and scale are (settings, 1)."""
    n, spread = theta.shape[-1], df * scale**2
    reach = spread + (theta * theta).sum(-1)
    middle = BUDGET * reach + df * n
    variance = 2 * n * reach / (middle + xp.sqrt(middle**2 + 4 * BUDGET * n * n * reach))
    constant = lgamma(df / 2) - lgamma((df + n) / 2) + n / 2 * (xp.log(spread / 2) - 1)
    tail = (df + n) / 2 * xp.log((reach + n * variance) / spread)
    value = constant + BUDGET * variance / 2 - n / 2 * xp.log(variance) + tail
    return xp.stack([value.mean(-1), xp.amax(value, -1)])
