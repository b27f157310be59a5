"""A Gaussian Q under any prior, of which only the KL from a diagonal Gaussian is known.

If the prior's weights are independent, Q is full: its KL is that of its marginals, plus their
mutual information. Otherwise Q is diagonal. Each term is at least 0, so none cancels another.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.inference.independent import marginals_under
from torchbounds.inference.nesting import Sites
from torchbounds.inference.solution import Marginals, Solution
from torchbounds.inference.variational import Parameters, Problem, State, Variational
from torchbounds.kernels import dispatch
from torchbounds.numerics.algebra import diagonal, inverse_root, times
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.priors.common.routes import kl_by_route


class UnderAnyPrior(Variational):
    """Q's parameters are its whole precision and shift."""

    longest_step = 4.0  # A prior that is not log-concave has saddles, which full steps crawl past.

    def __init__(self, problem: Problem, prior: Prior, like: Tensor) -> None:
        self.moving_center, self.moving_unit = center_and_spread(prior, like)
        super().__init__(problem, self.moving_center)
        self.prior, self.fixed = prior, prior._map(lambda name, value, _: value.detach())
        self.unit, self.tabulated = self.moving_unit.detach(), True

    def _kl(self, prior: Prior, mean: Tensor, deviation: Tensor) -> Tensor:
        with dispatch.at_any_size() if self.tabulated else dispatch.using("reference"):
            return kl_by_route(prior, mean, deviation, repeated=True)

    def first(self, sites: Sites) -> Parameters:
        """Weights that stand clear of the prior start free, as a heavy tail would leave them."""
        (precision, shift), own = sites, diagonal(sites.precision)
        faint = torch.where(own > 0, 1e-3 * own, math.inf).minimum(self.unit**-2)
        root = inverse_root(precision + torch.diag_embed(faint))[0]
        excess = times(root.mT, times(root, shift)).square() - 4 * root.square().sum(-2)
        variance = self.unit.square() + excess.nan_to_num(0.0).clamp(min=0)
        return precision + torch.diag_embed(1 / variance), shift

    def assess(self, parameters: Parameters) -> State:
        precision, shift = parameters
        root, half_log_det = inverse_root(precision)
        covariance = root.mT @ root
        mean, deviation = times(covariance, shift), diagonal(covariance).sqrt()
        dependence = (deviation.log().sum(-1) + half_log_det).clamp(min=0)
        if not self.prior.factorized:
            deviation = diagonal(precision).rsqrt()
            covariance, dependence = torch.diag_embed(deviation.square()), 0 * half_log_det
        expected, sites = self.expect(mean, covariance)
        with torch.enable_grad():
            inputs = [x.clone().requires_grad_() for x in (self.center + mean, deviation)]
            kl = self._kl(self.fixed, *inputs)
            in_mean, in_deviation = torch.autograd.grad(kl.sum(), inputs, materialize_grads=True)
        own = (in_deviation + 1 / deviation) / deviation
        wanted = sites.precision + torch.diag_embed(own), sites.shift + own * mean - in_mean
        loss = expected.loss + kl.detach() + dependence
        return State(loss, mean, covariance, expected, sites, wanted, root)

    def solve(self, tolerance: Tensor | float) -> Solution:
        state = self.minimize(tolerance)
        if not state.loss.isfinite().all():  # A table has a limited range.
            self.tabulated = False
            state = self.minimize(tolerance)
        is_tracked = self.searching and torch.is_grad_enabled()
        return self.solution(self._with_gradients(state) if is_tracked else state.loss, state)

    def marginals(self, state: State) -> Callable[[], Marginals] | None:
        """Take the prior's Gaussian share out of each weight's Q, and put the prior itself in."""
        if not self.prior.factorized:
            return None
        prior_precision = diagonal(state.wanted[0] - state.sites.precision)
        prior_shift = state.wanted[1] - state.sites.shift
        variance = diagonal(state.covariance)
        precision = 1 / variance - prior_precision
        seen = precision > 1e-6 / variance
        estimate = ((state.mean / variance - prior_shift) / precision).where(seen, 0.0)
        return marginals_under(self.fixed, self.center + estimate, precision.where(seen, 0.0))

    def _with_gradients(self, state: State) -> Tensor:
        """Q moves with the prior's centre and spread, so its errors stay out of the gradient."""
        ratio, expected = self.moving_unit / self.unit, state.expected
        mean = self.moving_center + ratio * state.mean
        pull = diagonal(expected.hessian @ state.covariance)
        kl = self._kl(self.prior, mean, ratio * diagonal(state.covariance).sqrt())
        change = (expected.gradient * mean + pull * ratio).sum(-1) + kl
        return state.loss + (change - change.detach()).nan_to_num(0.0)
