"""A Gaussian Q under a Gaussian prior, with any likelihood and nesting."""

import dataclasses
import math

import torch
from torch import Tensor

from torchbounds.inference import nesting, quadrature
from torchbounds.inference.few_varying import varying_columns
from torchbounds.inference.nesting import Sites
from torchbounds.inference.population import GaussianPrior, Shifted
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Sensitivity, Solution
from torchbounds.inference.summaries import Summaries
from torchbounds.inference.variational import Parameters, Problem, State, Variational

_PROPOSAL_TOLERANCE = 1e-6  # nats a group. The nodes need only lie about right.
_LONG = 30  # rows for each weight, beyond which a posterior is as good as Gaussian


class UnderGaussian(Variational):
    """Q ∝ prior × sites. It is the posterior itself for linear tasks with pooled noise."""

    def __init__(self, problem: Problem, prior: GaussianPrior, stretch: float) -> None:
        super().__init__(problem, prior.loc)
        self.varying = few = varying_columns(prior.factors * stretch, problem.noise.level)
        if few is not None:
            prior = GaussianPrior(prior.loc, prior.factors[..., few])
            self.varying = varying_columns(prior.factors.mT * stretch, problem.noise.level)
        self.prior, self.stretch, self.factors = prior, stretch, prior.factors.detach() * stretch
        self.slot = round(4 * math.log(stretch))  # Nearly equal stretches share their sites.

    @torch.no_grad()
    def minimize(self, tolerance: Tensor | float, slot: int = 0) -> State:
        """If few weights vary, Q is sought for those alone, and the rest only shift each row."""
        data, varying = self.problem.data, self.varying
        if varying is None or (isinstance(data, Rows) and data.predictors > 1):
            return super().minimize(tolerance, slot)
        fixed = self.center.index_fill(0, varying, 0.0)
        smaller = self.problem._replace(data=data.with_only(varying, fixed))
        prior = GaussianPrior(self.center[varying], self.factors[:, varying])
        best = UnderGaussian(smaller, prior, 1.0).minimize(tolerance, slot)
        mean, covariance = Shifted(0 * fixed, varying, ()).moments(best.mean, best.covariance)
        expected, sites = self.expect(mean, covariance)
        levels = nesting.propagate(sites, self.factors, self.forest, varying)[0]
        return State(best.loss, mean, covariance, expected, sites, sites, levels)

    def assess(self, parameters: Parameters) -> State:
        levels, kl = nesting.propagate(Sites(*parameters), self.factors, self.forest)
        mean, covariance = levels[-1].mean, levels[-1].covariance
        expected, sites = self.expect(mean, covariance)
        loss = self.forest.by_group(expected.loss) + kl
        return State(loss, mean, covariance, expected, sites, sites, levels)

    def solve(self, tolerance: Tensor | float) -> Solution:
        data, forest, noise, *_ = self.problem
        if self.problem.proposals is not None and isinstance(data, Rows):
            if (proposal := self._proposal(data, tolerance)) is not None:
                factors = self.prior.factors * self.stretch
                return Solution(
                    quadrature.log_loss(data, forest, self.prior.loc, factors, proposal)
                )
            if data.entries < _LONG * data.tasks * data.size:
                self.problem = self.problem._replace(data=dataclasses.replace(data, q="best"))
        state = self.minimize(tolerance, self.slot)
        levels, loss = state.details, state.loss
        in_loc = forest.by_group(state.expected.gradient)
        if self.searching:
            evidence = [*(level.sites for level in levels[:-1]), state.sites]
            in_factors = self._by_group(list(map(nesting.factor_gradients, levels, evidence)))
            loss = self.prior.with_gradients(loss, in_loc, in_factors * self.stretch)

        def sensitivity() -> Sensitivity:
            information = list(map(nesting.information, levels, self.factors))
            return Sensitivity(-in_loc, self._by_group(information))

        exact = isinstance(data, Summaries) and not noise.spread
        loss, posterior, *_ = self.solution(loss, state)
        return Solution(loss, () if self.searching else posterior, exact, sensitivity)

    def _proposal(self, data: Rows, tolerance: Tensor | float) -> quadrature.Proposal | None:
        """Where the quadrature's nodes lie, or None if too many weights vary for one."""
        proposals = self.problem.proposals
        assert proposals is not None
        if self.slot not in proposals:
            best = self.minimize(tolerance + _PROPOSAL_TOLERANCE, self.slot)
            precision, shift = best.sites
            sites = Sites(precision, shift + precision @ self.center)
            proposals[self.slot] = quadrature.propose(
                data, self.forest, self.center, self.factors, sites, best.details
            )
        return proposals[self.slot]

    def transfer(self, state: State, moves: Tensor) -> Tensor:
        for depth, (level, factor) in enumerate(zip(state.details, self.factors, strict=True)):
            moves = moves[self.forest.parents[depth - 1]] if depth else moves
            moves = moves - factor @ (factor.T @ nesting.information(level, factor) @ moves)
        return moves

    def _by_group(self, levels: list[Tensor]) -> Tensor:
        return torch.stack([self.forest.by_group(x, depth) for depth, x in enumerate(levels)], 1)
