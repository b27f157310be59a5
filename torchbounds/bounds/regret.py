"""Regret bounds and KL divergences for any prior."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.bounds.plan import plan
from torchbounds.design import Design
from torchbounds.kernels import dispatch
from torchbounds.kernels.fusion import fused
from torchbounds.numerics.tensors import (
    TensorLike,
    as_tensor,
    checked,
    is_eager,
    readable,
    result_dtype,
    without_reads,
)
from torchbounds.priors.base import Prior
from torchbounds.priors.blocks import at_valid_phi, fusing, is_repeated
from torchbounds.priors.routes import backend_for, compute_bound


def regret_bound(
    prior: Prior,
    theta: TensorLike,
    design: Design,
    *,
    phi: TensorLike | None = None,
    method: str = "exact",
    check: bool = True,
) -> Bound:
    """How much more log-loss a Bayesian learner with this prior can suffer than the weights θ.

    For any Q with mean θ and covariance S, regret ≤ (c/2) tr(XᵀX S) + KL(Q‖prior). It holds for
    every sequence of targets, provided that the inputs and the loss are as `design` says.

    Args:
        prior: Its hyperparameters broadcast against θ.
        theta: (…, n), or (…, K, n) for a hierarchical prior or a softmax.
        design: What is known of the inputs and the loss.
        phi: Fixes Q = N(θ, diag φ²). By default the best φ is used.
        method: "closed" bounds the KL in closed form, "exact" computes it for a Gaussian Q, and
            "tight" lets Q take any shape. All are valid, and closed ≥ exact ≥ tight.
        check: If False, no value is read back from the device, so the call can be captured in a
            CUDA graph. A row with a bad θ or φ, or out of a kernel's range, then gives NaN.

    Returns:
        A `Bound` whose value has shape (…), on θ's device and in its dtype (float32 for half
        precision). It is twice differentiable in every tensor given.

    Raises:
        ValueError: For a bad shape or value. Under torch.compile a bad value gives NaN instead.
    """
    if not isinstance(design, Design):
        raise ValueError(f"design must be a Design, such as Design.ball(…); got {design!r:.80}")
    return Bound(*_call(prior, theta, design, phi, method, check))


def kl_divergence(
    prior: Prior, theta: TensorLike, phi: TensorLike, *, method: str = "exact", check: bool = True
) -> Tensor:
    """KL(N(θ, diag φ²) ‖ prior) in nats, or with method="closed" a closed-form upper bound on it.

    θ is (…, n), or (…, K, n) for a hierarchical prior, φ broadcasts against it, and the result is
    (…). For a spike and slab, Q is a point mass wherever θᵢ = 0. On a network's layer the result
    may be up to 1e-4 nats a weight high. `check` is as for `regret_bound`.
    """
    if phi is None:
        raise ValueError("phi must be Q's standard deviation; got None")
    return _call(prior, theta, None, phi, method, check)[0]


def _call(
    prior: Prior,
    theta: TensorLike,
    design: Design | None,
    phi: TensorLike | None,
    method: str,
    check: bool,
) -> list[Any]:
    """The value, the KL and φ, or the KL alone if there is no design."""
    weights = as_tensor(theta, "theta")
    width = None if phi is None else as_tensor(phi, "phi")
    # Apple's GPUs have no float64, which the accuracy depends on.
    local = weights.cpu() if weights.is_mps else weights
    layout, spec = plan(
        prior, weights.shape, design, method, width, result_dtype(local), local.device
    )
    arguments = layout.prior(prior), layout.pad(local), spec
    if torch.compiler.is_compiling():
        from torchbounds.bounds import (
            compiled,  # It imports torch's compiler, which takes a second.
        )

        parts = compiled.as_one_operator(_unchecked, *arguments)
    elif check:
        parts = _compute(*arguments)
        if (values := readable(parts[0])) is not None and not math.isfinite(values.sum()):
            if width is not None:
                checked(width, "phi", constraints.positive)
            if is_eager(values):
                refuse_bad_rows(weights, len(layout.row))
            if backend_for(*arguments) != "reference":
                with dispatch.using("reference"):  # The weights are only out of a kernel's range.
                    parts = _compute(*arguments)
    else:
        parts = _unchecked(*arguments)
    shaped: list[Any] = [layout.rows(part) for part in parts[:2]]
    shaped += [layout.phi(parts[2], spec.dtype) if len(parts) > 2 else None]
    return [x if x is None or local is weights else x.to(weights.device) for x in shaped]


def _unchecked(prior: Prior, theta: Tensor, spec: BoundSpec) -> list[Tensor]:
    with without_reads(), dispatch.at_any_size():
        return _compute(prior, theta, spec)


def _compute(prior: Prior, theta: Tensor, spec: BoundSpec) -> list[Tensor]:
    only_kl = spec.only_kl
    backend, options = backend_for(prior, theta, spec), fusing(prior, theta, spec)

    def in_parts() -> list[Tensor]:
        bound = compute_bound(prior, theta, spec)
        if backend != "reference" and prior._is_traceable:
            parts = fused(_rounded, bound.value, bound.kl, spec.dtype, only_kl, **options)
        else:
            bad = _bad_rows(theta, spec.phi, prior._event_axes)
            wanted = (bound.kl,) if only_kl else (bound.value, bound.kl)
            parts = [torch.where(bad, math.nan, part).to(spec.dtype) for part in wanted]
        return parts if only_kl or bound.phi is None else [*parts, bound.phi]

    with dispatch.using(backend):
        if not prior._is_traceable or is_repeated(prior, theta, spec):
            return in_parts()
        return fused(_at_once, prior, theta, spec, otherwise=in_parts, **options)


def _at_once(prior: Prior, theta: Tensor, spec: BoundSpec) -> list[Tensor]:
    bound = at_valid_phi(compute_bound, prior, theta, spec)
    parts = _rounded(bound.value, bound.kl, spec.dtype, spec.only_kl)
    if spec.only_kl or (phi := bound.phi) is None:
        return parts
    own = phi is not spec.phi
    return [*parts, phi.to(spec.dtype) if own else phi]


def _rounded(value: Tensor, kl: Tensor, dtype: torch.dtype, only_kl: bool) -> list[Tensor]:
    """In the caller's precision, with NaN for a bad row, which a kernel may have made infinite."""
    wanted = [kl] if only_kl else [value, kl]
    return [torch.where(wanted[0].abs() < math.inf, x, math.nan).to(dtype) for x in wanted]


def _bad_rows(theta: Tensor, phi: Tensor | None, axes: int) -> Tensor:
    row = tuple(range(-axes, 0))
    bad = ~theta.detach().abs().amax(row, keepdim=True).isfinite()
    if phi is None:
        return bad
    return bad | ~((phi.amin(row, keepdim=True) > 0) & phi.amax(row, keepdim=True).isfinite())


def refuse_bad_rows(
    theta: Tensor, row_axes: int, locate: Callable[[int], tuple[str, int]] | None = None
) -> None:
    """Raise a ValueError that names the first row which holds NaN or infinity, if there is one.

    `locate` gives the name and number under which the user knows a row.
    """
    rows = theta.detach() if theta.ndim > row_axes else theta.detach()[None]
    step = max(1, 2**22 * len(rows) // max(rows.numel(), 1))
    for start in range(0, len(rows), step):
        bad = ~rows[start : start + step].isfinite()
        if bad.any():
            index = [int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)]
            value = rows[start:][tuple(index)].item()
            name, row = locate(start + index[0]) if locate else ("theta", start + index[0])
            raise ValueError(
                f"{name}: row {row} holds {value} at position "
                f"{', '.join(map(str, index[1:]))} (counting from 0); every weight must be finite"
            )
