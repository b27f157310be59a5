"""Independent weights, each a Gaussian whose scale is itself random."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors.base import Prior, normal_like
from torchbounds.priors.common.blocks import at_valid_phi, over_rows
from torchbounds.priors.fields import hyperparameter, shares
from torchbounds.priors.independent.mixture_kl import (
    FEWEST_TERMS,
    TYPICAL_NODES,
    MixtureTable,
    mixture_kl,
    mixture_table,
)
from torchbounds.priors.independent.tight_bound import tight_bound
from torchbounds.priors.independent.tilted import (
    Coordinate,
    GaussianScales,
    Tilt,
    listed,
    mixture_coordinate,
    mixture_posterior,
)


class ScaleMixture(Prior):
    """θᵢ ~ Σⱼ weightsⱼ N(0, scalesⱼ²), independently, for θ of shape (…, n).

    Tuning both lists lets the data choose the prior's shape, from Gaussian to sparse or heavy
    tailed. Every method gives the tight bound, unless φ is given.

    Example:
        >>> prior = tb.ScaleMixture(weights=[0.5, 0.5], scales=[1.0, 2.0])
        >>> round(prior.log_prob(torch.tensor([0.0])).exp().item(), 4)  # (½ + ¼)/√(2π)
        0.2992
    """

    family = "scale-mixture"
    factorized = True
    _traceable = True
    _exact_q_is_gaussian = False
    _keeps_ratios = True
    weights: Tensor = hyperparameter(shares, stacked=True)
    scales: Tensor = hyperparameter(constraints.positive, units="scale", stacked=True)

    def __post_init__(self) -> None:
        Prior.__post_init__(self)
        if len(self.weights) != len(self.scales):
            raise ValueError(f"got {len(self.weights)} weights for {len(self.scales)} scales")

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        lists = [value for value in given.values() if isinstance(value, list)]
        count = max(1, len(lists[0])) if lists else 4
        return {"weights": [1 / count] * count, "scales": [3.0**-j for j in range(count)]}

    def _components(self) -> list[tuple[Tensor, Tensor]]:
        """Each component's weight and variance."""
        weights = self.weights.double()
        return list(zip(weights / weights.sum(0), self.scales.double().square(), strict=True))

    def log_prob(self, theta: Tensor) -> Tensor:
        terms = [
            weight.log() - (theta.double().square() / variance + variance.log() + LOG_2_PI) / 2
            for weight, variance in self._components()
        ]
        return torch.stack(terms).logsumexp(0).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        pick, scale = (
            self.scales.new_empty(tuple(shape)).uniform_(generator=generator),
            self.scales[0],
        )
        for passed, following in zip(self.weights.cumsum(0), self.scales[1:], strict=False):
            scale = torch.where(pick >= passed, following, scale)
        return normal_like(self.scales, shape, generator) * scale

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        return mixture_kl(theta, phi, self._components()).sum(-1)

    def _coordinate(self, offset: Tensor, h: Tensor) -> Coordinate:
        return mixture_coordinate(offset, h, *self._as_mixture())

    def _gaussian_scales(self) -> GaussianScales:
        return GaussianScales(self.weights.log().log_softmax(0), self.scales, True)

    def _posterior(self, estimate: Tensor, precision: Tensor) -> Tilt:
        return mixture_posterior(estimate, precision, *self._as_mixture())

    def _as_mixture(self) -> tuple[Any, ...]:
        pairs = (part for pair in self._components() for part in pair)
        return self.scales.square().amax(0), listed, *pairs

    def _sums_over_sizes(self, spec: BoundSpec) -> bool:
        return not spec.ball

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if spec.phi is None:
            return tight_bound(self, theta, spec, len(self.scales))
        if table := self._is_worth_a_table(theta, spec) and mixture_table(
            self.weights, self.scales
        ):
            # A table has gradients to carry, so it does not go by `over_rows`.
            return fused(at_valid_phi, _from_table, table, theta, spec, like=theta)
        return over_rows(ScaleMixture._at_phi, self, theta, spec, TYPICAL_NODES * len(self.scales))

    def _is_worth_a_table(self, theta: Tensor, spec: BoundSpec) -> bool:
        if spec.dtype == torch.float64 or theta.numel() * len(self.scales) < FEWEST_TERMS:
            return False
        one_prior = self.weights.numel() == self.scales.numel() == len(self.scales)
        return one_prior and self._is_traceable and dispatch.backend_for(theta) != "reference"

    def _at_phi(self, theta: Tensor, spec: BoundSpec) -> Bound:
        assert spec.phi is not None
        kl = mixture_kl(theta.double(), spec.phi.double(), self._components())
        return spec.at_width(kl.sum(-1, keepdim=True), spec.phi)


def _from_table(table: MixtureTable, theta: Tensor, spec: BoundSpec) -> Bound:
    assert spec.phi is not None
    kl = table.kl(theta.double(), spec.phi.double())
    return spec.at_width(kl.sum(-1, keepdim=True), spec.phi)
