"""The marginal likelihood of logistic, Poisson and softmax tasks, by numerical integration.

The variational bound is loose for short tasks, and the more so the wider the prior. Minimising it
would give spreads and effects that are too small, so a fit ends by minimising this estimate.
It can err either way, so it is never reported as a bound.

Each task's likelihood is first approximated by a Gaussian, its "site". The nodes are placed on
prior × site, and follow the prior while the sites are held still. The estimate is then a smooth
function of the prior, and autograd gives its exact gradient.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.inference.nesting import Forest, Level, Sites, conditionals
from torchbounds.inference.rows import Rows
from torchbounds.inference.rules import Rule, grid, random_rotations, shells
from torchbounds.numerics.algebra import add_up, identity_like, inverse_root

MOST_AXES = 32  # at one level. With more, so few nodes are less accurate than the bound.
_LEAST_INFORMATION = 1e-10  # A direction that the rows see less than this is not integrated over.
_SETTLED = 2e-5  # nats a task, between one rule and the next
_MOST_WORK = 2**23  # rows × nodes in one batch, beyond which no finer rule is tried
# Ever finer rules, as the nodes on each axis, by the number of axes over all levels.
_GRIDS = {
    0: (1,),
    1: (5, 9, 17, 33, 81, 161, 321, 641),
    2: (5, 7, 11, 17, 27, 39),
    3: (4, 6, 8, 11),
}
MOST_GRID_AXES = max(_GRIDS)
# Nodes for a task where there are too many axes for a grid, and the most that nesting may need.
_FLAT_NODES, _NESTED_NODES, _MOST_NODES = 128, 512, 2048


class Proposal(NamedTuple):
    """What is held still while the prior moves."""

    sites: Sites  # about w = 0
    views: list[Tensor]  # for each level (axes, D), the combinations of weights that the rows see
    rules: list[Rule]  # for each level
    rotations: list[Tensor]  # of the nodes, for each task or group at each level


@torch.no_grad()
def propose(
    data: Rows, forest: Forest, loc: Tensor, factors: Tensor, sites: Sites, levels: list[Level]
) -> Proposal | None:
    """The coarsest rule that a finer one confirms, or None if too many weights vary.

    `sites` and `levels` are from the variational solution under this prior.
    """
    views = []
    for level, factor in zip(levels, factors, strict=True):
        pulled = (level.sites.precision.mean(0) @ factor).nan_to_num(0.0, 0.0, 0.0)
        values, vectors = torch.linalg.eigh(factor.T @ pulled)
        seen = values > _LEAST_INFORMATION * values.max().clamp(min=1)
        views.append((pulled @ vectors[:, seen] / values[seen]).T)
    axes = [len(view) for view in views]
    most_nodes = _MOST_WORK // max(data.y.numel(), data.tasks * data.size // 2)
    if not (choices := list(_ever_finer(axes, most_nodes))):
        return None
    # A coarse rule errs by a different amount each way it is turned, which cancels over tasks.
    rotations = [
        random_rotations(count, own, level).to(loc.device)
        if sum(axes) > MOST_GRID_AXES
        else torch.eye(own, dtype=loc.dtype, device=loc.device)
        for level, (count, own) in enumerate(zip(forest.sizes, axes, strict=True))
    ]
    proposals = [
        Proposal(sites, views, [rule.to(loc.device) for rule in rules], rotations)
        for rules in choices
    ]
    chosen, loss = proposals[0], None
    for finer in proposals[1:]:
        loss = log_loss(data, forest, loc, factors, chosen) if loss is None else loss
        finer_loss = log_loss(data, forest, loc, factors, finer)
        if (finer_loss - loss).abs().sum() < _SETTLED * data.tasks:
            break
        chosen, loss = finer, finer_loss
    return chosen


def log_loss(
    data: Rows, forest: Forest, loc: Tensor, factors: Tensor, proposal: Proposal
) -> Tensor:
    """−ln p(y | X) of each group, (G,), for w = loc + Σ over levels of factor · z.

    With nested tasks, each level's rule is laid out at every node of the level above.
    """
    factors_seen = [_as_seen(*pair) for pair in zip(factors, proposal.views, strict=True)]
    precision, shift = proposal.sites
    upward = conditionals(Sites(precision, shift - precision @ loc), factors_seen, forest)
    offsets, log_weights = loc.new_zeros(1, 1, len(loc)), []
    for level, (_, mean, gain, root, _, half_log_det) in enumerate(upward):
        rule = proposal.rules[level]
        z = mean[:, None, None] + (rule.nodes @ (proposal.rotations[level] @ root)).unsqueeze(1)
        if gain is not None:
            offsets = offsets[forest.parents[level - 1]]
            z = z - (offsets @ gain.mT).unsqueeze(2)
        density_ratio = (rule.nodes.square().sum(-1) - z.square().sum(-1)) / 2
        log_weights.append(rule.log_weights + density_ratio - half_log_det[:, None, None])
        offsets = (offsets.unsqueeze(2) + z @ factors_seen[level].T).flatten(1, 2)
    log_mass = -data.loss_at(loc + offsets)
    for level in reversed(range(len(factors))):
        log_mass = (log_weights[level] + log_mass.view_as(log_weights[level])).logsumexp(-1)
        if level:
            log_mass = add_up(log_mass, forest.parents[level - 1], forest.sizes[level - 1])
    return -log_mass[:, 0]


def _as_seen(factor: Tensor, view: Tensor) -> Tensor:
    """A factor with one column for each row of the view, which gives view · w the same spread.

    It depends only on the covariance, so a search gains nothing by turning the factor.
    """
    seen = view @ factor
    covariance = seen @ seen.T  # It is I where the proposal was made.
    return factor @ (inverse_root(covariance + 1e-13 * identity_like(covariance))[0] @ seen).T


def _ever_finer(axes: list[int], most_nodes: int) -> Iterator[list[Rule]]:
    """Choices of a rule for each level, which has so many axes. There may be none."""
    if sum(axes) in _GRIDS:
        for rung, count in enumerate(_GRIDS[sum(axes)]):
            if not rung or count ** sum(axes) <= most_nodes:
                yield [grid(own, count) for own in axes]
        return
    levels = sum(own > 0 for own in axes)
    each = _FLAT_NODES if levels == 1 else round(_NESTED_NODES ** (1 / levels))
    rules = [
        shells(own, each) if own > 2 else grid(own, max(2, int(each ** (1 / max(own, 1)))))
        for own in axes
    ]
    if max(axes) <= MOST_AXES and math.prod(len(rule.nodes) for rule in rules) <= _MOST_NODES:
        yield rules
