"""Choosing the method that suits a batch of tasks and a prior."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.linear import Exact, Summaries
from torchbounds.inference.nesting import Forest, Sites
from torchbounds.inference.records import Belief, Parameters, Purpose, Solution
from torchbounds.inference.rows import Rows
from torchbounds.inference.student import Solver, mix_scales
from torchbounds.inference.variational import Variational

FALLBACK_SCALE = 2.5


@dataclass(frozen=True, eq=False)
class Batch:
    """Whole groups of tasks, ready on a device."""

    tasks: np.ndarray  # their positions in the table's list
    data: Summaries | Rows
    forest: Forest
    memory: dict[int, Sites] = dataclasses.field(default_factory=dict)

    def solve(self, parameters: Parameters, purpose: Purpose, tolerance: float = 1e-10) -> Solution:
        """Only a search starts from earlier sites, so nothing else depends on what came before."""
        solver: Solver
        negligible = 1e-5  # far below what a Gaussian Q loses anyway
        one_level = len(parameters.factors) == 1
        if isinstance(self.data, Summaries) and one_level and parameters.family != "laplace":
            exact = Exact(self.data, parameters, purpose)
            solver = lambda stretch, _: exact(stretch)  # noqa: E731
            negligible = 1e-6 if purpose == "search" else 1e-10
        else:
            memory = self.memory if purpose == "search" else {}
            solver = Variational(self.data, self.forest, parameters, purpose, memory)
        if parameters.family == "student-t":
            size = len(parameters.loc)
            return mix_scales(solver, parameters.df, size, negligible, purpose != "search")
        return solver(1.0, tolerance)

    def solve_mixture(self, parameters: Parameters, fallback: float, purpose: Purpose) -> Solution:
        """Under the prior with weight 1 − fallback, and the wide Gaussian with the rest."""
        tuned = self.solve(parameters, purpose)
        if not fallback:
            return tuned
        wide = self.solve(isotropic(parameters, FALLBACK_SCALE), purpose)
        weights, parts = (math.log1p(-fallback), math.log(fallback)), (tuned, wide)
        beliefs = [
            belief._replace(log_weight=belief.log_weight + weight)
            for weight, part in zip(weights, parts, strict=True)
            for belief in part.beliefs
        ]
        loss = -torch.logaddexp(weights[0] - tuned.loss, weights[1] - wide.loss)
        return Solution(loss, beliefs=tuple(beliefs))

    def shares(self, beliefs: Sequence[Belief]) -> Tensor:
        """The posterior weight of each part for each task, of shape (parts, B)."""
        return self.forest.by_task(torch.stack([b.log_weight for b in beliefs], 1).softmax(1)).T

    def posterior_mean(self, beliefs: Sequence[Belief]) -> Tensor:
        means = torch.stack([belief.mean for belief in beliefs])
        return (self.shares(beliefs).unsqueeze(-1) * means).sum(0)


def isotropic(like: Parameters, scale: float) -> Parameters:
    """N(0, scale² I) for each task independently, with the same noise model."""
    factors = np.zeros_like(like.factors)
    factors[-1] = scale * np.eye(len(like.loc))
    return Parameters("gaussian", np.zeros_like(like.loc), factors, like.noise, like.spread)
