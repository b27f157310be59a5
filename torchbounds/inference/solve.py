"""Choosing the method that suits a batch of tasks and a prior."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference import independent, local_scales
from torchbounds.inference.any_prior import UnderAnyPrior
from torchbounds.inference.exact import Exact
from torchbounds.inference.gaussian_prior import UnderGaussian
from torchbounds.inference.nesting import Forest, Sites
from torchbounds.inference.population import (
    GaussianPrior,
    NestedGaussian,
    Noise,
    Population,
    Shifted,
    linearized,
)
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import (
    Component,
    Marginals,
    Purpose,
    Solution,
    mixed,
    transfer,
)
from torchbounds.inference.spike_and_slab import UnderSpikeAndSlab
from torchbounds.inference.student_t import Solver, mix_scales
from torchbounds.inference.summaries import Summaries
from torchbounds.inference.variational import Problem
from torchbounds.numerics.algebra import add_up, outer, times
from torchbounds.priors import Prior
from torchbounds.priors.base import center_and_spread
from torchbounds.priors.common.covariance import Dense

# The most Gaussians to solve one by one, in place of approximating their mixture.
_MOST_COMBINATIONS = {Summaries: 256, Rows: 16}
_WIDE = 10.0  # a standard deviation of each feature's term in a logit or a log rate
_ROUGHLY = 1e-4  # nats, for a Q that only says where to sample

Path = tuple[int, ...]  # which part of a mixture, and which part of that


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Whole groups of tasks, ready on a device."""

    tasks: np.ndarray  # their positions in the table's list
    data: Summaries | Rows
    forest: Forest
    # If the data differ under the second part of the prior's mixture, as remembered tasks' do.
    data_under_fallback: Rows | None = None
    memory: dict[Path, dict[int, Sites]] = dataclasses.field(default_factory=dict)
    proposals: dict[Path, dict[int, Any]] = dataclasses.field(default_factory=dict)

    def solve(
        self,
        population: Population,
        purpose: Purpose,
        tolerance: float = 1e-10,
        integrate: bool = False,
    ) -> Solution:
        """Each group's log-loss or a bound on it, for a prior on one flat vector on this device.

        Only a search starts from earlier sites, so nothing else depends on what came before.
        With `integrate`, a search gets an estimate of the log-loss in place of a bound on it.
        The first such call places the integral's nodes, and later ones keep them.
        """
        problem = Problem(
            self.data, self.forest, population.noise, purpose, {}, {} if integrate else None
        )
        return self._solve(population.prior, problem, tolerance, ())

    def _solve(self, prior: Prior, problem: Problem, tolerance: float, path: Path) -> Solution:
        if path == (1,) and self.data_under_fallback is not None:
            problem = problem._replace(data=self.data_under_fallback)
        data, searching = problem.data, problem.purpose != "bound"
        problem = problem._replace(memory=self.memory.setdefault(path, {}) if searching else {})
        if problem.proposals is not None:
            problem = problem._replace(proposals=self.proposals.setdefault(path, {}))
        if parts := prior._mixture_parts():
            return self._solve_mixture(parts, problem, tolerance, path)
        if gaussian := GaussianPrior.of(prior, data.size):
            return self._gaussian(gaussian, problem)(1.0, tolerance)
        zeros = torch.zeros(data.size, dtype=torch.float64, device=self.forest.groups[0].device)
        whole = Shifted.of(prior, zeros)
        own, like = whole.departures, zeros[whole.varying]
        if (df := own._degrees_of_freedom) is not None:
            loc, scale = center_and_spread(own, like)
            gaussian = GaussianPrior(*whole.moments(loc, scale.diag()[None]), True)
            # For a Gaussian Q, this is far below what it loses anyway.
            negligible = 1e-5 if isinstance(data, Rows) else 1e-6 if searching else 1e-10
            least = (
                data.least_loss(problem.noise) if isinstance(data, Summaries) else self._least_loss
            )
            solver = self._gaussian(gaussian, problem.by_group(), True)
            return mix_scales(solver, df, len(like), least, negligible, not searching)
        return self._solve_each_weight(whole, own is not prior, problem, tolerance, path)

    def _solve_each_weight(
        self, prior: Shifted, shifted: bool, problem: Problem, tolerance: float, path: Path
    ) -> Solution:
        """Under a prior that is no Gaussian at any one scale. If `shifted`, its `loc` matters."""
        data, own, like = problem.data, prior.departures, prior.loc[prior.varying].detach()
        if own._has_point_mass and isinstance(data, Rows) and data.likelihood._is_smooth:
            data = dataclasses.replace(data, q="any")
        fewer = data.with_only(prior.varying, prior.loc.detach()) if shifted else data
        if isinstance(fewer, Summaries) and independent.applies(own, fewer, problem.noise):
            solution = independent.solve_each_weight(own, fewer, problem.noise)
            return _with_shared_effects(solution, prior, problem) if shifted else solution
        if combinations := _combinations(own, like, _MOST_COMBINATIONS[type(data)]):
            parts = [(log_weight, prior.around(part)) for log_weight, part in combinations]
            return self._solve_mixture(parts, problem, tolerance, path)
        solver = UnderSpikeAndSlab if own._has_point_mass else UnderAnyPrior

        def bound(tolerance: float) -> Solution:
            solution = solver(problem._replace(data=fewer), own, like).solve(tolerance)
            whole = problem._replace(data=data)
            return _with_shared_effects(solution, prior, whole) if shifted else solution

        if problem.proposals is None or own._gaussian_scales() is None:
            return bound(tolerance)
        if not problem.proposals:
            with torch.no_grad():
                (q,) = bound(_ROUGHLY).posterior
                problem.proposals[0] = local_scales.propose(problem.data, problem.noise, prior, q)
        return Solution(local_scales.log_loss(data, problem.noise, prior, problem.proposals[0]))

    def _solve_mixture(
        self, parts: Sequence[tuple[Tensor, Prior]], problem: Problem, tolerance: float, path: Path
    ) -> Solution:
        solutions = [
            self._solve(prior, problem.by_group(), tolerance, (*path, index))
            for index, (_, prior) in enumerate(parts)
        ]
        return mixed([log_weight.reshape(()) for log_weight, _ in parts], solutions)

    @functools.cached_property
    def _least_loss(self) -> Tensor:
        """About the lowest log-loss that any weights give each task of `Rows`."""
        assert isinstance(self.data, Rows)
        squares = self.data.gram().diagonal() / self.data.weight.count_nonzero().clamp(min=1)
        scales = _WIDE * squares.where(squares > 0, 1.0).rsqrt().repeat(self.data.predictors)
        wide = NestedGaussian(scales.diag()[None], torch.zeros_like(scales))
        mean = self.posterior_mean(self.solve(Population(wide), "bound", 1e-3).posterior)
        least, remembered = self.data.loss_at(mean.unsqueeze(1))[:, 0] - 1, self.data.remembered
        return least if remembered is None else least + remembered.least_loss(Noise())

    def _gaussian(self, prior: GaussianPrior, problem: Problem, stretched: bool = False) -> Solver:
        if isinstance(self.data, Summaries) and len(prior.factors) == 1:
            exact = Exact(self.data, prior, problem.noise, problem.purpose, stretched)
            return lambda stretch, _: exact(stretch)
        return lambda stretch, tolerance: UnderGaussian(problem, prior, stretch).solve(tolerance)

    def summarized(self, population: Population) -> Summaries:
        """Linear tasks' own summaries, or for others the quadratic that fits the posterior best."""
        data = self.data
        if isinstance(data, Summaries):
            return data
        mean, covariance = self.posterior_moments(self.solve(population, "bound").posterior)
        loss, gradient, hessian, *_ = data.expected(mean, covariance, Noise(), True)
        rows = add_up((data.weight > 0).sum(1).double(), data.owner, data.tasks)
        shape = Summaries.of_sites(hessian, times(hessian, mean) - gradient, rows)
        # The height decides how the parts of a mixture share a task.
        missing = loss - shape.expected(mean, covariance, Noise(), True).loss
        return dataclasses.replace(shape, leftover=2 * missing)

    def shares(self, posterior: Sequence[Component]) -> Tensor:
        """The weight of each part for each task, of shape (parts, B)."""
        log_weights = torch.stack([part.log_weight for part in posterior], 1)
        return self.forest.by_task(log_weights.softmax(1)).T

    def posterior_mean(self, posterior: Sequence[Component]) -> Tensor:
        means = torch.stack([part.mean for part in posterior])
        shares = self.shares(posterior).unsqueeze(-1)
        return (shares * means).where(shares > 0, 0.0).sum(0)

    def posterior_moments(self, posterior: Sequence[Component]) -> tuple[Tensor, Tensor]:
        """The mean (B, D) and the covariance (B, D, D) of each task's weights."""
        mean = self.posterior_mean(posterior)
        covariance = mean.new_zeros(*mean.shape, mean.shape[-1])
        for share, part in zip(self.shares(posterior)[..., None, None], posterior, strict=True):
            second = part.covariance.dense() + outer(part.mean - mean, part.mean - mean)
            covariance += (share * second).where(share > 0, 0.0)
        return mean, covariance


