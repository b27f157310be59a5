"""The exact marginal likelihood and posterior of linear tasks under a Gaussian prior."""

import contextlib
import functools
import importlib
import math

import torch
from torch import Tensor

from torchbounds.devices import in_slices
from torchbounds.inference.few_varying import Woodbury, varying_columns
from torchbounds.inference.noise import Integral, Spectrum, integrate
from torchbounds.inference.population import GaussianPrior, Noise, linearized
from torchbounds.inference.solution import (
    Component,
    Factored,
    Purpose,
    Sensitivity,
    Solution,
    transfer,
)
from torchbounds.inference.summaries import Summaries
from torchbounds.kernels import dispatch
from torchbounds.numerics.algebra import cholesky, diagonal, outer, times
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors.common.covariance import Dense

# Signal to noise, in variance, up to which the inputs may be squared.
_WELL_CONDITIONED = {"search": 1e7, "total": 1e7, "bound": 1e6}
_WIDEST_POOLED = 48  # weights, beyond which LAPACK is faster than the kernel


class Exact:
    """target ~ N(root · loc, noise² I + stretch² · root L Lᵀ rootᵀ).

    `stretched` says that many stretches will be asked for.
    """

    def __init__(
        self, data: Summaries, prior: GaussianPrior, noise: Noise, purpose: Purpose, stretched: bool
    ) -> None:
        self.data, self.prior, self.noise, self.purpose = data, prior, noise, purpose
        self.loc, self.factor = prior.loc.detach(), prior.factors[0].detach()
        self.searching, self.rotates = purpose != "bound", stretched or noise.spread != 0
        reach = float(self.factor.abs().max()) * data.largest / noise.level
        # An outlier's posterior can lie at any stretch, however wide.
        may_stretch = stretched and not self.searching
        self.is_ill_conditioned = may_stretch or reach * reach > _WELL_CONDITIONED[purpose]

    @functools.cached_property
    def residual(self) -> Tensor:
        return self.data.target - self.data.root @ self.loc

    @functools.cached_property
    def signal(self) -> Tensor:
        return self.data.root @ self.factor

    def __call__(self, stretch: float = 1.0) -> Solution:
        rotates = self.rotates or self.is_ill_conditioned
        if rotates:
            found = self._by_rotation(stretch)
        elif self.purpose != "search" and (few := self._few_varying()) is not None:
            found = self._by_woodbury(few)
        else:
            found = self._by_cholesky()
        # A residual that was raised from rounding draws a task's own noise towards it.
        raised = self.noise.spread and not self.searching and self.data.fits_a_task_exactly()
        return found._replace(exact=not raised)

    def _few_varying(self) -> Tensor | None:
        columns = varying_columns(self.factor, self.noise.level)
        return None if columns is None else self.factor[:, columns]

    def _by_woodbury(self, factor: Tensor) -> Solution:
        data, level = self.data, self.noise.level
        woodbury, residual = Woodbury.of(data, factor / level), self.residual / level
        explained, posterior_factor, half_log_det = woodbury
        pull = (residual.unsqueeze(1) @ data.root)[:, 0]
        move = times(posterior_factor.mT, pull)
        misfit = residual.square().sum(-1) - move.square().sum(-1) + data.leftover / level**2
        loss = (misfit + data.rows * LOG_2_PI) / 2 + half_log_det + data.rows * math.log(level)
        if not self.searching:

            def follows(moves: Tensor) -> Tensor:
                return moves - posterior_factor @ (explained.mT @ moves)

            mean = self.loc + level * times(posterior_factor, move)
            moments = mean, Factored(level * posterior_factor), torch.full_like(loss, level**2)
            return Solution(loss, (Component(-loss, *moments, follows),))
        score = (pull - times(explained, move)) / level
        information = woodbury.total_information(data) / level**2
        excess, total = information - score.T @ score, loss.sum()
        in_scale = (excess @ factor * factor).sum()
        in_noise = torch.stack([(data.rows - misfit).sum() - in_scale, torch.zeros_like(total)])
        sums = total, score.sum(0), excess, information, in_noise, torch.full_like(total, level**2)
        return self._solution(1.0, *(x[None] for x in sums))

    def _pooled_sums(self) -> tuple[Tensor, Tensor, Tensor] | None:
        data = self.data
        suits = self.purpose == "total" and data.size <= _WIDEST_POOLED
        if suits and dispatch.backend_for(data.root) == "cpu":
            with contextlib.suppress(dispatch.CannotCompile), dispatch.compiling("cpu"):
                kernel = importlib.import_module("torchbounds.kernels.cpu.pooled_fit")
                arguments = data.root, data.target, self.loc, self.factor, self.noise.level
                return kernel.pooled_sums(*arguments)
        return None

    def _by_cholesky(self) -> Solution:
        data, level, n = self.data, self.noise.level, len(self.loc)
        leftover, rows, count = data.leftover, data.rows, 1
        if sums := self._pooled_sums():  # What follows is linear in these.
            products, scores, half_log_det = sums[0][None], sums[1][None], sums[2]
            leftover, rows, count = leftover.sum(), rows.sum(), len(rows)
        else:
            covariance = self.signal @ self.signal.mT
            diagonal(covariance).add_(level**2)
            root, half_log_det = cholesky(covariance)
            both = torch.cat([data.root, self.residual.unsqueeze(-1)], -1)
            white = torch.linalg.solve_triangular(root, both, upper=False)
            products = white.mT @ white
            scores = outer(products[:, :n, n], products[:, :n, n])
        information, score = products[:, :n, :n], products[:, :n, n]
        misfit = products[:, n, n] + leftover / level**2
        loss = (misfit + rows * LOG_2_PI) / 2 + half_log_det + (rows - n * count) * math.log(level)
        excess = information - scores
        # Scaling the noise and L together changes the loss at the rate rows − misfit.
        in_scale = excess.flatten(1) @ (self.factor @ self.factor.T).flatten()
        in_noise = torch.stack([rows - misfit - in_scale, torch.zeros_like(loss)], -1)
        variance = torch.full_like(loss, level**2)
        return self._solution(1.0, loss, score, excess, information, in_noise, variance)

    @functools.cached_property
    def _singular(self) -> tuple[Tensor, ...]:
        return in_slices(torch.linalg.svd, self.signal)

    @functools.cached_property
    def _rotated(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.is_ill_conditioned:
            basis, values, _ = self._singular
            variances = values.square()
        else:
            variances, basis = in_slices(torch.linalg.eigh, self.signal @ self.signal.mT)
        return variances.clamp(min=0), basis.mT @ self.data.root, times(basis.mT, self.residual)

    def _by_rotation(self, stretch: float) -> Solution:
        (variances, root, residual), data = self._rotated, self.data
        spectrum = Spectrum(variances * stretch**2, residual.square(), data.leftover, data.rows)
        integral = integrate(spectrum, self.noise.level, self.noise.spread, not self.searching)
        variance = (integral.weights * integral.variance).sum(-1)
        if self.is_ill_conditioned and not self.searching:
            mean, covariance = self._sharp_posterior(stretch, integral)

            def follows(moves: Tensor) -> Tensor:
                precision = data.root.mT @ data.root / variance[:, None, None]
                return transfer(covariance.dense(), precision, moves)

            return Solution(
                integral.loss, (Component(-integral.loss, mean, covariance, variance, follows),)
            )
        weighted = integral.precision * integral.weights.unsqueeze(-2)
        precision, pulled = weighted.sum(-1), root * residual.unsqueeze(-1)
        information = root.mT @ (root * precision.unsqueeze(-1))
        score, nodes = times(pulled.mT, precision), pulled.mT @ integral.precision
        excess = information - nodes @ (nodes * integral.weights.unsqueeze(-2)).mT
        arguments = integral.loss, score, excess, information, integral.gradient, variance
        return self._solution(stretch, *arguments)

    def _sharp_posterior(self, stretch: float, found: Integral) -> tuple[Tensor, Dense]:
        """The mean and covariance from positive terms alone. Prior less explained would cancel."""
        _, values, directions = self._singular
        axes, weights = stretch * self.factor @ directions.mT, found.weights.unsqueeze(-2)
        means = (stretch * values * self._rotated[2]).unsqueeze(-1) * found.precision
        mean = (means * weights).sum(-1)
        within = (found.precision * found.variance.unsqueeze(-2) * weights).sum(-1)
        between = (means - mean.unsqueeze(-1)) * weights.sqrt()
        root = torch.cat([axes * within.sqrt().unsqueeze(-2), axes @ between], -1)
        return self.loc + times(axes, mean), Dense(root @ root.mT)

    def _solution(
        self,
        stretch: float,
        loss: Tensor,
        score: Tensor,
        excess: Tensor,
        information: Tensor,
        in_noise: Tensor,
        noise_variance: Tensor,
    ) -> Solution:
        """The loss's gradient in loc is −score, and in the covariance it is excess/2."""
        if self.searching:
            in_factor = excess @ (self.factor * stretch**2)
            loss = self.prior.with_gradients(loss, -score, in_factor[:, None])
            sensitivity = functools.partial(Sensitivity, score, information[:, None])
            return Solution(linearized(loss, self.noise.tracked, in_noise), sensitivity=sensitivity)
        prior = self.factor @ self.factor.T * stretch**2
        covariance = Dense(prior - prior @ (excess + outer(score, score)) @ prior)
        mean = self.loc + score @ prior
        follows = functools.partial(transfer, prior, information)
        return Solution(loss, (Component(-loss, mean, covariance, noise_variance, follows),))
