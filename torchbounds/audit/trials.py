"""Playing games against a small copy of a prior, and judging a bound by their regret."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbounds.audit.adversary import Adversary, comparators
from torchbounds.audit.games import Games
from torchbounds.audit.learners import FINE, FINEST, learner_for
from torchbounds.bounds.plan import row_axes
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.likelihoods import Linear
from torchbounds.numerics import records
from torchbounds.priors import Prior
from torchbounds.priors.fields import Declaration

_RESOLVED = 1e-3  # A regret counts if two quadratures agree to this share of it.
_ROUNDING = 1e-7
_LONGEST = {"linear": 10**9, "logistic": 10**4, "softmax": 10**4, "poisson": 10**3}


def small_copy(prior: Prior, tasks: int, features: int) -> Prior:
    """The prior on the first tasks or classes and the first features."""

    def first(name: str, value: Tensor, declared: Declaration) -> Tensor:
        value, axes = value.detach().cpu().double(), value.ndim - declared.stacked
        sizes = (
            [tasks * features] * 2 if declared.is_matrix else [tasks, features][2 - min(axes, 2) :]
        )
        index = (slice(None),) * declared.stacked + (0,) * (axes - len(sizes))
        return value[index + tuple(slice(size) for size in sizes)]

    return prior._map(first)._on_first_tasks(tasks)


@dataclasses.dataclass(frozen=True)
class Trials:
    """Games, their regrets and the regrets' quadrature errors, each for horizons × comparators."""

    prior: Prior
    design: Design
    games: Games
    horizons: list[int]
    regret: Tensor
    error: Tensor

    @property
    def theta(self) -> Tensor:
        flat = row_axes(self.prior, self.design) == 1
        return self.games.theta[:, 0] if flat else self.games.theta

    @entry_point
    def judge(self, bound: Callable[[Prior, Tensor, Design], Tensor]) -> dict[str, Any]:
        """Set bound(prior, θ, design) beside the regrets."""
        values = bound(self.prior, self.theta, self.design).view_as(self.regret)
        scale = self.regret.abs().clamp(min=1)
        resolved = self.error <= _RESOLVED * scale
        if not resolved.any():
            raise ValueError(
                "no trial's regret could be integrated accurately; try a shorter horizon"
            )
        violated = resolved & ~(self.regret - 3 * self.error - _ROUNDING * scale <= values)
        ratios = torch.where(resolved & (values > _ROUNDING), self.regret / values, 0.0)
        shown = int((violated.sum(0) + resolved.sum(0) + ratios.mean(0)).argmax())
        worst = int((ratios + violated).argmax())
        keep = resolved[:, shown]
        return {
            "violations": int(violated.sum()),
            "tightness": float(ratios.max()),
            "trials": int(resolved.sum()),
            "unresolved": int((~resolved).sum()),
            "closest": {
                "theta": self.theta[worst].tolist(),
                "horizon": int(self.games.counts[worst].sum()),
                "regret": float(self.regret.flatten()[worst]),
                "bound": float(values.flatten()[worst]),
                **{
                    name: getattr(self.games, name)[worst].tolist()
                    for name in ("inputs", "counts", "targets")
                },
            },
            "curve": {
                "theta": self.theta[shown].tolist(),
                "horizon": torch.tensor(self.horizons)[keep].tolist(),
                "regret": self.regret[keep, shown].tolist(),
                "bound": values[keep, shown].tolist(),
            },
        }


@entry_point
def play(
    prior: Prior,
    design: Design,
    shape: tuple[int, int],
    *,
    horizons: int = 6,
    count: int = 6,
    steps: int = 60,
    seed: int = 0,
) -> Trials:
    """Attack the learner on θ of shape (K, n), at horizons up to the design's.

    Where the design's values differ between rows or tasks, the largest is used. Where it has known
    inputs, the adversary picks others and the bound is told them. `Smooth` is played as linear.
    """
    prior, random = small_copy(prior, *shape), torch.Generator().manual_seed(seed)
    likelihood = design.likelihood
    if not likelihood._has_width_cost:
        likelihood = Linear(float(likelihood._curvature().max().clamp(min=1e-200)) ** -0.5)
    longest = max(1, min(int(design.horizon.max()), _LONGEST[likelihood.name]))
    lengths = sorted({round(longest ** (1 - i / max(1, horizons - 1))) for i in range(horizons)})
    theta = comparators(prior, shape, count, random).repeat(len(lengths), 1, 1)
    rounds = torch.tensor(lengths).repeat_interleave(count)
    radius = None if design.radius is None else float(design.radius.max())
    games = Adversary(theta, rounds, likelihood, radius, random).attack(prior, steps)
    with torch.no_grad():
        fine, finest = (
            torch.cat(
                [learner_for(prior, g, accuracy)(g) for g in map(games.one, range(len(theta)))]
            )
            for accuracy in (FINE, FINEST)
        )
    axes = row_axes(prior, design)
    asked = records.changed(
        design, horizon=rounds.double().view(-1, *(1,) * axes), likelihood=likelihood
    )
    if radius is not None:
        asked = Design.ball(asked.horizon, likelihood, radius)
    elif design.kind == "inputs":
        if likelihood._has_width_cost:
            x = games.each_input()
        else:  # Repeating an input adds to XᵀX exactly as stretching it does.
            x = games.inputs * games.counts.sqrt()[:, None, :, None]
        per_task = prior._event_axes == 2 and not likelihood._has_classes
        asked = Design.from_inputs(x if per_task else x[:, 0], likelihood)
    error = (fine - finest).abs().nan_to_num(math.inf)
    return Trials(prior, asked, games, lengths, finest.view(-1, count), error.view(-1, count))