def _with_shared_effects(solution: Solution, prior: Shifted, problem: Problem) -> Solution:
    """From the solution for the departures alone, the one for all the weights.

    The loss's gradient in the shared effects is the posterior's mean of the rows' own gradient.
    """
    (part,), bound = solution.posterior, problem.purpose == "bound"
    with torch.no_grad():
        mean, covariance = prior.moments(part.mean, part.covariance.dense())
        expected = problem.data.expected(mean, covariance, problem.noise, bound)

    def marginals() -> Marginals:
        assert part.marginals is not None
        shares, means, deviations = part.marginals()
        shares = shares[..., :1] + prior.padded(shares - shares[..., :1])  # Any do where u is 0.
        return Marginals(shares, prior.loc + prior.padded(means), prior.padded(deviations))

    follows = functools.partial(transfer, covariance, expected.hessian)
    moments = mean, Dense(covariance), part.noise_variance
    whole = Component(part.log_weight, *moments, follows, part.marginals and marginals)
    loss = linearized(solution.loss, prior.loc, expected.gradient)
    return Solution(loss, (whole,), solution.exact)


def _combinations(prior: Prior, like: Tensor, most: int) -> list[tuple[Tensor, Prior]]:
    """If each weight has one of a few scales, the log weight and Gaussian of every combination."""
    mixture, size = prior._gaussian_scales(), len(like)
    if mixture is None or not mixture.is_exact or len(mixture.scales) ** size > most:
        return []
    log_weights, scales = (x.reshape(len(x), -1).expand(-1, size) for x in mixture[:2])
    picks = torch.tensor(
        list(itertools.product(range(len(scales)), repeat=size)), device=like.device
    )
    center = center_and_spread(prior, like)[0]
    return [
        (log_weight, NestedGaussian(own.diag()[None], center))
        for log_weight, own in zip(
            log_weights.gather(0, picks).sum(1), scales.gather(0, picks), strict=True
        )
    ]


