"""Gaussian weights with a full covariance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior, normal_like, shifted
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.gaussian_widths import log_det_cost, tight_width_cost, width_cost


class MultivariateGaussian(Prior):
    """θ ~ N(loc, Σ) with Σ = L Lᵀ, for θ of shape (…, n) and L = scale_tril of shape (…, n, n).

    The bound is ½ (θ − loc)ᵀΣ⁻¹(θ − loc) plus the cost of Q's width. `closed` and `exact` use a
    diagonal Q. `tight` uses a full one: with known inputs, ½ ln det(I + cΣXᵀX). For a softmax, L
    covers all K·n weights, class by class.
    """

    family = "multivariate-gaussian"
    _traceable = True
    scale_tril: Tensor = hyperparameter(constraints.lower_cholesky, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    def __post_init__(self) -> None:
        shape = getattr(self.scale_tril, "shape", (1, 1))
        if len(shape) > 1 and shape[-1] != shape[-2]:
            raise ValueError(f"scale_tril must be square; got shape {tuple(shape)}")
        Prior.__post_init__(self)

    def log_prob(self, theta: Tensor) -> Tensor:
        constant = theta.shape[-1] * LOG_2_PI / 2
        return -(self._distance(theta) / 2 + self._half_log_det()).squeeze(-1) - constant

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        merged = shape[-1] != self.scale_tril.shape[-1]
        flat = (*shape[:-2], math.prod(shape[-2:])) if merged else shape
        if flat[-1] != self.scale_tril.shape[-1]:
            raise ValueError(
                f"this prior covers {self.scale_tril.shape[-1]} weights; got shape {tuple(shape)}"
            )
        draws = normal_like(self.scale_tril, flat, generator).unsqueeze(-2) @ self.scale_tril.mT
        return shifted(draws.reshape(tuple(shape)), self.loc)

    def _inverse(self) -> Tensor:
        factor = self.scale_tril.double()
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        return torch.linalg.solve_triangular(factor, identity, upper=False)

    def _half_log_det(self) -> Tensor:
        return self.scale_tril.double().diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)

    def _distance(self, theta: Tensor) -> Tensor:
        inverse, offset = self._inverse(), centered(theta, self.loc)
        if inverse.shape[:-2].numel() == 1 and inverse.ndim <= offset.ndim + 1:
            whitened = torch.nn.functional.linear(offset, inverse.reshape(inverse.shape[-2:]))
        else:
            whitened = torch.einsum("...ij,...j->...i", inverse, offset)
        return fused(_squared_norm, whitened, like=whitened)

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor]:
        return (self._distance(theta),)

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        precision = self._inverse().square().sum(-2)
        arguments = precision, self.scale_tril.diagonal(dim1=-2, dim2=-1), spec
        width = fused(_diagonal_width, *arguments, like=summary[0])
        if spec.method == "tight" and spec.ball:
            precision = torch.linalg.svdvals(self.scale_tril.tril()) ** -2
            width = lower_of(tight_width_cost(precision, spec.using(classes=0)), width)
        elif spec.method == "tight" and spec.inputs is not None:
            width = log_det_cost(self._whitened_inputs(spec.inputs, spec))
        return fused(_with_distance, width, summary[0], like=summary[0])

    def _whitened_inputs(self, inputs: Tensor, spec: BoundSpec) -> Tensor:
        """√c X L, where each predictor reads the inputs and each extra reads a constant."""
        factor, weights = self.scale_tril.tril(), spec.predictors * inputs.shape[-1]
        blocks = factor[..., :weights, :].unflatten(-2, (spec.predictors, -1))
        read = (inputs.unsqueeze(-3) @ blocks).flatten(-3, -2)
        extras = spec.curvature[..., weights:].sqrt().unsqueeze(-1) * factor[..., weights:, :]
        return torch.cat([read, extras.expand(*read.shape[:-2], -1, -1)], -2)


def _squared_norm(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)


def _diagonal_width(precision: Tensor, diagonal: Tensor, spec: BoundSpec) -> Bound:
    width = width_cost(precision, spec)
    ignored = (diagonal.log() + precision.log() / 2).sum(-1, keepdim=True)
    ignored = ignored - ignored.detach().clamp(max=0)
    return Bound(width.value + ignored, width.kl + ignored, width.phi)


def _with_distance(width: Bound, distance: Tensor) -> Bound:
    return Bound(width.value + distance / 2, width.kl + distance / 2, width.phi)
