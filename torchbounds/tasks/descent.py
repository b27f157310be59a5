"""Minimising the tasks' log-loss over the prior, in stages that each re-centre the coordinates."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchbounds.inference.linear import Summaries
from torchbounds.inference.records import Parameters
from torchbounds.optimize.lbfgs import Function, Point
from torchbounds.optimize.search import Block, Search
from torchbounds.tasks import coordinates as limits
from torchbounds.tasks.coordinates import Coordinates, Form
from torchbounds.tasks.dataset import Dataset

ROUGH, PRECISE = 1e-3, 1e-6  # the gradient at which to stop, in nats a group
# The search's tolerances are relative, but a log-loss has no natural zero, so it is shown this
# plus the change since the stage began.
_LEVEL = 100.0
_SAMPLE = 4096  # the fewest tasks on which to warm up, if there are many more
_RUNAWAY = 40.0  # a typical logit or log rate that only separation leads to


class Outcome(NamedTuple):
    parameters: Parameters
    steps: int
    trouble: str | None  # why the search did not converge


class _Pass(NamedTuple):
    """Means over the groups."""

    loss: float
    loc: np.ndarray
    factors: np.ndarray
    others: np.ndarray
    information: np.ndarray


def _sweep(dataset: Dataset, parameters: Parameters, tolerance: float) -> _Pass:
    totals = []
    for batch in dataset.batches:
        found = batch.solve(parameters, "search", max(tolerance**2, 1e-13))
        assert found.slopes is not None
        totals.append(torch.cat([part.sum(0).flatten() for part in (found.loss, *found.slopes)]))
    mean, size = torch.stack(totals).sum(0).cpu().numpy() / len(dataset.groups), len(parameters.loc)
    cuts = np.cumsum([1, size, parameters.factors.size, 3])
    loss, loc, factors, others, information = np.split(mean, cuts)
    shaped = factors.reshape(-1, size, size)
    return _Pass(float(loss[0]), loc, shaped, others, information.reshape(shaped.shape))


def first_guess(dataset: Dataset, form: Form, simpler: Parameters | None = None) -> Parameters:
    """A start for this form, from scratch or from the fit of a simpler one."""
    size, depth = dataset.encoding.size, dataset.depth
    noise, spread = _residual_noise(dataset) if form.noise else (1.0, 0.0)
    if simpler is None:
        factors = np.tile(np.eye(size) * 0.5 / math.sqrt(depth), (depth, 1, 1))
        simpler = Parameters(form.family, np.zeros(size), factors, noise)
        if dataset.encoding.likelihood == "poisson" and dataset.targets is not None:
            simpler.loc[0] = np.log(dataset.targets[dataset.tasks._order] + 0.5).mean()
    elif form.covariance in ("scalar", "diagonal", "full"):
        # A scale of 0 has no gradient, so each must start clear of it.
        least = 0.1 * simpler.noise / math.sqrt(dataset.lengths.mean())
        scales = np.maximum(np.linalg.norm(simpler.factors, axis=2), least)
        if form.covariance == "scalar":
            scales = scales.mean(1, keepdims=True)
        simpler = dataclasses.replace(simpler, factors=scales[:, None] * np.eye(size))
    return dataclasses.replace(
        simpler,
        family=form.family,
        noise=simpler.noise if simpler.spread or form.noise != "per-task" else noise,
        spread=max(abs(simpler.spread), spread) if form.noise == "per-task" else 0.0,
        df=6.0 if form.family == "student-t" else math.inf,
    )


def _residual_noise(dataset: Dataset) -> tuple[float, float]:
    """The noise and its spread as each task's own least squares suggests them."""
    parts = [batch.data for batch in dataset.batches if isinstance(batch.data, Summaries)]
    leftover = torch.cat([part.leftover for part in parts]).cpu().numpy()
    spare = dataset.lengths - dataset.encoding.size
    if not (spare > 0).any():
        return 0.7, 0.2
    noise = math.sqrt(leftover[spare > 0].sum() / spare[spare > 0].sum())
    logs = np.log(leftover[spare > 4] / spare[spare > 4]) / 2
    spread = float(np.median(np.abs(logs - np.median(logs)))) if len(logs) else 0.0
    return max(noise, 1e-4), float(np.clip(spread, 0.1, 1.0))


