"""Linear algebra on batches of small matrices."""

import functools
import math

import torch
from torch import Tensor

from torchbounds.devices import in_slices

DRAWS = 1024


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def outer(left: Tensor, right: Tensor) -> Tensor:
    return left.unsqueeze(-1) * right.unsqueeze(-2)


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def leading(values: Tensor, like: Tensor) -> Tensor:
    """A vector shaped to broadcast along the first axis of `like`."""
    return values.view(-1, *(1,) * (like.ndim - 1))


def add_up(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, owner, values)


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors and ½ ln det, which is infinite for a matrix that is not positive definite."""
    root, failed = torch.linalg.cholesky_ex(matrices)
    return root, diagonal(root).log().sum(-1).masked_fill(failed != 0, math.inf)


def inverse_root(precision: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangular R with RᵀR = precision⁻¹, and ½ ln det as `cholesky` gives it."""
    root, half_log_det = cholesky(precision)
    return torch.linalg.solve_triangular(root, identity_like(root), upper=False), half_log_det


def triangular(factor: Tensor) -> Tensor:
    """The Cholesky factor of factor · factorᵀ, without forming that product."""
    upper = torch.linalg.qr(factor.mT).R
    return upper.mT * torch.where(diagonal(upper) < 0, -1.0, 1.0).unsqueeze(-2) + 0.0


@functools.lru_cache(8)
def normal_draws(size: int, count: int = DRAWS) -> Tensor:
    """The same quasi-random draws from N(0, I) every time, of shape (count, size)."""
    with torch.device("cpu"), torch.inference_mode(False):
        engine = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
        return torch.special.ndtri(engine.draw(count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))


def gaussian_draws(mean: Tensor, covariance: Tensor, normal: Tensor | None = None) -> Tensor:
    """Draws (…, draws, K) from N(mean, covariance), made from `normal` or `normal_draws`."""
    values, vectors = in_slices(torch.linalg.eigh, covariance.flatten(0, -3))
    root = (vectors * values.clamp(min=0).sqrt()[:, None]).reshape(covariance.shape)
    normal = normal_draws(mean.shape[-1]) if normal is None else normal
    return mean.unsqueeze(-2) + normal.to(mean) @ root.mT
