"""Linear tasks: their summaries, and the exact marginal likelihood under a Gaussian prior."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import in_slices
from torchbounds.inference import noise
from torchbounds.inference.records import (
    Belief,
    Expected,
    Parameters,
    Purpose,
    Slopes,
    Solution,
    cholesky,
    outer,
    times,
)
from torchbounds.kernels import dispatch
from torchbounds.numerics.special import LOG_2_PI

# Residuals below this square are rounding. Raising them keeps an exact fit's likelihood finite.
_ROUNDING = 1e-16
_WELL_CONDITIONED = 1e6  # signal to noise, in variance, up to which a bound may square the inputs
_BUCKET_RATIO = 1.3


@dataclass(frozen=True, eq=False)
class Summaries:
    """Each task as ‖y − Xw‖² = ‖target − root · w‖² + leftover.

    This is XᵀX, Xᵀy and yᵀy in square-root form, where a close fit cancels no digits.
    """

    root: Tensor  # (B, n, n)
    target: Tensor  # (B, n)
    leftover: Tensor  # (B,)
    rows: Tensor  # (B,)

    @classmethod
    def of_rows(cls, x: Tensor, y: Tensor, lengths: np.ndarray) -> Self:
        """From rows that are sorted by task. Tasks of similar length share a batched QR."""
        n, starts = x.shape[1], np.cumsum(lengths) - lengths
        table = torch.nn.functional.pad(torch.cat([x, y.unsqueeze(-1)], -1), (0, 0, 0, 1))
        triangles = x.new_zeros(len(lengths), n + 1, n + 1)
        buckets = np.ceil(np.log(np.maximum(lengths, n + 1)) / math.log(_BUCKET_RATIO))
        for bucket in np.unique(buckets):
            tasks = np.flatnonzero(buckets == bucket)
            steps = np.arange(max(lengths[tasks].max(), n + 1))
            rows = np.where(steps < lengths[tasks, None], starts[tasks, None] + steps, len(x))
            padded = table[torch.as_tensor(rows, device=x.device)]
            triangles[torch.as_tensor(tasks, device=x.device)] = torch.linalg.qr(padded, "r").R
        counts = torch.as_tensor(lengths, dtype=x.dtype, device=x.device)
        leftover = torch.maximum(triangles[:, n, n].square(), _ROUNDING * counts)
        return cls(triangles[:, :n, :n].clone(), triangles[:, :n, n].clone(), leftover, counts)

    def gram(self) -> Tensor:
        flat = self.root.flatten(0, 1)
        return flat.T @ flat

    def fits_a_task_exactly(self) -> bool:
        """Whether a residual was raised from rounding in a task with rows to spare."""
        spare = self.rows > self.root.shape[-1]
        return bool((spare & (self.leftover <= _ROUNDING * self.rows)).any())

    def first_sites(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        scaled = self.root.mT / parameters.noise**2
        return scaled @ self.root, times(scaled, self.target)

    def expected(
        self, mean: Tensor, covariance: Tensor, parameters: Parameters, bound: bool
    ) -> Expected:
        """E ℓ(w), at the best distribution of the task's noise that is independent of w."""
        residual = self.target - times(self.root, mean)
        width = (self.root @ covariance * self.root).sum((-2, -1)).clamp(min=0)
        squares, none = self.leftover + residual.square().sum(-1) + width, residual[:, :0]
        spectrum = noise.Spectrum(none, none, squares, self.rows)
        found = noise.integrate(spectrum, parameters.noise, parameters.spread, bound)
        scaled = self.root.mT * (found.weights / found.variance).sum(-1)[:, None, None]
        variance = (found.weights * found.variance).sum(-1)
        slope = -times(scaled, residual)
        return Expected(found.loss, slope, scaled @ self.root, found.slopes, variance)


