"""Covariances as values, for priors and posteriors alike. Leading axes are batch axes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.kernels.fusion import fused
from torchbounds.kernels.jacobi import squared_singular_values


class Covariance:
    """A covariance Σ of n weights. Each form defines what it can do at its own cost."""

    def dense(self) -> Tensor:
        """Σ, of shape (…, n, n)."""
        raise NotImplementedError

    def root(self) -> Tensor:
        """A square L with L Lᵀ = Σ."""
        return torch.linalg.cholesky_ex(self.dense())[0]

    def variances(self) -> Tensor:
        return self.dense().diagonal(dim1=-2, dim2=-1)

    def of_predictors(self, x: Tensor, at: Tensor, predictors: int) -> Tensor:
        """For inputs (rows, n/K) that belong to the batch entries `at`, Cov(Wx): (rows, K, K)."""
        blocks = self.dense()[at].unflatten(2, (predictors, -1)).unflatten(1, (predictors, -1))
        return torch.einsum("ri,rkilj,rj->rkl", x, blocks, x)


@dataclass(frozen=True, eq=False)
class Diagonal(Covariance):
    scale: Tensor  # (…, n)

    def dense(self) -> Tensor:
        return torch.diag_embed(self.variances())

    def root(self) -> Tensor:
        return torch.diag_embed(self.scale)

    def variances(self) -> Tensor:
        return self.scale.square()

    def distance(self, offset: Tensor) -> Tensor:
        return _squared_norm(offset / self.scale)

    def colored(self, inputs: Tensor) -> Tensor:
        return inputs * self.scale.unsqueeze(-2)

    def of_predictors(self, x: Tensor, at: Tensor, predictors: int) -> Tensor:
        scaled = self.scale[at].unflatten(1, (predictors, -1)) * x[:, None]
        return torch.diag_embed(scaled.square().sum(-1))


@dataclass(frozen=True, eq=False)
class Dense(Covariance):
    matrix: Tensor  # (…, n, n), perhaps singular

    def dense(self) -> Tensor:
        return self.matrix


class Invertible(Covariance):
    """What a Gaussian prior's bounds need of its covariance. Results keep a last axis."""

    def distance(self, offset: Tensor) -> Tensor:
        """offsetᵀ Σ⁻¹ offset."""
        raise NotImplementedError

    def precisions(self) -> Tensor:
        """The diagonal of Σ⁻¹."""
        raise NotImplementedError

    def pivots(self) -> Tensor:
        """Numbers whose product is √det Σ, one for each weight."""
        raise NotImplementedError

    def eigenvalues(self) -> Tensor | None:
        """Σ's, or None where they would cost more than its form saves."""
        raise NotImplementedError

    def colored(self, inputs: Tensor) -> Tensor:
        """inputs · R for some R with R Rᵀ = Σ, and inputs of shape (…, T, n)."""
        raise NotImplementedError

    def sample(self, shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Cholesky(Invertible):
    """A dense covariance, held as its lower triangular factor."""

    tril: Tensor

    def root(self) -> Tensor:
        return self.tril.tril()

    def dense(self) -> Tensor:
        return self.root() @ self.root().mT

    def variances(self) -> Tensor:
        return self.root().square().sum(-1)

    def distance(self, offset: Tensor) -> Tensor:
        n = self.tril.shape[-1]
        if self.tril.shape[:-2].numel() > 1 or self.tril.ndim > offset.ndim + 1:
            whitened = torch.einsum("...ij,...j->...i", self._inverse(), offset)
        else:
            upper, rows = self.tril.reshape(n, n).T, offset.reshape(-1, n)
            whitened = torch.linalg.solve_triangular(upper, rows, upper=True, left=False)
            whitened = whitened.reshape(offset.shape)
        return fused(_squared_norm, whitened, like=whitened)

    def _inverse(self) -> Tensor:
        identity = torch.eye(self.tril.shape[-1], dtype=self.tril.dtype, device=self.tril.device)
        return torch.linalg.solve_triangular(self.tril, identity, upper=False)

    def precisions(self) -> Tensor:
        return self._inverse().square().sum(-2)

    def pivots(self) -> Tensor:
        return self.tril.diagonal(dim1=-2, dim2=-1)

    def eigenvalues(self) -> Tensor:
        return squared_singular_values(self.root())

    def colored(self, inputs: Tensor) -> Tensor:
        return inputs @ self.root()

    def sample(self, shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
        draws = self.tril.new_empty(tuple(shape)).normal_(generator=generator)
        return (draws.unsqueeze(-2) @ self.tril.mT).squeeze(-2)


@dataclass(frozen=True, eq=False)
class LowRank(Invertible):
    """F Fᵀ + diag(scale²), in time linear in n. Below, G is F with each row over its scale."""

    factor: Tensor  # (…, n, rank)
    scale: Tensor  # (…, n) or (…, 1)

    def dense(self) -> Tensor:
        own = self.scale.square() + torch.zeros_like(self.factor[..., 0])
        return self.factor @ self.factor.mT + torch.diag_embed(own)

    def variances(self) -> Tensor:
        return self.factor.square().sum(-1) + self.scale.square()

    @functools.cached_property
    def _decomposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """G, and Q R = [G; I], whose Q ends in R⁻¹. Forming I + GᵀG would round the I away."""
        scaled = self.factor / self.scale.unsqueeze(-1)
        rank = scaled.shape[-1]
        identity = torch.eye(rank, dtype=scaled.dtype, device=scaled.device)
        q, r = torch.linalg.qr(torch.cat([scaled, identity.expand(*scaled.shape[:-2], -1, -1)], -2))
        return scaled, q, r

    def distance(self, offset: Tensor) -> Tensor:
        """min over a of ‖z − G a‖² + ‖a‖², so that an error in a can only raise it."""
        (scaled, q, _), z = self._decomposed, offset / self.scale
        n = scaled.shape[-2]
        a = _times(_times(z, q[..., :n, :]), q[..., n:, :].mT)
        rest = z - _times(a, scaled.mT)
        return fused(_squared_norm, rest, like=rest) + _squared_norm(a)

    def precisions(self) -> Tensor:
        scaled, q, _ = self._decomposed
        leverage = q[..., : scaled.shape[-2], :].square().sum(-1)
        rounding = 2.0**-50 * scaled.shape[-1]  # added, where a leverage near 1 cancels
        return (1 - leverage * (1 - rounding)) / self.scale.square()

    def pivots(self) -> Tensor:
        scaled, _, r = self._decomposed
        gain = r.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1, keepdim=True) / scaled.shape[-2]
        return (self.scale * gain.exp()).expand(scaled.shape[:-1])

    def eigenvalues(self) -> Tensor | None:
        if self.scale.shape[-1] > 1:
            return None
        raised = squared_singular_values(self.factor)
        rest = self.factor.shape[-2] - raised.shape[-1]
        return torch.nn.functional.pad(raised, (0, rest)) + self.scale.square()

    def colored(self, inputs: Tensor) -> Tensor:
        parts = inputs @ self.factor, inputs * self.scale.unsqueeze(-2)
        batch = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return torch.cat([part.expand(*batch, -1) for part in parts], -1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
        own, shared = (
            self.factor.new_empty(*shape[:-1], size).normal_(generator=generator)
            for size in (shape[-1], self.factor.shape[-1])
        )
        return own * self.scale + torch.einsum("...j,...ij->...i", shared, self.factor)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    if matrix.shape[:-2].numel() == 1 and matrix.ndim <= rows.ndim + 1:
        return rows @ matrix.reshape(matrix.shape[-2:])
    return torch.einsum("...i,...ij->...j", rows, matrix)


def _squared_norm(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)
