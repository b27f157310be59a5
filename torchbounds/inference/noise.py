"""Integrating out each task's noise level."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.numerics.special import LOG_2_PI

_SEARCH_NODES, _BOUND_NODES = 41, 129
_NEGLIGIBLE = 22.0  # nats below the integrand's peak
_REACH = 8.0  # standard deviations of ln noise beyond the furthest possible peak
_ZOOMS = 12


class Spectrum(NamedTuple):
    """Tasks with n independent residuals, of variance noise² + `variances`, in a rotated basis.

    Any rows beyond those n have variance noise², and the sum of squares `leftover`.
    """

    variances: Tensor  # (B, n)
    squares: Tensor  # (B, n)
    leftover: Tensor  # (B,)
    rows: Tensor  # (B,)

    def loss(self, log_noise: Tensor) -> Tensor:
        """The negative log likelihood at ln noise of shape (B, K)."""
        variance = (2 * log_noise).exp()
        total = self.variances.unsqueeze(-1) + variance.unsqueeze(-2)
        terms = total.log().addcdiv_(self.squares.unsqueeze(-1), total).sum(-2)
        rows = self.rows.unsqueeze(-1)
        twice = terms + self.leftover.unsqueeze(-1) / variance + rows * LOG_2_PI
        return twice / 2 + (rows - self.variances.shape[-1]) * log_noise


class Integral(NamedTuple):
    loss: Tensor  # (B,)
    weights: Tensor  # (B, K), the posterior over the nodes
    variance: Tensor  # (B, K), noise² at the nodes
    precision: Tensor  # (B, n, K), of each rotated residual
    gradient: Tensor  # (B, 2), in ln noise and spread


def integrate(spectrum: Spectrum, noise: float, spread: float, bound: bool) -> Integral:
    """−ln E exp(−loss(ln noise + spread · ε)) for standard normal ε, by the trapezoid rule.

    Cutting the range only loses mass, which raises the result. For a `bound`, the change from
    halving the nodes is added: the rule converges geometrically, so that far exceeds its error.
    """
    center = math.log(noise)
    if spread == 0:
        nodes = torch.zeros_like(spectrum.rows).unsqueeze(-1)
        loss, weights = spectrum.loss(nodes + center)[:, 0], torch.ones_like(nodes)
    else:
        nodes, heights = _place(spectrum, center, spread, _BOUND_NODES if bound else _SEARCH_NODES)
        mass = heights.logsumexp(-1)
        loss = LOG_2_PI / 2 - mass - (nodes[:, 1] - nodes[:, 0]).abs().log()
        weights = (heights - mass.unsqueeze(-1)).clamp(min=-200).exp()
        if bound:
            loss = loss + (2 * weights[:, ::2].sum(-1)).log().abs()
    variance = (2 * (center + spread * nodes)).exp()
    precision = (spectrum.variances.unsqueeze(-1) + variance.unsqueeze(-2)).reciprocal_()
    unexplained = (precision * (1 - spectrum.squares.unsqueeze(-1) * precision)).sum(-2)
    beyond = (spectrum.rows - spectrum.variances.shape[-1]).unsqueeze(-1)
    each = weights * (variance * unexplained + beyond - spectrum.leftover.unsqueeze(-1) / variance)
    gradient = torch.stack([each.sum(-1), (each * nodes).sum(-1)], -1)
    return Integral(loss, weights, variance, precision, gradient)


def _place(spectrum: Spectrum, center: float, spread: float, count: int) -> tuple[Tensor, Tensor]:
    """Each task's own nodes, and the log integrand there: a long task's peak is narrow."""
    steps = torch.linspace(0, 1, count, dtype=torch.float64, device=spectrum.rows.device)

    def scan(part: Spectrum, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        nodes = low.unsqueeze(-1) + (high - low).unsqueeze(-1) * steps
        return nodes, -part.loss(center + spread * nodes) - nodes.square() / 2

    low, high = _bracket(spectrum, center, abs(spread))
    nodes, heights = scan(spectrum, *((low, high) if spread > 0 else (-high, -low)))
    active, found = torch.arange(len(nodes), device=nodes.device), (nodes, heights)
    for _ in range(_ZOOMS):
        matters = (found[1] >= found[1].amax(-1, keepdim=True) - _NEGLIGIBLE).byte()
        first = (matters.argmax(-1) - 1).clamp(min=0)
        last = (count - matters.flip(-1).argmax(-1)).clamp(max=count - 1)
        coarse = (last - first < 0.6 * count).nonzero()[:, 0]
        if not len(coarse):
            break
        active = active[coarse]
        low, high = nodes[active, first[coarse]], nodes[active, last[coarse]]
        found = scan(Spectrum(*(field[active] for field in spectrum)), low, high)
        nodes[active], heights[active] = found
    return nodes, heights


def _bracket(spectrum: Spectrum, center: float, spread: float) -> tuple[Tensor, Tensor]:
    """A range of ε that holds every peak, however far out an odd task puts one.

    The likelihood falls outside the noise levels that the residuals allow, and the prior falls
    faster than the likelihood can gain beyond the other two limits.
    """
    variances, squares, leftover, rows = spectrum
    some, variance = rows.clamp(min=1), math.exp(2 * center)
    least = ((leftover / some).log() / 2 - center) / spread
    most = ((leftover + squares.sum(-1)).log() / 2 - center) / spread
    if not variances.shape[-1]:
        most = least
    misfit = (squares / (variances + variance)).sum(-1) + leftover / variance
    low = torch.maximum(least.clamp(max=0), -rows * spread) - _REACH
    return low, torch.minimum(most.clamp(min=0), misfit.sqrt()) + _REACH
