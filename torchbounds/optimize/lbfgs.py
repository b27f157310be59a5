"""L-BFGS inside a box, in float64 on the host, with a strong Wolfe line search."""

import collections
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

_LONGEST_STEP = 4.0
_FIRST_SHARE = 0.03  # of Newton's step, while the curvature is only a guess
_TRIALS = 30


@dataclass(frozen=True)
class Point:
    """A function's value and gradient at x. `parts` holds any numbers to log beside them."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    parts: dict[str, float] = field(default_factory=dict)

    @property
    def usable(self) -> bool:
        return math.isfinite(self.value) and bool(np.isfinite(self.gradient).all())


Function = Callable[[np.ndarray], Point]


@dataclass(frozen=True)
class Box:
    """The limits of a search, and what is known of the objective before it starts."""

    low: np.ndarray
    high: np.ndarray
    inverse_curvature: np.ndarray  # how flat the objective is expected to be along each axis
    noise: float = 1e-12  # Changes in the objective below this many of its units may be rounding.
    relative: bool = True  # whether that unit is the objective's own value, or else 1

    def unit(self, point: Point) -> float:
        """What changes in the objective are measured in."""
        return abs(point.value) if self.relative else 1.0

    @classmethod
    def unbounded(cls, size: int) -> "Box":
        return cls(np.full(size, -math.inf), np.full(size, math.inf), np.ones(size))

    @classmethod
    def joined(cls, boxes: list["Box"]) -> "Box":
        sides = zip(*((x.low, x.high, x.inverse_curvature) for x in boxes), strict=True)
        low, high, inverse_curvature = map(np.concatenate, sides)
        return cls(low, high, inverse_curvature)

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)

    def inward(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The direction without the parts that would leave the box at once."""
        blocked = np.where(direction > 0, x >= self.high, x <= self.low)
        return np.where(blocked, 0.0, direction)

    def only(self, axes: slice | np.ndarray, x: np.ndarray) -> "Box":
        """The box with all other axes pinned where they are."""
        low, high = x.copy(), x.copy()
        low[axes], high[axes] = self.low[axes], self.high[axes]
        return replace(self, low=low, high=high)

    def steepness(self, point: Point) -> float:
        """The largest slope downhill and inside the box, in units of the expected curvature."""
        downhill = self.inward(point.x, -point.gradient)
        return float(np.abs(downhill * np.sqrt(self.inverse_curvature)).max(initial=0.0))


class Curvature:
    """Recent steps and the changes of gradient along them, from which the Hessian is estimated."""

    def __init__(self, size: int) -> None:
        length = int(np.clip(2**23 // max(size, 1), 6, 60))
        self.pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(
            maxlen=length
        )

    def remember(self, step: np.ndarray, change: np.ndarray) -> None:
        if step @ change > 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            self.pairs.append((step, change))

    def solve(self, vector: np.ndarray, inverse_curvature: np.ndarray) -> np.ndarray:
        shares = []
        for step, change in reversed(self.pairs):
            shares.append(step @ vector / (step @ change))
            vector = vector - shares[-1] * change
        step, change = self.pairs[-1]
        vector = (
            vector * inverse_curvature * (step @ change) / (change @ (inverse_curvature * change))
        )
        for (step, change), share in zip(self.pairs, reversed(shares), strict=True):
            vector = vector + step * (share - change @ vector / (step @ change))
        return vector


def descend(
    function: Function, point: Point, box: Box, curvature: Curvature, flat: Callable[[Point], bool]
) -> Iterator[Point]:
    """Yield ever lower points, until one is `flat` or no step downhill makes progress."""
    idle = 0
    while not flat(point) and idle < 4:
        downhill = box.inward(point.x, -point.gradient)
        if not downhill.any():
            return
        if curvature.pairs:
            pinned = (downhill == 0) & (point.gradient != 0)
            direction = np.where(
                pinned, 0.0, box.inward(point.x, curvature.solve(downhill, box.inverse_curvature))
            )
        else:
            direction = downhill * box.inverse_curvature
            share = 3 / max(abs(point.value), 1e-300) if box.relative else _FIRST_SHARE
            length = min(0.5, share * np.abs(direction).max())
            direction = direction * (length / np.abs(direction).max())
        following = _line_search(function, point, direction, box)
        if following is None:
            if not curvature.pairs:
                return
            curvature.pairs.clear()
            continue
        step = following.x - point.x
        curvature.remember(step, np.where(step == 0, 0.0, following.gradient - point.gradient))
        gained = point.value - following.value > box.noise * box.unit(point)
        idle = 0 if gained or box.steepness(following) < box.steepness(point) / 2 else idle + 1
        point = following
        yield point


def _line_search(function: Function, start: Point, direction: np.ndarray, box: Box) -> Point | None:
    first_slope = float(start.gradient @ direction)
    if not first_slope < 0:
        return None
    longest = _LONGEST_STEP / np.abs(direction).max()
    low, low_slope, high, high_slope = 0.0, first_slope, math.inf, math.nan
    length, best, noise = min(1.0, longest), None, box.noise * box.unit(start)
    for tried in range(_TRIALS):
        trial = function(box.clip(start.x + length * direction))
        slope = float(trial.gradient @ box.inward(trial.x, direction)) if trial.usable else math.nan
        expected = 1e-4 * float(start.gradient @ (trial.x - start.x))
        lower = trial.usable and trial.value <= start.value + expected + noise
        if lower and (abs(slope) <= -0.9 * first_slope or (slope < 0 and length >= longest)):
            return trial
        if lower and trial.value < (best or start).value:
            best = trial
        if lower and slope < 0:
            low, low_slope = length, slope
        else:
            high, high_slope = length, slope
        if high == math.inf:
            length = min(4 * length, longest)
            continue
        # Slopes find a smooth optimum in a few trials. At a kink, go by what can be gained.
        nothing_to_gain = tried >= 3 and (low - high) * low_slope < noise
        if nothing_to_gain or high - low < 1e-3 * low or high < 1e-13 * longest:
            break
        share = low_slope / (low_slope - high_slope) if high_slope > 0 else 0.3
        length = low + (high - low) * float(np.clip(share, 0.1, 0.9))
    return best
