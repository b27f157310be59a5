"""Independent Gaussian weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels.tree_sums import center_and_spread
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import centered
from torchbounds.priors.base import Prior, normal_like, shared_part, shifted, summed_powers
from torchbounds.priors.common.covariance import Covariance, Diagonal
from torchbounds.priors.common.gaussian_widths import tight_width_cost, width_cost
from torchbounds.priors.common.routes import kl_by_route
from torchbounds.priors.fields import hyperparameter


class Gaussian(Prior):
    """θᵢ ~ N(locᵢ, scaleᵢ²), for θ of shape (…, n).

    With one scale σ, under the ball, the bound is ‖θ − loc‖²/(2σ²) + (n/2) ln(1 + Hσ²/n) at
    φ² = nσ²/(n + Hσ²). The `closed` and `exact` methods agree. `tight` is
    ½ ln det(I + cΣXᵀX) in the second term with known inputs, and for a softmax
    Σₖ ‖θₖ − θ̄‖²/(2σ²) + (n(K−1)/2) ln(1 + T r²σ²/(nK)).

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> prior = tb.Gaussian(scale=2.0)
        >>> bound = tb.regret_bound(prior, [2.0], design)
        >>> round(bound.value.item(), 4)  # 2²/(2 × 2²) + ½ ln(1 + 3 × 2²)
        1.7825
    """

    family = "gaussian"
    factorized = True
    _traceable = True
    _norm_power = 2
    _is_gaussian = _has_contrast_form = True
    scale: Tensor = hyperparameter(constraints.positive, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    kl = kl_by_route

    def log_prob(self, theta: Tensor) -> Tensor:
        z = centered(theta, self.loc) / self.scale
        return -(z.square() / 2 + self.scale.log() + LOG_2_PI / 2).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        return shifted(normal_like(self.scale, shape, generator) * self.scale, self.loc)

    def _gaussian_levels(self, size: int) -> list[Covariance]:
        return [Diagonal(self.scale.expand(size))]

    def _covariance_of(self, spec: BoundSpec) -> Diagonal:
        return Diagonal(self.scale)

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor]:
        return (squared_distance(theta, self.scale, self.loc, spec),)

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        cost = tight_width_cost if spec.method == "tight" else width_cost
        width, distance = (
            cost(self.scale**-2, spec),
            summary[0] * (shared_part(self.scale) ** -2 / 2),
        )
        return Bound(width.value + distance, width.kl + distance, width.phi)


def squared_distance(theta: Tensor, scale: Tensor, loc: Tensor | None, spec: BoundSpec) -> Tensor:
    """Σᵢ (θᵢ − locᵢ)², in units of the scale if that differs between features.

    A softmax ignores a shift common to all classes, so its tight bound measures from their mean.
    """
    if spec.method != "tight" or not spec.classes:
        return summed_powers(theta, loc, scale, 2)
    by_class = (spec.classes, -1)
    if scale.shape[-1] > 1:
        theta, loc = centered(theta, loc) / scale, None
    if loc is not None:
        loc = loc.unflatten(-1, by_class if loc.shape[-1] > 1 else (1, 1))
    return center_and_spread(theta.unflatten(-1, by_class), loc)[1].squeeze(-1)
