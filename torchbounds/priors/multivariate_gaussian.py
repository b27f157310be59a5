"""Gaussian weights with a full covariance."""

from torch import Tensor
from torch.distributions import constraints

from torchbounds.priors.common.correlated import CorrelatedGaussian
from torchbounds.priors.common.covariance import Cholesky
from torchbounds.priors.fields import hyperparameter


class MultivariateGaussian(CorrelatedGaussian):
    """θ ~ N(loc, Σ) with Σ = L Lᵀ, for θ of shape (…, n) and L = scale_tril of shape (…, n, n).

    The bound is ½ (θ − loc)ᵀΣ⁻¹(θ − loc) plus the cost of Q's width. `closed` and `exact` use a
    diagonal Q. `tight` uses a full one: with known inputs, ½ ln det(I + cΣXᵀX). For a softmax, L
    covers all K·n weights, class by class.

    Example:
        >>> prior = tb.MultivariateGaussian(scale_tril=[[1.0, 0.0], [1.0, 2.0]])
        >>> round(prior.log_prob(torch.tensor([0.0, 0.0])).exp().item(), 4)  # 1/(2π det L)
        0.0796
    """

    family = "multivariate-gaussian"
    _traceable = True
    scale_tril: Tensor = hyperparameter(constraints.lower_cholesky, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    def __post_init__(self) -> None:
        shape = getattr(self.scale_tril, "shape", (1, 1))
        if len(shape) > 1 and shape[-1] != shape[-2]:
            raise ValueError(f"scale_tril must be square; got shape {tuple(shape)}")
        CorrelatedGaussian.__post_init__(self)

    def _covariance(self) -> Cholesky:
        return Cholesky(self.scale_tril)
