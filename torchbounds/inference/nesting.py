"""Gaussian messages up and down a tree of tasks. Without nesting, its depth is 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.numerics.algebra import add_up, identity_like, inverse_root, outer, times


@dataclass(frozen=True, eq=False)
class Forest:
    """Groups at level 0, and tasks at the last level."""

    sizes: list[int]
    parents: list[Tensor]  # of the nodes at level 1, 2, …
    groups: list[Tensor]  # of the nodes at each level

    @classmethod
    def of(cls, nodes: np.ndarray, device: torch.device) -> Self:
        """From each task's node at each level, (levels, B). Groups keep their order."""
        local = [np.unique(level, return_inverse=True)[1] for level in nodes[:-1]]
        local.append(np.arange(nodes.shape[1]))
        members = [np.unique(level, return_index=True)[1] for level in local]
        parents = [above[member] for above, member in zip(local[:-1], members[1:], strict=True)]
        return cls(
            [len(member) for member in members],
            [torch.as_tensor(parent, device=device) for parent in parents],
            [torch.as_tensor(local[0][member], device=device) for member in members],
        )

    def by_group(self, values: Tensor, level: int = -1) -> Tensor:
        if len(self.sizes) == 1:
            return values
        return add_up(values, self.groups[level], self.sizes[0])

    def by_task(self, values: Tensor) -> Tensor:
        return values[self.groups[-1]]


class Sites(NamedTuple):
    """Approximate likelihoods: exp(shift · v − vᵀ precision v / 2), with v = w − loc."""

    precision: Tensor
    shift: Tensor


class Level(NamedTuple):
    """Q at the nodes of one level, where v = the parent's v + L z."""

    sites: Sites  # all the evidence from below
    mean: Tensor  # of v
    covariance: Tensor  # of v
    z_mean: Tensor
    z_root: Tensor  # RᵀR is the covariance of z given the parent
    cross: Tensor  # Cov(v, z)


class Conditional(NamedTuple):
    """Under prior × sites, a level's z is N(mean − gain · v, rootᵀ root) given its parent's v."""

    sites: Sites  # all the evidence from below
    mean: Tensor
    gain: Tensor | None  # None at the outermost level
    root: Tensor
    covariance: Tensor
    half_log_det: Tensor  # −ln det root


def conditionals(sites: Sites, factors: Iterable[Tensor], forest: Forest) -> list[Conditional]:
    """For each level, outermost first, by passing the tasks' sites up the tree."""
    upward = []
    for level, factor in reversed(list(enumerate(factors))):
        pulled = sites.precision @ factor
        seen = pulled.mT @ factor
        root, half_log_det = inverse_root(seen + identity_like(seen))
        covariance = root.mT @ root
        mean = times(covariance, sites.shift @ factor)
        gain = covariance @ pulled.mT if level else None
        upward.append(Conditional(sites, mean, gain, root, covariance, half_log_det))
        if gain is not None:
            sent = sites.precision - pulled @ gain, sites.shift - times(pulled, mean)
            parent, count = forest.parents[level - 1], forest.sizes[level - 1]
            sites = Sites(*(add_up(part, parent, count) for part in sent))
    return upward[::-1]


def propagate(
    sites: Sites, factors: Tensor, forest: Forest, varying: Tensor | None = None
) -> tuple[list[Level], Tensor]:
    """Q ∝ prior × sites at every level, and each group's KL(Q‖prior), in time linear in tasks.

    `factors` is (levels, D, r). If only its rows `varying` are not 0, saying so saves time.
    """
    upward = conditionals(sites, factors, forest)
    levels: list[Level] = []
    rows = slice(None) if varying is None else varying
    kl = factors.new_zeros(forest.sizes[0])
    for level, factor in enumerate(factors):
        sites, z_mean, gain, z_root, z_covariance, half_log_det = upward[level]
        cross = (z_covariance @ factor.T).mT
        mean, covariance = z_mean @ factor.T, cross @ factor.T
        squares = z_root.square().sum((-2, -1))
        if gain is not None:
            parent = forest.parents[level - 1]
            above, around = levels[-1].mean[parent], levels[-1].covariance[parent]
            kept, moved = identity_like(around) - factor @ gain, around @ gain.mT
            z_mean = z_mean - times(gain, above)
            mean = above + z_mean @ factor.T
            covariance = (
                covariance + kept[..., rows] @ around[:, rows][..., rows] @ kept[..., rows].mT
            )
            cross, squares = cross - kept @ moved, squares + (gain * moved.mT).sum((-2, -1))
        own = (squares + z_mean.square().sum(-1) - factor.shape[1]) / 2 + half_log_det
        kl = kl + forest.by_group(own, level)
        levels.append(Level(sites, mean, covariance, z_mean, z_root, cross))
    return levels, kl


def factor_gradients(level: Level, sites: Sites) -> Tensor:
    """The gradient in a level's L at each node, E[(precision · v − shift) zᵀ]."""
    gradient = times(sites.precision, level.mean) - sites.shift
    return outer(gradient, level.z_mean) + sites.precision @ level.cross


def information(level: Level, factor: Tensor) -> Tensor:
    """Each node's Fisher information about its parent's weights."""
    explained = level.z_root @ (level.sites.precision @ factor).mT
    return level.sites.precision - explained.mT @ explained
