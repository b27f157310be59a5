"""The tuning objective and its gradient, over a workload's rows and ranks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.optimize.coordinates import Coordinates
from torchbounds.optimize.lbfgs import Point
from torchbounds.priors.base import Prior
from torchbounds.tuning.batch import Batch
from torchbounds.tuning.tails import Criterion, adversary
from torchbounds.tuning.workload import Workload


class _Tail(NamedTuple):
    """The rows that decide a maximum or a CVaR, with shares that make it their mean."""

    batches: Iterable[Batch]
    mean: float
    penalty: float  # for smoothing
    parts: dict[str, float]


@dataclass(frozen=True)
class Objective:
    """Maps the prior's coordinates, followed by ln φ if that is learned, to a `Point`."""

    work: Workload
    spec: BoundSpec
    coordinates: Coordinates
    criterion: Criterion
    batches: Callable[[], Iterable[Batch]]
    smoothing: float = 0.0
    first_phi: Tensor | None = None  # where a learned φ starts

    def phi(self, x: Tensor) -> Tensor | None:
        if self.first_phi is None:
            return None
        moved = x[self.coordinates.size :].to(self.first_phi.device)
        return self.first_phi * moved.view(self.first_phi.shape).exp()

    def _question(self, x: Tensor) -> tuple[Prior, BoundSpec]:
        prior = self.work.layout.prior(self.coordinates.prior(x))
        return prior, self.spec.using(phi=self.phi(x))

    def __call__(self, x: np.ndarray, gradient: bool = True) -> Point:
        point = self._at(x, gradient)
        if (
            math.isfinite(point.value)
            or dispatch.backend_on(self.work.source.device) == "reference"
        ):
            return point
        with dispatch.using("reference"):  # The weights may only be out of a kernel's range.
            return self._at(x, gradient)

    def _at(self, x: np.ndarray, gradient: bool) -> Point:
        leaf = torch.tensor(x, requires_grad=gradient)
        tail = None if self.criterion.tail is None else self._tail(leaf.detach())

        def terms() -> Iterator[Tensor]:
            for batch in tail.batches if tail else self.batches():
                with torch.set_grad_enabled(gradient):
                    bound = batch.bound(*self._question(leaf))
                    value = torch.dot(bound.value.flatten(), batch.shares.flatten())
                kl = torch.dot(bound.kl.detach().flatten(), batch.shares.flatten())
                slope = torch.zeros_like(leaf)
                if value.requires_grad:
                    slope = torch.autograd.grad(value, leaf, materialize_grads=True)[0]
                yield torch.cat([torch.stack([value.detach(), kl]), slope.to(value.device)])

        # This brings all that the line search and the log need, so the log adds no sync.
        total = self.work.total(terms(), (2 + len(x),)).cpu().numpy()
        value, kl = float(total[0]), float(total[1])
        if tail is None:
            return Point(x, value, total[2:], {"objective": value, "kl": kl})
        if abs(value - tail.mean) > 1e-4 * abs(value):
            raise ValueError(
                "the source gave different rows, or another order, on a later pass; the max and "
                "cvar objectives need the same order each time, so do not shuffle"
            )
        return Point(x, value - tail.penalty, total[2:], tail.parts)

    @torch.no_grad()
    def _tail(self, x: Tensor) -> _Tail:
        question, empty = self._question(x), self.work.shares.new_zeros(3, 0)
        columns = []
        for batch in self.batches():
            bound = batch.bound(*question)
            columns.append(
                torch.stack([v.flatten() for v in (bound.value, bound.kl, batch.shares)])
            )
        every = torch.cat([empty, *columns], 1)
        values, caps, ranks = every[0], self.criterion.caps(every[2]), self.work.ranks
        chosen, penalty = adversary(values, caps, self.smoothing, ranks)
        # Smoothing spreads the weight over lower bounds, so what is reported is taken without it.
        among = chosen > 0
        sharp = (
            adversary(values[among], caps[among], 0.0, ranks)[0]
            if self.smoothing
            else chosen[among]
        )
        sums = torch.cat([(chosen @ values)[None], every[:2, among] @ sharp])
        smoothed, objective, kl = ranks.sum(sums).tolist()
        pieces = chosen.split([column.shape[1] for column in columns] or [0])

        def batches() -> Iterator[Batch]:
            for batch, piece in zip(self.batches(), pieces, strict=False):
                rows = piece.view(len(batch.data), -1).any(1).nonzero()[:, 0]
                if len(rows):
                    yield replace(batch, shares=piece.view(batch.shares.shape)).take(rows)

        return _Tail(batches(), smoothed, penalty, {"objective": objective, "kl": kl})
