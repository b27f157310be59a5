"""Choosing the method that suits a batch of tasks and a prior."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference import independent
from torchbounds.inference.any_prior import UnderAnyPrior
from torchbounds.inference.exact import Exact
from torchbounds.inference.gaussian_prior import UnderGaussian
from torchbounds.inference.nesting import Forest, Sites
from torchbounds.inference.population import GaussianPrior, Population
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Component, Purpose, Solution, is_search, mixed
from torchbounds.inference.spike_and_slab import UnderSpikeAndSlab
from torchbounds.inference.student_t import Solver, mix_scales
from torchbounds.inference.summaries import Summaries
from torchbounds.inference.variational import Problem
from torchbounds.priors import Mixture, Prior, SpikeAndSlab, StudentT
from torchbounds.priors.base import center_and_spread


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Whole groups of tasks, ready on a device."""

    tasks: np.ndarray  # their positions in the table's list
    data: Summaries | Rows
    forest: Forest
    memory: dict[tuple[int, ...], dict[int, Sites]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    def solve(self, population: Population, purpose: Purpose, tolerance: float = 1e-10) -> Solution:
        """Each group's log-loss or a bound on it, for a prior on one flat vector on this device.

        Only a search starts from earlier sites, so nothing else depends on what came before.
        """
        problem = Problem(self.data, self.forest, population.noise, purpose, {})
        return self._solve(population.prior, problem, tolerance, ())

    def _solve(
        self, prior: Prior, problem: Problem, tolerance: float, path: tuple[int, ...]
    ) -> Solution:
        data, searching = self.data, is_search(problem.purpose)
        problem = problem._replace(memory=self.memory[path] if searching else {})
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
            return mix_scales(solver, prior.df, data.size, negligible, not searching)
        if isinstance(data, Summaries) and independent.applies(prior, data, problem.noise):
            return independent.solve_each_weight(prior, data, problem.noise)
        if isinstance(prior, SpikeAndSlab):
            return UnderSpikeAndSlab(problem, prior, like).solve(tolerance)
        return UnderAnyPrior(problem, prior, like).solve(tolerance)

    def _gaussian(self, prior: GaussianPrior, problem: Problem, stretched: bool = False) -> Solver:
        if isinstance(self.data, Summaries) and len(prior.factors) == 1:
            exact = Exact(self.data, prior, problem.noise, problem.purpose, stretched)
            return lambda stretch, _: exact(stretch)
        return lambda stretch, tolerance: UnderGaussian(problem, prior, stretch).solve(tolerance)

    def shares(self, posterior: Sequence[Component]) -> Tensor:
        """The weight of each part for each task, of shape (parts, B)."""
        log_weights = torch.stack([part.log_weight for part in posterior], 1)
        return self.forest.by_task(log_weights.softmax(1)).T

    def posterior_mean(self, posterior: Sequence[Component]) -> Tensor:
        means = torch.stack([part.mean for part in posterior])
        shares = self.shares(posterior).unsqueeze(-1)
        return (shares * means).where(shares > 0, 0.0).sum(0)
