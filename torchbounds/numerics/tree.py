"""Gaussian message passing on a tree of tasks, in O(K) for each feature.

Each node is its parent plus Gaussian noise with its level's variance. The root's parent is 0, and
the leaves are the K tasks, along axis −2. Σ, the leaves' covariance, is never formed.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.numerics.primitives import take_tasks, task_sums


def parents_of(groups: Sequence[Sequence[Hashable]], tasks: int) -> list[list[int]]:
    """For each level below the root, each node's parent in the level above."""
    parents, holders = [], [0] * tasks
    for labels in groups:
        nodes: dict[tuple[int, Hashable], int] = {}
        holders = [nodes.setdefault(key, len(nodes)) for key in zip(holders, labels, strict=True)]
        parents.append([parent for parent, _ in nodes])
    return [*parents, holders]


class Messages(NamedTuple):
    """Precisions passed up the tree, listed by level from the root."""

    sent: list[Tensor]  # what each node's subtree says about its parent
    received: list[Tensor]  # what its children say about each inner node
    log_det: Tensor  # Σ over inner nodes of ln(1 + variance × received), as (…, 1, features)


class Tree:
    def __init__(self, groups: Sequence[Sequence[Hashable]], tasks: int) -> None:
        self.parents = parents_of(groups, tasks)
        self.sizes = [1, *map(len, self.parents)]

    def gather(self, values: Tensor, level: int) -> Tensor:
        """For each node of a level, the sum of its children's values."""
        values = values.expand(*values.shape[:-2], self.sizes[level + 1], values.shape[-1])
        if self.sizes[level] == 1:
            return values.sum(-2, keepdim=True)
        return task_sums(values, self.parents[level], self.sizes[level])

    def spread(self, values: Tensor, level: int) -> Tensor:
        """For each child of a level's nodes, its parent's value."""
        return values if values.shape[-2] == 1 else take_tasks(values, self.parents[level])

    def upward(self, variances: Tensor, leaves: Tensor) -> Messages:
        """The messages when each leaf tells its parent's value with the given precision."""
        sent: list[Tensor] = [leaves]
        received: list[Tensor] = []
        log_det = torch.zeros_like(variances[0])
        for level in reversed(range(len(self.parents))):
            total = self.gather(sent[0], level)
            log_det = log_det + (variances[level] * total).log1p().sum(-2, keepdim=True)
            received.insert(0, total)
            sent.insert(0, total / (1 + variances[level] * total))
        return Messages(sent, received, log_det)

    def precision_given_others(
        self, variances: Tensor, messages: Messages, flat_root: bool = False
    ) -> Tensor:
        """Each leaf's precision once every other leaf's message is known.

        With `flat_root` the root has no prior at all, as if its variance were infinite.
        """
        outside = torch.zeros_like(variances[0]) if flat_root else 1 / variances[0]
        for level, total in enumerate(messages.received):
            siblings = self.spread(total, level) - messages.sent[level + 1]
            known = self.spread(outside, level) + siblings
            outside = known / (1 + variances[level + 1] * known)
        return outside

    def quadratic(self, theta: Tensor, messages: Messages) -> Tensor:
        """θᵀΣ⁻¹θ for each feature, as (…, 1, n), from the messages of exactly known leaves."""
        # Differences from each node's first task keep their digits when the tasks nearly agree.
        pivots, shifts, squares = theta, None, []
        for level in reversed(range(len(self.parents))):
            weight, parents = messages.sent[level + 1], self.parents[level]
            first = {parent: child for child, parent in reversed(list(enumerate(parents)))}
            above = take_tasks(pivots, [first[parent] for parent in range(len(first))])
            means = pivots - self.spread(above, level)
            means = means if shifts is None else means + shifts
            shares = weight / self.spread(messages.received[level], level)
            pivots, shifts = above, self.gather(shares * means, level)
            deviations = means - self.spread(shifts, level)
            squares.append((weight * deviations.square()).sum(-2, keepdim=True))
        assert shifts is not None
        return sum(squares, messages.sent[0] * (pivots + shifts).square())
