"""The stages of one tuning job: a first guess, a warm start on a sample, then all the rows."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.optimize.checkpoint import SearchCheckpoint
from torchbounds.optimize.coordinates import Coordinates
from torchbounds.optimize.lbfgs import Point
from torchbounds.optimize.search import Block, Search
from torchbounds.priors.base import Prior
from torchbounds.tuning import learned, pictures
from torchbounds.tuning.objective import Objective
from torchbounds.tuning.tails import Criterion
from torchbounds.tuning.workload import Workload

_SMOOTHINGS = (1e-2, 1e-4, 1e-6, 1e-8)  # of a tail objective's kinks, relative to its value
_HISTOGRAM_STEPS = (0, 4, 16, 64, 256)
_FLOAT32_NOISE, _NARROW_NOISE = 2e-8, 2e-7  # of a table alone, and of all the arithmetic
_AGREEMENT = 2e-6
_FEW_ROWS, _FURTHEST_HELD = 200, 8  # Further out, so few rows have probably misled the search.
_MANY_WEIGHTS = 2**16
_WARM_STRIDE = 8  # A sample this much smaller than the data is worth tuning on first.


class Outcome(NamedTuple):
    x: np.ndarray
    prior: Prior
    phi: Tensor | None
    objective: float
    search: Search


class Descent:
    def __init__(
        self, work: Workload, prior: Prior, moving: list[str], criterion: Criterion, learn_phi: bool
    ) -> None:
        self.work, self.coordinates = work, Coordinates(prior, moving, work.moments())
        self.box, self.blocks = self.coordinates.box(), self.coordinates.blocks()
        batches = work.for_mean if criterion.tail is None else work.batches
        self.objective = Objective(work, work.spec, self.coordinates, criterion, batches)
        self.on_sample = dataclasses.replace(self.objective, batches=lambda: work.sample)
        self.on_weights = dataclasses.replace(self.objective, batches=work.batches)
        reads_weights = not (work.summarized or work.compression)
        self.sample_helps = criterion.tail is None and reads_weights and work.stride >= _WARM_STRIDE
        self.tolerance, self.phi_matters = 1e-8, torch.ones((), dtype=torch.bool)
        if learn_phi:
            phi = learned.first_phi(work, self._prior(np.zeros(self.coordinates.size)))
            self.objective = dataclasses.replace(self.objective, first_phi=phi)
            self.box, self.sample_helps = learned.widened(self.box, work, phi), False
            self.blocks.append(Block("phi", slice(self.coordinates.size, len(self.box.low))))
            on_average = dataclasses.replace(self.objective, criterion=Criterion.parse("mean"))
            slopes = on_average(np.zeros(len(self.box.low))).gradient[self.coordinates.size :]
            self.phi_matters = torch.from_numpy(slopes != 0).view(phi.shape).to(phi.device)
        if work.source.dtype != torch.float64 and reads_weights:
            # The search must not mistake the error of a single-precision table for a slope.
            self.box, self.tolerance = dataclasses.replace(self.box, noise=_FLOAT32_NOISE), 1e-7
        self.needs_confirming = work.compression is not None
        many = work.count * math.prod(work.source.row_shape) >= _MANY_WEIGHTS
        averages = criterion.tail is None and reads_weights and many and not learn_phi
        if work.source.dtype != torch.float64 and averages:
            # Over this many weights float32's rounding averages out, but its margin does not.
            narrow = work.spec.using(dtype=torch.float32)
            self.objective = dataclasses.replace(self.objective, spec=narrow)
            self.box = dataclasses.replace(self.box, noise=_NARROW_NOISE)
            self.needs_confirming = True

    def _learned_phi(self, x: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """The learned φ and the optimal one. They agree where φ has no effect on the objective."""
        phi = self.objective.phi(torch.from_numpy(x))
        if phi is None:
            return None
        best = learned.optimal_phi(self.work, self._prior(x))
        return torch.where(self.phi_matters, phi, best), best

    def _stage(self, name: str) -> str:
        """Coordinates are measured from the sample, so a point means something only with it."""
        if self.work.spec.loss or self.work.spec.rank is not None:
            name += (
                ", tighter"  # An older release's checkpoint has other values at the same points.
            )
        return name if self.work.stride == 1 else f"{name}, sampling 1 in {self.work.stride}"

    def _prior(self, x: np.ndarray) -> Prior:
        return self.coordinates.prior(torch.from_numpy(x))

    def run(self, checkpoint: SearchCheckpoint, max_steps: int) -> Outcome:
        x = np.zeros(len(self.box.low))
        given = np.concatenate(
            [self.coordinates.of(self.coordinates.template), x[self.coordinates.size :]]
        )
        before = checkpoint.remembered(self._as_given, self._stage("given"))(given)
        if not np.isfinite(before.value):
            raise ValueError("the given prior's bound overflows on these weights; rescale them")
        self._log(checkpoint, before, first=True)
        search = Search(
            self.objective,
            self.box,
            self.blocks,
            max_steps,
            self.tolerance,
            on_step=lambda p: self._log(checkpoint, p),
        )
        if self.objective.spec.examples is not None:
            x = self._without_shrinking(checkpoint, search, x)
        if self.sample_helps:
            x = self._warm_start(checkpoint, search, x)
        point = self._minimize(checkpoint, search, x)
        if point.parts["objective"] > before.value * (1 + 1e-7) and not search.exhausted:
            point = self._minimize(checkpoint, search, self.box.clip(given))
        if self.needs_confirming:
            point = self._confirmed(checkpoint, search, point)
        if search.exhausted and point.parts["objective"] > before.value:
            return Outcome(given, self.coordinates.template, None, before.value, search)
        if self.objective.criterion.tail is not None:
            point = self.objective(point.x)
        self._log(checkpoint, point, last=True)
        phi = None
        if pair := self._learned_phi(point.x):
            phi = self.work.layout.phi(pair[0], torch.float64)
        return Outcome(point.x, self._prior(point.x), phi, point.parts["objective"], search)

    def _as_given(self, x: np.ndarray) -> Point:
        """The given prior may have detail too fine for the compression. Then θ itself is read."""
        point = dataclasses.replace(self.objective, first_phi=None)(x, gradient=False)
        error = self.work.compression_error(self._prior(x))
        if error <= _AGREEMENT / 10 * point.value:
            parts = point.parts | {"objective": point.value + error}
            return dataclasses.replace(point, value=point.value + error, parts=parts)
        return self.on_weights(x, gradient=False) if self.work.compression else point

    def _confirmed(self, checkpoint: SearchCheckpoint, search: Search, point: Point) -> Point:
        """The objective on θ itself. If its stand-in strays from that, the search goes on."""

        def value_only(x: np.ndarray) -> Point:
            spec = self.work.spec.using(wants_kl=False)
            value = dataclasses.replace(self.on_weights, spec=spec)(x, gradient=False).value
            return Point(x, value, point.gradient, point.parts | {"objective": value})

        true = checkpoint.remembered(value_only, self._stage("confirm"))(point.x)
        if search.exhausted or abs(true.value - point.value) <= _AGREEMENT * abs(true.value):
            return true
        if self.work.spec.loss:
            self.objective = self.on_weights  # for the curves
        search.box = dataclasses.replace(self.box, noise=_FLOAT32_NOISE)
        search.function, search.tolerance = (
            checkpoint.remembered(self.on_weights, self._stage("weights")),
            1e-7,
        )
        return search.run(search.function(point.x))

    def _without_shrinking(
        self, checkpoint: SearchCheckpoint, search: Search, x: np.ndarray
    ) -> np.ndarray:
        """Tune on a few rows with Q's mean held at θ.

        A prior that is far too narrow is best left to guess, and is then drawn narrower still.
        """
        few = self.work.thinned_sample(_FEW_ROWS)
        held = dataclasses.replace(
            self.objective,
            batches=lambda: few,
            spec=self.work.spec.using(examples=None),
            criterion=Criterion.parse("mean"),
        )
        function = checkpoint.remembered(held, self._stage("mean held"))
        if not (start := function(x)).usable:
            return x
        warm = Search(function, self.box, self.blocks, max_steps=30, tolerance=1e-4)
        reached = warm.settle(start).x
        if np.abs(reached).max(initial=0) > _FURTHEST_HELD:
            return x
        search.memory = warm.memory
        return reached

    def _warm_start(
        self, checkpoint: SearchCheckpoint, search: Search, x: np.ndarray
    ) -> np.ndarray:
        """Tune on the sample, and pass on the curvature that was learned there."""
        function = checkpoint.remembered(self.on_sample, self._stage("sample"))
        warm = Search(function, self.box, self.blocks, max_steps=100, tolerance=1e-5)
        reached = warm.settle(function(x)).x
        # A sample that runs far out may have missed the rows that would hold it back.
        if np.abs(reached).max(initial=0) > 5:
            return x
        search.memory = warm.memory
        return reached

    def _minimize(self, checkpoint: SearchCheckpoint, search: Search, x: np.ndarray) -> Point:
        search.function = checkpoint.remembered(self.objective, self._stage("all"))
        point = search.function(x)
        if not point.usable:
            raise ValueError("the bound or its gradient overflows on these weights; rescale them")
        self._log(checkpoint, point)
        if self.objective.criterion.tail is not None:
            for share in _SMOOTHINGS:
                smoothing = share * abs(point.parts["objective"])
                smooth = dataclasses.replace(self.objective, smoothing=smoothing)
                search.function = checkpoint.remembered(
                    smooth, self._stage(f"smoothed by {smoothing!r}")
                )
                point = search.settle(search.function(point.x))
        return search.run(point)

    def _log(
        self, checkpoint: SearchCheckpoint, point: Point, first: bool = False, last: bool = False
    ) -> None:
        step, value, kl = len(checkpoint.history), point.parts["objective"], point.parts["kl"]
        prior = self.coordinates.template if first else self._prior(point.x)
        # Histograms wait for the device, so they are taken ever more rarely.
        if checkpoint.events and (last or step in _HISTOGRAM_STEPS):
            pictures.log_histograms(checkpoint.events, self.work, prior, step)
        scalars = {"objective/kl": kl, "objective/variance": value - kl}
        if not first:
            scalars["search/gradient_norm"] = float(np.linalg.norm(point.gradient))
            if checkpoint.events and (pair := self._learned_phi(point.x)):
                scalars["phi/distance"] = learned.distance(self.work, *pair)
        checkpoint.step(value, prior, scalars)

    def curves(self, x: np.ndarray) -> dict[str, Any]:
        objective = dataclasses.replace(
            self.on_sample if self.sample_helps else self.objective, first_phi=None
        )
        found = pictures.curves(objective, x[: self.coordinates.size], self.coordinates.blocks())
        return {"curves": found, "curves_use_a_sample": self.sample_helps}
