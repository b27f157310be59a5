"""Gaussian weights that vary together along a few directions."""

from torch import Tensor
from torch.distributions import constraints

from torchbounds.priors.common.correlated import CorrelatedGaussian
from torchbounds.priors.common.covariance import LowRank
from torchbounds.priors.fields import hyperparameter, matrix


class LowRankGaussian(CorrelatedGaussian):
    """θ ~ N(loc, F Fᵀ + diag scale²), for θ of shape (…, n) and F = factor of shape (…, n, rank).

    The bounds are those of `MultivariateGaussian`, in O(n · rank²). With a scale for each
    feature, `tight` under the ball keeps a diagonal Q. For a softmax, F covers all K·n weights.

    Example:
        >>> prior = tb.LowRankGaussian(factor=[[1.0], [1.0]], scale=1.0)
        >>> # The covariance is [[2, 1], [1, 2]].
        >>> round(prior.log_prob(torch.tensor([0.0, 0.0])).exp().item(), 4)  # 1/(2π √3)
        0.0919
    """

    family = "low-rank-gaussian"
    _traceable = True
    factor: Tensor = hyperparameter(matrix, units="scale")
    scale: Tensor = hyperparameter(constraints.positive, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    def __post_init__(self) -> None:
        CorrelatedGaussian.__post_init__(self)
        if not self.factor.numel():
            raise ValueError(f"factor must be (n, rank); got shape {tuple(self.factor.shape)}")

    def _covariance(self) -> LowRank:
        return LowRank(self.factor, self.scale.reshape(self.scale.shape or (1,)))
