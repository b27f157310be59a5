"""How far E ln(1 + W) lies below ln(1 + E W), for W a sum of squares of Gaussians.

With M(u) = E e^(−uW), the gap is ∫₀^∞ (M(u) − e^(−u E W)) e^(−u) du/u. Its integrand is never
negative, so cutting the range short can only raise a bound that subtracts it.

W = Σᵢ (√qᵢ + √λᵢ zᵢ)². Arguments are (…, n), or (…, 1) when all n terms share one λ, and q is
then their sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.numerics.primitives import rounding, sum_over
from torchbounds.numerics.special import log1p_gap, one_minus_exp
from torchbounds.numerics.tensors import sum_features


class _Trapezoid(NamedTuple):
    step: float
    first: float
    negligible: float  # ln of the integrand where the range may end


_FINE, _COARSE = _Trapezoid(0.25, -3.0, -36.0), _Trapezoid(0.55, -1.5, -13.0)
_COARSE_ERROR = 3e-5  # relative, and taken off
_ENDS = (3.0, 4.0, 6.0, 9.0, 14.0, 22.0, 40.0)
_MOST_NODES = 304
_LARGEST_TERM = 1e8  # whose fourth power float32 holds
TYPICAL_NODES = 32


def jensen_gap(q: Tensor, lam: Tensor, n: int, slack: Tensor | None = None) -> Tensor:
    """ln(1 + E W) − E ln(1 + W), as (…, 1). It may be low by about `slack`, and is never high."""

    def integrand(u: Tensor) -> list[Tensor]:
        x, shift = _terms(u, q, lam)
        excess = sum_features(log1p_gap(x), n) / 2 + (shift * x).sum(-1, keepdim=True)
        return [_log_transform(u, q, lam, n).exp() * one_minus_exp(excess)]

    if slack is None:
        gap = _integrals(integrand, q, lam, n)[0]
    else:
        series, following = _series(q, lam, n)
        rough = ~(following <= slack)
        integral = _integrals(integrand, q, lam, n, rough, _COARSE)[0]
        gap = torch.where(rough, integral * (1 - _COARSE_ERROR), series)
    return gap * (1 - 16 * rounding(q, lam))


def _series(q: Tensor, lam: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The gap from three cumulants, which is never high as ln has a negative fourth derivative.

    The second result is the series' next term.
    """
    mean = _mean(q, lam, n)
    # The sums are scaled afterwards, so that they share a pass with the mean.
    unit, q, lam = 1 / (1 + mean), q.clamp(max=_LARGEST_TERM), lam.clamp(max=_LARGEST_TERM)
    second, third, fourth = (
        factor * unit**order * (lam ** (order - 1) * (lam + order * q)).sum(-1, keepdim=True)
        for order, factor in ((2, 2), (3, 8), (4, 48))
    )
    following = torch.where(mean < _LARGEST_TERM, (3 * second.square() + fourth) / 4, math.inf)
    return second / 2 - third / 3, following


def jensen_gap_of_matrix(mean: Tensor, factor: Tensor) -> Tensor:
    """The gap for W = ‖mean + factor z‖², as (…, 1).

    Eigenvectors have no derivative where eigenvalues meet, as they do at the identity. So they
    are held fixed, and the covariance that they leave off the diagonal, which is zero in value,
    enters through its second-order expansion.
    """
    basis = torch.linalg.svd(factor.detach())[0].mT
    mean, rotated = (basis @ mean.unsqueeze(-1)).squeeze(-1), basis @ factor
    covariance, n = rotated @ rotated.mT, mean.shape[-1]
    q, lam = mean.square(), covariance.diagonal(dim1=-2, dim2=-1)
    rest = (covariance - covariance.detach()) * (1 - torch.eye(n, dtype=q.dtype, device=q.device))

    def correction(u: Tensor) -> list[Tensor]:
        gain = (2 * u / (1 + 2 * lam * u)).movedim(0, -1)
        pulled = gain * mean.unsqueeze(-1)
        pushed = rest @ pulled
        change = gain * (rest.square() @ gain) / 4 + (pulled - gain * pushed) * pushed / 2
        change = change.movedim(-1, 0).sum(-1, keepdim=True)
        return [_log_transform(u, q, lam, n).exp() * (change + change.square() / 2)]

    return jensen_gap(q, lam, n) + _integrals(correction, q, lam, n)[0]


