"""Eigenvalues without a wait for the device, which cuSOLVER's routines always have."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import is_cheap_to_read
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.tables import constant
from torchbounds.numerics.tensors import is_eager, readable

_TOLERANCE = 1e-9  # for what is left off the diagonal, relative to the largest eigenvalue


def must_not_wait(matrices: Tensor) -> bool:
    """Whether they are on a GPU, in a call that has promised not to read from it."""
    return (
        is_eager(matrices) and not is_cheap_to_read(matrices.device) and readable(matrices) is None
    )


def squared_singular_values(matrices: Tensor) -> Tensor:
    """The squared singular values (…, min(m, n)) of (…, m, n) matrices, in any order.

    They are twice differentiable.
    """
    if not must_not_wait(matrices) or not matrices.numel():
        return torch.linalg.svdvals(matrices).square()
    rows = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    turned = orthogonalizing(rows) @ rows
    products = turned @ turned.mT
    values = products.diagonal(dim1=-2, dim2=-1)
    # The rotation is held fixed, so its own change enters through a term that is zero in value.
    gaps = (values[..., None] - values[..., None, :]).detach()
    coupling = (products - products.detach()).square() / torch.where(gaps != 0, gaps, math.inf)
    left = (products - values.diag_embed()).detach().abs().amax((-2, -1))
    has_converged = left <= _TOLERANCE * values.detach().amax(-1)
    return torch.where(has_converged[..., None], values + coupling.sum(-1), math.nan)


@torch.no_grad()
def orthogonalizing(rows: Tensor) -> Tensor:
    """The rotation (…, k, k) that makes k rows orthogonal, by Jacobi's method.

    Each round rotates the rows in pairs, and a sweep of rounds brings every pair together. No
    value may be read, so the number of sweeps is fixed, and is more than convergence takes.
    """
    count, width = rows.shape[-2:]
    identity = torch.eye(count, dtype=rows.dtype, device=rows.device)
    work = torch.cat([rows.detach(), identity.expand(*rows.shape[:-1], -1)], -1)
    work = torch.nn.functional.pad(work, (0, 0, 0, count % 2))  # A row of zeros never turns.
    order, counted = _constants(work.shape[-2], width, count, rows.device)
    counted = counted.view(*(1,) * rows.ndim, -1)
    for _ in range((6 + 2 * math.ceil(math.log2(count))) * (work.shape[-2] - 1)):
        pairs = work.unflatten(-2, (-1, 2))
        turned = fused(_rotated, pairs, counted, like=pairs, axes=2)
        work = turned.movedim(0, -3).flatten(-4, -2).index_select(-2, order)
    return work[..., :count, width:]


def _rotated(pairs: Tensor, counted: Tensor) -> Tensor:
    x, y = pairs[..., :1, :], pairs[..., 1:, :]
    xx, yy, xy = ((a * b * counted).sum(-1, keepdim=True) for a, b in ((x, x), (y, y), (x, y)))
    half = (yy - xx) / 2
    radius = (half.square() + xy.square()).sqrt()
    # Neither choice may turn on rounding, or a kernel and its reference would part ways.
    root = torch.where(half < -1e-6 * radius, -radius, radius)
    tangent = torch.where(xy.square() > 1e-28 * xx * yy, xy / (half + root), 0.0)
    cosine = (1 + tangent.square()).rsqrt()
    return torch.stack([cosine * (x - tangent * y), cosine * (y + tangent * x)])


@functools.cache
def _constants(size: int, width: int, spare: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The next round's order, as in a round-robin tournament, and the columns that are compared."""
    circle = np.r_[2:size:2, size - 1 : 0 : -2]  # The first row keeps its place.
    order = np.arange(size)
    order[circle] = np.roll(circle, 1)
    return constant(order, device), constant(np.r_[np.ones(width), np.zeros(spare)], device)
