"""The tight bound from the loss's own curvature at θ, for known inputs.

A logistic, softmax or Poisson loss is A(z) − y·z plus a term in y alone. If Q gives each predictor
z the mean that θ gives it, y drops out, and for every sequence of targets

    regret ≤ Σₜ [E A(zₜ) − A(z*ₜ)] + KL(Q‖P)
"""

import functools
import math

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.likelihoods import LIKELIHOODS, Likelihood
from torchbounds.numerics.tensors import centered, everywhere
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import block_size, in_blocks
from torchbounds.priors.common.covariance import Diagonal, Invertible
from torchbounds.priors.tight import full_q, shrinking
from torchbounds.priors.tight.seen import (
    SAME_PREDICTOR,
    Space,
    seen_distance,
    shortest_solution,
    smaller_space,
)
from torchbounds.priors.tight.shrinking import where_needed
from torchbounds.priors.tight.unknown_inputs import Plain, rough_variance

_BLOCKS = 8  # A block of rows is this many times the usual size, since each takes many small steps.
_COPIES = 12  # of a bound's largest array, that it and its gradient hold at once
_LARGEST_JOINT = 2**22  # entries of the inputs of all tasks or classes, written as one matrix
_DIAGONAL_STEPS = 10
_TOLERANCES = {torch.float32: 3e-4, torch.float64: 1e-5}  # whose square is the error in a value


