"""Regret bounds for priors on one weight vector. θ is (…, n), and each result a `Bound`."""

import math

import torch
from torch.distributions import constraints

from torchbounds.bound import Bound
from torchbounds.bounds.regret import regret_bound
from torchbounds.design import Design
from torchbounds.likelihoods import Smooth, Softmax
from torchbounds.numerics.special import SQRT_2_OVER_PI
from torchbounds.numerics.tensors import TensorLike, as_tensor
from torchbounds.paper.arguments import Arguments, warn_as_printed
from torchbounds.priors import Gaussian, SpikeAndSlab
from torchbounds.priors.fields import probability


def general_regret(
    kl: TensorLike,
    phi: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    *,
    predictors: int = 1,
    extras: int = 0,
) -> Bound:
    """Theorems 2.2 and 2.4: T c (n′ + n″) φ²/2 + KL(Q‖P), for any Q whose covariance is ≼ φ²I.

    The arguments broadcast together, one element a bound. n′ = predictors and n″ = extras.

    Example:
        >>> bound = tb.paper.general_regret(kl=1.0, phi=0.5, horizon=8, curvature=1)
        >>> round(bound.value.item(), 4)  # 8 × 0.5²/2 + 1
        2.0
    """
    likelihood = Smooth(curvature, predictors, extras)
    given = Arguments(kl, "kl", axes=0)
    divergence, width = given.take(kl, "kl", constraints.nonnegative), given.take(phi, "phi")
    cost = (
        given.budget(horizon, likelihood.curvature, 0) * (predictors + extras) * width.square() / 2
    )
    return given.bound(divergence + cost, cost, width)


def gaussian_regret(
    theta: TensorLike, horizon: TensorLike, curvature: TensorLike, scale: TensorLike
) -> Bound:
    """The Gaussian prior: ‖θ‖²/(2σ²) + (n/2) ln(1 + Hσ²/n), at φ² = nσ²/(n + Hσ²).

    Example:
        >>> bound = tb.paper.gaussian_regret([1.0], horizon=3, curvature=1, scale=1)
        >>> round(bound.value.item(), 4)  # ½ + ½ ln 4
        1.1931
    """
    return regret_bound(
        Gaussian(as_tensor(scale, "scale")), theta, Design.ball(horizon, Smooth(curvature))
    )


def softmax_regret(theta: TensorLike, horizon: TensorLike, scale: TensorLike) -> Bound:
    """Theorem 2.5, for θ of shape (…, K, n): ‖θ‖²/(2σ²) + (nK/2) ln(1 + Tσ²/(2n)).

    Example:
        >>> bound = tb.paper.softmax_regret([[1.0], [-1.0]], horizon=6, scale=1)
        >>> round(bound.value.item(), 4)  # 1 + ln 4
        2.3863
    """
    return regret_bound(Gaussian(as_tensor(scale, "scale")), theta, Design.ball(horizon, Softmax()))


def student_t_regret(
    theta: TensorLike, horizon: TensorLike, curvature: TensorLike, df: TensorLike, scale: TensorLike
) -> Bound:
    """Theorem 4.1: ((ν+n)/2) ln(1 + ‖θ‖²/(νσ²)) + (n/2) ln[((ν+1)/ν)((ν+n)/ν + Hσ²/n)].

    Its φ² is νσ²n/(Hνσ² + (ν+n)n). Valid but loose: `StudentT` is never higher.

    Example:
        >>> bound = tb.paper.student_t_regret([1.0], horizon=3, curvature=1, df=1, scale=1)
        >>> round(bound.value.item(), 4)  # ln 2 + ½ ln(2 × 5)
        1.8444
    """
    given = Arguments(theta)
    budget, n = given.budget(horizon, curvature), given.first.shape[-1]
    nu, variance = given.take(df, "df"), given.take(scale, "scale").square()
    growth = n / nu + budget * variance / n
    distance = (given.first.square().sum(-1, keepdim=True) / (nu * variance)).log1p()
    value = (nu + n) / 2 * distance + n / 2 * ((1 / nu).log1p() + growth.log1p())
    width = variance / (1 + growth)
    return given.bound(value, budget * width / 2, width.sqrt())


