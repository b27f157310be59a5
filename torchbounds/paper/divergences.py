"""Appendix C: the KL divergence of a Gaussian from a Gaussian, a Student-t and a Laplace."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.numerics.jensen import jensen_gap_of_matrix
from torchbounds.numerics.special import SQRT_2_OVER_PI, one_minus_exp, ratio_gap
from torchbounds.numerics.tensors import TensorLike
from torchbounds.paper.arguments import Arguments, is_exact, warn_as_printed
from torchbounds.priors.student_t import closed_kl, log_gamma_ratio


def gaussian_kl(
    mean: TensorLike, covariance: TensorLike, loc: TensorLike, prior_covariance: TensorLike
) -> Tensor:
    """C.1: KL(N(μ₁, Σ₁) ‖ N(μ₂, Σ₂)) = ½ [ln |Σ₂|/|Σ₁| − n + tr(Σ₂⁻¹Σ₁) + δᵀΣ₂⁻¹δ], δ = μ₁ − μ₂.

    Means are (…, n) and covariances (…, n, n). The result is (…).

    Example:
        >>> kl = tb.paper.gaussian_kl([3.0], [[1.0]], [0.0], [[1.0]])
        >>> round(kl.item(), 4)  # 3²/2
        4.5
    """
    given = Arguments(mean, "mean")
    offset, factor = _whitened(given, covariance, loc, prior_covariance, "prior_covariance")
    terms = offset.square() + ratio_gap(_diagonal(factor).square()) + _below_diagonal(factor)
    return given.result(terms.sum(-1, keepdim=True) / 2)


def student_t_kl(
    mean: TensorLike,
    covariance: TensorLike,
    df: TensorLike,
    loc: TensorLike,
    shape: TensorLike,
    *,
    method: str = "exact",
    as_printed: bool = False,
) -> Tensor:
    """C.2: KL(N(μ₁, Σ₁) ‖ t_ν(μ₂, Σ₂)), for means (…, k), matrices (…, k, k) and df (…, 1).

    "exact" is ln Λ + ½ ln |Σ₂|/|Σ₁| − (k/2) ln 2e + ((ν+k)/2) E ln(1 + (x − μ₂)ᵀΣ₂⁻¹(x − μ₂)/ν),
    with ln Λ = lnΓ(ν/2) + (k/2) ln ν − lnΓ((ν+k)/2). "closed" is the paper's upper bound, with
    ln(1 + δᵀΣ₂⁻¹δ/ν) + tr(Σ₂⁻¹Σ₁)/ν for the expectation. The printed Λ is too small.

    Example:
        >>> kl = tb.paper.student_t_kl([0.0], [[1.0]], 1.0, [0.0], [[1.0]], method="closed")
        >>> round(kl.item(), 4)  # ½ ln π − ½ ln 2e + 1
        0.7258
    """
    given = Arguments(mean, "mean")
    offset, factor = _whitened(given, covariance, loc, shape, "shape")
    nu, k = given.take(df, "df"), offset.shape[-1]
    variances = factor.square().sum(-1)
    log_det = _diagonal(factor).square().log()
    if is_exact(method):
        correlation = (variances.log() - log_det).sum(-1, keepdim=True) / 2
        kl = closed_kl(offset.square(), variances, 1.0, nu, k) + correlation
        root = nu.sqrt()
        kl = kl - (nu + k) / 2 * jensen_gap_of_matrix(offset / root, factor / root.unsqueeze(-1))
        kl = kl - kl.detach().clamp(max=0)
    else:
        distance = (offset.square().sum(-1, keepdim=True) / nu).log1p()
        width = ((1 + k / nu) * variances - 1 - log_det).sum(-1, keepdim=True) / 2
        kl = width + (nu + k) / 2 * distance - log_gamma_ratio(nu, k)
    if as_printed:
        warn_as_printed("C.2", "the falling factorial in Λ starts one too high")
        kl = kl + _printed_log_lambda(nu, k) - (k / 2 * math.log(2) - log_gamma_ratio(nu, k))
    return given.result(kl)


def laplace_kl(
    mean: TensorLike,
    deviation: TensorLike,
    scale: TensorLike,
    *,
    method: str = "exact",
    as_printed: bool = False,
) -> Tensor:
    """C.3: KL(N(μ, σ²) ‖ Laplace(β)) for each element of arguments that broadcast together.

    It is ln 2β − ½ ln(2πeσ²) + [μ erf(μ/(√2 σ)) + σ √(2/π) exp(−μ²/(2σ²))]/β. "closed" is the
    upper bound with |μ| √(1 − exp(−2μ²/(πσ²))) for the erf term, which the paper halves in both.

    Example:
        >>> kl = tb.paper.laplace_kl(mean=0.0, deviation=1.0, scale=1.0)
        >>> round(kl.item(), 4)  # ln 2 − ½ ln 2πe + √(2/π)
        0.0721
    """
    given = Arguments(mean, "mean", axes=0)
    sigma, beta = given.take(deviation, "deviation"), given.take(scale, "scale")
    z = given.first / sigma
    if is_exact(method):
        central = z * torch.erf(z / math.sqrt(2))
    else:
        # |z| √(1 − e^(−y)) written through (1 − e^(−y))/y, which is smooth at 0.
        y = 2 / math.pi * z.square()
        safe = torch.where(y < 1e-5, 1.0, y)
        ratio = torch.where(y < 1e-5, 1 - y / 2 + y * y / 6, one_minus_exp(safe) / safe)
        central = SQRT_2_OVER_PI * z.square() * ratio.sqrt()
    if as_printed:
        warn_as_printed("C.3", "its erf term is halved")
        central = central / 2
    folded = sigma * (central + SQRT_2_OVER_PI * torch.exp(-z.square() / 2))
    return given.result((SQRT_2_OVER_PI * beta / sigma).log() - 0.5 + folded / beta)


def _whitened(
    given: Arguments, covariance: TensorLike, loc: TensorLike, other: TensorLike, name: str
) -> tuple[Tensor, Tensor]:
    """Q's mean and Cholesky factor in the coordinates where the prior's matrix is I."""
    n = given.first.shape[-1]
    offset = given.first - given.take(loc, "loc", constraints.real, shared=0)
    inner, outer = given.cholesky(covariance, "covariance", n), given.cholesky(other, name, n)
    offset = torch.linalg.solve_triangular(outer, offset.unsqueeze(-1), upper=False).squeeze(-1)
    return offset, torch.linalg.solve_triangular(outer, inner, upper=False)


def _diagonal(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1)


def _below_diagonal(factor: Tensor) -> Tensor:
    return factor.tril(-1).square().sum(-1)


def _printed_log_lambda(nu: Tensor, k: int) -> Tensor:
    factors, top = k // 2, (nu + k) / 2
    even = factors * nu.log() - ((top + 1).lgamma() - (top + 1 - factors).lgamma())
    return even + k % 2 * (2 * (nu + 1) / nu).log() / 2
