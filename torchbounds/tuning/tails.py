"""The maximum and the CVaR as weighted means whose weights an adversary picks.

Both are the largest Σ πᵣ bᵣ over weights π that sum to 1, with each πᵣ at most a cap: 1 for the
maximum, and shareᵣ/α for the CVaR. Subtracting (τ/2) Σ πᵣ²/capᵣ rounds off the kinks and moves
the value by at most τ/2. Then πᵣ = capᵣ · clamp((bᵣ − t)/τ, 0, 1) for one threshold t. Finding t
needs only sums over rows, so ranks never exchange rows, and none need hold all of its own.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.engine.ranks import Ranks

Pieces = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Gives one rank's bounds and their caps, a flat piece at a time, as often as it is called."""

FEWEST_HELD = 2**15  # bounds
_EDGES = 33
_NO_ENDS = torch.full((2,), -math.inf, dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class Criterion:
    """Which statistic of the rows' bounds is minimised: the mean, the maximum or a CVaR."""

    name: str
    tail: float | None  # None for the mean, and 0 for the maximum

    @classmethod
    def parse(cls, text: str) -> "Criterion":
        kind, _, level = str(text).strip().lower().partition(":")
        if kind in ("mean", "max") and not level:
            return cls(kind, None if kind == "mean" else 0.0)
        try:
            tail = float(level or 0.05)
        except ValueError:
            tail = math.nan
        if kind != "cvar" or not 0 < tail <= 1:
            raise ValueError(
                "objective must be 'mean', 'max' or 'cvar:SHARE', with the worst share of rows "
                f"above 0 and at most 1, as in 'cvar:0.05'; got {text!r}"
            )
        return cls(f"cvar:{tail:g}", None if tail == 1 else tail)

    def caps(self, shares: Tensor) -> Tensor:
        return (shares / self.tail).clamp(max=1) if self.tail else (shares > 0).double()


@dataclass(frozen=True)
class WorstWeights:
    """The weights π that the adversary picks, as a function of each bound and its cap.

    They mix those at two thresholds that are all but equal, which makes them sum to 1.
    """

    low: float
    high: float
    width: float
    mix: float
    near: Pieces  # the bounds that are not clearly above or below

    def weights(self, values: Tensor, caps: Tensor) -> Tensor:
        more, less = (_ramp(values, caps, t, self.width) for t in (self.low, self.high))
        return less + (more - less) * self.mix


def worst_weights(
    pieces: Pieces,
    smoothing: float,
    ranks: Ranks,
    guess: tuple[float, float] = (0.0, 0.0),
    room: int = FEWEST_HELD,
) -> WorstWeights | None:
    """The worst weights, or None if a bound is not finite.

    One pass over the pieces is enough if the threshold lies within the guess, and no more than
    `room` bounds do. Otherwise each pass narrows the range, until those within it fit.
    """
    width = max(smoothing, 1e-300)
    edges = np.linspace(*guess, _EDGES if guess[0] < guess[1] else 1).tolist()
    survey = _survey(pieces, edges, width, ranks, room)
    least, largest = ranks.max(survey.ends).tolist()
    if not math.isfinite(least + largest):
        return None
    passed = sum(mass >= 1 for mass in survey.masses)
    pieces = survey.near if 0 < passed < len(edges) else pieces
    bottom = math.nextafter(min(-least, edges[0]) - 2 * width, -math.inf)
    low, high = [bottom, *edges, max(largest, edges[-1])][passed : passed + 2]
    while high - low > max(1e-6 * width, 4 * math.ulp(max(abs(least), abs(largest)))):
        edges = np.linspace(low, high, _EDGES).tolist()
        survey = _survey(pieces, edges, width, ranks, room)
        passed = sum(mass >= 1 for mass in survey.masses[1:-1])
        pieces, (low, high) = survey.near, edges[passed : passed + 2]
    (above, below), near, _ = _survey(pieces, [low, high], width, ranks, room)
    mix = float(np.clip((1 - below) / (above - below), 0, 1)) if above > below else 0.0
    return WorstWeights(low, high, width, mix, near)


def likely_range(
    values: Tensor, caps: Tensor, smoothing: float, ranks: Ranks
) -> tuple[float, float]:
    """A guess for `worst_weights`, from this rank's part of a sample: four standard errors wide."""
    ends = _NO_ENDS
    if len(values):
        values, order = values.sort(descending=True)
        count = int((caps[order].cumsum(0) * ranks.size < 1).sum())
        margin = 4 * math.isqrt(count + 1)
        low, high = values[[min(count + margin, len(values) - 1), max(count - margin, 0)]].tolist()
        ends = torch.tensor([smoothing - low, high], dtype=torch.float64).nan_to_num(math.inf)
    low, high = ranks.max(ends).tolist()
    return (-low, high) if max(abs(low), abs(high)) < 1e300 else (0.0, 0.0)


def _ramp(values: Tensor, caps: Tensor, threshold: Tensor | float, width: float) -> Tensor:
    return (values - threshold).div_(width).clamp_(0, 1).mul_(caps)


class _Survey(NamedTuple):
    masses: list[float]  # Σ π over all ranks, with each edge as the threshold
    near: Pieces  # Within the edges these give the same sums, and they are fewer if they fit.
    ends: Tensor  # minus this rank's least bound, and its largest


def _survey(pieces: Pieces, edges: list[float], width: float, ranks: Ranks, room: int) -> _Survey:
    top, count, ends = edges[-1] + width, 1, _NO_ENDS.clone()
    masses, held = ends.new_zeros(len(edges)), None
    for values, caps in pieces():
        if held is None:  # Its first column stands for all the bounds above the edges.
            held = values.new_empty(2, room)
            held[0, 0], held[1, 0] = math.nextafter(top, math.inf), 0.0
            masses, ends, thresholds = masses.to(held), ends.to(held), held.new_tensor(edges)
        least, largest = values.aminmax()
        torch.maximum(ends, torch.stack([-least, largest]), out=ends)
        above = values > top
        held[1, 0] += (caps * above).sum()
        between = (~above & (values > edges[0])).nonzero()[:, 0]
        near = torch.stack([values[between], caps[between]])
        for block in near.split(room // 8, 1):
            masses += _ramp(block[0], block[1], thresholds[:, None], width).sum(1)
        if (count := count + len(between)) <= room:
            held[:, count - len(between) : count] = near
    if held is not None:
        masses += held[1, 0]
    fewer = pieces if held is None or count > room else lambda: [(held[0, :count], held[1, :count])]
    return _Survey(ranks.sum(masses).tolist(), fewer, ends.where(~ends.isnan(), math.inf))
