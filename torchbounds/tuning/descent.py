"""The stages of one tuning job, each a call of `minimize` that starts where the last one ended.

Short searches on a few rows find a start. The search proper runs on the cheapest objective that
should have the true one's optimum, and goes on with a costlier one only if their values differ.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.optimize.checkpoint import SearchCheckpoint
from torchbounds.optimize.coordinates import Coordinates
from torchbounds.optimize.lbfgs import Function, Point
from torchbounds.optimize.search import Block, SearchResult, minimize
from torchbounds.priors.base import Prior
from torchbounds.tuning import learned_phi, pictures
from torchbounds.tuning.objective import BoundObjective
from torchbounds.tuning.tails import Criterion
from torchbounds.tuning.workload import Workload

_SMOOTHINGS = (1e-2, 1e-4, 1e-6, 1e-8)  # of a tail objective's kinks, relative to its value
_HISTOGRAM_STEPS = (0, 4, 16, 64, 256)
_AGREEMENT = 2e-6  # Two objectives are the same at a point if they differ by less, relatively.
_FEW_ROWS, _FEW_WEIGHTS = 200, 2**13  # Fewer weights would get no table, and be far slower.
# A search on some of the rows that runs further out may lack those that would hold it back.
_FURTHEST_ON_FEW, _FURTHEST_ON_SAMPLE = 8, 5
_MANY_WEIGHTS = 2**16  # Over this many, float32's rounding averages out.
_WARM_STRIDE = 8  # A sample this much smaller than the data is worth tuning on first.
_MEAN = Criterion.parse("mean")


class _Accuracy(NamedTuple):
    """How closely to search, relative to the objective, so that rounding is not taken for slope."""

    noise: float
    tolerance: float  # the largest gradient at an optimum


_FLOAT64 = _Accuracy(1e-12, 1e-8)
_FLOAT32_TABLES = _Accuracy(2e-8, 1e-7)
_FLOAT32 = _Accuracy(2e-7, 1e-7)
_LAST_STEPS = _Accuracy(2e-7, 1e-4)  # What is then left to gain is about the tolerance squared.


@dataclass(frozen=True)
class _Stage:
    name: str  # Checkpoints know its evaluations by this.
    objective: BoundObjective
    accuracy: _Accuracy
    is_exact: bool  # whether its values are those of the true objective


class Optimum(NamedTuple):
    """The best prior that was found, and the search whose `point` it is."""

    prior: Prior
    phi: Tensor | None  # if it was learned
    search: SearchResult

    @property
    def objective(self) -> float:
        return self.search.point.parts["objective"]


class Descent:
    """Tunes the `moving` hyperparameters of a prior on a workload's rows."""

    def __init__(
        self,
        work: Workload,
        prior: Prior,
        moving: list[str],
        criterion: Criterion,
        checkpoint: SearchCheckpoint,
        *,
        learn_phi: bool,
        max_steps: int,
    ) -> None:
        self.work, self.checkpoint, self.max_steps = work, checkpoint, max_steps
        self.coordinates = Coordinates(prior, moving, work.moments())
        self.box, self.blocks = self.coordinates.box(), self.coordinates.blocks()
        self.is_mean = criterion.tail is None
        self.on_weights = BoundObjective(work, work.spec, self.coordinates, criterion, work.batches)
        self.on_sample = replace(self.on_weights, batches=lambda: work.sample)
        objective = replace(
            self.on_weights, batches=work.for_mean if self.is_mean else work.batches
        )
        if learn_phi:
            phi = learned_phi.start(work, self._prior(np.zeros(self.coordinates.size)))
            objective = replace(objective, first_phi=phi)
            self.box = learned_phi.widened(self.box, work, phi)
            self.blocks.append(Block("phi", slice(self.coordinates.size, len(self.box.low))))

        reads_weights = not (work.summarized or work.compression)
        averages_weights = self.is_mean and reads_weights and not learn_phi
        self.sample_helps = averages_weights and work.stride >= _WARM_STRIDE
        accuracy = _FLOAT64
        if work.source.dtype != torch.float64 and reads_weights:
            accuracy = _FLOAT32_TABLES
            if averages_weights and work.count * math.prod(work.source.row_shape) >= _MANY_WEIGHTS:
                objective = replace(objective, spec=work.spec.using(dtype=torch.float32))
                accuracy = _FLOAT32
        is_exact = work.compression is None and accuracy is not _FLOAT32
        self.stage = _Stage("all", objective, accuracy, is_exact)
        self.phi_matters = learned_phi.where_it_matters(objective)

    def run(self) -> Optimum:
        given = np.zeros(len(self.box.low))
        given[: self.coordinates.size] = self.coordinates.of(self.coordinates.template)
        before = self._remembered(self._as_given, "given")(given)
        if not np.isfinite(before.value):
            raise ValueError("the given prior's bound overflows on these weights; rescale them")
        self._log(before, first=True)

        search = self._through_the_stages(given, before.value)
        if search.exhausted and search.point.parts["objective"] > before.value:
            return Optimum(self.coordinates.template, None, search._replace(point=before))
        if not self.is_mean:  # The search saw it with its kinks rounded off.
            search = search._replace(point=self.stage.objective(search.point.x))
        self._log(search.point, last=True)
        pair = self._learned_and_best_phi(search.point.x)
        phi = self.work.layout.phi(pair[0], torch.float64) if pair else None
        return Optimum(self._prior(search.point.x), phi, search)

    def curves(self, x: np.ndarray) -> dict[str, Any]:
        """The objective around x, as `result.json` keeps it."""
        objective = self.on_sample if self.sample_helps else self.stage.objective
        curves = pictures.curves(replace(objective, first_phi=None), x[: self.coordinates.size])
        return {"curves": curves, "curves_use_a_sample": self.sample_helps}

    def _through_the_stages(self, given: np.ndarray, given_value: float) -> SearchResult:
        """The first stage's search whose value is confirmed, with the true value at its point."""
        x, earlier, stages = self._start()
        for stage in stages:
            search = self._minimize(stage, x, earlier)
            if search.point.parts["objective"] > given_value * (1 + 1e-7) and not search.exhausted:
                search = self._minimize(stage, self.box.clip(given), search)
            if not search.exhausted and self.work.may_miss_gains(self._prior(search.point.x)):
                return self._where_many_rows_shrink(search)
            if stage.is_exact:
                return search
            estimate, earlier = search.point.value, search._replace(point=self._true(search.point))
            if search.exhausted or math.isclose(estimate, earlier.point.value, rel_tol=_AGREEMENT):
                return earlier
            x = search.point.x
        on_weights = _Stage("weights", self.on_weights, _FLOAT32_TABLES, is_exact=True)
        return self._minimize(on_weights, x, earlier)

    def _where_many_rows_shrink(self, search: SearchResult) -> SearchResult:
        """Go on with the sample's gains, and then take the few steps on θ that are still needed.

        A pass that shrinks is costly, so the boundaries are those found with the sample.
        """
        objective = replace(self.on_weights, batches=self.work.with_sampled_gains)
        self.stage = _Stage("sampled gains", objective, _FLOAT32, is_exact=False)
        sampled = self._minimize(self.stage, search.point.x, search)
        last = _Stage("weights", self.on_weights, _LAST_STEPS, is_exact=True)
        search = self._minimize(last, sampled.point.x, sampled, find_boundaries=False)
        return search._replace(
            boundaries=sampled.boundaries, boundary_blocks=sampled.boundary_blocks
        )

    def _start(self) -> tuple[np.ndarray, SearchResult | None, list[_Stage]]:
        """Where to start, any short search that led there, and the stages, cheapest first."""
        x = np.zeros(len(self.box.low))
        stages, search = [self.stage], None
        if self.work.spec.examples is not None:
            rows = max(_FEW_ROWS, _FEW_WEIGHTS // math.prod(self.work.source.row_shape))
            few = self.work.thinned_sample(rows)
            on_few = replace(self.on_weights, batches=lambda: few, criterion=_MEAN)
            # A prior that is far too narrow is best left to guess, and is drawn narrower still.
            if search := self._warm_start(_with_mean_held(on_few), "mean held", x, 30, 1e-4):
                x = search.point.x.clip(-_FURTHEST_ON_FEW, _FURTHEST_ON_FEW)
                may_hold = self.is_mean and self.work.compression is None
                if may_hold and not self._gains_by_shrinking(on_few, search.point):
                    held = _with_mean_held(self.stage.objective)
                    stages.insert(0, _Stage("all, mean held", held, self.stage.accuracy, False))
        if self.sample_helps:
            warm = self._warm_start(self.on_sample, "sample", x, 100, 1e-5)
            if warm and np.abs(warm.point.x).max(initial=0) <= _FURTHEST_ON_SAMPLE:
                x, search = warm.point.x, warm
        return x, search, stages

    def _minimize(
        self, stage: _Stage, x: np.ndarray, after: SearchResult | None, find_boundaries: bool = True
    ) -> SearchResult:
        def search(function: Function, start: Point, find_boundaries: bool) -> SearchResult:
            return minimize(
                function,
                start,
                replace(self.box, noise=stage.accuracy.noise),
                tolerance=stage.accuracy.tolerance,
                max_steps=self.max_steps,
                relative=True,
                blocks=self.blocks,
                on_step=self._log,
                after=after,
                find_boundaries=find_boundaries,
            )

        function = self._remembered(stage.objective, stage.name)
        if not (point := function(x)).usable:
            raise ValueError("the bound or its gradient overflows on these weights; rescale them")
        self._log(point)
        for share in () if self.is_mean else _SMOOTHINGS:
            smoothing = share * abs(point.parts["objective"])
            smooth = replace(stage.objective, smoothing=smoothing)
            function = self._remembered(smooth, f"smoothed by {smoothing!r}")
            after = search(function, function(point.x), find_boundaries=False)
            point = after.point
        return search(function, point, find_boundaries)

    def _warm_start(
        self, objective: BoundObjective, name: str, x: np.ndarray, max_steps: int, tolerance: float
    ) -> SearchResult | None:
        """A short search on a few rows, whose steps are neither logged nor counted."""
        function = self._remembered(objective, name)
        if not (start := function(x)).usable:
            return None
        search = minimize(
            function,
            start,
            replace(self.box, noise=self.stage.accuracy.noise),
            tolerance=tolerance,
            max_steps=max_steps,
            relative=True,
            blocks=self.blocks,
            find_boundaries=False,
        )
        return search._replace(steps=0)

    def _gains_by_shrinking(self, objective: BoundObjective, held: Point) -> bool:
        value_only = self._remembered(lambda x: objective(x, gradient=False), "few")
        return not math.isclose(value_only(held.x).value, held.value, rel_tol=_AGREEMENT / 10)

    def _as_given(self, x: np.ndarray) -> Point:
        """The given prior may have detail too fine for the compression. Then θ itself is read."""
        point = replace(self.stage.objective, first_phi=None)(x, gradient=False)
        error = self.work.compression_error(self._prior(x))
        if error <= _AGREEMENT / 10 * point.value:
            return _with_value(point, point.value + error)
        return self.on_weights(x, gradient=False) if self.work.compression else point

    def _true(self, point: Point) -> Point:
        """The point with the objective's value on θ itself, in float64."""
        objective = replace(self.on_weights, spec=self.work.spec.using(wants_kl=False))

        def true(x: np.ndarray) -> Point:
            return _with_value(point, objective(x, gradient=False).value)

        return self._remembered(true, "confirm")(point.x)

    def _remembered(self, function: Function, name: str) -> Function:
        """The function, answering from the checkpoint if it holds the same stage's values."""
        if self.work.spec.loss or self.work.spec.rank is not None:
            name += ", tighter"  # An older release's checkpoint has other values at these points.
        if self.work.stride > 1:  # Coordinates are measured from the sample.
            name += f", sampling 1 in {self.work.stride}"
        return self.checkpoint.remembered(function, name)

    def _prior(self, x: np.ndarray) -> Prior:
        return self.coordinates.prior(torch.from_numpy(x))

    def _learned_and_best_phi(self, x: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """The learned φ and the optimal one, or None if φ is not learned.

        They agree wherever φ has no effect on the objective.
        """
        phi = self.stage.objective.phi(torch.from_numpy(x))
        if phi is None or self.phi_matters is None:
            return None
        best = learned_phi.optimal(self.work, self._prior(x))
        return torch.where(self.phi_matters, phi, best), best

    def _log(self, point: Point, first: bool = False, last: bool = False) -> None:
        events, step = self.checkpoint.events, len(self.checkpoint.history)
        value, kl = point.parts["objective"], point.parts["kl"]
        prior = self.coordinates.template if first else self._prior(point.x)
        # Histograms wait for the device, so they are taken ever more rarely.
        if events and (last or step in _HISTOGRAM_STEPS):
            pictures.log_histograms(events, self.work, prior, step)
        scalars = {"objective/kl": kl, "objective/variance": value - kl}
        if not first:
            scalars["search/gradient_norm"] = float(np.linalg.norm(point.gradient))
            if events and (pair := self._learned_and_best_phi(point.x)):
                scalars["phi/distance"] = learned_phi.distance(self.work, *pair)
        self.checkpoint.step(value, prior, scalars)


def _with_mean_held(objective: BoundObjective) -> BoundObjective:
    """The same without shrinking Q's mean, which is never lower and takes fewer passes."""
    return replace(objective, spec=objective.spec.using(examples=None))


def _with_value(point: Point, value: float) -> Point:
    return replace(point, value=value, parts=point.parts | {"objective": value})
