"""Hierarchical Gaussian priors over K tasks. θ is (…, K, n), and a horizon may be (K, 1)."""

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound
from torchbounds.numerics.tensors import TensorLike
from torchbounds.paper.arguments import Arguments, warn_as_printed


def hierarchical_regret(
    theta: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    root_scale: TensorLike,
    scale: TensorLike,
) -> Bound:
    """Theorem 4.2, and with one horizon for all tasks Theorem E.1.

    With σ₀ = root_scale, γ² = Kσ₀² + σ² and D = Σ_{k<l} ‖θₖ − θₗ‖², it is
    ‖θ‖²/(2γ²) + σ₀²D/(σ²γ²) + (n/2) ln(1 + Kσ₀²/σ²) + (n/2) Σₖ ln(1 − σ₀²/γ² + Hₖσ²/n).
    Valid but loose: the KL needs only half of the term in D.

    Example:
        >>> bound = tb.paper.hierarchical_regret([[1.0], [1.0]], 3, 1, root_scale=1, scale=1)
        >>> round(bound.value.item(), 4)  # ⅓ + ½ ln 3 + ln(11/3)
        2.1819
    """
    given = Arguments(theta, axes=2)
    return given.bound(
        *_one_level(given, given.budget(horizon, curvature), *_variances(given, root_scale, scale))
    )


def hierarchical_softmax_regret(
    theta: TensorLike, horizon: TensorLike, root_scale: TensorLike, scale: TensorLike
) -> Bound:
    """Theorem A.2: `hierarchical_regret` over the K classes of a softmax, with c = 1/2.

    Example:
        >>> bound = tb.paper.hierarchical_softmax_regret([[1.0], [1.0]], 6, root_scale=1, scale=1)
        >>> round(bound.value.item(), 4)  # ⅓ + ½ ln 3 + ln(11/3)
        2.1819
    """
    given = Arguments(theta, axes=2)
    budget = given.budget(horizon, 0.5, shared=2)
    return given.bound(*_one_level(given, budget, *_variances(given, root_scale, scale)))


def hierarchical_advantage(
    theta: TensorLike,
    horizon: TensorLike,
    curvature: TensorLike,
    root_scale: TensorLike,
    scale: TensorLike,
) -> Tensor:
    """Δ(θ) of E.1: K separate Gaussian bounds at variance σ₀² + σ², less `hierarchical_regret`.

    It has shape (…), and is positive where sharing gives the lower bound.

    Example:
        >>> advantage = tb.paper.hierarchical_advantage([[1.0], [1.0]], 3, 1, root_scale=1, scale=1)
        >>> round(advantage.item(), 4)  # (½ + ln 7) − (⅓ + ½ ln 3 + ln(11/3))
        0.264
    """
    given = Arguments(theta, axes=2)
    budget, (root, leaf) = given.budget(horizon, curvature), _variances(given, root_scale, scale)
    n, squares = given.first.shape[-1], given.first.square().sum(-1, keepdim=True)
    separate = squares / (2 * (root + leaf)) + n / 2 * (budget * (root + leaf) / n).log1p()
    return given.result(_total(separate) - _one_level(given, budget, root, leaf)[0])


def two_level_kl(
    theta: TensorLike, phi: TensorLike, covariance: TensorLike, *, as_printed: bool = False
) -> Tensor:
    """E.12, repaired and summed over features, for tasks with covariance Σ of shape (…, K, K).

    Each feature costs ½ [ln(|Σ|/Πₖφₖ²) − K + Σₖ (Σ⁻¹)ₖₖφₖ² + θᵢᵀΣ⁻¹θᵢ], with φ of shape (K, 1).
    The paper prints − tr(Σ⁻¹) Σₖφₖ² for the third term. Its two-level prior has
    Σₖₗ = σ₀² + σ₁² [k and l share a group] + σ₂² [k = l].

    Example:
        >>> kl = tb.paper.two_level_kl([[0.0], [0.0]], 1.0, [[3.0, 2.0], [2.0, 3.0]])
        >>> round(kl.item(), 4)  # ½ (ln 5 − 2 + 6/5)
        0.4047
    """
    given = Arguments(theta, axes=2)
    quadratic, diagonal, log_det = _from_covariance(given, covariance)
    variance = given.take(phi, "phi", shared=1).square()
    if as_printed:
        warn_as_printed("E.12", "its trace term has the wrong sign and form")
        diagonal = -_total(diagonal).expand_as(diagonal)
    width = _total(diagonal * variance - 1 - variance.log()) + log_det
    return given.result((quadratic + given.first.shape[-1] * width) / 2)


def two_level_regret(
    theta: TensorLike, horizon: TensorLike, curvature: TensorLike, covariance: TensorLike
) -> Bound:
    """E.13: Σᵢ θᵢᵀΣ⁻¹θᵢ + (n/2) Σₖ ln(2 tr Σ⁻¹ + Hₖ/n) + (n/2) ln |Σ|, with Σ as in `two_level_kl`.

    Valid but loose: half the first term, and (Σ⁻¹)ₖₖ for 2 tr Σ⁻¹, would do.

    Example:
        >>> bound = tb.paper.two_level_regret([[1.0], [-1.0]], 10, 1, [[3.0, 2.0], [2.0, 3.0]])
        >>> round(bound.value.item(), 4)  # 2 + ln(12/5 + 10) + ½ ln 5
        5.3224
    """
    given = Arguments(theta, axes=2)
    quadratic, diagonal, log_det = _from_covariance(given, covariance)
    budget, n = given.budget(horizon, curvature), given.first.shape[-1]
    precision = 2 * _total(diagonal).expand_as(diagonal) + budget / n
    value = quadratic + n / 2 * (_total(precision.log()) + log_det)
    return given.bound(value, _total(budget / precision) / 2, precision.rsqrt())


def _total(terms: Tensor) -> Tensor:
    return terms.sum((-2, -1), keepdim=True)


def _variances(
    given: Arguments, root_scale: TensorLike, scale: TensorLike
) -> tuple[Tensor, Tensor]:
    root = given.take(root_scale, "root_scale", constraints.nonnegative)
    return root.square(), given.take(scale, "scale").square()


def _one_level(
    given: Arguments, budget: Tensor, root: Tensor, leaf: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    theta, (tasks, n) = given.first, given.first.shape[-2:]
    differences = theta - theta[..., :1, :]
    pairs = tasks * _total((differences - differences.mean(-2, keepdim=True)).square())
    joint = tasks * root + leaf
    own = ((tasks - 1) * root + leaf) / joint + budget * leaf / n + theta.new_zeros(tasks, 1)
    logs = (tasks * root / leaf).log1p() + _total(own.log())
    value = _total(theta.square()) / (2 * joint) + root * pairs / (leaf * joint) + n / 2 * logs
    return value, _total(budget * leaf / own) / 2, (leaf / own).sqrt()


def _from_covariance(given: Arguments, covariance: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """Σᵢ θᵢᵀΣ⁻¹θᵢ, the diagonal of Σ⁻¹ as (…, K, 1), and ln |Σ|."""
    tasks = given.first.shape[-2]
    factor = given.cholesky(covariance, "covariance", tasks)
    identity = torch.eye(tasks, dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    log_det = 2 * _total(factor.diagonal(dim1=-2, dim2=-1).log().unsqueeze(-1))
    return _total((inverse @ given.first).square()), inverse.square().sum(-2).unsqueeze(-1), log_det