def spike_and_slab_regret(
    theta: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    spike: TensorLike,
    scale: TensorLike,
) -> Bound:
    """Theorem 4.3 (14), with m non-zeros and p = spike.

    m ln(1/(1−p)) + (n−m) ln(1/p) + ‖θ‖²/(2σ²) + (m/2) ln(1 + Hσ²/m).

    Example:
        >>> bound = tb.paper.spike_and_slab_regret([1.0, 0.0], 3, 1, spike=0.5, scale=1)
        >>> round(bound.value.item(), 4)  # 2 ln 2 + ½ + ½ ln 4
        2.5794
    """
    prior = SpikeAndSlab(as_tensor(spike, "spike"), as_tensor(scale, "scale"))
    return regret_bound(prior, theta, Design.ball(horizon, Smooth(curvature)))


def sparse_regret(
    theta: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    all_zero: TensorLike,
    scale: TensorLike,
) -> Bound:
    """Theorem 4.3 (15), for the spike p = q^(1/n), where q = all_zero is the chance that θ = 0.

    m ln(n/(1−q)) + ln(1/q) + ‖θ‖²/(2σ²) + (m/2) ln(1 + Hσ²/m).

    Example:
        >>> bound = tb.paper.sparse_regret([1.0, 0.0], 3, 1, all_zero=0.5, scale=1)
        >>> round(bound.value.item(), 4)  # ln 4 + ln 2 + ½ + ½ ln 4
        3.2726
    """
    given = Arguments(theta)
    budget, n = given.budget(horizon, curvature), given.first.shape[-1]
    q, variance = given.take(all_zero, "all_zero", probability), given.take(scale, "scale").square()
    count = (given.first != 0).sum(-1, keepdim=True).double()
    growth = budget * variance / count.clamp(min=1)
    slab = given.first.square().sum(-1, keepdim=True) / (2 * variance) + count / 2 * growth.log1p()
    value = count * (math.log(n) - (-q).log1p()) - q.log() + slab
    width = variance / (1 + growth)
    return given.bound(value, count.clamp(max=1) * budget * width / 2, width.sqrt())


def lasso_regret(
    theta: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    scale: TensorLike,
    *,
    as_printed: bool = False,
) -> Bound:
    """Theorem F.1, repaired: (1/β) Σᵢ min{√(2/(πφ²)) θᵢ², |θᵢ|} + (n/2) ln(2β²/(πφ²)).

    Its φ² is πβ²/(√(2 + πHβ²/n) + √2)², which is not the minimiser. The paper prints 1/(2β) for
    1/β, and that falls below the true regret.

    Example:
        >>> bound = tb.paper.lasso_regret([5.0], horizon=10, curvature=1, scale=1)
        >>> round(bound.value.item(), 4)  # 5 + ½ ln(2/(πφ²)) at φ² = 0.06069
        6.1752
    """
    given = Arguments(theta)
    budget, n = given.budget(horizon, curvature), given.first.shape[-1]
    beta = given.take(scale, "scale")
    spread = 1 + (1 + math.pi * budget * beta.square() / (2 * n)).sqrt()
    phi = beta / (SQRT_2_OVER_PI * spread)
    quadratic = SQRT_2_OVER_PI * given.first.square() / phi
    size = torch.where(quadratic <= given.first.abs(), quadratic, given.first.abs())
    if as_printed:
        warn_as_printed("Theorem F.1", "1/(2β) must be 1/β")
        size = size / 2
    value = size.sum(-1, keepdim=True) / beta + n * (2 / math.pi * spread).log()
    return given.bound(value, budget * phi.square() / 2, phi)