def known_inputs_bound(plain: Plain, prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The bound for each row of θ, a block of rows at a time."""
    cost = _entries(prior, spec) / (_BLOCKS * spec.tasks * spec.features)
    return in_blocks(_with_shrinking, prior, theta, spec, cost, plain)


def bounds_at_once(prior: Prior, spec: BoundSpec, memory: float) -> int:
    """How many bounds fit in this many bytes and in one block, which no gradient computes twice."""
    entries = min(memory / (8 * _COPIES), _BLOCKS * block_size(spec.curvature))
    return max(1, int(entries / _entries(prior, spec)))


def _entries(prior: Prior, spec: BoundSpec) -> int:
    """The size of the largest array that one bound needs."""
    if prior._nested:
        parts = [part for field in prior._nested for part in getattr(prior, field)]
        return max(_entries(part, spec) for part in parts)
    assert spec.inputs is not None
    (rows, width), vectors = spec.inputs.shape[-2:], spec.tasks * spec.predictors
    entries = max(rows, 1) * (width + 4 * vectors) * spec.tasks + vectors * width
    if _is_joint(prior, spec) and _has_full_q(prior, spec):
        rows, width = rows * vectors, width * vectors
        entries = max(entries, rows * width)
    if prior._degrees_of_freedom is not None:
        entries += full_q.STUDENT_T_COPIES * rows * (min(rows, width) + vectors)
    return entries


def _is_joint(prior: Prior, spec: BoundSpec) -> bool:
    """Whether a full Q must cover several tasks or classes together."""
    return prior._event_axes == 2 or bool(spec.loss_classes and not spec.classes)


def _has_full_q(prior: Prior, spec: BoundSpec) -> bool:
    assert spec.inputs is not None
    size = (spec.tasks * spec.predictors) ** 2 * math.prod(spec.inputs.shape[-2:])
    fits = size <= _LARGEST_JOINT or not _is_joint(prior, spec)
    return fits and (prior._is_gaussian or prior._degrees_of_freedom is not None)


def _with_shrinking(prior: Prior, theta: Tensor, spec: BoundSpec, plain: Plain) -> Bound:
    assert spec.inputs is not None
    theta, spec = theta.double(), spec.using(inputs=spec.inputs.double())

    whole = _at_mean(plain, prior, theta, spec)
    if spec.examples is None:
        return whole

    def at_zero(prior: Prior, spec: BoundSpec, theta: Tensor) -> Bound:
        bound = _at_mean(plain, prior, torch.zeros_like(theta), spec)
        return shrinking.plus(bound, shrinking.loss_of_guessing(spec))

    def between(prior: Prior, spec: BoundSpec, theta: Tensor, rise: Tensor) -> Bound:
        factor = shrinking.best_factor(rise, 2, spec)
        bound = _at_mean(plain, prior, theta * factor, spec)
        return shrinking.plus(bound, shrinking.loss_of_shrinking(factor, spec))

    # Each α costs a whole solve, so only a bound that comes near to guessing tries another.
    guessing = shrinking.loss_of_guessing(spec)
    rise = whole.value - guessing / 2
    is_vacuous, is_steep = whole.value > guessing, rise > shrinking.least_rise(2, spec)
    best = shrinking.or_shrunk(whole, where_needed(is_vacuous, at_zero, prior, spec, theta))
    return shrinking.or_shrunk(best, where_needed(is_steep, between, prior, spec, theta, rise))


def _at_mean(plain: Plain, prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The lowest bound over each form of Q that the prior allows, all with θ's predictors."""
    likelihood = LIKELIHOODS[spec.loss]()
    if _has_full_q(prior, spec):
        bound = _with_full_q(prior, theta, spec, likelihood)
        if prior._is_gaussian and not _is_joint(prior, spec):
            return bound  # Its search began from the highest curvature.
        means = [theta]
    else:
        means = [theta, *_nearest_means(prior, theta, spec)]
        bounds = [_with_diagonal_q(plain, prior, mean, spec, likelihood) for mean in means]
        bound = functools.reduce(_lower_number, bounds)
    for mean in means if likelihood._is_smooth else []:
        bound = _lower_number(bound, _with_any_q(plain, prior, mean, spec, likelihood))
    return bound


def _lower_number(first: Bound, second: Bound) -> Bound:
    """The better of two bounds. It is NaN only if the first is."""
    return lower_of(second, first)


def _vectors(theta: Tensor, prior: Prior, spec: BoundSpec) -> Tensor:
    """θ as (…, K, n), with a vector for each task or class."""
    return theta if prior._event_axes == 2 else theta.unflatten(-1, (spec.predictors, -1))


def _predictors(inputs: Tensor, values: Tensor, prior: Prior, spec: BoundSpec) -> Tensor:
    """inputs · values as (…, T, classes), or (…, tasks, T, classes) under a hierarchical prior."""
    vectors = _vectors(values, prior, spec)
    if prior._event_axes == 2:
        vectors = vectors.unsqueeze(-3 if spec.loss_classes else -2)
    return _dotted(inputs, vectors)


def _dotted(inputs: Tensor, vectors: Tensor) -> Tensor:
    """Inputs (…, T, n) with vectors (…, K, n), as (…, T, K). Shared inputs are not copied."""
    return torch.einsum("...ki,...ti->...kt", vectors, inputs).mT


def _summed_over_rows(inputs: Tensor, weights: Tensor, prior: Prior) -> Tensor:
    """The transpose of `_predictors`: Σₜ weightsₜ inputsₜ, shaped as θ."""
    return _as_weights(torch.einsum("...ti,...tk->...ki", inputs, weights), prior)


def _as_weights(vectors: Tensor, prior: Prior) -> Tensor:
    return vectors.flatten(-3, -2) if prior._event_axes == 2 else vectors.flatten(-2)


def _with_full_q(prior: Prior, theta: Tensor, spec: BoundSpec, likelihood: Likelihood) -> Bound:
    assert spec.inputs is not None
    covariance, inputs = prior._covariance_of(spec), spec.inputs
    offset = centered(theta, getattr(prior, "loc", None))
    predictors, copies = _predictors(inputs, theta, prior, spec), 1
    cost: full_q.Cost = functools.partial(_cost_of_rows, likelihood)
    if _is_joint(prior, spec):
        inputs, predictors = _joint_inputs(inputs, predictors, prior, spec)
        offset = offset.flatten(-prior._event_axes).unsqueeze(-2)
        cost = functools.partial(_cost_of_margins, likelihood) if spec.loss_classes else cost
    elif spec.classes:
        # A softmax ignores a shift common to all classes, and Q treats the contrasts alike.
        assert isinstance(covariance, Diagonal)
        offset, copies = _vectors(offset, prior, spec), spec.classes - 1
        offset = offset - offset.mean(-2, keepdim=True)
        covariance = Diagonal(covariance.scale[..., : inputs.shape[-1]])
    else:
        offset = offset.unsqueeze(-2)
    is_plain = getattr(prior, "loc", None) is None and not (spec.classes or _is_joint(prior, spec))
    space, shifts = _space(covariance, inputs), predictors if is_plain else _dotted(inputs, offset)
    whole = torch.stack([covariance.distance(vector) for vector in offset.unbind(-2)]).sum(0)
    distance, errors = seen_distance(space, shifts, whole, likelihood._steepest_slope)
    loss = full_q.Loss(cost, predictors, copies, _TOLERANCES[spec.dtype])
    if (df := prior._degrees_of_freedom) is None:
        width = full_q.width_bound(space, loss)
        value, kl = width.value + distance, width.kl + distance
    else:
        mixture = full_q.student_t_bound(space, loss, distance, df)
        value, kl = mixture.value, mixture.kl
    tasks = (1,) * (prior._event_axes - 1)
    return Bound((value + errors).view(*value.shape, *tasks), kl.view(*kl.shape, *tasks), None)


def _space(covariance: Invertible | Diagonal, inputs: Tensor) -> Space:
    if isinstance(covariance, Diagonal) and covariance.scale.shape[-1] == 1:
        return smaller_space(inputs, covariance.scale)
    return smaller_space(covariance.colored(inputs))


def _cost_of_rows(likelihood: Likelihood, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The extra loss and the curvatures, where all of a row's classes share one variance."""
    loss, curvature = likelihood._width_cost(*torch.broadcast_tensors(z, variance.unsqueeze(-1)))
    return loss.sum(-1, keepdim=True), curvature.sum(-1) / max(z.shape[-1] - 1, 1)


def _cost_of_margins(likelihood: Likelihood, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The same, from the variance of each class's margin to the row's likeliest class."""
    variance = variance.unflatten(-1, z.shape[-2:])
    loss, curvature = likelihood._margin_cost(*torch.broadcast_tensors(z, variance))
    return loss.sum(-1, keepdim=True), curvature.flatten(-2)


def _joint_inputs(
    inputs: Tensor, predictors: Tensor, prior: Prior, spec: BoundSpec
) -> tuple[Tensor, Tensor]:
    """One matrix that maps all K·n weights to each task's predictors or each class's margins."""
    count = spec.tasks * spec.predictors
    identity = torch.eye(count, dtype=inputs.dtype, device=inputs.device)
    if not spec.loss_classes:
        joint = inputs.unsqueeze(-2) * identity[:, None, :, None]
        return joint.flatten(-2).flatten(-3, -2), predictors.flatten(-3, -2)
    if prior._event_axes == 2:
        inputs, predictors = inputs.squeeze(-3), predictors.squeeze(-3)
    margins = identity - identity[predictors.argmax(-1)].unsqueeze(-2)
    joint = margins.unsqueeze(-1) * inputs[..., None, None, :]
    return joint.flatten(-2).flatten(-3, -2), predictors


def _nearest_means(prior: Prior, theta: Tensor, spec: BoundSpec) -> list[Tensor]:
    """θ without the part that the inputs cannot see, if it has one.

    A sparse prior may prefer θ itself, so both are tried.
    """
    assert spec.inputs is not None
    inputs, loc, axes = spec.inputs, getattr(prior, "loc", None), prior._event_axes
    offset = centered(theta, loc)
    shifts = _predictors(inputs, offset, prior, spec)
    seen = _as_weights(shortest_solution(inputs, shifts).mT, prior)
    size = seen.flatten(-axes).norm(dim=-1).view(*seen.shape[:-axes], *(1,) * axes)
    misses = (shifts - _predictors(inputs, seen, prior, spec)).abs()
    allowed = SAME_PREDICTOR * size.unsqueeze(-1) * inputs.norm(dim=-1, keepdim=True)
    is_same = (misses <= allowed).flatten(-1 - axes).all(-1).view_as(size)
    if everywhere(~is_same | ((seen - offset).abs() <= SAME_PREDICTOR * size)):
        return []
    return [torch.where(is_same, seen if loc is None else seen + loc, theta)]


def _with_diagonal_q(
    plain: Plain, prior: Prior, theta: Tensor, spec: BoundSpec, likelihood: Likelihood
) -> Bound:
    """Q = N(θ, diag φ²), with φ chosen for the curvature that it will about meet."""
    assert spec.inputs is not None
    squares, predictors = spec.inputs.square(), _predictors(spec.inputs, theta, prior, spec)

    def cost_of(variance: Tensor) -> tuple[Tensor, Tensor]:
        spread = _predictors(squares, prior._without_point_masses(theta, variance), prior, spec)
        return likelihood._width_cost(*torch.broadcast_tensors(predictors, spread))

    precision = 1 / rough_variance(prior, theta)
    weights = likelihood._width_cost(predictors, torch.zeros_like(predictors))[1].clamp(min=0.25)
    for _ in range(_DIAGONAL_STEPS):
        curvature = cost_of(1 / (precision + _summed_over_rows(squares, weights, prior)))[1]
        weights = (weights * curvature.clamp(weights / 20, weights * 5)).sqrt()
    curvature = _summed_over_rows(squares, weights, prior)
    asked = spec.plain().using(method="exact", inputs=None, curvature=curvature, envelope=False)
    asked, phi = asked.using(wants_phi=True, wants_kl=True), (precision + curvature).rsqrt()
    if prior._exact_q_is_gaussian and (best := plain(prior, theta, asked).phi) is not None:
        # Much wider than was planned for, a Poisson's loss would explode.
        phi = best.double().minimum(1.25 * phi)
    kl = plain(prior, theta.expand_as(phi), asked.using(phi=phi)).kl
    loss = cost_of(phi.square())[0].flatten(-prior._event_axes).sum(-1)
    return Bound(kl + loss.view(*loss.shape, *(1,) * prior._event_axes), kl, None)


def _with_any_q(
    plain: Plain, prior: Prior, theta: Tensor, spec: BoundSpec, likelihood: Likelihood
) -> Bound:
    """The family's own tight bound, under the flattest parabola above each row's loss."""
    assert spec.inputs is not None
    weights = likelihood._curvature_about(_predictors(spec.inputs, theta, prior, spec))
    inputs = spec.inputs * weights.amax(-1, keepdim=True).sqrt()
    curvature = inputs.square().sum(-2).tile(spec.predictors)
    asked = spec.plain().using(
        curvature=curvature, inputs=inputs if prior._event_axes == 1 else None, wants_phi=False
    )
    return plain(prior, theta, asked)
