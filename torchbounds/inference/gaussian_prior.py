"""A Gaussian Q under a Gaussian prior, with any likelihood and nesting."""

import math

import torch
from torch import Tensor

from torchbounds.inference import nesting, sampling
from torchbounds.inference.nesting import Level, Sites
from torchbounds.inference.population import GaussianPrior
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Sensitivity, Solution, transfer
from torchbounds.inference.summaries import Summaries
from torchbounds.inference.variational import Parameters, Problem, State, Variational
from torchbounds.numerics.special import LOG_2_PI


class UnderGaussian(Variational):
    """Q ∝ prior × sites. It is the posterior itself for linear tasks with pooled noise."""

    def __init__(self, problem: Problem, prior: GaussianPrior, stretch: float) -> None:
        super().__init__(problem, prior.loc)
        self.prior, self.stretch, self.factors = prior, stretch, prior.factors.detach() * stretch

    def assess(self, parameters: Parameters) -> State:
        levels, kl = nesting.propagate(Sites(*parameters), self.factors, self.forest)
        mean, covariance = levels[-1].mean, levels[-1].covariance
        expected, sites = self.expect(mean, covariance)
        loss = self.forest.by_group(expected.loss) + kl
        return State(loss, mean, covariance, expected, sites, sites, levels)

    def solve(self, tolerance: Tensor | float) -> Solution:
        data, forest, noise, purpose, _ = self.problem
        state = self.minimize(tolerance, round(4 * math.log(self.stretch)))
        levels, loss = state.details, state.loss
        in_loc = forest.by_group(state.expected.gradient)
        if self.searching:
            evidence = [*(level.sites for level in levels[:-1]), state.sites]
            in_factors = self._by_group(list(map(nesting.factor_gradients, levels, evidence)))
            loss = self.prior.with_gradients(loss, in_loc, in_factors * self.stretch)
        elif purpose == "estimate" and isinstance(data, Rows) and len(levels) == 1:
            loss = loss.fmin(self._estimate(data, levels[0]))

        def sensitivity() -> Sensitivity:
            information = list(map(nesting.information, levels, self.factors))
            return Sensitivity(-in_loc, self._by_group(information))

        exact = isinstance(data, Summaries) and not noise.spread
        return self.solution(loss, state)._replace(exact=exact, sensitivity=sensitivity)

    def transfer(self, state: State) -> Tensor:
        pairs = zip(state.details, self.factors, strict=True)
        steps = [transfer(x @ x.T, nesting.information(level, x)) for level, x in pairs]
        found = steps[0]
        for step, parent in zip(steps[1:], self.forest.parents, strict=True):
            found = step @ found[parent]
        return found

    def _by_group(self, levels: list[Tensor]) -> Tensor:
        return torch.stack([self.forest.by_group(x, depth) for depth, x in enumerate(levels)], 1)

    def _estimate(self, data: Rows, leaves: Level) -> Tensor:
        def weights_and_log_prior(z: Tensor) -> tuple[Tensor, Tensor]:
            return self.center + z @ self.factors[0].T, -(z.square() + LOG_2_PI).sum(-1) / 2

        return sampling.estimate(data, leaves.z_mean, leaves.z_root, weights_and_log_prior)
