"""min over Gaussian Q of E_Q[loss] + KL(Q‖prior): Proposition 2.1, for any likelihood and nesting.

The best Q is the prior times one Gaussian site a task, whose precision and slope are the loss's
expected ones. Moving the sites that way is natural gradient descent. Every Q gives a valid bound,
so stopping early costs only tightness.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.inference import nesting, sampling
from torchbounds.inference.linear import Summaries
from torchbounds.inference.nesting import Forest, Level, Sites
from torchbounds.inference.records import (
    Belief,
    Expected,
    Parameters,
    Purpose,
    Slopes,
    Solution,
    leading,
    times,
)
from torchbounds.inference.rows import Rows
from torchbounds.numerics.special import LOG_2_PI, SQRT_2_OVER_PI, folded_mean

_MOST_STEPS = {"search": 100, "bound": 1000, "estimate": 200}
_SHORTEST_STEP = 1e-12


class _State(NamedTuple):
    loss: Tensor
    levels: list[Level]
    expected: Expected
    likelihood: Sites  # the loss's own sites at this Q
    wanted: Sites  # the same, with a Laplace prior's share


class Variational:
    """Solves for Q under any stretch of the prior. `memory` carries sites from call to call."""

    def __init__(
        self,
        data: Summaries | Rows,
        forest: Forest,
        parameters: Parameters,
        purpose: Purpose,
        memory: dict[int, Sites],
    ) -> None:
        self.data, self.forest, self.parameters = data, forest, parameters
        self.purpose, self.memory = purpose, memory
        self.loc, self.factors = parameters.on(forest.groups[0].device)

    def __call__(self, stretch: float, tolerance: Tensor | float) -> Solution:
        """The solution under stretch · L, with each group's loss within about `tolerance`."""
        factors, slot = self.factors * stretch, round(4 * math.log(stretch))
        state = self._minimize(*self._start(factors, slot), factors, tolerance)
        precision, shift = state.likelihood
        self.memory[slot] = Sites(precision, shift + precision @ self.loc)
        leaves, expected, forest = state.levels[-1], state.expected, self.forest
        if self.purpose == "search":
            evidence = [*(level.sites for level in state.levels[:-1]), state.likelihood]
            in_factors = [
                forest.by_group(nesting.factor_slopes(level, sites), depth)
                for depth, (level, sites) in enumerate(zip(state.levels, evidence, strict=True))
            ]
            slopes = Slopes(
                forest.by_group(expected.slope),
                torch.stack(in_factors, 1) * stretch,
                forest.by_group(expected.noise_slopes),
                torch.zeros_like(state.loss),
                self._information(state, factors),
            )
            return Solution(state.loss, slopes)
        loss = state.loss
        if self.purpose == "estimate" and isinstance(self.data, Rows) and len(factors) == 1:
            laplace = self.parameters.family == "laplace"
            loss = loss.fmin(sampling.estimate(self.data, leaves, self.loc, factors[0], laplace))
        belief = Belief(-loss, self.loc + leaves.mean, leaves.covariance, expected.noise_variance)
        return Solution(loss, beliefs=(belief,))

    def _information(self, state: _State, factors: Tensor) -> Tensor:
        levels = state.levels
        if self.parameters.family == "laplace":
            levels = nesting.propagate(state.likelihood, factors, self.forest)[0]
        found = [
            self.forest.by_group(nesting.information(level, factors[depth]), depth)
            for depth, level in enumerate(levels)
        ]
        return torch.stack(found, 1)

    def _start(self, factors: Tensor, slot: int) -> tuple[Sites, _State]:
        """The nearest remembered sites, or fresh ones for the groups where those overflow."""

        def centered(precision: Tensor, shift: Tensor) -> Sites:
            return Sites(precision, shift - precision @ self.loc)

        quadratic = isinstance(self.data, Summaries) and not self.parameters.spread
        if quadratic or not self.memory:
            sites = centered(*self.data.first_sites(self.parameters))
            return sites, self._assess(sites, factors)
        sites = centered(*self.memory[min(self.memory, key=lambda known: abs(known - slot))])
        state = self._assess(sites, factors)
        if bool((state.loss < 1e4).all()):
            return sites, state
        fresh = centered(*self.data.first_sites(self.parameters))
        sites = self._where(state.loss < self._assess(fresh, factors).loss, sites, fresh)
        return sites, self._assess(sites, factors)

    def _minimize(
        self, sites: Sites, state: _State, factors: Tensor, tolerance: Tensor | float
    ) -> _State:
        """Each group has its own step length, from the secant along its last step."""
        loss, current, step = state.loss, True, _difference(state.wanted, sites)
        gain, length = self._inner(step, step, state)[0], torch.ones_like(loss)
        for _ in range(_MOST_STEPS[self.purpose]):
            if not bool(((gain > tolerance) & (length > _SHORTEST_STEP) & loss.isfinite()).any()):
                break
            lengths = self.forest.by_task(length)
            trial = Sites(*(a + leading(lengths, b) * b for a, b in zip(sites, step, strict=True)))
            state = self._assess(trial, factors)
            following = _difference(state.wanted, trial)
            next_gain, overlap = self._inner(following, step, state)
            lower = state.loss <= loss + 1e-11 * (1 + loss.abs())
            growth = (gain / (gain - overlap).clamp(min=gain / 3)).nan_to_num(1.0).clamp(min=0.2)
            length = torch.where(lower, (length * growth).clamp(max=1), length / 4)
            loss, gain = torch.where(lower, state.loss, loss), torch.where(lower, next_gain, gain)
            if current := bool(lower.all()):
                sites, step = trial, following
            else:
                sites, step = self._where(lower, trial, sites), self._where(lower, following, step)
        return state if current else self._assess(sites, factors)

    def _assess(self, sites: Sites, factors: Tensor) -> _State:
        levels, kl = nesting.propagate(sites, factors, self.forest)
        leaves = levels[-1]
        mean, bound = self.loc + leaves.mean, self.purpose != "search"
        expected = self.data.expected(mean, leaves.covariance, self.parameters, bound)
        precision = expected.curvature
        wanted = likelihood = Sites(precision, times(precision, leaves.mean) - expected.slope)
        loss = self.forest.by_group(expected.loss) + kl
        if self.parameters.family == "laplace":
            excess, extra = _laplace_excess(leaves, factors[0].diagonal())
            loss, wanted = loss + excess, Sites(*map(torch.add, likelihood, extra))
        return _State(loss.nan_to_num(math.inf, math.inf), levels, expected, likelihood, wanted)

    def _inner(self, step: Sites, other: Sites, state: _State) -> tuple[Tensor, Tensor]:
        """⟨step, step⟩ and ⟨step, other⟩ in Q's Fisher metric, which is in nats."""
        mean, covariance = state.levels[-1].mean, state.levels[-1].covariance
        pushes = [sites.shift - times(sites.precision, mean) for sites in (step, other)]
        moved, bent = times(covariance, pushes[0]), covariance @ step.precision @ covariance
        own, overlap = (
            (push * moved).sum(-1) + (sites.precision * bent).sum((-2, -1)) / 2
            for push, sites in zip(pushes, (step, other), strict=True)
        )
        return self.forest.by_group(own), self.forest.by_group(overlap)

    def _where(self, chosen: Tensor, these: Sites, others: Sites) -> Sites:
        mask = self.forest.by_task(chosen)
        return Sites(*(a.where(leading(mask, a), b) for a, b in zip(these, others, strict=True)))


def _difference(left: Sites, right: Sites) -> Sites:
    return Sites(left.precision - right.precision, left.shift - right.shift)


def _laplace_excess(leaves: Level, scale: Tensor) -> tuple[Tensor, Sites]:
    """E ln(N(z)/Laplace(z)), which turns the Gaussian KL into the Laplace one, and its sites."""
    mean, variance = leaves.z_mean, leaves.z_root.square().sum(-2)
    width = variance.sqrt()
    excess = folded_mean(mean, width) + math.log(2) - (mean.square() + variance + LOG_2_PI) / 2
    bend = SQRT_2_OVER_PI * (-mean.square() / (2 * variance)).exp() / width
    shift = bend * mean - torch.erf(mean / (math.sqrt(2) * width))
    return excess.sum(-1), Sites(torch.diag_embed((bend - 1) / scale.square()), shift / scale)
