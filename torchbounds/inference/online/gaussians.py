"""Weighted Gaussians in square-root form, which absorb one observation at a time.

Each has w = mean + S z for standard normal z. Updating S (Potter's method) keeps twice the digits
that updating the covariance would, so a prior may be far wider than the noise.
"""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from torchbounds.numerics.tensors import broadcast_shape

_ALWAYS_DENSE = 16  # weights


@dataclasses.dataclass(frozen=True, eq=False)
class Gaussians:
    """S = [diag(scale), factor] − leftᵀ right, where any of the three may have no entries.

    Observations gather in `left` and `right` until it pays to fold them in. So while few rows have
    been seen, a diagonal or low-rank prior keeps its cost, and all tasks share a dense one.
    """

    log_weights: Tensor  # (…, J): the prior's, less the loss so far
    mean: Tensor  # (…, J, D)
    scale: Tensor  # (…, J, D) or (…, J, 0)
    factor: Tensor  # (…, J, D, rank)
    left: Tensor  # (…, J, pending, D)
    right: Tensor  # (…, J, pending, R), for z of size R

    @classmethod
    def of(
        cls,
        log_weights: Tensor,
        mean: Tensor,
        scale: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Self:
        size = mean.shape[-1]
        scale = mean.new_zeros(1, 0) if scale is None else scale.expand(*scale.shape[:-1], size)
        factor = mean.new_zeros(1, size, 0) if factor is None else factor
        sides = (mean.new_zeros(1, 0, n) for n in (size, scale.shape[-1] + factor.shape[-1]))
        return cls(log_weights, mean, scale, factor, *sides)

    @property
    def is_dense(self) -> bool:
        return not (self.scale.shape[-1] or self.left.shape[-2])

    def numbers_after(self, rank: int) -> int:
        """How many each task's Gaussian holds, once an observation of this rank is in."""
        size, width = self.mean.shape[-1], self.right.shape[-1]
        if self._stays_pending(rank):
            return (self.left.shape[-2] + rank) * (size + width)
        return size * width

    def _stays_pending(self, rank: int) -> bool:
        size = self.mean.shape[-1]
        return size > _ALWAYS_DENSE and 2 * (self.left.shape[-2] + rank) < size

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For inputs (…, K, D), x · mean (…, J, K) and x S (…, J, K, R)."""
        x = x.unsqueeze(-3)
        root = _product(x, self.factor)
        if self.scale.shape[-1]:
            root = _joined(x * self.scale.unsqueeze(-2), root, -1)
        if self.left.shape[-2]:
            root = root - _product(_product(x, self.left.mT), self.right)
        return (x * self.mean.unsqueeze(-2)).sum(-1), root

    def observed(self, axes: Tensor, step: Tensor, shrink: Tensor) -> Self:
        """Along orthogonal axes a (…, J, K, R), z gains step · a and loses shrink · a aᵀ z."""
        own = self.scale.shape[-1]
        gains = _product(axes[..., own:], self.factor.mT)
        if own:
            gains = gains + axes[..., :own] * self.scale.unsqueeze(-2)
        if self.left.shape[-2]:
            gains = gains - _product(_product(axes, self.right.mT), self.left)
        mean = self.mean + (gains * step.unsqueeze(-1)).sum(-2)
        left = gains * shrink.unsqueeze(-1)
        if self._stays_pending(axes.shape[-2]):
            sides = _joined(self.left, left, -2), _joined(self.right, axes, -2)
            return dataclasses.replace(self, mean=mean, left=sides[0], right=sides[1])
        dense = self.dense()
        return dataclasses.replace(dense, mean=mean, factor=_less(dense.factor, left, axes))

    def dense(self) -> Self:
        if self.is_dense:
            return self
        root = self.factor
        if self.scale.shape[-1]:
            root = _joined(self.scale.diag_embed(), root, -1)
        if self.left.shape[-2]:
            root = _less(root, self.left, self.right)
        return self.of(self.log_weights, self.mean, factor=root)


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Unlike matmul, einsum does not copy a matrix for each of the tasks that share it."""
    return torch.einsum("...ki,...ij->...kj", rows, matrix)


def _less(root: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-2] == 1:
        return torch.addcmul(root, left.mT, right, value=-1)
    return root - left.mT @ right


def _joined(first: Tensor, second: Tensor, axis: int) -> Tensor:
    batch = broadcast_shape({"first": first.shape[:-2], "second": second.shape[:-2]})
    return torch.cat([part.expand(*batch, -1, -1) for part in (first, second)], axis)
