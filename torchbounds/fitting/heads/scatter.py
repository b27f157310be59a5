"""Covariances for a class's weights, from the scatter within and between the past classes.

With W and B for those two, and A = (W + λ m(W) I)⁻¹ for W's mean eigenvalue m(W), the candidates
are A and A B A at each of several λ. At λ = ∞, A is isotropic.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchbounds.fitting.heads.episodes import Pool, padded
from torchbounds.numerics.algebra import add_up, identity_like, triangular

LOG_SHRINKAGES = (-6.0, -4.5, -3.0, -1.5, 0.0, 1.5, math.inf)  # log₁₀ λ
_MOST_CLASSES = 2048  # in B
_MOST_LEFT_OUT = 192  # rows of W, unless an episode's own are more
_TWIN = 3.0  # robust standard deviations of the cosine between two classes' means


class Scatter:
    """Everything is held along W's eigenvectors, centred, and in units of the rows' spread."""

    def __init__(self, pool: Pool, device: torch.device) -> None:
        self.pool, x = pool, torch.as_tensor(pool.x, device=device)
        self.center = x.mean(0)
        self.unit = (x - self.center).abs().max()
        x, span = (x - self.center) / self.unit, None
        if len(x) < x.shape[1]:
            span, upper = torch.linalg.qr(x.T)
            x = upper.T
        self.owner = torch.as_tensor(pool.owner, device=device)
        self.sizes = self.owner.bincount().double()
        means = add_up(x, self.owner, len(self.sizes)) / self.sizes[:, None]
        residuals = x - means[self.owner]
        values, axes = torch.linalg.eigh(residuals.T @ residuals)
        self.values, self.rows, self.means = values.clamp(min=0), x @ axes, means @ axes
        self.axes = axes if span is None else span @ axes
        self.typical = (self.values.sum() + 1e-12 * x.square().sum()) / len(self.center)
        self.largest = self.sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES]

    def spectrum(self, log_shrinkage: float, values: Tensor) -> Tensor:
        """A's eigenvalues, where W's are these."""
        if log_shrinkage == math.inf:
            return torch.ones_like(values)
        return 1 / (values + 10**log_shrinkage * self.typical)

    def kernels(self, rows: np.ndarray, support: int) -> tuple[Tensor, Tensor]:
        """x Σ x′ under each candidate Σ, had an episode's classes never been seen.

        `rows` (B, m) are the episodes' places in the pool, or −1. The result is between all of
        them and the first `support`: (2, shrinkages, B, m, support), for A and then A B A.
        With it comes each row's own entry, (2, shrinkages, B, m).
        """
        index = torch.as_tensor(rows, device=self.rows.device)
        x = self.rows[index] * (index >= 0).unsqueeze(-1)
        removed, weights = self._removed_from_within(rows), self._kept_between(index)
        between, found, own = self.means[self.largest], [], []
        for log_shrinkage in LOG_SHRINKAGES:
            spectrum = self.spectrum(log_shrinkage, self.values)
            solved = x * spectrum
            if log_shrinkage < math.inf:  # Woodbury's identity takes the removed rows out of A.
                scaled = removed * spectrum
                overlap = scaled @ removed.mT
                root = torch.linalg.cholesky_ex(identity_like(overlap) - overlap)[0]
                solved = solved.baddbmm(torch.cholesky_solve(scaled @ x.mT, root).mT, scaled)
            towards = solved @ between.T * weights.sqrt().unsqueeze(1)
            pair = solved @ x[:, :support].mT, towards @ towards[:, :support].mT
            found.append(torch.stack(pair))
            own.append(torch.stack([(solved * x).sum(-1), towards.square().sum(-1)]))
        return torch.stack(found, 1), torch.stack(own, 1)

    def _removed_from_within(self, rows: np.ndarray) -> Tensor:
        """R (B, ·, n) such that W − RᵀR lacks each episode's rows, and then their classmates."""
        pool, device, chosen, classes = self.pool, self.rows.device, [], []
        for own in (np.unique(places[places >= 0]) for places in rows):
            classes.append(np.unique(pool.owner[own]))
            room = max(0, _MOST_LEFT_OUT - len(own)) // len(classes[-1])
            mates = [np.setdiff1d(pool.members[c], own, True)[:room] for c in classes[-1]]
            chosen.append(np.concatenate([own, *mates]))
        index, owners = (torch.as_tensor(padded(x), device=device) for x in (chosen, classes))
        present, owner = (index >= 0).unsqueeze(-1), self.owner[index]
        residuals = (self.rows[index] - self.means[owner]) * present
        member = ((owners.unsqueeze(-1) == owner.unsqueeze(1)) & present.mT).double()
        # The rows that stay have a new mean, about which they scatter less.
        staying = (self.sizes[owners] - member.sum(-1)).clamp(min=1).unsqueeze(-1)
        return torch.cat([residuals, member @ residuals / staying.sqrt()], 1)

    def _kept_between(self, index: Tensor) -> Tensor:
        """The weight (B, classes) in B of each class that is not, and is not like, an episode's.

        A class that recurs with fresh rows shows only as a mean that is far too close for chance.
        """
        white = self.means * self.spectrum(0.0, self.values).sqrt()
        white = torch.nn.functional.normalize(white, dim=-1)
        own, at = self.owner[index.where(index >= 0, index[:, :1])].unique(return_inverse=True)
        cosines = white[own] @ white[self.largest].T
        excess = cosines - cosines.median(-1, keepdim=True).values
        deviation = 1.48 * excess.abs().median(-1, keepdim=True).values
        twins = (excess > _TWIN * deviation) | (own.unsqueeze(-1) == self.largest)
        kept = self.sizes[self.largest] * ~twins[at].any(1)
        return kept / kept.sum(-1, keepdim=True).clamp(min=1)

    def scale_tril(self, weights: Tensor, intercept: Tensor) -> Tensor:
        """The Cholesky factor for the table's own weights, intercept first.

        `weights` (2, shrinkages) add up the candidates, and `intercept` is the variance of the
        logit at the centre.
        """
        sizes, n = self.sizes[self.largest], len(self.center)
        between = self.means[self.largest] * (sizes / sizes.sum()).sqrt().unsqueeze(-1)
        values = torch.nn.functional.pad(self.values, (0, 1))  # 0 for what no row has reached
        spectra = torch.stack([self.spectrum(at, values) for at in LOG_SHRINKAGES])
        own, spectra = weights[0] @ spectra, spectra[:, :-1]
        unreached = own[-1] * (len(self.values) < n)
        inner = (between.T @ between) * (spectra.T * weights[1] @ spectra)
        covariance = self.axes @ (inner + (own[:-1] - unreached).diag()) @ self.axes.T
        covariance.diagonal().add_(unreached + 1e-14 * covariance.diagonal().abs().max())
        root = torch.nn.functional.pad(torch.linalg.cholesky(covariance) / self.unit, (1, 0, 1, 0))
        root[0] = -self.center @ root[1:]
        root[0, 0] = intercept.sqrt()
        return triangular(root).contiguous()
