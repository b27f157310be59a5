"""min over Q of E_Q[loss] + KL(Q‖prior): Proposition 2.1, by natural gradient descent.

The best Gaussian Q has the loss's expected Hessian in its precision, and its expected gradient in
its shift. So Q is held as one Gaussian site a task, and each step moves the sites that way. Every
Q gives a valid bound, so stopping early costs only tightness.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbounds.devices import is_cheap_to_read, is_time_to_look
from torchbounds.inference.nesting import Forest, Sites
from torchbounds.inference.population import Noise, linearized
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import (
    Component,
    Expected,
    Marginals,
    Purpose,
    Solution,
    transfer,
)
from torchbounds.inference.summaries import Summaries
from torchbounds.numerics.algebra import leading, times
from torchbounds.priors.common.covariance import Dense

Parameters = tuple[Tensor, ...]
"""Q's, with a row for each task. The first two are a precision and a shift."""

_MOST_STEPS = {"search": 100, "total": 100, "bound": 1000}
_SHORTEST_STEP = 1e-12


class Problem(NamedTuple):
    data: Summaries | Rows
    forest: Forest
    noise: Noise
    purpose: Purpose
    memory: dict[int, Sites]  # the likelihood's sites from earlier solves, about w = 0
    # Where the nodes of a numerical integral lie. None keeps a search to the bound.
    proposals: dict[int, Any] | None = None

    def by_group(self) -> "Problem":
        """A mixture needs each group's own loss under each of its parts."""
        return self._replace(purpose="search") if self.purpose == "total" else self


class State(NamedTuple):
    """One Q, assessed. Its mean and sites are of v = w − center."""

    loss: Tensor
    mean: Tensor
    covariance: Tensor
    expected: Expected
    sites: Sites  # the likelihood's own
    wanted: Parameters  # where a full step leads
    details: Any


class Variational:
    """The descent. A subclass says what Q is for its kind of prior."""

    longest_step = 1.0

    def __init__(self, problem: Problem, center: Tensor) -> None:
        self.problem, self.forest, self.center = problem, problem.forest, center.detach()
        self.searching = problem.purpose != "bound"

    def first(self, sites: Sites) -> Parameters:
        """Where to start, given sites for the likelihood."""
        return sites

    def assess(self, parameters: Parameters) -> State:
        raise NotImplementedError

    def expect(self, mean: Tensor, covariance: Tensor) -> tuple[Expected, Sites]:
        data, noise = self.problem.data, self.problem.noise
        expected = data.expected(self.center + mean, covariance, noise, not self.searching)
        return expected, Sites(expected.hessian, times(expected.hessian, mean) - expected.gradient)

    @torch.no_grad()
    def minimize(self, tolerance: Tensor | float, slot: int = 0) -> State:
        """The best Q, to about `tolerance` in each group. `slot` files its sites in memory."""
        state = self._descend(*self._start(slot), tolerance)
        precision, shift = state.sites
        self.problem.memory[slot] = Sites(precision, shift + precision @ self.center)
        return state._replace(loss=state.loss.nan_to_num(math.inf, math.inf))

    def solution(self, loss: Tensor, state: State) -> Solution:
        expected = state.expected
        loss = linearized(loss, self.problem.noise.tracked, self.forest.by_group(expected.in_noise))
        moments = self.center + state.mean, Dense(state.covariance)
        follows = functools.partial(self.transfer, state)
        part = Component(
            -loss.detach(), *moments, expected.noise_variance, follows, self.marginals(state)
        )
        return Solution(loss, (part,))

    def marginals(self, state: State) -> Callable[[], Marginals] | None:
        """Each weight's own posterior, if Q's Gaussian would misrepresent it."""
        return None

    def transfer(self, state: State, moves: Tensor) -> Tensor:
        return transfer(state.covariance, state.sites.precision, moves)

    def _start(self, slot: int) -> tuple[Parameters, State]:
        """The nearest remembered sites, or fresh ones for the groups where those overflow."""
        data, noise, memory = self.problem.data, self.problem.noise, self.problem.memory

        # Sites from a solve in which other weights varied are of no use.
        memory = {at: x for at, x in memory.items() if x.shift.shape[-1] == len(self.center)}

        def start(precision: Tensor, shift: Tensor) -> Parameters:
            return self.first(Sites(precision, shift - precision @ self.center))

        if not memory or (isinstance(data, Summaries) and not noise.spread):
            fresh = start(*data.first_sites(noise))
            return fresh, self.assess(fresh)
        known = start(*memory[min(memory, key=lambda other: abs(other - slot))])
        state = self.assess(known)
        if (state.loss < 1e4 + 100 * data.longest).all():
            return known, state
        fresh = start(*data.first_sites(noise))
        chosen = self._where(state.loss < self.assess(fresh).loss, known, fresh)
        return chosen, self.assess(chosen)

    def _descend(self, here: Parameters, state: State, tolerance: Tensor | float) -> State:
        """Each group has its own step length, from the secant along its last step."""
        loss, step = state.loss.nan_to_num(math.inf, math.inf), _difference(state.wanted, here)
        gain, length = self._products(step, step, state)[0], torch.ones_like(loss)
        device, is_current = loss.device, True
        for taken in range(_MOST_STEPS[self.problem.purpose]):
            unfinished = (gain > tolerance) & (length > _SHORTEST_STEP) & loss.isfinite()
            if is_time_to_look(taken, device) and not unfinished.any():
                break
            lengths = self.forest.by_task(length)
            trial = tuple(a + leading(lengths, b) * b for a, b in zip(here, step, strict=True))
            state = self.assess(trial)
            following = _difference(state.wanted, trial)
            next_gain, overlap = self._products(following, step, state)
            lower = state.loss <= loss + 1e-11 * (1 + loss.abs())
            growth = (gain / (gain - overlap).clamp(min=gain / 3)).nan_to_num(1.0).clamp(min=0.2)
            length = torch.where(lower, (length * growth).clamp(max=self.longest_step), length / 4)
            loss, gain = torch.where(lower, state.loss, loss), torch.where(lower, next_gain, gain)
            if is_current := is_cheap_to_read(device) and bool(lower.all()):
                here, step = trial, following
            else:
                here, step = self._where(lower, trial, here), self._where(lower, following, step)
        return state if is_current else self.assess(here)

    def metric(self, step: Parameters, others: list[Parameters], state: State) -> list[Tensor]:
        """Each task's ⟨step, other⟩ in Q's Fisher metric, which is in nats."""
        covariance = state.covariance
        pushes = [shift - times(precision, state.mean) for precision, shift, *_ in (step, *others)]
        moved, stretched = times(covariance, pushes[0]), covariance @ step[0] @ covariance
        return [
            (push * moved).sum(-1) + (other[0] * stretched).sum((-2, -1)) / 2
            for push, other in zip(pushes[1:], others, strict=True)
        ]

    def _products(self, step: Parameters, other: Parameters, state: State) -> list[Tensor]:
        return [self.forest.by_group(x) for x in self.metric(step, [step, other], state)]

    def _where(self, chosen: Tensor, these: Parameters, others: Parameters) -> Parameters:
        mask = self.forest.by_task(chosen)
        return tuple(a.where(leading(mask, a), b) for a, b in zip(these, others, strict=True))


def _difference(left: Parameters, right: Parameters) -> Parameters:
    return tuple(map(torch.sub, left, right))
