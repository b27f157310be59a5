"""One of K classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.devices import is_time_to_look
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood, likelihood
from torchbounds.likelihoods.logistic import Logistic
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
    _has_width_cost = True
    _steepest_slope = 1.0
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

    def _width_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The least of the bounds from the margins, from Jensen's inequality and from the trace."""
        likeliest, classes = _one_hot(eta.argmax(-1), eta), eta.shape[-1]
        margins = (variance + (likeliest * variance).sum(-1, keepdim=True)) * (1 - likeliest)
        cost, curvature = self._margin_cost(eta, margins)
        by_margins = cost, curvature + likeliest * curvature.sum(-1, keepdim=True)
        chance = eta.softmax(-1)
        centered = variance * (1 - 2 * chance) + (chance.square() * variance).sum(-1, keepdim=True)
        cost, shares = _by_jensen(eta, centered)
        by_jensen = cost, shares * (1 - 2 * chance) + chance.square()
        trace = 1 - 1 / classes
        by_trace = trace / 2 * variance.amax(-1), torch.full_like(variance, trace / classes)
        return _cheaper(by_trace, _cheaper(by_jensen, by_margins))

    def _margin_cost(self, eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """ln(1 + Σₖ e^dₖ) ≤ Σₖ ln(1 + e^dₖ), which is exact for two classes; or else Jensen."""
        others, margins = 1 - _one_hot(eta.argmax(-1), eta), eta - eta.amax(-1, keepdim=True)
        costs, curvature = Logistic()._width_cost(margins.unsqueeze(-1), variance.unsqueeze(-1))
        odds = others * margins.exp()
        pairs = (others * costs + odds.log1p()).sum(-1) - odds.sum(-1).log1p()
        cost, shares = _by_jensen(eta, others * variance)
        return _cheaper((pairs, others * curvature[..., 0]), (cost, others * shares))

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


def _by_jensen(eta: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """ln Σₖ pₖ exp(varianceₖ/2) for p = softmax(η), and each term's share of the sum."""
    terms = eta.log_softmax(-1) + variance / 2
    return terms.logsumexp(-1).clamp(min=0), terms.softmax(-1)


def _cheaper(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The lower of two costs, each with its curvature. The first wins a tie."""
    is_first = first[0] <= second[0]
    return first[0].where(is_first, second[0]), first[1].where(is_first.unsqueeze(-1), second[1])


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
