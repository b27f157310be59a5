"""Regret bounds and KL divergences for any prior."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.utils._pytree import tree_map_only

from torchbounds.bound import Bound, BoundSpec
from torchbounds.bounds.plan import plan
from torchbounds.design import Design
from torchbounds.kernels import dispatch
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
from torchbounds.priors.common.routes import compute_bound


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

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> bound = tb.regret_bound(tb.Gaussian(1.0), [1.0, 2.0], design)
        >>> round(bound.value.item(), 4)  # ‖θ‖²/2 + (2/2) ln(1 + 3/2)
        3.4163
    """
    if not isinstance(design, Design):
        raise ValueError(f"design must be a Design, such as Design.ball(…); got {design!r:.80}")
    return _call(prior, theta, design, phi, method, check)


def kl_divergence(
    prior: Prior, theta: TensorLike, phi: TensorLike, *, method: str = "exact", check: bool = True
) -> Tensor:
    """KL(N(θ, diag φ²) ‖ prior) in nats, or with method="closed" a closed-form upper bound on it.

    θ is (…, n), or (…, K, n) for a hierarchical prior, φ broadcasts against it, and the result is
    (…). For a spike and slab, Q is a point mass wherever θᵢ = 0. On a network's layer the result
    may be up to 1e-4 nats a weight high. `check` is as for `regret_bound`.

    Example:
        >>> round(tb.kl_divergence(tb.Gaussian(1.0), [3.0], 1.0).item(), 4)  # 3²/2
        4.5
    """
    if phi is None:
        raise ValueError("phi must be Q's standard deviation; got None")
    return _call(prior, theta, None, phi, method, check).kl


def _call(
    prior: Prior,
    theta: TensorLike,
    design: Design | None,
    phi: TensorLike | None,
    method: str,
    check: bool,
) -> Bound:
    """Plan, compute and check. With no design, only the KL is of use."""
    weights = as_tensor(theta, "theta")
    width = None if phi is None else as_tensor(phi, "phi")
    # Apple's GPUs have no float64, which the accuracy depends on.
    local = weights.cpu() if weights.is_mps else weights
    layout, spec, route = plan(
        prior, weights.shape, design, method, width, result_dtype(local), local.device
    )
    arguments = layout.prior(prior, read_only=prior._is_traceable), layout.pad(local), spec
    if torch.compiler.is_compiling():
        # It imports torch's compiler, which takes a second.
        from torchbounds.bounds import compiled

        bound = compiled.as_one_operator(_in_compiled_code, *arguments)
    elif not check:
        bound = _unchecked(route, *arguments)
    elif _has_bad_value(bound := route(*arguments, rounded=True)):
        if width is not None:
            checked(width, "phi", constraints.positive)
        if is_eager(weights):
            refuse_bad_rows(weights, len(layout.row))
        if dispatch.backend_for(local, route.weights) != "reference":
            with dispatch.using("reference"):  # The weights are only out of a kernel's range.
                bound = route(*arguments, rounded=True)
    kl = layout.rows(bound.kl)
    if design is None:
        result = Bound(kl, kl, None)
    else:
        best = None if bound.phi is None else layout.phi(bound.phi, spec.dtype)
        result = Bound(layout.rows(bound.value), kl, best)
    return (
        result
        if local is weights
        else tree_map_only(Tensor, lambda x: x.to(weights.device), result)
    )


def _has_bad_value(bound: Bound) -> bool:
    values = readable(bound.value)
    return values is not None and not math.isfinite(values.sum())


def _unchecked(route: Callable[..., Bound], prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    with without_reads(), dispatch.at_any_size():
        return route(prior, theta, spec, rounded=True)


def _in_compiled_code(prior: Prior, theta: Tensor, spec: BoundSpec) -> Bound:
    """The sizes may be left open when the code is compiled, so the route is chosen as it runs."""
    return _unchecked(compute_bound, prior, theta, spec)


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
