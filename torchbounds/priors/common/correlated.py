"""The bounds of a Gaussian prior whose weights are correlated, from its covariance alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior, shifted
from torchbounds.priors.common.covariance import Covariance, Invertible
from torchbounds.priors.common.gaussian_widths import log_det_cost, tight_width_cost, width_cost
from torchbounds.priors.common.routes import kl_by_route


class CorrelatedGaussian(Prior, listed=False):
    """A subclass has a `loc`, a matrix with a row for each weight, and `_covariance`."""

    _is_gaussian = True

    kl = kl_by_route

    def _covariance(self) -> Invertible:
        raise NotImplementedError

    def _covariance_of(self, spec: BoundSpec) -> Invertible:
        return self._covariance()

    @property
    def _loc(self) -> Any:
        return getattr(self, "loc")  # noqa: B009

    def _gaussian_levels(self, size: int) -> list[Covariance]:
        return [self._covariance()]

    def log_prob(self, theta: Tensor) -> Tensor:
        covariance = self.to(torch.float64)._covariance()
        distance = covariance.distance(centered(theta, self._loc)).squeeze(-1)
        return -distance / 2 - covariance.pivots().log().sum(-1) - theta.shape[-1] * LOG_2_PI / 2

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        size = next(v.shape[-2] for _, v, declared in self._hyperparameters() if declared.is_matrix)
        merged = shape[-1] != size
        flat = (*shape[:-2], math.prod(shape[-2:])) if merged else shape
        if flat[-1] != size:
            raise ValueError(f"this prior covers {size} weights; got shape {tuple(shape)}")
        prior = self._map(
            lambda _, x, declared: (
                x.expand(shape[-2:]).flatten() if merged and not declared.is_matrix else x
            )
        )
        return shifted(prior._covariance().sample(flat, generator).reshape(*shape), self._loc)

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor]:
        return (self._covariance().distance(centered(theta, self._loc)),)

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        covariance = self._covariance()
        if spec.method == "tight" and spec.inputs is not None:
            width = log_det_cost(covariance.colored(_inputs_of_each_weight(spec.inputs, spec)))
            return fused(_with_distance, width, summary[0], like=summary[0])
        arguments = covariance.precisions(), covariance.pivots(), spec
        width = fused(_diagonal_width, *arguments, like=summary[0])
        if spec.method == "tight" and spec.ball and (axes := covariance.eigenvalues()) is not None:
            width = lower_of(tight_width_cost(1 / axes, spec.using(classes=0)), width)
        return fused(_with_distance, width, summary[0], like=summary[0])


def _inputs_of_each_weight(inputs: Tensor, spec: BoundSpec) -> Tensor:
    """√c X for all the weights: each predictor reads the inputs, and each extra a constant."""
    pad, width = torch.nn.functional.pad, inputs.shape[-1]
    starts, read = range(0, spec.predictors * width, width), spec.predictors * width
    blocks = [pad(inputs, (first, spec.features - first - width)) for first in starts]
    if read < spec.features:
        extras = pad(torch.diag_embed(spec.curvature[..., read:].sqrt()), (read, 0))
        blocks.append(extras.expand(*inputs.shape[:-2], -1, -1))
    return torch.cat(blocks, -2)


def _diagonal_width(precision: Tensor, pivots: Tensor, spec: BoundSpec) -> Bound:
    width = width_cost(precision, spec)
    ignored = (pivots.log() + precision.log() / 2).sum(-1, keepdim=True)
    ignored = ignored - ignored.detach().clamp(max=0)
    return Bound(width.value + ignored, width.kl + ignored, width.phi)


def _with_distance(width: Bound, distance: Tensor) -> Bound:
    return Bound(width.value + distance / 2, width.kl + distance / 2, width.phi)