class Exact:
    """target ~ N(root · loc, noise² I + stretch² · root L Lᵀ rootᵀ), for any stretch of L."""

    def __init__(self, data: Summaries, parameters: Parameters, purpose: Purpose) -> None:
        self.data, self.parameters, self.searching = data, parameters, purpose == "search"
        self.loc, factors = parameters.on(data.root.device)
        self.factor = factors[0]

    @functools.cached_property
    def residual(self) -> Tensor:
        return self.data.target - self.data.root @ self.loc

    @functools.cached_property
    def signal(self) -> Tensor:
        return self.data.root @ self.factor

    def __call__(self, stretch: float = 1.0) -> Solution:
        parameters = self.parameters
        rotate = parameters.spread != 0 or parameters.family == "student-t"
        if rotate or self._is_ill_conditioned:
            return self._by_rotation(stretch)
        return self._by_cholesky()

    @functools.cached_property
    def _is_ill_conditioned(self) -> bool:
        if self.searching:
            return False
        return bool((self.signal.abs().max() / self.parameters.noise) ** 2 > _WELL_CONDITIONED)

    def _by_cholesky(self) -> Solution:
        data, level, n = self.data, self.parameters.noise, len(self.loc)
        leftover, rows, count = data.leftover, data.rows, 1
        if self.searching and dispatch.backend_for(data.root) == "cpu":
            from torchbounds.inference.pooled_kernel import pooled_sums

            # What follows is linear in these, and a search needs only totals.
            products, scores, half_log_det = pooled_sums(
                data.root, data.target, self.loc, self.factor, level
            )
            products, scores = products[None], scores[None]
            leftover, rows, count = leftover.sum(), rows.sum(), len(rows)
        else:
            covariance = self.signal @ self.signal.mT
            covariance.diagonal(dim1=-2, dim2=-1).add_(level**2)
            root, half_log_det = cholesky(covariance)
            both = torch.cat([data.root, self.residual.unsqueeze(-1)], -1)
            white = torch.linalg.solve_triangular(root, both, upper=False)
            products = white.mT @ white
            scores = outer(products[:, :n, n], products[:, :n, n])
        information, score = products[:, :n, :n], products[:, :n, n]
        misfit = products[:, n, n] + leftover / level**2
        loss = (misfit + rows * LOG_2_PI) / 2 + half_log_det + (rows - n * count) * math.log(level)
        bend = information - scores
        # Scaling the noise and L together changes the loss at the rate rows − misfit.
        in_scale = bend.flatten(1) @ (self.factor @ self.factor.T).flatten()
        in_noise = torch.stack([rows - misfit - in_scale, torch.zeros_like(loss)], -1)
        variance = torch.full_like(loss, level**2)
        return self._solution(1.0, loss, score, bend, information, in_noise, variance)

    @functools.cached_property
    def _singular(self) -> tuple[Tensor, ...]:
        return in_slices(torch.linalg.svd, self.signal)

    @functools.cached_property
    def _rotated(self) -> tuple[Tensor, Tensor, Tensor]:
        if self._is_ill_conditioned:
            basis, values, _ = self._singular
            variances = values.square()
        else:
            variances, basis = in_slices(torch.linalg.eigh, self.signal @ self.signal.mT)
        return variances.clamp(min=0), basis.mT @ self.data.root, times(basis.mT, self.residual)

    def _by_rotation(self, stretch: float) -> Solution:
        (variances, root, residual), data = self._rotated, self.data
        spectrum = noise.Spectrum(
            variances * stretch**2, residual.square(), data.leftover, data.rows
        )
        found = noise.integrate(
            spectrum, self.parameters.noise, self.parameters.spread, not self.searching
        )
        variance = (found.weights * found.variance).sum(-1)
        if self._is_ill_conditioned:
            belief = Belief(-found.loss, *self._sharp_posterior(stretch, found), variance)
            return Solution(found.loss, beliefs=(belief,))
        weighted = found.precision * found.weights.unsqueeze(-2)
        precision, pulled = weighted.sum(-1), root * residual.unsqueeze(-1)
        information = root.mT @ (root * precision.unsqueeze(-1))
        score = times(pulled.mT, precision)
        bend = information - pulled.mT @ (weighted @ found.precision.mT) @ pulled
        return self._solution(stretch, found.loss, score, bend, information, found.slopes, variance)

    def _sharp_posterior(self, stretch: float, found: noise.Integral) -> tuple[Tensor, Tensor]:
        """The mean and covariance from positive terms alone. Prior less explained would cancel."""
        _, values, directions = self._singular
        axes, weights = stretch * self.factor @ directions.mT, found.weights.unsqueeze(-2)
        means = (stretch * values * self._rotated[2]).unsqueeze(-1) * found.precision
        mean = (means * weights).sum(-1)
        within = (found.precision * found.variance.unsqueeze(-2) * weights).sum(-1)
        between = (means - mean.unsqueeze(-1)) * weights.sqrt()
        root = torch.cat([axes * within.sqrt().unsqueeze(-2), axes @ between], -1)
        return self.loc + times(axes, mean), root @ root.mT

    def _solution(
        self,
        stretch: float,
        loss: Tensor,
        score: Tensor,
        bend: Tensor,
        information: Tensor,
        in_noise: Tensor,
        noise_variance: Tensor,
    ) -> Solution:
        """The loss's gradient in loc is −score, and its Hessian is bend + score scoreᵀ."""
        if self.searching:
            in_factor = (bend @ (self.factor * stretch**2)).unsqueeze(1)
            in_df = torch.zeros_like(loss)
            return Solution(loss, Slopes(-score, in_factor, in_noise, in_df, information[:, None]))
        prior = self.factor @ self.factor.T * stretch**2
        covariance = prior - prior @ (bend + outer(score, score)) @ prior
        belief = Belief(-loss, self.loc + score @ prior, covariance, noise_variance)
        return Solution(loss, beliefs=(belief,))
