"""A Gaussian's KL from a mixture of centred Gaussians: by quadrature, or for a layer by a table.

The KL is that from the widest component, plus E g(w), where g = ln(that component / the mixture)
is bounded and rises with |w|. With w = ρ(cos α + z sin α), ln|w| is ln ρ plus a term whose law
depends on α alone. So the table of E g is g's convolution with fixed kernels: one matrix product,
however many components there are. An estimate of the table's error is added to g first.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import is_cheap_to_read
from torchbounds.kernels.tables import constant
from torchbounds.numerics import records
from torchbounds.numerics.primitives import LookupTable, is_narrow, rounding, sum_over, surrogate
from torchbounds.numerics.special import ratio_gap
from torchbounds.priors.independent.scale_table import (
    PER_UNIT,
    TO_POWERS,
    Spline,
    direction,
    prefiltered,
)

TYPICAL_NODES = 128
_MOST_NODES = 2048
FEWEST_TERMS = 2**16  # weights × components. Fewer are quicker to integrate one by one.
_PER_LOG = 48  # cells to a unit of ln ρ, which resolves the step from one component to the next
_LOWEST, _HIGHEST = -7, 29  # ln ρ, in units of the narrowest scale
_BELOW, _ABOVE = 14 * _PER_LOG, 2 * _PER_LOG + 8  # cells that the kernels reach on each side
_LARGEST_ERROR = 6e-5
_FINER = 8  # quadrature nodes to a cell
_SPARE = 15  # cells on each side that the error's estimate reads


def mixture_kl(mean: Tensor, phi: Tensor, components: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """KL(N(mean, φ²) ‖ Σⱼ weightⱼ N(0, varianceⱼ)), plus a bound on the quadrature's error.

    The trapezoid rule runs in asinh(w/σ), with σ near the narrowest deviation. There g is analytic
    in a strip whose width follows from the components' heights at 0, and that sets the step.
    """
    widest = functools.reduce(torch.maximum, [variance for _, variance in components]).detach()
    narrowest = functools.reduce(torch.minimum, [variance for _, variance in components]).detach()
    heights = [weight.log() - (variance / widest).log() / 2 for weight, variance in components]
    falls = [(1 / variance - 1 / widest) / 2 for _, variance in components]
    drop = (
        functools.reduce(torch.maximum, heights) - functools.reduce(torch.minimum, heights)
    ).detach()

    error = 2.5e-5 if is_narrow(mean) else 1e-11
    digits = -math.log(error)
    x, width, unit = mean.detach().abs(), phi.detach(), (2 * narrowest).sqrt()
    # A lower bound on atan(π/(drop + 2))/2, the angle at which g's poles lie.
    angle = math.pi / 2 * ((drop + 2).square() + math.pi**2).rsqrt()
    resolved = width * ((x + 2 * width).square() + unit.square()).rsqrt()
    step = (resolved * (3.4 / math.sqrt(digits))).minimum(angle * (5.6 / digits))
    # w = rise eˢ − sink e⁻ˢ, which is x at s = 0.
    rise = ((x.square() + unit.square()).sqrt() + x) / 2
    sink = unit.square() / 4 / rise
    reach = width * (math.sqrt(2 * digits) + 1)
    first, last = _offset(-reach, x, unit), _offset(reach, x, unit)
    count = ((last - first) / step).floor() + 2
    signed = torch.where(mean < 0, -mean, mean)

    def terms(k: Tensor) -> list[Tensor]:
        grown = (first + k * step).expm1()
        shrunk = grown / (grown + 1)
        z = (rise * grown + sink * shrunk) * (1 / width)
        up, down = rise * (grown + 1), sink * (1 - shrunk)
        mass = (up + down) * (z.square() * -0.5).exp()
        square = surrogate(up - down, signed + phi * z).square()
        logs = [height - square * fall for height, fall in zip(heights, falls, strict=True)]
        return [mass, mass * torch.stack(logs).logsumexp(0)]

    mass, gain = sum_over(count, terms, _MOST_NODES)
    gaussian = (ratio_gap(phi.square() / widest) + mean.square() / widest) / 2
    slack = 2 * error + 2 * rounding(gaussian) * (gaussian + drop).detach()
    kl = gaussian - gain / mass + torch.where(count <= _MOST_NODES, slack, math.inf)
    return kl - kl.detach().clamp(max=0)


def _offset(move: Tensor, x: Tensor, unit: Tensor) -> Tensor:
    """asinh((x + move)/unit) − asinh(x/unit), with its digits when the move is small."""
    there = x + move
    one, other = ((w.square() + unit.square()).sqrt() for w in (x, there))
    apart = (there * one - x * other) / unit.square()
    return torch.where(there > 0, move * (there + x) / (there * one + x * other), apart).asinh()


@dataclass(frozen=True, eq=False)
class MixtureTable:
    expected_gap: Spline
    narrowest: Tensor
    widest: Tensor

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        """KL(N(θ, φ²) ‖ the mixture) for each element, or NaN beyond the table."""
        gaussian = (ratio_gap((phi / self.widest).square()) + (theta / self.widest).square()) / 2
        # Below the table g is flat, to 1e-6, and moving up to its edge can only raise E g.
        size = torch.where(theta < 0, -theta, theta) / self.narrowest
        gap = self.expected_gap.at(size, phi / self.narrowest, least=math.exp(_LOWEST + 0.01))
        kl = gaussian + gap + 2 * rounding(gap) * (gaussian + gap.abs()).detach()
        return kl - kl.detach().clamp(max=0)


records.register(MixtureTable, ["expected_gap", "narrowest", "widest"])


def mixture_table(weights: Tensor, scales: Tensor) -> MixtureTable | None:
    """A table of the KL, differentiable in weights and scales of shape (components, 1, …, 1).

    Components whose heights at 0 differ by over e¹² meet in a kink, where the table must add more
    than 1e-4 nats. On the host, where that costs nothing to see, there is then no table.
    """
    logs, differences, skirt, kernels, to_powers = _constants(scales.device)
    narrowest, widest = scales.detach().aminmax(dim=0)
    weights, scales = weights.reshape(-1, 1), scales.reshape(-1, 1)
    heights = (weights / weights.sum() * (widest.view(1) / scales)).log()
    falls = ((narrowest.view(1) / scales).square() - (narrowest / widest).view(1).square()) / 2
    gap = -(heights - falls * (2 * logs).exp()).logsumexp(0)
    error = _error(gap.detach(), logs, differences, skirt)
    if is_cheap_to_read(error.device) and not error.max() < _LARGEST_ERROR:
        return None
    knots = (gap[_SPARE:-_SPARE] + error).unfold(0, len(kernels), 1) @ kernels
    cells = knots.unfold(0, 4, 1).unfold(1, 4, 1).reshape(-1, 16)
    table = LookupTable((cells @ to_powers).T)
    return MixtureTable(Spline(table, _PER_LOG, _LOWEST, _HIGHEST, even=True), narrowest, widest)


def _error(gap: Tensor, logs: Tensor, differences: Tensor, skirt: Tensor) -> Tensor:
    """What interpolating g may lose near each point, and finding its cell in float32."""
    slope, fourth, sixth = (gap.unfold(0, 7, 1) @ differences).abs().unbind(1)
    local = torch.addcmul(fourth + sixth, slope, logs[3:-3].abs() + 3)
    # A spline dips beside a sudden step, so what is added falls away gradually.
    return (local.unfold(0, len(skirt), 1) * skirt).amax(1) + (1e-3 * local.max() + 2e-6)


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    kernels = _kernels()
    first = _LOWEST * _PER_LOG - 1 - _BELOW - _SPARE
    count = (_HIGHEST - _LOWEST) * _PER_LOG + 3 + len(kernels) - 1 + 2 * _SPARE
    differences = np.stack(
        [
            np.array([0, 0, -1, 0, 1, 0, 0]) * (_PER_LOG / 2 * 2.0**-22),
            np.array([0, 1, -4, 6, -4, 1, 0]) / 160,
            np.array([1, -6, 15, -20, 15, -6, 1]) / 16,
        ],
        axis=1,
    )
    skirt = 0.55 ** (abs(np.arange(3 - _SPARE, _SPARE - 2)) - 2).clip(0)
    arrays = (
        (first + np.arange(count)) / _PER_LOG,
        differences,
        skirt,
        kernels,
        np.kron(TO_POWERS, TO_POWERS).T,
    )
    return tuple(constant(array, device) for array in arrays)


def _kernels() -> np.ndarray:
    """The map from g near ln ρ to the B-spline's coefficients there, as (cells, directions)."""
    x, phi = direction((np.arange(-4, PER_UNIT + 4) + 0.5) / PER_UNIT)
    margin = 6 * _FINER  # which the spline and its two filters spread the mass over
    steps = np.arange(-_BELOW * _FINER, _ABOVE * _FINER + 1)[:, None]
    size = np.exp(steps / (_PER_LOG * _FINER))
    density = sum(np.exp(-(((w - x) / phi) ** 2) / 2) for w in (size, -size)) / phi
    mass = density * size / (math.sqrt(2 * math.pi) * _PER_LOG * _FINER)
    mass[:margin], mass[-margin:] = 0, 0
    mass[margin] += 1 - mass.sum(0)  # The mass of still smaller |w| moves up, where g is no lower.
    bell = (np.vander(np.arange(_FINER) / _FINER, 4, increasing=True) @ TO_POWERS).T[::-1].ravel()
    spread = np.stack([np.convolve(column, np.r_[bell, 0], "same") for column in mass.T], 1)
    return prefiltered(prefiltered(prefiltered(spread[::_FINER], 0), 0), 1)[:, 2:-2]
