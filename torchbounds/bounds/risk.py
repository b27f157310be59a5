"""Risk certificates: from an empirical risk and a KL to a bound on the true risk."""

import functools

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.numerics.roots import equation, find_root
from torchbounds.numerics.special import log1p_gap, one_minus_exp
from torchbounds.numerics.tensors import TensorLike, as_tensor, broadcast_shape, checked, widened
from torchbounds.priors.fields import probability

_ROUNDING = 1e-13  # Relative. It covers the solver's error, which is near 1e-15.
_CERTAIN = 1e4  # Any larger ε gives 1 too.
_AT_LEAST_ONE = constraints.greater_than_eq(1)


def kl_inverse(q: TensorLike, epsilon: TensorLike) -> Tensor:
    """The largest p with kl(q‖p) = q ln(q/p) + (1−q) ln((1−q)/(1−p)) ≤ ε, rounded upward.

    q in [0, 1] and ε ≥ 0 broadcast together, and the result follows their device and dtype. It is
    1 − e^(−ε) at q = 0, 1 at q = 1 and q at ε = 0. It is differentiable in both arguments, and
    where a true slope is infinite (in q at 0, in ε at 0) the gradient is finite.

    Example:
        >>> round(tb.kl_inverse(0.0, 1.0).item(), 4)  # 1 − e⁻¹
        0.6321
    """
    dtype, device = _common(q, epsilon)
    unlimited = as_tensor(epsilon, "epsilon")
    level = checked(q, "q", constraints.unit_interval)
    budget = checked(unlimited.clamp(max=_CERTAIN), "epsilon", constraints.nonnegative)
    broadcast_shape({"q": level.shape, "epsilon": budget.shape})
    return _rounded_up(_inverse(widened(level, device), widened(budget, device)), dtype)


def risk_bound(
    empirical_risk: TensorLike,
    kl: TensorLike,
    sample_size: TensorLike,
    *,
    delta: TensorLike = 0.05,
    samples: TensorLike | None = None,
) -> Tensor:
    """Maurer's bound: with probability 1 − δ, risk ≤ kl⁻¹(empirical risk, (KL + ln(2√T/δ))/T).

    It assumes a loss in [0, 1], T = sample_size i.i.d. examples, and a prior chosen without
    seeing them. Both risks are averages over the posterior Q, and `kl` is KL(Q‖prior) or more.
    The arguments broadcast together, and the result is differentiable in them.

    If the empirical risk was estimated, pass `samples`: the number N of independent draws from Q
    whose mean r it is. A draw that examples shared counts once. Then kl⁻¹(r, ln(1/δ₁)/N) stands
    for the empirical risk and δ − δ₁ for δ. δ₁/δ is T/(100 N), kept between 1/100 and 1/2.

    Example:
        >>> bound = tb.risk_bound(empirical_risk=0.0, kl=2.0, sample_size=100)
        >>> round(bound.item(), 4)  # 1 − exp(−(2 + ln(2 √100/0.05))/100)
        0.0768
    """
    dtype, device = _common(empirical_risk, kl)
    given = {
        "empirical_risk": checked(empirical_risk, "empirical_risk", constraints.unit_interval),
        "kl": checked(kl, "kl", constraints.nonnegative),
        "sample_size": checked(sample_size, "sample_size", _AT_LEAST_ONE),
        "delta": checked(delta, "delta", probability),
    }
    if samples is not None:
        given["samples"] = checked(samples, "samples", _AT_LEAST_ONE)
    broadcast_shape({name: value.shape for name, value in given.items()})
    risk, divergence, size, chance, *draws = (widened(value, device) for value in given.values())
    if draws:
        # The split may depend on the counts, which are fixed beforehand, but on no outcome.
        spent = chance * (size / (100 * draws[0])).clamp(0.01, 0.5)
        risk, chance = _inverse(risk, -spent.log() / draws[0]), chance - spent
    return _rounded_up(
        _inverse(risk, (divergence + (2 * size.sqrt() / chance).log()) / size), dtype
    )


def _common(*values: TensorLike) -> tuple[torch.dtype, torch.device]:
    arrays = [as_tensor(value, "") for value in values if hasattr(value, "dtype")]
    dtype = functools.reduce(torch.promote_types, [a.dtype for a in arrays], torch.float32)
    devices = [array.device for array in arrays if array.device.type not in ("cpu", "mps")]
    return dtype if arrays else torch.float64, devices[0] if devices else torch.device("cpu")


def _inverse(q: Tensor, epsilon: Tensor) -> Tensor:
    fixed = (q == 1) | (epsilon == 0)
    # Raising q or ε is on the safe side, and keeps the gradients finite.
    level = torch.where(fixed, 0.5, q + 1e-100)
    budget = torch.where(fixed, 1.0, epsilon.clamp(max=_CERTAIN) + 1e-80)
    low = (budget / (1 - level)).log()
    high = ((budget - level * level.log()) / (1 - level)).log()
    y = find_root(_excess, high, low - 1e-6, high + 1e-6, level, budget).exp()
    p = level + (1 - level) * one_minus_exp(y)
    p = p + ((p.detach() * (1 + _ROUNDING)).clamp(max=1) - p.detach())
    return torch.where(fixed, q, p)


@equation
def _excess(log_y: Tensor, q: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """ln kl(q‖p) − ln ε in y = ln((1−q)/(1−p)), as a sum of terms that are each ≥ 0."""
    y = log_y.exp()
    share = one_minus_exp(y)
    rise = (1 - q) * share
    small = y < 0.5
    first = torch.where(small, log1p_gap(-torch.where(small, share, 0.0)), y - share)
    kl = (1 - q) * first + q * log1p_gap(rise / q)
    return (kl / epsilon).log(), y * rise / (q + rise) / kl


def _rounded_up(p: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = p.to(dtype)
    plain = nearest.detach()
    return nearest + torch.where(plain < p, torch.nextafter(plain, plain + 1) - plain, 0.0)
