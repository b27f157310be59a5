"""What one target says of Gaussian linear predictors η = mean + root · z, and how likely it was.

For linear regression this is exact. Otherwise the result is the Gaussian with the posterior's
moments, or nearly so for a softmax (assumed density filtering).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.devices import in_slices, is_time_to_look
from torchbounds.kernels.jacobi import must_not_wait, orthogonalizing
from torchbounds.likelihoods import Likelihood, Logistic
from torchbounds.numerics.algebra import diagonal
from torchbounds.numerics.tensors import everywhere

_NODES, _ZOOMS = 64, 8
_NEGLIGIBLE = 25.0  # nats below the integrand's peak
_MOST_LEARNED = 0.9  # the share of a variance that one class label may remove


class Observation(NamedTuple):
    """The last three are as `Gaussians.observed` takes them."""

    log_prob: Tensor  # (…, J)
    axes: Tensor
    step: Tensor
    shrink: Tensor


def observe(likelihood: Likelihood, y: Tensor, mean: Tensor, root: Tensor) -> Observation:
    """For targets (…, 1), means (…, J, K) and roots (…, J, K, R)."""
    if likelihood._has_classes:
        return _class_label(y, mean, root)
    variance = root.square().sum(-1)
    if likelihood._has_noise:
        noise = likelihood._noise_like(mean).unsqueeze(-1)
        total = variance + noise.square()
        deviation = total.sqrt()
        log_prob = likelihood._with_noise(deviation[..., 0]).log_prob(y, mean)
        step = (y.unsqueeze(-1) - mean) / total
        return Observation(log_prob, root, step, 1 / (total + deviation * noise))
    variance = variance.clamp(min=1e-200)
    z, log_masses = integrand(likelihood, y, mean[..., 0], variance[..., 0].sqrt())
    log_prob, shares = log_masses.logsumexp(-1), log_masses.softmax(-1)
    if likelihood._is_one_choice:  # Its own rule resolves a step that the nodes do not.
        log_prob = likelihood.log_prob(y, log_odds(mean, root).unsqueeze(-1))
    moved = (shares * z).sum(-1, keepdim=True)
    kept = (shares * (z - moved).square()).sum(-1, keepdim=True).sqrt()
    return Observation(log_prob, root, moved / variance.sqrt(), (1 - kept) / variance)


def integrand(
    likelihood: Likelihood, y: Tensor, mean: Tensor, deviation: Tensor
) -> tuple[Tensor, Tensor]:
    """Nodes z along a new axis, and the log masses of N(z) p(y | mean + deviation · z) on them.

    It has one peak, which a large count makes narrow, so the nodes close in on it.
    """
    y, mean, deviation = (x.unsqueeze(-1) for x in torch.broadcast_tensors(y, mean, deviation))
    steps = torch.linspace(0, 1, _NODES, dtype=mean.dtype, device=mean.device)

    def heights(z: Tensor) -> Tensor:
        # A mixture's widest Gaussians overflow at every node, and must only lose their weight.
        fit = likelihood.log_prob(y, (mean + deviation * z).unsqueeze(-1)).clamp(min=-1e100)
        return fit - z.square() / 2

    with torch.no_grad():
        high = (-2 * heights(0 * mean)).clamp(0, 1e10).sqrt() + math.sqrt(2 * _NEGLIGIBLE)
        z = high * (2 * steps - 1)
        for taken in range(_ZOOMS):
            log_heights = heights(z)
            matters = (log_heights >= log_heights.amax(-1, keepdim=True) - _NEGLIGIBLE).byte()
            first = (matters.argmax(-1, keepdim=True) - 1).clamp(min=0)
            last = (_NODES - matters.flip(-1).argmax(-1, keepdim=True)).clamp(max=_NODES - 1)
            coarse = last - first < 0.7 * _NODES
            if is_time_to_look(taken, z.device) and everywhere(~coarse):
                break
            z = torch.lerp(z.gather(-1, first), z.gather(-1, last), steps).where(coarse, z)
    return z, heights(z) + ((z[..., 1:2] - z[..., :1]) / math.sqrt(2 * math.pi)).log()


def log_odds(mean: Tensor, root: Tensor) -> Tensor:
    """Of E sigmoid(η), from the smaller chance, which keeps its digits."""
    variance = root.square().sum(-1, keepdim=True)
    mean, variance = torch.broadcast_tensors(mean.unsqueeze(-1), variance)
    less = Logistic()._predictive(-mean[..., 0].abs(), variance)[0][..., 0]
    return mean[..., 0, 0].sign() * ((-less).log1p() - less.log())


def class_covariance(root: Tensor) -> Tensor:
    """Without the shift common to all classes, which changes nothing and may be vast."""
    root = root - root.mean(-2, keepdim=True)
    return root @ root.mT


def class_log_probs(mean: Tensor, covariance: Tensor) -> Tensor:
    """ln E softmax(η), by tempering each margin as MacKay does a logit: (…, K)."""
    return (-_margins(mean, covariance)[0].logsumexp(-1)).log_softmax(-1)


def _margins(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """(ηₗ − ηₖ)/κ at [k, l], and κ = √(1 + π Var(ηₗ − ηₖ)/8)."""
    own = diagonal(covariance)
    variances = (own.unsqueeze(-1) + own.unsqueeze(-2) - 2 * covariance).clamp(min=0)
    temperature = (1 + math.pi / 8 * variances).sqrt()
    return (mean.unsqueeze(-2) - mean.unsqueeze(-1)) / temperature, temperature


def _principal_turn(rows: Tensor) -> Tensor:
    """The rotation that makes the rows orthogonal, with the shortest first."""
    rows = rows.detach().nan_to_num(0.0, 0.0, 0.0)
    if must_not_wait(rows):
        turn = orthogonalizing(rows)
        return turn.take_along_dim((turn @ rows).square().sum(-1, keepdim=True).argsort(-2), -2)
    overlap = (rows @ rows.mT).nan_to_num(0.0, 0.0, 0.0)
    return in_slices(torch.linalg.eigh, overlap.flatten(0, -3))[1].view_as(overlap).mT


def _class_label(y: Tensor, mean: Tensor, root: Tensor) -> Observation:
    """The moments follow from the first two derivatives of ln E p(y | η) in η's mean."""
    seen = (y.unsqueeze(-1) == torch.arange(mean.shape[-1], device=y.device)).double()
    moments = mean, class_covariance(root)
    margins, temperature = ((x * seen.unsqueeze(-1)).sum(-2) for x in _margins(*moments))
    rivals = margins.softmax(-1).unsqueeze(-1)
    slopes = (root - (root * seen.unsqueeze(-1)).sum(-2, keepdim=True)) / temperature.unsqueeze(-1)
    uphill = -(rivals * slopes).sum(-2, keepdim=True)
    scatter = rivals.sqrt() * (slopes + uphill)  # Its square is minus the Hessian in z.
    # The Hessian has rank K − 1, which leaves the first axis free for the step.
    axes = torch.cat([uphill, _principal_turn(scatter)[..., 1:, :] @ scatter], -2)
    learned = axes.square().sum(-1).clamp(min=1e-200)
    share = learned.clamp(max=_MOST_LEARNED)
    first = (torch.arange(mean.shape[-1], device=y.device) == 0).double()
    shrink = (1 - first) * share / learned / (1 + (1 - share).sqrt())
    return Observation((class_log_probs(*moments) * seen).sum(-1), axes, first, shrink)
