"""A Gaussian prior as T known inputs see it, in the smaller of two spaces: rows or features.

With Σ = R Rᵀ and A = X R, the predictors have prior covariance K = A Aᵀ. Q has the precision
Σ⁻¹ + XᵀWX, for a positive weight W on each row. Every W gives a valid bound.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.numerics.algebra import diagonal, identity_like

_EPSILON = 2.0**-52
_RIDGE, _REFINEMENTS = 1e-11, 3
SAME_PREDICTOR = 1e-10  # of ‖Aₜ‖ ‖u‖, within which two means give a row the same predictor
_LEAST_LEVERAGE = 1e-7  # Below this Wₜ Kₜₜ, a row's variance would be lost to rounding.


@dataclass(frozen=True)
class RowSpace:
    """The prior as a T × T kernel, for T ≤ n.

    The kernel's diagonal is raised by its rounding, which can only raise a bound.
    """

    kernel: Tensor  # K, (…, T, T)
    rounding: float  # relative

    def widened(self, factor: Tensor) -> "RowSpace":
        """The space with the prior's variance times each factor (…, m), on a new batch axis."""
        return RowSpace(self.kernel.unsqueeze(-3) * factor[..., None, None], self.rounding)

    def least_weights(self) -> Tensor:
        return _LEAST_LEVERAGE / diagonal(self.kernel).detach().clamp(min=1e-100)

    def width(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Q's KL at the prior's mean (…, 1), and each predictor's variance (…, T)."""
        roots = weights.sqrt()
        gain = self.kernel * (roots.unsqueeze(-1) * roots.unsqueeze(-2))
        inverse, half_log_det = _inverse_root(gain, self.rounding)
        leverage = 1 - inverse.square().sum(-2)
        kl = half_log_det - leverage.sum(-1, keepdim=True) / 2
        return kl, (leverage + 4 * _EPSILON) / weights

    def nearest(self, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the shortest u with A u ≈ shifts (…, T, m): ‖u‖², the errors, and each ‖Aₜ‖."""
        kernel = self.kernel.detach()
        lengths = diagonal(kernel).sqrt().unsqueeze(-1)
        dual = _dual(kernel, shifts.detach())
        fitted, size = kernel @ dual, _total(lengths * dual.abs())
        error = self.rounding * size.unsqueeze(-1)
        squared = _total(dual * fitted) + self.rounding * size.square()
        slope = _total(dual * (2 * shifts - self.kernel @ dual))
        misses = (shifts.detach() - fitted).abs() + error * lengths
        return squared + (slope - slope.detach()), misses, lengths


@dataclass(frozen=True)
class FeatureSpace:
    """The prior as a T × n matrix, for T > n. The methods are those of `RowSpace`."""

    colored: Tensor  # A, (…, T, n)
    rounding: float

    def widened(self, factor: Tensor) -> "FeatureSpace":
        return FeatureSpace(
            self.colored.unsqueeze(-3) * factor.sqrt()[..., None, None], self.rounding
        )

    def least_weights(self) -> Tensor:
        return torch.full_like(self.colored[..., 0].detach(), 1e-100)

    def width(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        gain = self.colored.mT @ (weights.unsqueeze(-1) * self.colored)
        inverse, half_log_det = _inverse_root(gain, self.rounding)
        kl = half_log_det - (1 - inverse.square().sum(-2)).sum(-1, keepdim=True) / 2
        return kl, (self.colored @ inverse.mT).square().sum(-1)

    def nearest(self, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        colored, wanted = self.colored.detach(), shifts.detach()
        mean, root = _least_squares(colored, wanted)
        dual = colored @ _solve(root, mean)
        slope = 2 * _total(dual * (shifts - self.colored @ mean))
        misses, lengths = (wanted - colored @ mean).abs(), colored.norm(dim=-1, keepdim=True)
        return _total(mean.square()) + (slope - slope.detach()), misses, lengths


Space = RowSpace | FeatureSpace


def smaller_space(colored: Tensor, scale: Tensor | None = None) -> Space:
    """The space for A = colored × scale, where the scale (…, 1) is shared by all features."""
    rows, features = colored.shape[-2:]
    rounding = 2 * _EPSILON * math.sqrt(rows * features + 16)
    if rows > features:
        return FeatureSpace(colored if scale is None else colored * scale.unsqueeze(-1), rounding)
    kernel = colored @ colored.mT
    return RowSpace(kernel if scale is None else kernel * scale.square().unsqueeze(-1), rounding)


def seen_distance(
    space: Space, shifts: Tensor, whole: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    """Half the squared distance to the nearest mean with θ's predictors, and what its errors cost.

    Nearly dependent inputs leave the solve short, which alone would be too low. So each
    predictor's error is charged at the loss's steepest slope. Where that is dearer, or the slope
    has no limit and the error is more than rounding, Q keeps θ itself as its mean.

    Args:
        shifts: X(θ − loc), of shape (…, T, m) for m weight vectors.
        whole: The squared distance of θ itself, (…, 1).
    """
    squared, misses, lengths = space.nearest(shifts)
    if slope < math.inf:
        cost = slope * _total(misses)
    else:
        allowed = SAME_PREDICTOR * lengths * squared.detach().sqrt().unsqueeze(-1)
        cost = torch.where(_total((misses - allowed).clamp(min=0)) > 0, math.inf, 0.0)
    is_nearer = squared / 2 + cost < whole / 2
    return torch.where(is_nearer, squared, whole) / 2, torch.where(is_nearer, cost, 0.0)


def shortest_solution(inputs: Tensor, shifts: Tensor) -> Tensor:
    """About the shortest u (…, n, m) with inputs · u = shifts (…, T, m), unchecked."""
    if inputs.shape[-2] > inputs.shape[-1]:
        return _least_squares(inputs, shifts)[0]
    return inputs.mT @ _dual(inputs @ inputs.mT, shifts)


def _dual(kernel: Tensor, shifts: Tensor) -> Tensor:
    """About K⁺ shifts, by refining a solve with a small ridge."""
    ridge = torch.where(diagonal(kernel) > 0, _RIDGE * diagonal(kernel), 1.0)
    root = torch.linalg.cholesky_ex(kernel + ridge.diag_embed())[0]
    dual = _solve(root, shifts)
    for _ in range(_REFINEMENTS - 1):
        dual = dual + _solve(root, shifts - kernel @ dual)
    return dual


def _least_squares(matrix: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """About A⁺ shifts, in the same way, and the Cholesky factor that was used for AᵀA."""
    gram = matrix.mT @ matrix
    ridge = _RIDGE * diagonal(gram).amax(-1)[..., None, None].clamp(min=1e-200)
    root = torch.linalg.cholesky_ex(gram + ridge * identity_like(gram))[0]
    solution = _solve(root, matrix.mT @ shifts)
    for _ in range(_REFINEMENTS - 1):
        solution = solution + _solve(root, matrix.mT @ (shifts - matrix @ solution))
    return solution, root


def _total(terms: Tensor) -> Tensor:
    return terms.sum((-2, -1)).unsqueeze(-1)


def _solve(root: Tensor, right: Tensor) -> Tensor:
    """(root rootᵀ)⁻¹ right. Unlike `cholesky_solve`, this never waits for a device."""
    half = torch.linalg.solve_triangular(root, right, upper=False)
    return torch.linalg.solve_triangular(root.mT, half, upper=True)


def _inverse_root(gain: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """L⁻¹ and ln det L as (…, 1), for L Lᵀ = I + gain. Where L does not exist, the second is ∞."""
    identity = identity_like(gain)
    root, failed = torch.linalg.cholesky_ex(torch.addcmul(identity, gain, 1 + rounding * identity))
    half_log_det = diagonal(root).log().sum(-1).masked_fill(failed != 0, math.inf)
    return torch.linalg.solve_triangular(root, identity, upper=False), half_log_det.unsqueeze(-1)
