"""The tuning objective and its gradient, over a workload's rows and ranks."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import BoundSpec
from torchbounds.kernels import dispatch
from torchbounds.numerics.tensors import widened
from torchbounds.optimize.coordinates import Coordinates
from torchbounds.optimize.lbfgs import Point
from torchbounds.priors.base import Prior
from torchbounds.tuning.batch import WeightBatch
from torchbounds.tuning.tails import Criterion, WorstWeights, likely_range, worst_weights
from torchbounds.tuning.workload import Workload


@dataclass(frozen=True)
class BoundObjective:
    """Maps the prior's coordinates, followed by ln φ if that is learned, to a `Point`."""

    work: Workload
    spec: BoundSpec
    coordinates: Coordinates
    criterion: Criterion
    batches: Callable[[], Iterable[WeightBatch]]
    smoothing: float = 0.0
    first_phi: Tensor | None = None  # where a learned φ starts

    def phi(self, x: Tensor) -> Tensor | None:
        if self.first_phi is None:
            return None
        moved = x[self.coordinates.size :].to(self.first_phi.device)
        return self.first_phi * moved.view(self.first_phi.shape).exp()

    @functools.cached_property
    def _on_device(self) -> Coordinates:
        """A step then sends x to the device, and reads back its results, in one copy each."""
        layout = self.work.layout
        return self.coordinates.on(layout.device, len(layout.batch) + len(layout.row))

    def _prior_and_spec(self, x: Tensor) -> tuple[Prior, BoundSpec]:
        """The prior and the spec at x, aligned with θ."""
        prior, layout = self._on_device.prior(x), self.work.layout
        spec = self.spec if self.first_phi is None else self.spec.using(phi=self.phi(x))
        return layout.prior(prior) if layout.merged else prior, spec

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
        leaf = widened(torch.from_numpy(x), self.work.source.device).requires_grad_(gradient)
        if self.criterion.tail is not None:
            return self._of_the_tail(x, leaf)
        terms = (self._terms(batch, leaf, batch.shares) for batch in self.batches())
        # This brings all that the line search and the log need, so the log adds no sync.
        total = self.work.total(terms, (2 + len(x),)).cpu().numpy()
        value, kl = float(total[0]), float(total[1])
        return Point(x, value, total[2:], {"objective": value, "kl": kl})

    def _terms(self, batch: WeightBatch, leaf: Tensor, kl_shares: Tensor) -> Tensor:
        """The batch's weighted sum of bounds, that of its KLs, and the first one's gradient."""
        with torch.set_grad_enabled(leaf.requires_grad):
            bound = batch.bound(*self._prior_and_spec(leaf), self.work.route)
        if bound.value.requires_grad:
            (slope,) = torch.autograd.grad(bound.value, leaf, batch.shares, materialize_grads=True)
        else:
            slope = torch.zeros_like(leaf)
        with torch.no_grad():
            sums = _weighted_sum(bound.value, batch.shares), _weighted_sum(bound.kl, kl_shares)
            return torch.cat([*sums, slope])

    def _of_the_tail(self, x: np.ndarray, leaf: Tensor) -> Point:
        """The maximum or the CVaR: one pass finds the worst weights, and another the gradient."""
        work, prior_and_spec = self.work, self._prior_and_spec(leaf.detach())

        @torch.no_grad()
        def scored(batch: WeightBatch) -> tuple[Tensor, Tensor]:
            values = batch.bound(*prior_and_spec, work.route).value.flatten()
            return values, self.criterion.caps(batch.shares).flatten()

        fits = work.rows <= work.room * work.ranks.size
        held = [scored(batch) for batch in self.batches()] if fits else []

        def pieces() -> Iterable[tuple[Tensor, Tensor]]:
            return held if fits else map(scored, self.batches())

        guess = 0.0, 0.0
        if work.stride > 1:
            none = (work.shares.new_zeros(0),) * 2
            values, caps = map(torch.cat, zip(none, *map(scored, work.sample), strict=True))
            guess = likely_range(values, caps, self.smoothing, work.ranks)
        smooth = sharp = worst_weights(pieces, self.smoothing, work.ranks, guess, work.room)
        if smooth is not None and self.smoothing:
            # Smoothing spreads the weight over lower bounds, so what is reported is without it.
            among = smooth.low, smooth.high + smooth.width
            sharp = worst_weights(smooth.near, 0.0, work.ranks, among, work.room)
        if smooth is None or sharp is None:
            return Point(x, math.nan, np.zeros(len(x)), {"objective": math.nan, "kl": math.nan})
        scores = iter(held)
        terms = (
            self._tail_terms(batch, leaf, *(next(scores) if fits else scored(batch)), smooth, sharp)
            for batch in self.batches()
        )
        total = work.total(terms, (6 + len(x),)).cpu().numpy()
        mass, expected, spread, objective, value, kl = total[:6].tolist()
        if abs(value - expected) > 1e-4 * abs(value) or abs(mass - 1) > 1e-8:
            raise ValueError(
                "the source gave different rows, or another order, on a later pass; the max and "
                "cvar objectives need the same order each time, so do not shuffle"
            )
        parts = {"objective": objective, "kl": kl}
        return Point(x, value - self.smoothing / 2 * spread, total[6:], parts)

    def _tail_terms(
        self,
        batch: WeightBatch,
        leaf: Tensor,
        values: Tensor,
        caps: Tensor,
        smooth: WorstWeights,
        sharp: WorstWeights,
    ) -> Tensor:
        """Σ π, Σ π b, Σ π²/cap, Σ π b without smoothing, and `_terms` of the rows that count."""
        counts = (values > min(smooth.low, sharp.low)) & (caps > 0)
        rows = counts.view(len(batch.data), -1).any(1).nonzero()[:, 0]
        if not len(rows):
            return values.new_zeros(6 + len(leaf))
        values, caps = (part.view(batch.shares.shape)[rows] for part in (values, caps))
        chosen, reported = smooth.weights(values, caps), sharp.weights(values, caps)
        spread = chosen.square() / caps.clamp(min=1e-300)
        sums = torch.stack([reported, chosen * values, spread, reported * values]).flatten(1).sum(1)
        taken = replace(batch.take(rows), shares=chosen)
        return torch.cat([sums, self._terms(taken, leaf, reported)])


def _weighted_sum(values: Tensor, shares: Tensor) -> Tensor:
    """Σ share × value, as a tensor of shape (1,)."""
    return torch.mv(values.reshape(1, -1), shares.flatten())
