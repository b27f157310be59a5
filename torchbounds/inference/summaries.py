"""Linear tasks, whose rows are needed only once."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import in_slices
from torchbounds.inference.noise import Integral, Spectrum, integrate
from torchbounds.inference.population import Noise, linearized
from torchbounds.inference.solution import Expected
from torchbounds.numerics.algebra import diagonal, leading, times

# Residuals below this square are rounding. Raising them keeps an exact fit's likelihood finite.
_ROUNDING = 1e-16
_BUCKET_RATIO = 1.3


@dataclass(frozen=True, eq=False)
class Summaries:
    """Each task as ‖y − Xw‖² = ‖target − root · w‖² + leftover.

    This is XᵀX, Xᵀy and yᵀy in square-root form, where a close fit cancels no digits.
    """

    root: Tensor  # (B, n, n)
    target: Tensor  # (B, n)
    leftover: Tensor  # (B,)
    rows: Tensor  # (B,)

    @classmethod
    def of_rows(cls, x: Tensor, y: Tensor, lengths: np.ndarray) -> Self:
        """From rows that are sorted by task. Tasks of similar length share a batched QR."""
        n, starts = x.shape[1], np.cumsum(lengths) - lengths
        table = torch.nn.functional.pad(torch.cat([x, y.unsqueeze(-1)], -1), (0, 0, 0, 1))
        triangles = x.new_zeros(len(lengths), n + 1, n + 1)
        buckets = np.ceil(np.log(np.maximum(lengths, n + 1)) / math.log(_BUCKET_RATIO))
        for bucket in np.unique(buckets):
            tasks = np.flatnonzero(buckets == bucket)
            steps = np.arange(max(lengths[tasks].max(), n + 1))
            rows = np.where(steps < lengths[tasks, None], starts[tasks, None] + steps, len(x))
            padded = table[torch.as_tensor(rows, device=x.device)]
            triangles[torch.as_tensor(tasks, device=x.device)] = torch.linalg.qr(padded, "r").R
        counts = torch.as_tensor(lengths, dtype=x.dtype, device=x.device)
        leftover = torch.maximum(triangles[:, n, n].square(), _ROUNDING * counts)
        return cls(triangles[:, :n, :n].clone(), triangles[:, :n, n].clone(), leftover, counts)

    @classmethod
    def of_sites(cls, precision: Tensor, shift: Tensor, rows: Tensor) -> Self:
        """Tasks whose log-loss at noise 1 is wᵀ precision w / 2 − shift · w, plus a constant."""
        values, vectors = in_slices(torch.linalg.eigh, precision)
        seen = values > 1e-14 * values.amax(-1, keepdim=True)
        lengths = values.where(seen, 0.0).sqrt()
        target = (times(vectors.mT, shift) / lengths).where(seen, 0.0)
        return cls(lengths.unsqueeze(-1) * vectors.mT, target, torch.zeros_like(rows), rows)

    def picked(self, positions: np.ndarray, device: torch.device) -> Self:
        """These tasks, each with a square root. Position −1 gives a task without rows."""
        at, present = torch.from_numpy(positions), torch.from_numpy(positions >= 0)
        root, target, leftover, rows = (
            (x[at] * leading(present, x)).to(device)
            for x in (self.root, self.target, self.leftover, self.rows)
        )
        missing, pad = self.size - root.shape[1], torch.nn.functional.pad
        return type(self)(pad(root, (0, 0, 0, missing)), pad(target, (0, missing)), leftover, rows)

    def with_only(self, kept: Tensor, others: Tensor) -> Self:
        """As a function of the weights `kept`, with the rest at `others` (D,), which is 0 there."""
        target = self.target - self.root @ others
        table = torch.cat([self.root[..., kept], target.unsqueeze(-1)], -1)
        triangle = torch.linalg.qr(torch.nn.functional.pad(table, (0, 0, 0, 1)), "r").R
        root, target = triangle[..., :-1], triangle[..., -1]
        unseen = target * (root == 0).all(-1)
        leftover = self.leftover + unseen.square().sum(-1)
        return type(self)(root[:, :-1], (target - unseen)[:, :-1], leftover, self.rows)

    def filled_from(self, other: Self) -> Self:
        """With the other's summary for each task that has no rows here."""
        fields = [(x.root, x.target, x.leftover, x.rows) for x in (self, other)]
        pairs = zip(*fields, strict=True)
        return type(self)(*(a.where(leading(self.rows > 0, a), b) for a, b in pairs))

    @property
    def size(self) -> int:
        return self.root.shape[-1]

    @property
    def entries(self) -> int:
        return self.target.numel()

    @functools.cached_property
    def longest(self) -> float:
        return float(self.rows.max())

    @functools.cached_property
    def largest(self) -> float:
        return float(self.root.abs().max())

    @functools.cached_property
    def is_diagonal(self) -> bool:
        """Whether each weight is seen by itself, as with standard errors or a lone intercept."""
        own = diagonal(self.root)
        apart = self.root.count_nonzero() == own.count_nonzero()
        return bool(apart & ((own != 0) | (self.target == 0)).all())

    def gram(self) -> Tensor:
        return self._gram

    @functools.cached_property
    def _gram(self) -> Tensor:
        flat = self.root.flatten(0, 1)
        return flat.T @ flat

    def grams(self, features: list[int]) -> Tensor:
        """Each task's XᵀX for these features."""
        return self.root[..., features].mT @ self.root[..., features]

    def least_loss(self, noise: Noise) -> Tensor:
        """No prior over the weights gives a task a lower log-loss than this."""
        return _over_noise(self.leftover, self.rows, noise, False).loss

    def fits_a_task_exactly(self) -> bool:
        """Whether a residual was raised from rounding in a task with rows to spare."""
        spare = self.rows > self.root.shape[-1]
        return bool((spare & (self.leftover <= _ROUNDING * self.rows)).any())

    def first_sites(self, noise: Noise) -> tuple[Tensor, Tensor]:
        scaled = self.root.mT / noise.level**2
        return scaled @ self.root, times(scaled, self.target)

    def expected(self, mean: Tensor, covariance: Tensor, noise: Noise, bound: bool) -> Expected:
        """E ℓ(w) for any w with these moments, at the best distribution of the task's noise."""
        residual = self.target - times(self.root, mean)
        width = (self.root @ covariance * self.root).sum((-2, -1)).clamp(min=0)
        squares = self.leftover + residual.square().sum(-1) + width
        integral = _over_noise(squares, self.rows, noise, bound)
        scaled = self.root.mT * (integral.weights / integral.variance).sum(-1)[:, None, None]
        variance = (integral.weights * integral.variance).sum(-1)
        gradient = -times(scaled, residual)
        return Expected(integral.loss, gradient, scaled @ self.root, integral.gradient, variance)

    def loss_at(self, weights: Tensor, noise: Noise) -> Tensor:
        """As `Rows.loss_at`. Autograd can also follow the result to the noise."""
        residuals = self.target.unsqueeze(1) - weights @ self.root.mT
        squares = (self.leftover.unsqueeze(1) + residuals.square().sum(-1)).flatten()
        rows = self.rows.repeat_interleave(weights.shape[1])
        integral = _over_noise(squares.detach(), rows, noise, False)
        change = (integral.weights / integral.variance).sum(-1) * (squares - squares.detach()) / 2
        loss = linearized(integral.loss + change, noise.tracked, integral.gradient)
        return loss.view(weights.shape[:2])


def _over_noise(squares: Tensor, rows: Tensor, noise: Noise, bound: bool) -> Integral:
    """The log-loss of so many rows, whose squared residuals have this sum."""
    none = squares.new_zeros(len(squares), 0)
    return integrate(Spectrum(none, none, squares, rows), noise.level, noise.spread, bound)


class Remembered(NamedTuple):
    """What a fit learned of some tasks, which takes the place of their rows."""

    summaries: Summaries
    under_fallback: Summaries | None  # if the wide prior needs other summaries
    positions: np.ndarray  # of each task among the summaries, or −1
