"""The Bayesian learner for a prior: exact where the loss is quadratic, and integrated otherwise."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.audit.games import Games
from torchbounds.inference.learner import Learner
from torchbounds.inference.online.components import Resolution
from torchbounds.inference.online.model import Model
from torchbounds.numerics.quadrature import unit_interval
from torchbounds.priors import Prior, base
from torchbounds.priors.fields import Declaration

Regret = Callable[[Games], Tensor]
"""Gives the regret in each of a batch of games, differentiably in their inputs and targets."""

ROUGH, FINE, FINEST = range(3)
_STEPS = (0.5, 0.25, 0.18)
_MOST_GAUSSIANS = 2**20
_NODES = {1: (40, 200, 300), 2: (16, 100, 150), 3: (7, 30, 42)}  # by the number of weights
MOST_INTEGRATED = max(_NODES)


def over_all_weights(prior: Prior, shape: tuple[int, ...]) -> Prior:
    """A flat prior's hyperparameters for θ of shape (K, n), as they apply to its K·n weights."""
    if prior._event_axes == 2:
        return prior

    def flat(name: str, value: Tensor, declared: Declaration) -> Tensor:
        kept = value.shape[: declared.stacked]
        if declared.is_matrix or value.numel() == kept.numel():
            return value if declared.is_matrix else value.reshape(kept)
        parts = [part.expand(shape).flatten() for part in (value if declared.stacked else [value])]
        return torch.stack(parts).view(*kept, -1)

    return prior._map(flat)


def center_and_spread(prior: Prior, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    like = torch.empty(shape if prior._event_axes == 2 else math.prod(shape), dtype=torch.float64)
    center, spread = base.center_and_spread(over_all_weights(prior, shape), like)
    return center.reshape(shape), spread.reshape(shape)


def learner_for(prior: Prior, games: Games, accuracy: int) -> Regret:
    """The Bayesian learner's regret in games with these θ. No approximate learner will do."""
    shape = tuple(games.theta.shape[1:])
    if weighted := prior._mixture_parts():
        parts = [learner_for(part, games, accuracy) for _, part in weighted]
        log_weights = torch.stack([log_weight.reshape(1) for log_weight, _ in weighted])
        return lambda games: -(log_weights - torch.stack([p(games) for p in parts])).logsumexp(0)
    flat, size = over_all_weights(prior, shape), math.prod(shape)
    if games.likelihood._has_noise:
        model = Model(flat, games.likelihood, shape[-1], classes=None)
        learner = Learner._of(model, Resolution(_STEPS[accuracy], _MOST_GAUSSIANS, local=True))
        if learner._is_bayesian:
            return lambda games: _linear_regret(copy.copy(learner), games)
    if size > MOST_INTEGRATED:
        raise ValueError(
            f"this learner has to be integrated, which is limited to {MOST_INTEGRATED} weights; "
            f"got {size}. Ask for fewer features, tasks or classes"
        )
    rule = *center_and_spread(prior, shape), _NODES[size][accuracy]
    return IntegratedLearner(flat, games, *rule, settled=accuracy != ROUGH).regret


def _linear_regret(learner: Learner, games: Games) -> Tensor:
    """A row seen c times is one row √c times as large, but for a constant in both losses."""
    stretch = games.counts.sqrt()[:, None]
    inputs, targets = games.inputs * stretch.unsqueeze(-1), games.targets * stretch
    for x, y in zip(inputs.unbind(2), targets.unbind(2), strict=True):
        learner.update(x, y, check=False)
    best = games.likelihood.log_prob(targets, inputs @ games.theta.unsqueeze(-1))
    return (learner.log_loss + best.sum(-1)).sum(-1)


class IntegratedLearner:
    """The regret of any learner with up to three weights, by integrating over them.

    The nodes crowd where mass can be narrow: at the prior's centre, and at θ.
    """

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
