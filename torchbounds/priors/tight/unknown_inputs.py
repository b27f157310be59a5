"""A classifier's tight bound under the ball or the standardized design."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.numerics.tensors import result_dtype
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.priors.tight.shrinking import shrunk

Plain = Callable[[Prior, Tensor, BoundSpec], Bound]
"""Gives a family's own bound, which takes the loss's curvature at its worst."""


def classifier_bound(
    plain: Plain, prior: Prior, data: Tensor, spec: BoundSpec, is_summary: bool
) -> Bound:
    """The family's bound, or a softmax's trace form, at the best mean between 0 and θ.

    `data` is θ, or else a summary that is quadratic in θ.
    """
    asked = spec.plain().using(wants_phi=False)

    def bound_of(data: Tensor) -> Bound:
        bound = plain(prior, data, asked)
        if spec.loss_classes and not (spec.classes and prior._has_contrast_form):
            bound = lower_of(_by_the_trace(plain, prior, data, asked, spec.loss_classes), bound)
        return Bound(bound.value, bound.kl, None)

    def bound_at(factor: Tensor) -> Bound:
        scale = factor.square() if is_summary else factor.to(result_dtype(data))
        return bound_of(data * scale)

    whole = bound_of(data)
    if spec.examples is None:
        return whole
    batch_axes = data.ndim - prior._event_axes
    at_zero = bound_of(data.new_zeros(*(1,) * batch_axes, *data.shape[batch_axes:]))
    # A Gaussian's bound grows with the square of θ. One with heavier tails is nearer to linear.
    powers = (2,) if prior._is_gaussian else (2, 1)
    classes, rise = spec.loss_classes or 2, whole.value - at_zero.value
    return shrunk(bound_at, whole, lambda: at_zero, spec.examples, classes, rise, powers)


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
