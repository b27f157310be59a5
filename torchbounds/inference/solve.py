"""Choosing the method that suits a batch of tasks and a prior."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference import independent
from torchbounds.inference.any_prior import UnderAnyPrior
from torchbounds.inference.exact import Exact
from torchbounds.inference.gaussian_prior import UnderGaussian
from torchbounds.inference.nesting import Forest, Sites
from torchbounds.inference.population import GaussianPrior, NestedGaussian, Noise, Population
from torchbounds.inference.quadrature import Proposal
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Component, Purpose, Solution, is_search, mixed
from torchbounds.inference.spike_and_slab import UnderSpikeAndSlab
from torchbounds.inference.student_t import Solver, mix_scales
from torchbounds.inference.summaries import Summaries
from torchbounds.inference.variational import Problem
from torchbounds.numerics.algebra import add_up, outer, times
from torchbounds.priors import Mixture, Prior, SpikeAndSlab, StudentT
from torchbounds.priors.base import center_and_spread

# The most Gaussians to solve one by one, in place of approximating their mixture.
_MOST_COMBINATIONS = {Summaries: 256, Rows: 16}
_WIDE = 10.0  # a standard deviation of each feature's term in a logit or a log rate


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Whole groups of tasks, ready on a device."""

    tasks: np.ndarray  # their positions in the table's list
    data: Summaries | Rows
    forest: Forest
    # If the data differ under the second part of the prior's mixture, as remembered tasks' do.
    data_under_fallback: Rows | None = None
    memory: dict[tuple[int, ...], dict[int, Sites]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    proposals: dict[tuple[int, ...], dict[int, Proposal | None]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    def solve(
        self,
        population: Population,
        purpose: Purpose,
        tolerance: float = 1e-10,
        integrate: bool = False,
    ) -> Solution:
        """Each group's log-loss or a bound on it, for a prior on one flat vector on this device.

        Only a search starts from earlier sites, so nothing else depends on what came before.
        With `integrate`, a search gets the log-loss by quadrature wherever it would get a bound
        under a Gaussian. The first such call places the nodes, and later ones keep them.
        """
        problem = Problem(
            self.data, self.forest, population.noise, purpose, {}, {} if integrate else None
        )
        return self._solve(population.prior, problem, tolerance, ())

    def _solve(
        self, prior: Prior, problem: Problem, tolerance: float, path: tuple[int, ...]
    ) -> Solution:
        if path == (1,) and self.data_under_fallback is not None:
            problem = problem._replace(data=self.data_under_fallback)
        data, searching = problem.data, is_search(problem.purpose)
        problem = problem._replace(memory=self.memory[path] if searching else {})
        if problem.proposals is not None:
            problem = problem._replace(proposals=self.proposals[path])
        apart = problem._replace(purpose="search") if searching else problem
        like = torch.empty(data.size, dtype=torch.float64, device=self.forest.groups[0].device)
        if isinstance(prior, Mixture):
            parts = enumerate(prior.components)
            found = [self._solve(part, apart, tolerance, (*path, index)) for index, part in parts]
            return mixed(list(prior._log_weights().flatten()), found)
        if gaussian := GaussianPrior.of(prior, data.size):
            return self._gaussian(gaussian, problem)(1.0, tolerance)
        if isinstance(prior, StudentT):
            loc, scale = center_and_spread(prior, like)
            solver = self._gaussian(GaussianPrior(loc, scale.diag()[None], True), apart, True)
            # For a Gaussian Q, this is far below what it loses anyway.
            negligible = 1e-5 if isinstance(data, Rows) else 1e-6 if searching else 1e-10
            least = (
                data.least_loss(problem.noise) if isinstance(data, Summaries) else self._least_loss
            )
            return mix_scales(solver, prior.df, data.size, least, negligible, not searching)
        if isinstance(data, Summaries) and independent.applies(prior, data, problem.noise):
            return independent.solve_each_weight(prior, data, problem.noise)
        if combinations := _combinations(prior, like, _MOST_COMBINATIONS[type(data)]):
            found = [
                self._solve(gaussian, apart, tolerance, (*path, index))
                for index, (_, gaussian) in enumerate(combinations)
            ]
            return mixed([log_weight for log_weight, _ in combinations], found)
        if isinstance(prior, SpikeAndSlab):
            return UnderSpikeAndSlab(problem, prior, like).solve(tolerance)
        return UnderAnyPrior(problem, prior, like).solve(tolerance)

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
        loss, gradient, hessian, *_ = data.expected(mean, covariance, Noise(), True, True)
        rows = add_up((data.weight > 0).sum(1).double(), data.owner, data.tasks)
        shape = Summaries.of_sites(hessian, times(hessian, mean) - gradient, rows)
        # The height decides how the parts of a mixture share a task.
        missing = loss - shape.expected(mean, covariance, Noise(), True, True).loss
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
