"""Minimising to the end, and saying truthfully where it ended."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from torchbounds.optimize.lbfgs import Box, Curvature, Function, Point, descend

# A probe that changes the objective by less has found no slope: relative, and absolute.
_FLAT_SHARE, _FLAT_AMOUNT = 1e-7, 1e-5
_ABSOLUTE_ROUNDING = 1e-10
_PROBE = 1.5


@dataclass(frozen=True)
class Block:
    """The coordinates of one hyperparameter."""

    name: str
    axes: slice | np.ndarray
    limits: tuple[str, str] | None = None  # what it tends to at each end, if an end is a boundary


class SearchResult(NamedTuple):
    """Where a search ended, and why.

    Attributes:
        exhausted: Whether the steps ran out.
        boundaries: In words, each block whose optimum lies at one of its limits.
        boundary_blocks: The names of those blocks.
        curvature: What the search learned of the Hessian, which a later one can start from.
    """

    point: Point
    steps: int
    exhausted: bool
    boundaries: list[str]
    boundary_blocks: tuple[str, ...] = ()
    curvature: Curvature | None = None

    @property
    def converged(self) -> bool:
        return not self.exhausted and not self.boundaries

    @property
    def message(self) -> str:
        if self.exhausted:
            return f"stopped after {self.steps} steps, before converging"
        if self.boundaries:
            return "ran to a boundary: " + "; ".join(self.boundaries)
        return f"converged in {self.steps} steps"


def minimize(
    function: Function,
    start: Point,
    box: Box,
    *,
    tolerance: float,
    max_steps: int,
    relative: bool = False,
    blocks: Sequence[Block] = (),
    on_step: Callable[[Point], None] = lambda point: None,
    newton_first: bool = False,
    after: SearchResult | None = None,
    find_boundaries: bool = True,
) -> SearchResult:
    """The lowest point that L-BFGS finds inside the box.

    Args:
        tolerance: The largest gradient at an optimum. By default it is absolute, so that adding a
            constant to the function changes nothing, as suits a log-loss.
        relative: Measure the tolerance and the box's noise against the function's value instead.
        blocks: Coordinates to move one block at a time at a kink, and to probe for boundaries.
        on_step: Called with each accepted point.
        newton_first: Trust the box's curvature for the whole length of the first step.
        after: A search of a similar function, whose curvature and count of steps are carried on.
        find_boundaries: Probe whether each block's optimum is at one of its limits. A search that
            only prepares another need not.
    """
    if not relative:
        box = replace(box, relative=False, noise=max(box.noise, _ABSOLUTE_ROUNDING))
    blocks = blocks or [Block("all", slice(None))]
    search = _Search(function, box, blocks, max_steps, tolerance, on_step, Curvature(len(box.low)))
    if after is not None:
        search.steps, search.curvature = after.steps, after.curvature or search.curvature
    if newton_first:
        search.curvature.remember(box.inverse_curvature * start.gradient, start.gradient)
    point = search.run(start) if find_boundaries else search.settle(start)
    return SearchResult(
        point,
        search.steps,
        search.exhausted,
        list(search.boundary.values()),
        tuple(search.boundary),
        search.curvature,
    )


@dataclass
class _Search:
    """L-BFGS with restarts at kinks, and probes that tell an optimum from a boundary."""

    function: Function
    box: Box
    blocks: Sequence[Block]
    max_steps: int
    tolerance: float
    on_step: Callable[[Point], None]
    curvature: Curvature
    steps: int = 0
    boundary: dict[str, str] = field(default_factory=dict)  # in words, by the block's name
    exhausted: bool = False

    def run(self, point: Point) -> Point:
        while True:
            point = self.settle(point)
            if self.exhausted:
                return point
            self.boundary, lower = {}, None
            for block in self.blocks:
                lower = lower or self._probe(point, block)
            if lower is None:
                return point
            self.curvature.pairs.clear()
            point = self._follow(point, iter([lower]))

    def settle(self, point: Point) -> Point:
        """Descend until the gradient vanishes, or neither all blocks nor any one can go lower."""
        while True:
            point = self._follow(
                point, descend(self.function, point, self.box, self.curvature, self._flat)
            )
            if self.exhausted or self._flat(point) or len(self.blocks) == 1:
                return point
            before = point
            for block in self.blocks:
                alone, curvature = self.box.only(block.axes, point.x), Curvature(len(point.x))
                point = self._follow(
                    point, descend(self.function, point, alone, curvature, self._flat_in(alone))
                )
            least_gain = max(self.tolerance / 10, self.box.noise) * self.box.unit(before)
            if self.exhausted or before.value - point.value <= least_gain:
                return point

    def _flat_in(self, box: Box) -> Callable[[Point], bool]:
        return lambda point: box.steepness(point) <= self.tolerance * box.unit(point)

    def _flat(self, point: Point) -> bool:
        return self._flat_in(self.box)(point)

    def _follow(self, point: Point, path: Iterator[Point]) -> Point:
        for following in path:
            if self.steps >= self.max_steps:
                self.exhausted = True
                break
            point, self.steps = following, self.steps + 1
            self.on_step(point)
        return point

    def _probe(self, point: Point, block: Block) -> Point | None:
        """Push a block further out. If nothing is lost it is on a boundary, and this is noted.

        Returns a clearly lower point, if one turns up.
        """
        if block.limits is None or self._clearly_curved(point):
            return None
        slack = _FLAT_SHARE * abs(point.value) if self.box.relative else _FLAT_AMOUNT
        x = point.x[block.axes]
        outward, suspects = np.where(x > 0, 1.0, -1.0), np.ones(len(x), dtype=bool)
        for _ in range(4):
            trial = self._moved(point, block, x + _PROBE * outward * suspects)
            if trial.usable and trial.value < point.value - slack:
                return trial
            if trial.usable and trial.value <= point.value + slack:
                break
            resisting = ~(trial.gradient[block.axes] * outward <= 10 * slack)
            if not (suspects & resisting).any() or not (suspects := suspects & ~resisting).any():
                return None
        else:
            return None
        # A plateau looks the same from far out as a boundary does, so look back too.
        if (point.gradient[block.axes] * outward)[suspects].sum() > 0:
            for share in 0.6, 0.3:
                trial = self._moved(point, block, np.where(suspects, share * x, x))
                if trial.usable and trial.value < point.value - slack:
                    return trial
        ends = sorted({block.limits[int(end > 0)] for end in outward[suspects]})
        where = f" in {suspects.sum()} of its {len(x)} entries" if len(x) > 1 else ""
        at_edge = (x <= self.box.low[block.axes]) | (x >= self.box.high[block.axes])
        if (at_edge | (np.abs(x) > 2 * _PROBE))[suspects].any():
            self.boundary[block.name] = f"{block.name} → {' or '.join(ends)}{where}"
        else:
            self.boundary[block.name] = f"{block.name} has no effect on the objective{where}"
        return None

    def _clearly_curved(self, point: Point) -> bool:
        """With one coordinate, a short last step has already measured the curvature."""
        if len(point.x) > 1 or not self.curvature.pairs:
            return False
        step, change = self.curvature.pairs[-1]
        inside = self.box.low[0] < point.x[0] < self.box.high[0]
        return inside and abs(step[0]) < 0.05 and change[0] / step[0] > 1e-3 * self.box.unit(point)

    def _moved(self, point: Point, block: Block, values: np.ndarray) -> Point:
        x = point.x.copy()
        x[block.axes] = values
        return self.function(self.box.clip(x))
