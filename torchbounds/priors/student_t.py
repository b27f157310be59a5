"""One multivariate Student-t over the whole weight vector."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.jacobi import squared_singular_values
from torchbounds.kernels.tables import Interpolant, origin_below, tabulate
from torchbounds.numerics import records
from torchbounds.numerics.jensen import TYPICAL_NODES, jensen_gap, jensen_gap_slopes
from torchbounds.numerics.primitives import is_narrow, rounding, sum_over, sum_up
from torchbounds.numerics.roots import find_root
from torchbounds.numerics.special import LOG_2_PI, ratio_gap, stirling_remainder, summed_ratio_gaps
from torchbounds.numerics.tensors import centered, sum_features
from torchbounds.priors.base import Prior, normal_like, one_draw_shape, shared_part, shifted
from torchbounds.priors.common.blocks import over_rows
from torchbounds.priors.common.covariance import Diagonal
from torchbounds.priors.common.gaussian_widths import one_contrast, whitened_blocks
from torchbounds.priors.common.routes import compute_bound, kl_by_route
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.gaussian import squared_distance
from torchbounds.priors.independent.coordinatewise import rows_are_alike

_LAYER_SLACK = 3e-5  # nats a weight, which a series may add where each weight has its own φ
_FEWEST_TABULATED = 2**13  # rows, or an eighth in `tune` where each node passes over the features
_SEARCH_WIDTH = 12.0  # The exact ln φ is at most this far above the closed one.
_MIXTURE_NODES = 192
_DROP = 34.0  # The range ends where the integrand has fallen this far in ln. Less is safe.
_FURTHEST = 50.0
_STEEPENING = 1.3  # The slope of E ln |μ + z| in ln μ is at most this, for a standard normal z.


class StudentT(Prior):
    """θ ~ t(df, loc, diag scale²) for θ of shape (…, n): one multivariate t, not n separate ones.

    With ν = df and w ~ N(θ − loc, φ²),
    KL = lnΓ(ν/2) − lnΓ((ν+n)/2) + (n/2) ln(ν/2) + Σᵢ ln(σᵢ/φᵢ) − n/2
         + ((ν+n)/2) E ln(1 + ‖w/σ‖²/ν).
    `exact` integrates the expectation, and `closed` moves it inside the logarithm. The weights
    are dependent, so all share one φ under every design. `tight` is the lower of `exact` and the
    bound of the t as a mixture of Gaussians.

    Example:
        >>> prior = tb.StudentT(df=1.0, scale=1.0)
        >>> round(prior.log_prob(torch.tensor([1.0])).exp().item(), 4)  # Cauchy's 1/(2π)
        0.1592
    """

    family = "student-t"
    _norm_power = 2
    _traceable = True
    _has_contrast_form = True
    df: Tensor = hyperparameter(constraints.positive, per_feature=False, start=4.0)
    scale: Tensor = hyperparameter(constraints.positive, units="scale")
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    kl = kl_by_route

    def _variance_over_scale(self) -> float:
        df = float(self.df)
        return df / (df - 2) if df > 2 else math.inf

    def log_prob(self, theta: Tensor) -> Tensor:
        n, df = theta.shape[-1], self.df.double()
        distance = (centered(theta, self.loc) / self.scale).square().sum(-1, keepdim=True)
        log_scale = sum_features(torch.atleast_1d(self.scale).double().log(), n)
        tail = (df + n) / 2 * (distance / df).log1p()
        return (log_gamma_ratio(df, n) - n / 2 * LOG_2_PI - log_scale - tail).squeeze(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        half = self.df.double() / 2
        half = half.expand(torch.broadcast_shapes(half.shape, one_draw_shape(self, shape)))
        stretch = (half / torch._standard_gamma(half, generator)).sqrt().to(self.scale.dtype)
        return shifted(normal_like(self.scale, shape, generator) * (stretch * self.scale), self.loc)

    def _covariance_of(self, spec: BoundSpec) -> Diagonal:
        return Diagonal(self.scale)

    @property
    def _degrees_of_freedom(self) -> Tensor:
        return self.df

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor] | None:
        isotropic = self.scale.shape[-1] == 1 and (spec.phi is None or spec.phi.shape[-1] == 1)
        if (spec.method != "closed" and not isotropic) or (spec.method == "tight" and spec.classes):
            return None
        return (squared_distance(theta, self.scale, self.loc, spec),)

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        if spec.method == "closed" or spec.phi is not None:
            return over_rows(StudentT._from_norm, self, summary[0], spec, TYPICAL_NODES)
        bound = self._of_each_norm(StudentT._from_norm, summary[0], spec, TYPICAL_NODES)
        return self._or_as_mixture(bound, summary[0], spec) if spec.method == "tight" else bound

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if spec.method != "tight":
            return over_rows(StudentT._from_weights, self, theta, spec, TYPICAL_NODES)
        exact = compute_bound(self, theta, spec.using(method="exact"))
        summary = fused(squared_distance, theta, self.scale, self.loc, spec, like=theta)
        return self._or_as_mixture(exact, summary, spec)

    def _most_saved(self, theta: Tensor | None, factor: Tensor, spec: BoundSpec) -> Tensor:
        """About the centre, the log density falls no faster than (ν + n) ln ‖θ‖."""
        if self.loc is not None:
            return Prior._most_saved(self, theta, factor, spec)
        return -_STEEPENING * (self.df + spec.features) * factor.log()

    def _or_as_mixture(self, bound: Bound, summary: Tensor, spec: BoundSpec) -> Bound:
        uneven = not spec.ball and (spec.curvature.shape[-1] > 1 or self.scale.shape[-1] > 1)
        cost = _MIXTURE_NODES * (spec.features if uneven else 1)
        mixture = self._of_each_norm(StudentT._as_mixture, summary, spec, cost)
        return fused(lower_of, mixture, bound, like=summary)

    def _of_each_norm(
        self, function: Callable[..., Bound], summary: Tensor, spec: BoundSpec, cost: int
    ) -> Bound:
        """function(self, summary, spec), from a table if every row has the same function."""
        plain, exact = records.changed(self, loc=None), spec.using(dtype=torch.float64)

        def outputs(points: Tensor, _: Tensor) -> Tensor:
            bound = over_rows(function, plain, points * origin, exact, cost)
            return torch.stack([x for x in (bound.value, bound.kl, bound.phi) if x is not None])

        table = None
        fewest = (
            _FEWEST_TABULATED // 8 if spec.envelope and cost > _MIXTURE_NODES else _FEWEST_TABULATED
        )
        if summary.numel() >= fewest and self._is_traceable and rows_are_alike(self, spec):
            origin = fused(_finest_norm, plain, like=self.df)
            table = tabulate(outputs, summary, None, origin, bits=3 + (spec.dtype == torch.float64))
        if table is None:
            return over_rows(function, plain, summary, spec, cost)
        return fused(_from_table, table, summary, spec.dtype, like=summary)

    def _as_mixture(self, summary: Tensor, spec: BoundSpec) -> Bound:
        distance = summary * shared_part(self.scale) ** -2
        return _mixture_bound(distance, self.df, _spectrum(self.scale, spec))

    def _from_norm(self, summary: Tensor, spec: BoundSpec) -> Bound:
        return self._from_squares(summary * shared_part(self.scale) ** -2, spec)

    def _from_weights(self, theta: Tensor, spec: BoundSpec) -> Bound:
        return self._from_squares((centered(theta, self.loc) / self.scale).square(), spec)

    def _from_squares(self, squares: Tensor, spec: BoundSpec) -> Bound:
        """The bound from each ((θᵢ − locᵢ)/σᵢ)², or from their sum where that is enough."""
        n, df, phi, precision = spec.features, self.df, spec.phi, self.scale**-2
        if phi is None:
            phi = _closed_phi(squares, precision, df, spec.budget, n)
            if spec.method != "closed":
                phi = spec.optimal(_exact_phi(phi, squares, precision, df, spec))
        ratios, shared = phi.square() * precision, phi.shape[-1] == 1
        if shared:
            kl = closed_kl(squares, precision, phi.square(), df, n)
        else:
            kl = closed_kl(squares, ratios, 1.0, df, n)
        if spec.method != "closed":
            slack = None
            if is_narrow(ratios) and not shared:
                slack = 2 * _LAYER_SLACK * n / (df + n)
            elif is_narrow(squares) and spec.envelope:  # `tune` confirms its result in float64.
                slack = torch.zeros_like(df)
            kl = kl - (df + n) / 2 * jensen_gap(*_per_freedom(squares, ratios, df), n, slack)
        return spec.at_width(kl - kl.detach().clamp(max=0), phi)


def _finest_norm(prior: StudentT) -> Tensor:
    return origin_below(prior.df.clamp(max=1) * shared_part(prior.scale).square())


def _from_table(table: Interpolant, summary: Tensor, dtype: torch.dtype) -> Bound:
    value, kl, *phi = (table.at(*table.locate(summary), i) for i in range(table.outputs))
    return Bound(value, kl, phi[0].to(dtype) if phi else None)


def log_gamma_ratio(df: Tensor, n: int) -> Tensor:
    """lnΓ((ν+n)/2) − lnΓ(ν/2) − (n/2) ln(ν/2), which tends to 0 as ν grows."""
    return (df + n) / 2 * (n / df).log1p() - n / 2 - _shape_term(df, n)


def _shape_term(df: Tensor, n: int) -> Tensor:
    return (n / df).log1p() / 2 + stirling_remainder(df / 2) - stirling_remainder((df + n) / 2)


def closed_kl(
    squares: Tensor, ratios: Tensor, factor: Tensor | float, df: Tensor, n: int
) -> Tensor:
    """Jensen's bound on the KL as (…, 1), where φᵢ²/σᵢ² is factor × ratiosᵢ.

    Stirling's series cancels the n ln n terms on paper, which leaves terms that are each ≥ 0.
    """
    mean = ratios.mean(-1, keepdim=True)
    ratio = factor * mean
    shrink = (df + n) / (df + n * ratio)
    kl = (
        _shape_term(df, n)
        + (df + n) / 2 * (sum_up(squares, 1) / (df + n * ratio)).log1p()
        + df / 2 * ratio_gap(shrink)
        + n / 2 * ratio_gap(ratio * shrink)
    )
    if ratios.shape[-1] > 1:
        kl = kl + _unevenness(ratios, mean, n) / 2
    return kl + rounding(ratios) * (kl + n).detach() if is_narrow(ratios) else kl


def _unevenness(ratios: Tensor, mean: Tensor, n: int) -> Tensor:
    """n ln(mean) − Σᵢ ln ratiosᵢ. In float32 it gives up a digit to need no second pass."""
    if not is_narrow(ratios):
        return summed_ratio_gaps(ratios / mean, n)
    logs = ratios.log()
    return n * mean.log() + sum_up(-logs, n, logs.abs)


def _per_freedom(squares: Tensor, ratios: Tensor, df: Tensor) -> tuple[Tensor, Tensor]:
    if ratios.shape[-1] == 1:
        squares = squares.sum(-1, keepdim=True)
    return squares / df, ratios / df


def _closed_phi(squares: Tensor, precision: Tensor, df: Tensor, budget: Tensor, n: int) -> Tensor:
    total, reach = sum_features(precision, n), df + squares.sum(-1, keepdim=True)
    middle = budget + df * total / reach
    return (2 * n / (middle + (middle.square() + 4 * budget * total * n / reach).sqrt())).sqrt()


def _exact_phi(
    closed: Tensor, squares: Tensor, precision: Tensor, df: Tensor, spec: BoundSpec
) -> Tensor:
    """An error in φ enters the value squared, so a search for the value alone may be coarse."""
    n, budget, coarse = spec.features, spec.budget, spec.envelope and is_narrow(squares)

    def stationarity(
        log_phi: Tensor, squares: Tensor, precision: Tensor, df: Tensor, budget: Tensor
    ) -> tuple[Tensor, Tensor]:
        variance, reach = (2 * log_phi).exp(), df + squares.sum(-1, keepdim=True)
        ratio = variance * precision.mean(-1, keepdim=True)
        total = reach + n * ratio
        first, second = jensen_gap_slopes(
            *_per_freedom(squares, variance * precision, df), n, coarse
        )
        residual = budget * variance + n * (df * ratio - reach) / total - (df + n) / 2 * first
        rise = 2 * budget * variance + (df + n) * (
            2 * n * ratio / total * reach / total - second / 2
        )
        return residual, rise

    # By Stein's lemma the expectation rises no faster than its tangent at the origin.
    low = -0.5 * ((budget + (1 + n / df) * sum_features(precision, n)) / n).log()
    start, arguments = closed.log(), (squares, precision, df, budget)
    return find_root(stationarity, start, low - 1e-6, start + _SEARCH_WIDTH, *arguments).exp()


class _DesignSpectrum(NamedTuple):
    """The λⱼ of a design: a Gaussian's bound at precision s has the terms ½ ln(1 + λⱼ/s)."""

    values: Tensor  # (…, m)
    copies: float  # how many times each stands
    constant: Tensor | float


