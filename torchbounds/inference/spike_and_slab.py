"""Q for a spike and slab: wᵢ = γᵢ uᵢ, with independent γᵢ ~ Bernoulli(πᵢ) and u ~ N(m, L Lᵀ).

For triangular L, each Lᵢᵢ² is a variance given the weights on one side, and is no more than the
variance given only those that are on. So KL(Q‖prior) is at most
Σᵢ kl(πᵢ ‖ 1 − spike) + πᵢ [E uᵢ²/(2 scale²) − ½ + ln(scale/Lᵢᵢ)]. With a diagonal L that is the
usual mean field, and where every πᵢ is 0 or 1 it is the full Gaussian on the weights that are on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbounds.inference.nesting import Sites
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Marginals, Solution
from torchbounds.inference.variational import Parameters, Problem, State, Variational
from torchbounds.numerics.algebra import diagonal, identity_like, inverse_root, outer, times

_CERTAIN = 30.0  # log odds


class _Slab(NamedTuple):
    log_odds: Tensor
    on: Tensor  # π
    squares: Tensor  # E uᵢ²
    pivots: Tensor  # Lᵢᵢ
    mean: Tensor  # E uᵢ


class UnderSpikeAndSlab(Variational):
    """Q's parameters are the likelihood's sites, and the log odds of π."""

    def __init__(self, problem: Problem, prior: Any, like: Tensor) -> None:
        super().__init__(problem, torch.zeros_like(like))
        self.prior = prior
        # A loss without a ceiling on its curvature needs a Gaussian Q, so each π is 0 or 1.
        self.gaussian = isinstance(problem.data, Rows) and problem.data.q == "gaussian"
        self.slab_precision = prior.scale.detach().expand_as(like) ** -2
        self.prior_odds = -prior.spike.detach().logit()

    def first(self, sites: Sites) -> Parameters:
        """Each weight's odds when all the others are on, by the Savage–Dickey ratio."""
        root = inverse_root(sites.precision + torch.diag_embed(self.slab_precision))[0]
        mean, variance = times(root.mT, times(root, sites.shift)), root.square().sum(-2)
        evidence = (mean.square() / variance + (variance * self.slab_precision).log()) / 2
        return *sites, (self.prior_odds + evidence).clamp(-_CERTAIN, _CERTAIN)

    def assess(self, parameters: Parameters) -> State:
        precision, shift, log_odds = parameters
        on = (log_odds > 0).double() if self.gaussian else log_odds.sigmoid()
        share, identity = on.clamp(min=1e-14).sqrt(), identity_like(precision)
        coupled = precision * outer(share, share).where(identity == 0, 1.0)
        root, half_log_det = inverse_root(coupled + identity * self.slab_precision)
        slab_mean = times(root.mT, times(root, share * shift)) / share
        factor = root.mT * outer(1 / share, share)
        slab_covariance = factor @ factor.mT
        second = slab_covariance + outer(slab_mean, slab_mean)
        slab = _Slab(log_odds, on, diagonal(second), diagonal(root), slab_mean)
        switching = torch.diag_embed(on * (1 - on) * slab.squares)
        mean, covariance = on * slab_mean, outer(on, on) * slab_covariance + switching
        expected, sites = self.expect(mean, covariance)
        products = sites.precision * second
        in_on = times(products, on) + diagonal(products) * (0.5 - on) - sites.shift * slab_mean
        wanted = (self.prior_odds - self._slab_kl(slab) - in_on).clamp(-_CERTAIN, _CERTAIN)
        loss = expected.loss + self._kl(slab) + 0 * half_log_det
        return State(loss, mean, covariance, expected, sites, (*sites, wanted), slab)

    def _slab_kl(self, slab: _Slab) -> Tensor:
        scale = self.prior.scale
        return (slab.squares / scale.square() - 1) / 2 + (scale / slab.pivots).log()

    def _kl(self, slab: _Slab) -> Tensor:
        on, off, spike = slab.on, 1 - slab.on, self.prior.spike
        choice = on.xlogy(on) + off.xlogy(off) - on * (-spike).log1p() - off * spike.log()
        return (choice + on * self._slab_kl(slab)).sum(-1)

    def metric(self, step: Parameters, others: list[Parameters], state: State) -> list[Tensor]:
        # Odds near certainty still count a little, or they could never come back.
        odds = state.details.log_odds
        push = (odds.sigmoid() - (odds + step[2]).sigmoid()).abs() * step[2].sign()
        sites = super().metric(step, others, state)
        return [x + (push * other[2]).sum(-1) for x, other in zip(sites, others, strict=True)]

    def marginals(self, state: State) -> Callable[[], Marginals]:
        slab, zeros = state.details, torch.zeros_like(state.mean)
        deviation = (slab.squares - slab.mean.square()).clamp(min=0).sqrt()
        pairs = (1 - slab.on, slab.on), (zeros, slab.mean), (zeros, deviation)
        return lambda: Marginals(*map(torch.stack, pairs))

    def solve(self, tolerance: Tensor | float) -> Solution:
        state = self.minimize(tolerance)
        kl = self._kl(state.details)
        return self.solution(state.loss + (kl - kl.detach()).nan_to_num(0.0), state)
