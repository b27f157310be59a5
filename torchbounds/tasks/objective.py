"""The tasks' mean log-loss as a function for the minimiser, whatever the prior."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.inference.population import Noise, Population
from torchbounds.optimize.lbfgs import Box, Function, Point
from torchbounds.tasks.dataset import Dataset

ROUGH, PRECISE = 1e-3, 1e-6  # the gradient at which to stop, in nats a group
# The minimiser's tolerances are relative, but a log-loss has no natural zero, so it is shown this
# plus the change since it began.
LEVEL = 100.0
LEAST_NOISE, MOST_SPREAD = 2e-8, 3.0
OVERFLOW = "the log-loss overflows on these tasks; look for extreme values"


@dataclasses.dataclass(frozen=True)
class Controls:
    """How far a search goes, and who hears of it.

    Attributes:
        on_step: Called with the total log-loss in the table's units, and the prior that has it.
        remembered: Wraps an objective, as `SearchCheckpoint.remembered` does.
        pinned: Keeps a value the same for a resumed search, as `SearchCheckpoint.pinned` does.
        near: The same model's fit to nearly the same tasks, to start from.
        integrate: Whether to end on the marginal likelihood itself. If not, tasks that are not
            linear are fitted by the variational bound, which is quicker and shrinks too much.
    """

    tolerance: float = PRECISE
    max_steps: int = 1000
    on_step: Callable[[float, Population], None] = lambda loss, population: None
    remembered: Callable[[Function, str], Function] = lambda function, stage: function
    pinned: Callable[[str, Any], Any] = lambda label, value: value
    near: Population | None = None
    integrate: bool = True


class Outcome(NamedTuple):
    population: Population
    loss: float  # the total
    steps: int
    trouble: str | None  # why the search did not converge

    @property
    def has_curvature(self) -> bool:
        """Whether the shared effects are at an optimum, as they are if only df met its limit."""
        return self.trouble is None or self.trouble.startswith("ran to a boundary: df")


@dataclasses.dataclass
class Objective:
    """`decode` maps coordinates to a population, and autograd finds the way back."""

    dataset: Dataset
    decode: Callable[[Tensor], Population]
    tolerance: float
    penalty: Callable[[Population], Tensor] | None = None  # added to the total
    baseline: float | None = None  # the first mean loss that was found
    integrate: bool = True  # as in `Controls`

    @torch.enable_grad()
    def __call__(self, x: np.ndarray) -> Point:
        dataset, free = self.dataset, torch.tensor(x, device="cpu", requires_grad=True)
        losses, gradient = [], torch.zeros_like(free)
        for loss in self._terms(self.decode(free)):
            if loss.requires_grad:
                gradient += torch.autograd.grad(loss, free, None, True, materialize_grads=True)[0]
            losses.append(loss.detach())
        total, count = float(torch.stack(losses).sum()), len(dataset.groups)
        if self.baseline is None:
            self.baseline = total / count
        parts = {"objective": total + float(dataset.offsets.sum())}
        return Point(x, LEVEL + total / count - self.baseline, gradient.numpy() / count, parts)

    def first_point(self, x: np.ndarray, controls: Controls, label: str) -> Point:
        """The point where a search begins, pinned together with the baseline that it sets."""
        point = self(x)
        if not point.usable:
            raise ValueError(OVERFLOW)
        arrays = torch.from_numpy(np.stack([x, point.gradient]))
        found = arrays, point.value, self.baseline, point.parts
        arrays, value, self.baseline, parts = controls.pinned(f"{label} first point", found)
        return Point(arrays[0].numpy(), value, arrays[1].numpy(), parts)

    def _terms(self, population: Population) -> Iterator[Tensor]:
        placed = self.dataset.placed(population)
        tolerance = max(self.tolerance**2, 1e-13)
        for batch in self.dataset.batches:
            yield batch.solve(placed, "total", tolerance, self.integrate).loss.sum()
        if self.penalty is not None:
            yield self.penalty(population).to(self.dataset.device)

    @torch.no_grad()
    def population(self, x: np.ndarray) -> Population:
        population = self.decode(torch.from_numpy(x))
        return population._replace(noise=dataclasses.replace(population.noise, tracked=None))


class NoiseCoordinates:
    """The change in ln noise if there is a noise model, and in its spread if that is per task."""

    def __init__(self, origin: Noise, model: str | None, dataset: Dataset) -> None:
        self.origin, self.size = origin, {None: 0, "pooled": 1, "per-task": 2}[model]
        self.start = np.array([math.log(origin.level), origin.spread])
        share = len(dataset.groups) / len(dataset.chosen)
        sampling = (origin.spread**2 + 0.5 / dataset.lengths.mean()) * share
        low, high = np.array([[math.log(LEAST_NOISE), -MOST_SPREAD], [20.0, MOST_SPREAD]])
        low, high = np.minimum(low - self.start, 0), np.maximum(high - self.start, 0)
        self.box = Box(low[: self.size], high[: self.size], np.full(self.size, sampling))

    def noise(self, x: Tensor) -> Noise:
        if not self.size:
            return self.origin
        tracked = torch.from_numpy(self.start) + torch.nn.functional.pad(x, (0, 2 - self.size))
        log_level, spread = tracked.tolist()
        return Noise(math.exp(log_level), spread, tracked)


def noise_boundaries(noise: Noise) -> list[str]:
    ends = {
        "noise → 0, as the features fit the targets exactly": noise.level < 2 * LEAST_NOISE,
        "noise_spread → ∞, as some tasks are fitted exactly": (
            abs(noise.spread) > 0.999 * MOST_SPREAD
        ),
    }
    return [text for text, there in ends.items() if there]


def at_a_boundary(reached: list[str]) -> str | None:
    return "ran to a boundary: " + "; ".join(reached) if reached else None
