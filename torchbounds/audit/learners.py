"""The Bayesian learner for a prior: exact where the loss is quadratic, and integrated otherwise."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.audit.games import Games
from torchbounds.audit.integration import Grid
from torchbounds.inference.learner import Learner
from torchbounds.inference.online.components import Resolution
from torchbounds.inference.online.model import Model
from torchbounds.priors import Prior, base
from torchbounds.priors.fields import Declaration

Regret = Callable[[Games], Tensor]
"""Gives the regret in each of a batch of games, differentiably in their inputs and targets."""

ROUGH, FINE, FINEST = range(3)
_STEPS = (0.5, 0.25, 0.18)
_MOST_GAUSSIANS = 2**20
_NODES = {1: (40, 200, 300), 2: (16, 100, 150), 3: (7, 30, 42)}  # by the number of weights
MOST_INTEGRATED = max(_NODES)


def flattened(prior: Prior, shape: tuple[int, ...]) -> Prior:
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
    center, spread = base.center_and_spread(flattened(prior, shape), like)
    return center.reshape(shape), spread.reshape(shape)


def learner_for(prior: Prior, games: Games, accuracy: int) -> Regret:
    """The Bayesian learner's regret in games with these θ. No approximate learner will do."""
    shape = tuple(games.theta.shape[1:])
    if weighted := prior._mixture_parts():
        parts = [learner_for(part, games, accuracy) for _, part in weighted]
        log_weights = torch.stack([log_weight.reshape(1) for log_weight, _ in weighted])
        return lambda games: -(log_weights - torch.stack([p(games) for p in parts])).logsumexp(0)
    flat, size = flattened(prior, shape), math.prod(shape)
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
    return Grid(flat, games, *rule, settled=accuracy != ROUGH).regret


def _linear_regret(learner: Learner, games: Games) -> Tensor:
    """A row seen c times is one row √c times as large, but for a constant in both losses."""
    stretch = games.counts.sqrt()[:, None]
    inputs, targets = games.inputs * stretch.unsqueeze(-1), games.targets * stretch
    for x, y in zip(inputs.unbind(2), targets.unbind(2), strict=True):
        learner.update(x, y, check=False)
    best = games.likelihood.log_prob(targets, inputs @ games.theta.unsqueeze(-1))
    return (learner.log_loss + best.sum(-1)).sum(-1)
