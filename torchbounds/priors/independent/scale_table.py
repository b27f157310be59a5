"""−E ln p(x + φz) for a standard normal z, from one table that serves every scale of p.

The coordinates are ln ρ, with ρ = √(x² + φ²), and u = x/(ρ + φ), in which it is smooth even where
p has a pole or a kink at 0. The table is a bicubic B-spline, so it has two derivatives. Its
estimated error is added, and where that would pass `TOLERANCE` the result is NaN.
"""

import contextvars
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import BoundSpec
from torchbounds.devices import entry_point
from torchbounds.kernels import dispatch
from torchbounds.kernels.tables import constant
from torchbounds.numerics import records
from torchbounds.numerics.primitives import LookupTable, look_up, polynomial, rounding
from torchbounds.numerics.quadrature import gaussian_kl
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.priors.base import Prior

FEWEST_WEIGHTS = 2**12  # Fewer are integrated one by one, to full precision.
TOLERANCE = 6e-5  # nats
_REACH, _PER_LOG = 24, 8  # ln ρ lies within ±_REACH, with this many cells to a unit
PER_UNIT = 64  # cells to a unit of u. Knots lie midway, so that none has φ = 0.
_MARGIN = 4  # knots beyond each end, for the spline's differences
_LARGE = 50.0  # nats, beyond which the tolerance is relative
TO_POWERS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


@dataclass(frozen=True, eq=False)
class Spline:
    """A function of (x, φ) as a bicubic in each cell of (ln ρ, u). An `even` one has only x ≥ 0."""

    table: LookupTable
    per_log: int
    lowest: int  # ln ρ
    highest: int
    even: bool = False

    def at(self, x: Tensor, phi: Tensor, least: float | None = None) -> Tensor:
        """NaN where ρ is out of range, after raising it to any `least` value."""
        squared = x.square() + phi.square()
        squared = squared if least is None else squared.clamp(min=least**2)
        along, across = squared.log() * (self.per_log / 2), x / (squared.sqrt() + phi) * PER_UNIT
        i, j = along.detach().floor(), (across.detach() + 0.5).floor()
        first, end, negative = (
            self.lowest * self.per_log,
            self.highest * self.per_log,
            0 if self.even else PER_UNIT,
        )
        width = negative + PER_UNIT + 1
        terms = look_up(i * width + (j + (negative - first * width)), self.table)
        s = torch.where((i >= first) & (i < end), along - i, math.nan)
        rows = [polynomial(across - (j - 0.5), terms[k : k + 4]) for k in range(0, 16, 4)]
        return polynomial(s, rows)


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """A spline of ln(cross-entropy − floor), which power laws make nearly linear."""

    spline: Spline
    floor: float

    def kl(self, x: Tensor, phi: Tensor) -> Tensor:
        """KL(N(x, φ²) ‖ p) for each element, with both in units of p's scale."""
        cross, log_phi = self.spline.at(x, phi).exp(), phi.log()
        kl = cross - log_phi + (self.floor - (LOG_2_PI + 1) / 2)
        return kl + (2 * rounding(kl) * (cross + log_phi.abs())).detach() if rounding(kl) else kl


records.register(Spline, ["table"])
records.register(CrossEntropy, ["spline"])


def direction(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """x and φ where ρ = 1. Past u = ±1 they turn back, which keeps a function of them smooth."""
    return 2 * u / (1 + u * u), abs(1 - u * u) / (1 + u * u)


def serves(prior: Prior, theta: Tensor, spec: BoundSpec) -> bool:
    many = spec.repeated or theta.numel() >= FEWEST_WEIGHTS
    return many and prior._is_traceable and dispatch.backend_for(theta) != "reference"


@entry_point
@torch.no_grad()
def cross_entropy(
    log_density: Callable[[Tensor], Tensor], device: torch.device, even: bool = False
) -> CrossEntropy:
    """The table for a density on the host that is smooth except perhaps at 0."""
    reach, half = _REACH * _PER_LOG + _MARGIN, PER_UNIT + _MARGIN
    radius = torch.from_numpy(np.exp(np.arange(-reach, reach + 1) / _PER_LOG))[:, None]
    u = (np.arange(0 if even else -half - 1, half + 1) + 0.5) / PER_UNIT
    x, phi = (radius * torch.from_numpy(part) for part in direction(u))
    blocks = zip(x.split(8), phi.split(8), strict=True)
    # The table is built once and on the host, which can wait for its own values.
    kl = contextvars.Context().run(
        lambda: torch.cat([gaussian_kl(log_density, *x, tolerance=1e-7) for x in blocks])
    )
    values = (kl + phi.log() + (LOG_2_PI + 1) / 2).numpy()
    values = np.c_[values[:, ::-1], values] if even else values
    floor = float(values.min(where=np.isfinite(values), initial=0.0)) - 1
    with np.errstate(invalid="ignore", over="ignore"):
        knots, error = _spline(np.log(values - floor))
        size = np.exp(knots)
        knots = np.where(error * np.minimum(size, _LARGE) < TOLERANCE, knots + error, np.nan)
    cells = np.lib.stride_tricks.sliding_window_view(knots, (4, 4))
    terms = np.einsum("ak,ijkl,bl->abij", TO_POWERS, cells, TO_POWERS, optimize=True)
    table = LookupTable(constant(terms.reshape(16, -1), device))
    return CrossEntropy(Spline(table, _PER_LOG, -_REACH, _REACH), floor)


def prefiltered(values: np.ndarray, axis: int) -> np.ndarray:
    """B-spline coefficients that reproduce the values along an axis, to sixth order."""
    return values - _difference(values, 2, axis) / 6 + _difference(values, 4, axis) / 36


def _difference(values: np.ndarray, order: int, axis: int) -> np.ndarray:
    edges = [(order // 2 * (axis == each),) * 2 for each in range(2)]
    return np.pad(np.diff(values, order, axis), edges, "edge")


def _spline(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The B-spline's coefficients, and the error about each."""
    knots, error = values, np.zeros_like(values)
    for axis in range(2):
        knots = prefiltered(knots, axis)
        error += abs(_difference(values, 4, axis)) / 256 + abs(_difference(values, 6, axis)) / 32
    # Raising a coefficient raises the spline, so each takes the largest error near it.
    error = np.lib.stride_tricks.sliding_window_view(error, (3, 3)).max((2, 3))
    kept = _MARGIN - 1
    return knots[kept:-kept, kept:-kept], error[kept - 1 : 1 - kept, kept - 1 : 1 - kept]
