"""One of K classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.devices import is_time_to_look
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood, likelihood
from torchbounds.numerics.algebra import gaussian_draws, identity_like, outer, times

_HALF = torch.tensor(0.5, dtype=torch.float64, device="cpu")
_TILT_STEPS = 40
_ROUNDING = 2.0**-50


@likelihood()
@dataclass(frozen=True)
class Softmax(Likelihood):
    """Multi-class regression, P(y = k) ∝ exp(θₖ·x), with c = 1/2.

    θ has shape (…, K, n). A flat prior covers all K·n weights as one vector.

    Example:
        >>> y, eta = torch.tensor(0), torch.tensor([1.0, 0.0, 0.0])
        >>> round(tb.Softmax().log_prob(y, eta).exp().item(), 4)  # e/(e + 2)
        0.5761
    """

    name = "softmax"
    _has_classes = True
    _is_one_choice = True

    def log_prob(self, y: Tensor, eta: Tensor) -> Tensor:
        """y holds class numbers."""
        return -_from_the_seen_class(y, eta).logsumexp(-1)

    def sample(self, eta: Tensor, generator: torch.Generator | None = None) -> Tensor:
        waits = torch.empty_like(eta).exponential_(generator=generator)
        return (eta - waits.log()).argmax(-1).to(eta.dtype)

    def _curvature(self) -> Tensor:
        return _HALF

    def _loss_and_slope(self, y: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        # Sums over a few classes are many times faster when the classes are the first axis.
        eta, seen = eta.movedim(-1, 0).contiguous(), _one_hot(y, eta).movedim(-1, 0)
        log_chance = eta.log_softmax(0)
        return -(seen * log_chance).sum(0), (log_chance.exp() - seen).movedim(0, -1)

    def _expected_loss(self, y: Tensor, mean: Tensor, covariance: Tensor) -> ExpectedLoss:
        """E ln Σₖ e^ηₖ ≤ ln Σₖ exp(E ηₖ + Var(ηₖ − a·η)/2) for any tilt a, by Jensen."""
        variances = covariance.diagonal(dim1=-2, dim2=-1)
        raised = _from_the_seen_class(y, mean) + variances / 2
        value, chance, tilt = _best_tilt(raised, covariance, mean.softmax(-1))
        # The tilt cancels most of the variance, and a search would keep a lucky rounding.
        value = value.clamp(min=0) + _ROUNDING * variances.sum(-1) * (1 + tilt.square().sum(-1))
        spread = torch.diag_embed(chance) - outer(chance, chance)
        hessian = spread + outer(chance - tilt, chance - tilt)
        return ExpectedLoss(value, chance - _one_hot(y, mean), hessian)

    def _predictive(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        chance = gaussian_draws(mean, covariance).softmax(-1).mean(-2)
        return chance, chance * (1 - chance)

    def _outcome(self, eta: Tensor) -> Tensor:
        return eta.softmax(-1)


def _best_tilt(raised: Tensor, covariance: Tensor, tilt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Newton's method on a convex function, where each row backtracks by itself."""

    def at(tilt: Tensor) -> tuple[Tensor, Tensor]:
        shift = times(covariance, tilt)
        logits = raised - shift
        return logits.logsumexp(-1) + (tilt * shift).sum(-1) / 2, logits.softmax(-1)

    value, chance = at(tilt)
    length = torch.ones_like(tilt[..., :1])
    for taken in range(_TILT_STEPS):
        if is_time_to_look(taken, tilt.device) and not ((chance - tilt).abs() > 1e-7).any():
            break
        jacobian = chance.unsqueeze(-1) * covariance - outer(chance, times(covariance, chance))
        step = torch.linalg.solve_ex(identity_like(jacobian) + jacobian, chance - tilt)[0]
        trial = tilt + length * step
        trial_value, trial_chance = at(trial)
        lower = trial_value <= value + 1e-13 * (1 + value.abs())
        value, lower = torch.where(lower, trial_value, value), lower.unsqueeze(-1)
        tilt, chance = torch.where(lower, trial, tilt), torch.where(lower, trial_chance, chance)
        length = torch.where(lower, (2 * length).clamp(max=1), length / 4)
    return value, chance, tilt


def _one_hot(y: Tensor, like: Tensor) -> Tensor:
    return (y.unsqueeze(-1) == torch.arange(like.shape[-1], device=y.device)).to(like.dtype)


def _from_the_seen_class(y: Tensor, eta: Tensor) -> Tensor:
    return eta - (_one_hot(y, eta) * eta).sum(-1, keepdim=True)
