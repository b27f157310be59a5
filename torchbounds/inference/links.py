"""Upper bounds on E ℓ(η), one row's log-loss when its linear predictors η are Gaussian.

Each function takes the target (…), the mean (…, K) and the covariance (…, K, K), and returns the
bound, its gradient in the mean and twice its gradient in the covariance. K is 1 but for a softmax.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.inference.records import identity_like, outer, times
from torchbounds.numerics.special import LOG_2_PI, stirling_remainder

Terms = tuple[Tensor, Tensor, Tensor]

# sigmoid(x) ≈ Σ share · Φ(rate · x): Monahan and Stefanski (1992). Its integral is within
# SOFTPLUS_ERROR of ln(1 + eˣ) at every x, and has a closed Gaussian mean at every width.
PROBIT_SHARES = (
    *(0.003246343272134, 0.051517477033972, 0.195077912673858, 0.315569823632818),
    *(0.274149576158423, 0.131076880695470, 0.027912418727972, 0.001449567805354),
)
PROBIT_RATES = (
    *(1.365340806296348, 1.059523971016916, 0.830791313765644, 0.650732166639391),
    *(0.508135425366489, 0.396313345166341, 0.308904252267995, 0.238212616409306),
)
SOFTPLUS_ERROR = 1e-8
_TILT_STEPS = 40


def expected_softplus(mean: Tensor, variance: Tensor) -> Terms:
    """E ln(1 + e^η) from above, E sigmoid(η) and E sigmoid′(η), elementwise."""
    shares, rates = mean.new_tensor([PROBIT_SHARES, PROBIT_RATES])
    width = (2 * variance.unsqueeze(-1) + 2 / rates.square()).sqrt_()
    z = -mean.unsqueeze(-1) / width
    # The clamps keep exp and erfc off their slow paths for tiny results.
    chance = torch.erfc(z.clamp(max=20)) @ shares / 2
    bell, height = z.square_().clamp_(max=400).neg_().exp_(), shares / math.sqrt(math.pi)
    value = mean * chance + (bell * width) @ height / 2 + SOFTPLUS_ERROR
    return value, chance, (bell / width) @ height


def _logistic(y: Tensor, mean: Tensor, covariance: Tensor) -> Terms:
    sign = 1 - 2 * y
    value, chance, bend = expected_softplus(sign * mean[..., 0], covariance[..., 0, 0])
    return value, (sign * chance).unsqueeze(-1), bend[..., None, None]


def _poisson_loss(y: Tensor, eta: Tensor) -> Tensor:
    """e^η − yη + ln y!, measured from η = ln y so that large counts cancel no digits."""
    count = y.clamp(min=1)
    miss, least = eta - count.log(), (count.log() + LOG_2_PI) / 2 + stirling_remainder(count)
    return torch.where(y > 0, count * (miss.expm1() - miss) + least, eta.exp())


def _poisson(y: Tensor, mean: Tensor, covariance: Tensor) -> Terms:
    half = covariance[..., 0, 0] / 2
    rate, value = (mean[..., 0] + half).exp(), _poisson_loss(y, mean[..., 0] + half) + y * half
    return value, (rate - y).unsqueeze(-1), rate[..., None, None]


def _softmax(y: Tensor, mean: Tensor, covariance: Tensor) -> Terms:
    """E ln Σₖ e^ηₖ ≤ ln Σₖ exp(E ηₖ + Var(ηₖ − a·η)/2) for any tilt a, by Jensen's inequality."""
    raised = mean + covariance.diagonal(dim1=-2, dim2=-1) / 2
    value, chance, tilt = _best_tilt(raised, covariance, mean.softmax(-1))
    seen = _one_hot(y, mean)
    bend = torch.diag_embed(chance) - outer(chance, chance) + outer(chance - tilt, chance - tilt)
    return value - (seen * mean).sum(-1), chance - seen, bend


def _best_tilt(raised: Tensor, covariance: Tensor, tilt: Tensor) -> Terms:
    """Newton's method on a convex function, where each row backtracks by itself."""

    def at(tilt: Tensor) -> tuple[Tensor, Tensor]:
        shift = times(covariance, tilt)
        logits = raised - shift
        return logits.logsumexp(-1) + (tilt * shift).sum(-1) / 2, logits.softmax(-1)

    value, chance = at(tilt)
    length = torch.ones_like(tilt[..., :1])
    for _ in range(_TILT_STEPS):
        if not bool(((chance - tilt).abs() > 1e-7).any()):
            break
        bent = chance.unsqueeze(-1) * covariance - outer(chance, times(covariance, chance))
        step = torch.linalg.solve_ex(identity_like(bent) + bent, chance - tilt)[0]
        trial = tilt + length * step
        trial_value, trial_chance = at(trial)
        lower = trial_value <= value + 1e-13 * (1 + value.abs())
        value, lower = torch.where(lower, trial_value, value), lower.unsqueeze(-1)
        tilt, chance = torch.where(lower, trial, tilt), torch.where(lower, trial_chance, chance)
        length = torch.where(lower, (2 * length).clamp(max=1), length / 4)
    return value, chance, tilt


def _one_hot(y: Tensor, like: Tensor) -> Tensor:
    return (y.unsqueeze(-1) == torch.arange(like.shape[-1], device=y.device)).to(like.dtype)


class Link(NamedTuple):
    expected: Callable[[Tensor, Tensor, Tensor], Terms]
    loss: Callable[[Tensor, Tensor], Tensor]  # at known predictors (…, K)
    guess: Callable[[Tensor], Tensor]  # a predictor to start from, given the target


LINKS = {
    "logistic": Link(
        _logistic,
        lambda y, eta: -torch.nn.functional.logsigmoid((2 * y - 1) * eta[..., 0]),
        torch.zeros_like,
    ),
    "poisson": Link(
        _poisson,
        lambda y, eta: _poisson_loss(y, eta[..., 0]),
        lambda y: (y + 0.5).log(),
    ),
    "softmax": Link(
        _softmax,
        lambda y, eta: eta.logsumexp(-1) - (_one_hot(y, eta) * eta).sum(-1),
        torch.zeros_like,
    ),
}
