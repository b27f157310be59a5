"""Checking a theorem's arguments, and returning its result in the first one's precision."""

import warnings

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound
from torchbounds.numerics.tensors import (
    TensorLike,
    broadcast_shape,
    checked,
    everywhere,
    in_float64,
    readable,
    result_dtype,
    widened,
)


class Arguments:
    """The arguments of one call, in float64 on the first one's device."""

    def __init__(self, first: TensorLike, name: str = "theta", axes: int = 1) -> None:
        tensor = checked(first, name, constraints.real)
        if tensor.ndim < axes or 0 in tensor.shape[tensor.ndim - axes :]:
            wanted = "(…, n)" if axes == 1 else "(…, K, n)"
            raise ValueError(f"{name} must have shape {wanted}; got {tuple(tensor.shape)}")
        self.first, self.dtype, self.axes = in_float64(tensor), result_dtype(tensor), axes
        self.shapes = {name: tuple(tensor.shape)}

    def take(
        self,
        value: TensorLike,
        name: str,
        constraint: constraints.Constraint = constraints.positive,
        shared: int | None = None,
    ) -> Tensor:
        """An argument that broadcasts against the first, and is constant on `shared` last axes."""
        tensor = widened(checked(value, name, constraint), self.first.device)
        shared = self.axes if shared is None else shared
        tensor = tensor.reshape((1,) * (self.axes - tensor.ndim) + tensor.shape)
        if tensor.shape[tensor.ndim - shared :].numel() != 1:
            raise ValueError(
                f"the paper has one {name} for these weights, so its last {shared} axes must be "
                f"1; got shape {tuple(tensor.shape)}"
            )
        self.shapes[name] = tuple(tensor.shape)
        broadcast_shape(dict(self.shapes))
        return tensor

    def budget(self, horizon: TensorLike, curvature: TensorLike, shared: int = 1) -> Tensor:
        """H = T c."""
        rounds = self.take(horizon, "horizon", constraints.nonnegative, shared)
        return rounds * self.take(curvature, "curvature", constraints.nonnegative, shared)

    def cholesky(self, matrix: TensorLike, name: str, size: int) -> Tensor:
        tensor = widened(checked(matrix, name, constraints.real), self.first.device)
        if tensor.shape[-2:] != (size, size):
            raise ValueError(f"{name} must be (…, {size}, {size}); got {tuple(tensor.shape)}")
        factor, failed = torch.linalg.cholesky_ex((tensor + tensor.mT) / 2)
        skew = (tensor - tensor.mT).abs().amax((-2, -1)) / tensor.abs().amax((-2, -1))
        if readable(failed) is not None and not everywhere((failed == 0) & (skew < 1e-4)):
            raise ValueError(f"{name} must be symmetric and positive definite")
        return factor

    def result(self, value: Tensor) -> Tensor:
        """Drop the reduced axes, which have size 1."""
        return value.reshape(value.shape[: value.ndim - self.axes]).to(self.dtype)

    def bound(self, value: Tensor, variance_cost: Tensor, phi: Tensor) -> Bound:
        kl = value - variance_cost
        phi = torch.broadcast_tensors(phi, kl)[0]
        return Bound(self.result(value), self.result(kl), phi.to(self.dtype))


def warn_as_printed(where: str, fault: str) -> None:
    warnings.warn(f"{where} as printed can fall below the true value: {fault}", stacklevel=3)


def is_exact(method: str) -> bool:
    if method not in ("exact", "closed"):
        raise ValueError(f"method must be 'exact' or 'closed'; got {method!r}")
    return method == "exact"
