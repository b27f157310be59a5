"""The Student-t's tight bound: it is a Gaussian whose precision s is Gamma(ν/2, rate ν/2).

So −ln E exp(−Gaussian bound at s) is valid. Each Gaussian bound is s q/2 + ½ Σⱼ ln(1 + λⱼ/s) plus
a constant, where q is the whitened squared distance and the λⱼ describe the design.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels.jacobi import squared_singular_values
from torchbounds.numerics.primitives import sum_over
from torchbounds.numerics.roots import find_root
from torchbounds.numerics.special import ratio_gap, stirling_remainder
from torchbounds.priors.gaussian_widths import one_contrast, whitened_blocks

NODES = 192
_DROP = 34.0  # The range ends where the integrand has fallen this far in ln. Less is safe.
_FURTHEST = 50.0


class Spectrum(NamedTuple):
    values: Tensor  # (…, m)
    copies: float  # how many times each stands
    constant: Tensor | float


def spectrum(scale: Tensor, spec: BoundSpec) -> Spectrum:
    if spec.classes:
        single, contrasts = one_contrast(spec), spec.classes - 1
        values, copies, constant = spectrum(scale[..., : single.features], single)
        return Spectrum(values, copies * contrasts, constant * contrasts)
    if spec.ball:
        spec = spec.within_rank() if scale.shape[-1] == 1 else spec
        precision = (scale**-2).mean(-1, keepdim=True)
        uneven = spec.sum(ratio_gap(scale**-2 / precision)) / 2
        return Spectrum(spec.per_coordinate / precision, spec.features, uneven)
    diagonal = spec.curvature * scale.square()
    if spec.inputs is None:
        return Spectrum(diagonal, spec.features if diagonal.shape[-1] == 1 else 1, 0.0)
    values = squared_singular_values(whitened_blocks(scale, spec))
    values = values if values.shape[-1] else values.new_zeros(*values.shape[:-1], 1)  # no inputs
    values = values.expand(*values.shape[:-2], spec.predictors, -1).flatten(-2)
    extras = diagonal[..., spec.predictors * spec.inputs.shape[-1] :]
    return Spectrum(torch.cat([values, extras.expand(*values.shape[:-1], -1)], -1), 1.0, 0.0)


def mixture_bound(distance: Tensor, df: Tensor, design: Spectrum) -> Bound:
    """The bound as (…, 1), by the trapezoid rule in ln s, where the integrand is log-concave."""
    half, (values, copies, constant) = df / 2, design

    def total(terms: Tensor) -> Tensor:
        return copies / 2 * terms.sum(-1, keepdim=True)

    def stationarity(log_s: Tensor) -> tuple[Tensor, Tensor]:
        active = values / (values + log_s.exp())
        pull = half + total(active)
        return log_s + (rate / pull).log(), 1 + total(active * (1 - active)) / pull

    def log_term(s: Tensor) -> Tensor:
        return -half * ratio_gap(s) - s * distance / 2 - total((values / s).log1p())

    rate = (half + distance / 2).detach()
    low, high = half / rate, (half + total(torch.full_like(values, 1.0))) / rate
    ends = low.log() - 1e-6, high.log() + 1e-6
    peak = find_root(stationarity, (low * high).log() / 2, *ends).detach()
    shape = rate * peak.exp()
    fall = _DROP / shape
    left = ((2 * fall).sqrt() + fall).clamp(max=_FURTHEST)
    span = left + torch.minimum((2 * fall).sqrt(), fall.log1p() + 2)
    # The curvature is at most twice a Gamma's of this shape, so the rule errs by under e⁻³⁸.
    count = ((span * (4 * shape + 16).sqrt()).floor() + 2).clamp(max=NODES)
    step = span / (count - 1)
    highest = log_term(peak.exp()).detach()

    def terms(k: Tensor) -> list[Tensor]:
        s = (peak - left + step * k).exp()
        mass = (log_term(s) - highest).exp()
        return [mass, mass * total(values / (s + values))]

    mass, cost = sum_over(count, terms, NODES)
    density = (half / (2 * math.pi)).log() / 2 - stirling_remainder(half)
    value = constant - density - highest - (mass * step).log()
    kl = value - cost / mass
    return Bound(value - value.detach().clamp(max=0), kl - kl.detach().clamp(max=0), None)