def moments_of(prior: Prior, size: int, finite: bool = False) -> tuple[Tensor, Tensor]:
    """For a prior on one flat vector on the host, the mean and each level's covariance.

    A wrapped prior, or a user's own, gives those of the nearest Gaussian. With `finite`, an
    infinite variance gives way to scale².
    """
    zeros = torch.zeros(size, dtype=torch.float64, device="cpu")
    if gaussian := GaussianPrior.of(prior, size):
        return gaussian.loc.contiguous(), gaussian.factors @ gaussian.factors.mT
    if parts := prior._mixture_parts():
        moments = zip(*(moments_of(part, size, finite) for _, part in parts), strict=True)
        means, covariances = map(torch.stack, moments)
        weights = torch.stack([log_weight for log_weight, _ in parts]).exp().view(-1, 1, 1, 1)
        mean = weights.flatten() @ means
        covariances[:, 0] += outer(means - mean, means - mean)
        return mean, (weights * covariances).sum(0)
    if isinstance(prior, Shifted):
        return prior.moments(*moments_of(prior.departures, len(prior.varying), finite))
    if (ratio := prior._variance_over_scale()) is not None:
        center, scale = center_and_spread(prior, zeros)
        return center, (scale.square() * (1 if finite and ratio == math.inf else ratio)).diag()[
            None
        ]
    nothing = Summaries(zeros.diag()[None], zeros[None], zeros[:1], zeros[:1])
    batch = Batch(np.zeros(1, int), nothing, Forest.of(np.zeros((1, 1), int), zeros.device))
    (unchanged,) = batch.solve(Population(prior), "bound").posterior
    return unchanged.mean[0], unchanged.covariance.dense()
