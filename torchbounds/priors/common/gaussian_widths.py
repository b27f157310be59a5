"""What a Gaussian prior costs at its own mean, for each way of choosing Q's covariance."""

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.numerics.special import ratio_gap, summed_ratio_gaps


def width_cost(precision: Tensor, spec: BoundSpec) -> Bound:
    """Independent weights with these precisions, and Q = N(·, diag φ²) at the best or given φ."""
    phi = spec.phi
    if phi is None:
        phi = (spec.pooled(precision) + spec.per_coordinate).rsqrt()
    return spec.at_width(summed_ratio_gaps(phi.square() * precision, spec.features) / 2, phi)


def tight_width_cost(precision: Tensor, spec: BoundSpec) -> Bound:
    """The same weights, with the best covariance of any form."""
    if spec.classes:
        single, copies = one_contrast(spec), spec.classes - 1
        width = tight_width_cost(precision[..., : single.features], single)
        return Bound(copies * width.value, copies * width.kl, None)
    if spec.inputs is not None:
        return _with_known_inputs(precision, spec)
    if spec.rank is not None:
        return _with_few_inputs(precision, spec)
    if spec.ball and precision.shape[-1] > 1:
        return width_cost(precision, spec.using(phi=capped_deviations(precision, spec.curvature)))
    return width_cost(precision, spec)


def one_contrast(spec: BoundSpec) -> BoundSpec:
    """The spec for one of a softmax's K − 1 contrasts between classes.

    A Gaussian Q that treats the contrasts alike meets the loss's Hessian only through its trace,
    which is at most (K − 1)/K. So each contrast has curvature 1/K, where c is 1/2.
    """
    classes, merged = spec.classes, spec.classes if spec.tasks == 1 else 1
    features, curvature = spec.features // merged, spec.curvature * (2 / classes)
    return spec.using(
        features=features,
        curvature=curvature / merged if spec.ball else curvature[..., :features],
        inputs=None if spec.inputs is None else spec.inputs * (2 / classes) ** 0.5,
        rank=None if spec.rank is None else spec.rank / merged,
        classes=0,
        predictors=1,
    )


def capped_deviations(precision: Tensor, budget: Tensor) -> Tensor:
    """The best φᵢ under the ball, which charges only for the largest: min(σᵢ, one common cap)."""
    counts = torch.arange(1, precision.shape[-1] + 1, device=precision.device)
    level = ((budget + precision.sort(-1).values.cumsum(-1)) / counts).amin(-1, keepdim=True)
    return torch.maximum(precision, level).rsqrt()


def _with_few_inputs(precision: Tensor, spec: BoundSpec) -> Bound:
    """Inputs in a ball that span few directions do their worst along the prior's widest.

    Q is shaped to the inputs, so no φ describes it.
    """
    assert spec.rank is not None
    if precision.shape[-1] == 1:
        width = width_cost(precision, spec.within_rank())
        return Bound(width.value, width.kl, None)
    counts = torch.arange(1, precision.shape[-1] + 1, device=precision.device)
    ordered, is_spanned = precision.sort(-1).values, counts <= spec.rank
    levels = torch.where(is_spanned, (spec.curvature + ordered.cumsum(-1)) / counts, torch.inf)
    level = levels.amin(-1, keepdim=True)
    kl = (ratio_gap((ordered / level).clamp(max=1)) * is_spanned).sum(-1, keepdim=True) / 2
    return Bound(kl + spec.curvature / (2 * level), kl, None)


def log_det_cost(whitened: Tensor) -> Bound:
    """½ ln det(I + AᵀA) for A = √c X Σ^½ of shape (…, T, n), as (…, 1).

    A QR factorisation of [A; I] keeps the small eigenvalues that forming AᵀA would round away.
    """
    tall = whitened if whitened.shape[-2] >= whitened.shape[-1] else whitened.mT
    rows, size = tall.shape[-2:]
    identity = torch.eye(size, dtype=tall.dtype, device=tall.device)
    q, r = torch.linalg.qr(torch.cat([tall, identity.expand(*tall.shape[:-2], -1, -1)], -2))
    value = r.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1, keepdim=True)
    kl = value - q[..., :rows, :].square().sum((-2, -1)).unsqueeze(-1) / 2
    return Bound(value - value.detach().clamp(max=0), kl - kl.detach().clamp(max=0), None)


def whitened_blocks(scale: Tensor, spec: BoundSpec) -> Tensor:
    """√c X diag(scale) for each predictor, or once for all if they share a scale: (…, p, T, n)."""
    assert spec.inputs is not None
    width = spec.inputs.shape[-1] if scale.shape[-1] > 1 else 1
    blocks = scale[..., : spec.predictors * width].unflatten(-1, (-1, width))
    return spec.inputs.unsqueeze(-3) * blocks.unsqueeze(-2)


def _with_known_inputs(precision: Tensor, spec: BoundSpec) -> Bound:
    assert spec.inputs is not None
    weights, shared = spec.predictors * spec.inputs.shape[-1], precision.shape[-1] == 1
    each = log_det_cost(whitened_blocks(precision.rsqrt(), spec))
    value, kl = (
        part.sum(-2) * (spec.predictors if shared else 1) for part in (each.value, each.kl)
    )
    if weights == spec.features:
        return Bound(value, kl, None)
    rest = spec.using(features=spec.features - weights, curvature=spec.curvature[..., weights:])
    extras = width_cost(precision if shared else precision[..., weights:], rest)
    return Bound(value + extras.value, kl + extras.kl, None)
