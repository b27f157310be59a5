"""A classifier's tight bound under the ball or the standardized design."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.numerics.tensors import everywhere, result_dtype
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.priors.independent.coordinatewise import loc_of
from torchbounds.priors.tight import shrinking
from torchbounds.priors.tight.shrinking import where_needed

Plain = Callable[[Prior, Tensor, BoundSpec], Bound]
"""Gives a family's own bound, which takes the loss's curvature at its worst."""


def classifier_bound(
    plain: Plain, prior: Prior, data: Tensor, spec: BoundSpec, is_summary: bool
) -> Bound:
    """The family's bound, or a softmax's trace form, at the best mean between 0 and θ.

    `data` is θ, or else a summary that is quadratic in θ.
    """

    def at_mean(prior: Prior, spec: BoundSpec, data: Tensor, factor: Tensor | None = None) -> Bound:
        if factor is not None:
            data = data * (factor.square() if is_summary else factor.to(result_dtype(data)))
        asked = spec.plain().using(wants_phi=False)
        bound = plain(prior, data, asked)
        if spec.loss_classes and not (spec.classes and prior._has_contrast_form):
            bound = lower_of(_by_the_trace(plain, prior, data, asked, spec.loss_classes), bound)
        return Bound(bound.value, bound.kl, None)

    def between(
        prior: Prior, spec: BoundSpec, data: Tensor, whole: Tensor, kl: Tensor, rise: Tensor
    ) -> Bound:
        """Tries the α that suits a bound which grows as θ², and for heavier tails as |θ| too."""
        best, points = Bound(whole, kl, None), None
        for power in (2,) if prior._is_gaussian else (2, 1):
            factor = shrinking.best_factor(rise, power, spec)
            loss = shrinking.loss_of_shrinking(factor, spec)
            with torch.no_grad():
                saving = prior._most_saved(None if is_summary else data, factor, spec)
                if points is not None and prior._is_traceable and loc_of(prior) is None:
                    saving = torch.fmin(saving, rise - _below_concave(factor, *points, rise))
                may_win = (factor < 1) & ~(whole - saving + loss >= best.value)
            bound = where_needed(may_win, at_mean, prior, spec, data, factor)
            best = shrinking.or_shrunk(best, shrinking.plus(bound, loss))
            points = factor, torch.where(may_win, bound.value - (whole - rise), math.nan)
        return best

    whole = at_mean(prior, spec, data)
    if spec.examples is None or everywhere(whole.value <= shrinking.least_rise(2, spec)):
        return whole
    batch_axes = data.ndim - prior._event_axes
    at_zero = at_mean(prior, spec, data.new_zeros(*(1,) * batch_axes, *data.shape[batch_axes:]))
    rise = whole.value - at_zero.value
    is_steep = rise > shrinking.least_rise(2, spec)
    shrunk = where_needed(is_steep, between, prior, spec, data, whole.value, whole.kl, rise)
    guessed = shrinking.plus(at_zero, shrinking.loss_of_guessing(spec))
    return shrinking.or_shrunk(shrinking.or_shrunk(whole, shrunk), guessed)


def _below_concave(factor: Tensor, tried: Tensor, tried_rise: Tensor, rise: Tensor) -> Tensor:
    """The least that a bound can have risen at α, given its rise at one α and at 1.

    A centred mixture of Gaussians has a bound that is concave in α², and so lies above its chords.
    """
    at, known = factor.square(), tried.square()
    beyond = torch.lerp(tried_rise, rise, (at - known) / (1 - known))
    return torch.where(at < known, tried_rise * at / known, beyond)


def _by_the_trace(plain: Plain, prior: Prior, data: Tensor, spec: BoundSpec, classes: int) -> Bound:
    """A Gaussian Q with one φ meets a softmax's Hessian only through its trace.

    That is at most 1 − 1/K, where the spec has charged 1/2 for each of the K classes.
    """
    budget = spec.budget * (2 * (classes - 1) / classes**2)
    spec = spec.using(method="exact", ball=True, curvature=budget, rank=None)
    if not prior._exact_q_is_gaussian:
        variance = rough_variance(prior, data).mean(-1, keepdim=True)
        spec = spec.using(phi=(spec.per_coordinate + 1 / variance).rsqrt())
    return plain(prior, data, spec)


def rough_variance(prior: Prior, theta: Tensor) -> Tensor:
    """About the variance that a Gaussian Q would choose for each weight, if width were free."""
    shapes = [declared.weights_shape(value) for _, value, declared in prior._hyperparameters()]
    theta = theta.double().expand(torch.broadcast_shapes(theta.shape, *shapes))
    center, spread = center_and_spread(prior, theta)
    return 1.5 * spread.square() + (theta - center).square() / 2