def jensen_gap_slopes(q: Tensor, lam: Tensor, n: int, coarse: bool = False) -> list[Tensor]:
    """The gap's first two derivatives in t, where every λ is proportional to e^(2t).

    `coarse` ones have about five digits, and take a third of the nodes.
    """

    def integrands(u: Tensor) -> list[Tensor]:
        x, shift = _terms(u, q, lam)
        shrink = 1 / (1 + x)
        part = x * shrink
        first = 2 * (part * shift).sum(-1, keepdim=True) - sum_features(part, n)
        second = 4 * (part * shift * (1 - x) * shrink).sum(-1, keepdim=True)
        second = second - 2 * sum_features(part * shrink, n)
        linear = 2 * u * sum_features(lam, n)
        true, at_mean = _log_transform(u, q, lam, n).exp(), torch.exp(-u * (_mean(q, lam, n) + 1))
        return [
            true * first + at_mean * linear,
            true * (first.square() + second) - at_mean * linear * (linear - 2),
        ]

    return _integrals(integrands, q, lam, n, None, _COARSE if coarse else _FINE)


def _mean(q: Tensor, lam: Tensor, n: int) -> Tensor:
    return q.sum(-1, keepdim=True) + sum_features(lam, n)


def _terms(u: Tensor, q: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    x = lam * (2 * u)
    return x, q * u * (1 / (1 + x))


def _log_transform(u: Tensor, q: Tensor, lam: Tensor, n: int) -> Tensor:
    """ln M(u) − u."""
    x, shift = _terms(u, q, lam)
    return -(sum_features(x.log1p(), n) / 2 + shift.sum(-1, keepdim=True)) - u


def _integrals(
    integrands: Callable[[Tensor], Sequence[Tensor]],
    q: Tensor,
    lam: Tensor,
    n: int,
    wanted: Tensor | None = None,
    rule: _Trapezoid = _FINE,
) -> list[Tensor]:
    """The trapezoid rule in t, where u (1 + E W) = exp(t − e^(−t))."""
    q, lam = q.detach(), lam.detach()
    unit = 1 / (1 + _mean(q, lam, n))
    if wanted is None:
        count = _node_count(unit, q, lam, n, rule)
    else:  # A series of one term or none, so that a kernel skips this work where it can.
        once = torch.where(wanted, torch.full_like(unit, 1.0), 0.0)
        (count,) = sum_over(once, lambda k: [_node_count(unit * (1 + k), q, lam, n, rule)], 1)

    def terms(k: Tensor) -> list[Tensor]:
        t = rule.first + rule.step * k
        fall = torch.exp(-t)
        return [rule.step * (1 + fall) * x for x in integrands(unit * torch.exp(t - fall))]

    return sum_over(count, terms, _MOST_NODES)


def _node_count(unit: Tensor, q: Tensor, lam: Tensor, n: int, rule: _Trapezoid) -> Tensor:
    """How many nodes the rule takes before the integrand is negligible."""
    # M falls at least as fast as a chi-square's transform with this many degrees of freedom.
    freedom = torch.full_like(unit, 1.0) * (n if lam.shape[-1] == 1 else 1)
    last = (freedom / 2 * (-2 * rule.negligible / freedom).expm1()).log() + rule.step
    # ln(1 + x) is concave, so the largest λ bounds every term of ln M without another pass.
    squares, spread = q.sum(-1, keepdim=True), sum_features(lam, n)
    widest = lam.amax(-1, keepdim=True)
    for end in _ENDS:
        u = unit * math.exp(end)
        x = 2 * widest * u
        ceiling = -u * (1 + squares / (1 + x)) - spread / (2 * widest) * x.log1p()
        last = torch.where(ceiling > rule.negligible, last, last.clamp(max=end))
    return (last - rule.first) / rule.step + 1