@dataclasses.dataclass
class Descent:
    """L-BFGS on the exact log-loss of linear tasks, or on the bound with the best Q a task.

    Attributes:
        on_step: Called with the total log-loss in the table's units, and the prior that has it.
        remembered: Wraps each stage's objective, as `SearchCheckpoint.remembered` does.
    """

    dataset: Dataset
    form: Form
    tolerance: float = PRECISE
    max_steps: int = 1000
    on_step: Callable[[float, Parameters], None] = lambda loss, parameters: None
    remembered: Callable[[Function, str], Function] = lambda function, stage: function

    def __post_init__(self) -> None:
        # The mixture's quadrature is good to about this, and a large job needs no more.
        if self.form.family == "student-t" or len(self.dataset.chosen) > 4 * _SAMPLE:
            self.tolerance = max(self.tolerance, 3e-5)

    def run(self, start: Parameters) -> Outcome:
        tasks = len(self.dataset.chosen)
        sample = self.dataset.sample(max(_SAMPLE, tasks // 16))
        if len(sample.chosen) < tasks / 3:
            warm = Descent(sample, self.form, ROUGH / 3, 200).run(start)
            if warm.trouble is None:
                return self._stages(_off_zero(warm.parameters, sample, self.form), 32)
        return self._stages(start, 8)

    def _stages(self, parameters: Parameters, budget: int) -> Outcome:
        steps, stalls = 0, 0
        while True:
            search, point, frame = self._stage(
                parameters, min(budget, self.max_steps - steps), steps
            )
            parameters, steps = frame.parameters(point.x), steps + search.steps
            steepness = frame.box.steepness(point)
            stalls += not search.exhausted and steepness > max(2 * self.tolerance, 1e-4)
            settled = not search.exhausted and point.value > _LEVEL - 0.05
            if trouble := self._runaway(parameters, frame, settled):
                return Outcome(parameters, steps, trouble)
            if settled and (steepness <= max(2 * self.tolerance, 1e-4) or stalls >= 2):
                stuck = f"stalled after {steps} steps" if steepness > 1e-2 else None
                return Outcome(parameters, steps, self._boundary(parameters) or stuck)
            if steps >= self.max_steps:
                return Outcome(parameters, steps, f"stopped after {steps} steps, before converging")
            budget = min(budget * 3 // 2, 100)

    def _stage(
        self, origin: Parameters, budget: int, steps: int
    ) -> tuple[Search, Point, Coordinates]:
        dataset = self.dataset
        # A resumed search must arrive at the very same coordinates.
        dataset.forget()
        here = _sweep(dataset, origin, self.tolerance)
        if not (math.isfinite(here.loss) and np.isfinite(here.information).all()):
            raise ValueError("the log-loss overflows on these tasks; look for extreme values")
        frame, offset = Coordinates(origin, self.form, dataset, here.information), dataset.offsets

        def point_at(x: np.ndarray, found: _Pass) -> Point:
            gradient = frame.gradient(found.loc, found.factors, found.others)
            total = found.loss * len(offset) + float(offset.sum())
            return Point(x, _LEVEL + found.loss - here.loss, gradient, {"objective": total})

        def function(x: np.ndarray) -> Point:
            return point_at(x, _sweep(dataset, frame.parameters(x), self.tolerance))

        def log(point: Point) -> None:
            self.on_step(point.parts["objective"], frame.parameters(point.x))

        point = point_at(np.zeros(len(frame.box.low)), here)
        if not steps:
            log(point)
        stage = self.remembered(function, f"from step {steps}, {here.loss!r}")
        blocks = [Block("prior", slice(None))]
        search = Search(stage, frame.box, blocks, budget, self.tolerance / _LEVEL, on_step=log)
        # The coordinates already hold the curvature, so the first step can be Newton's.
        search.memory.remember(frame.box.inverse_curvature * point.gradient, point.gradient)
        return search, search.settle(point), frame

    def _runaway(self, parameters: Parameters, frame: Coordinates, settled: bool) -> str | None:
        dataset = self.dataset
        if dataset.summarized:
            return None
        gram = np.kron(np.eye(dataset.encoding.predictors), dataset.gram)
        second = np.outer(parameters.loc, parameters.loc) + sum(f @ f.T for f in parameters.factors)
        far = (gram * second).sum() / dataset.encoding.predictors > _RUNAWAY**2
        if far or (settled and frame.least_information * len(dataset.groups) < 1e-2):
            return "ran to a boundary: the weights grow without limit, as the targets are separable"
        return None

    def _boundary(self, parameters: Parameters) -> str | None:
        ends = {
            "noise → 0, as the features fit the targets exactly": (
                parameters.noise < 2 * limits.LEAST_NOISE
            ),
            "noise_spread → ∞, as some tasks are fitted exactly": (
                abs(parameters.spread) > 0.999 * limits.MOST_SPREAD
            ),
            "df → 2, where the covariance is infinite": parameters.df < 1.001 * limits.LEAST_DF,
            "df → ∞, so a Gaussian prior does as well": (
                0.9 * limits.MOST_DF < parameters.df < math.inf
            ),
        }
        reached = [text for text, there in ends.items() if there]
        return "ran to a boundary: " + "; ".join(reached) if reached else None


def _off_zero(fitted: Parameters, sample: Dataset, form: Form) -> Parameters:
    """A sample's fit, moved off any scale of 0 that the rest of the tasks may not share."""
    least, factors = 0.02 * fitted.noise / math.sqrt(sample.lengths.mean()), fitted.factors
    if form.covariance == "full":
        vectors, values, _ = np.linalg.svd(factors)
        factors = vectors * np.maximum(values, least)[:, None]
    elif form.covariance is not None:
        factors = np.maximum(np.abs(factors), least * np.eye(len(fitted.loc)))
    spread = max(abs(fitted.spread), 0.02) if fitted.spread else 0.0
    return dataclasses.replace(fitted, factors=factors, spread=spread)