def _spectrum(scale: Tensor, spec: BoundSpec) -> _DesignSpectrum:
    if spec.classes:
        single, contrasts = one_contrast(spec), spec.classes - 1
        values, copies, constant = _spectrum(scale[..., : single.features], single)
        return _DesignSpectrum(values, copies * contrasts, constant * contrasts)
    if spec.ball:
        spec = spec.within_rank() if scale.shape[-1] == 1 else spec
        precision = (scale**-2).mean(-1, keepdim=True)
        uneven = spec.sum(ratio_gap(scale**-2 / precision)) / 2
        return _DesignSpectrum(spec.per_coordinate / precision, spec.features, uneven)
    diagonal = spec.curvature * scale.square()
    if spec.inputs is None:
        return _DesignSpectrum(diagonal, spec.features if diagonal.shape[-1] == 1 else 1, 0.0)
    values = squared_singular_values(whitened_blocks(scale, spec))
    values = values if values.shape[-1] else values.new_zeros(*values.shape[:-1], 1)  # no inputs
    values = values.expand(*values.shape[:-2], spec.predictors, -1).flatten(-2)
    extras = diagonal[..., spec.predictors * spec.inputs.shape[-1] :]
    return _DesignSpectrum(torch.cat([values, extras.expand(*values.shape[:-1], -1)], -1), 1.0, 0.0)


def _mixture_bound(distance: Tensor, df: Tensor, design: _DesignSpectrum) -> Bound:
    """The tight bound, (…, 1), of the t as a Gaussian whose precision s is Gamma(ν/2, rate ν/2).

    −ln E exp(−the Gaussian's bound at s) is valid. That bound is s q/2 + ½ Σⱼ ln(1 + λⱼ/s) plus a
    constant, where q is the whitened squared `distance`. The integrand is log-concave in ln s,
    where the trapezoid rule is applied.
    """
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
    count = ((span * (4 * shape + 16).sqrt()).floor() + 2).clamp(max=_MIXTURE_NODES)
    step = span / (count - 1)
    highest = log_term(peak.exp()).detach()

    def terms(k: Tensor) -> list[Tensor]:
        s = (peak - left + step * k).exp()
        mass = (log_term(s) - highest).exp()
        return [mass, mass * total(values / (s + values))]

    mass, cost = sum_over(count, terms, _MIXTURE_NODES)
    density = (half / (2 * math.pi)).log() / 2 - stirling_remainder(half)
    value = constant - density - highest - (mass * step).log()
    kl = value - cost / mass
    return Bound(value - value.detach().clamp(max=0), kl - kl.detach().clamp(max=0), None)
