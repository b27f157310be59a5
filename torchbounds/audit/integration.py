"""The regret of any learner with two or three weights, by integrating over them."""

import math

import torch
from torch import Tensor

from torchbounds.audit.games import Games
from torchbounds.numerics.quadrature import unit_interval
from torchbounds.priors import Prior


class Grid:
    """Nested rules whose nodes crowd where mass can be narrow: at the prior's centre, and at θ."""

    def __init__(
        self,
        prior: Prior,
        games: Games,
        center: Tensor,
        spread: Tensor,
        nodes: int,
        settled: bool = True,
    ) -> None:
        """`settled` says that the games' inputs will not change, so the nodes may follow them."""
        theta, (count, _, n) = games.theta.flatten(1), games.theta.shape
        points, log_widths = theta.new_zeros(count, 1, 0), theta.new_zeros(count, 1)
        for axis in range(theta.shape[1]):
            peak = theta[:, axis, None].expand_as(log_widths)
            if games.likelihood._has_classes and axis >= n:
                # A softmax sees only differences, so the peak moves with the first class.
                peak = peak + points[..., axis % n] - theta[:, axis % n, None]
            elif settled and axis == n - 1 > 0:
                # Correlated inputs make a ridge, which the last feature's peak follows.
                x = games.inputs[:, 0]
                gram = (games.counts.unsqueeze(-1) * x).mT @ x
                slopes = gram[:, :axis, axis:] / gram[:, axis:, axis:].clamp(min=1e-12)
                peak = peak - ((points - theta[:, None, :axis]) @ slopes)[..., 0]
            places, widths = _rule(peak, center.flatten()[axis], spread.flatten()[axis], nodes)
            if prior._has_point_mass:
                pad = torch.nn.functional.pad
                places, widths = pad(places, (0, 1)), pad(widths, (0, 1), value=1.0)
            earlier = points.repeat_interleave(places.shape[-1], 1)
            points = torch.cat([earlier, places.view(count, -1, 1)], -1)
            log_widths = (log_widths.unsqueeze(-1) + widths.log()).flatten(1)
        self.points = points.unflatten(-1, (-1, n))
        density = prior.log_prob(self.points if prior._event_axes == 2 else points)
        self.log_mass = (density + log_widths).nan_to_num(-math.inf, -math.inf)

    def regret(self, games: Games) -> Tensor:
        """−ln E_prior exp(loss(θ) − loss(w)), as (B,)."""
        excess = games.loss(self.points) - games.loss(games.theta[:, None])
        return -(self.log_mass - excess).logsumexp(-1)


def _rule(peak: Tensor, center: Tensor, spread: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights on the real line, along a new last axis, in three pieces."""
    unit, weights = unit_interval(nodes, peak.device)
    gap = (peak - center).abs().clamp(min=1e-9 * spread).unsqueeze(-1)
    rest, ones = unit.flip(0), torch.ones_like(gap)
    tail, tail_weights = ones * spread * unit / rest, ones * spread * weights / rest.square()
    offsets = torch.cat([-tail, gap * unit, gap + tail], -1)
    towards = torch.where(peak < center, -1.0, 1.0).unsqueeze(-1)
    return center + towards * offsets, torch.cat([tail_weights, gap * weights, tail_weights], -1)
