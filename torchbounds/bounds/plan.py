"""The plan of a call: lining up a prior, a design and φ with θ, by one broadcasting rule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar, get_args

import torch
from torch import Tensor

from torchbounds.bound import BoundSpec, Method
from torchbounds.design import Design, curvature_of, layout_of
from torchbounds.devices import HOST
from torchbounds.likelihoods import Logistic, Softmax
from torchbounds.numerics.tensors import broadcast_shape, widened
from torchbounds.priors.base import Prior
from torchbounds.priors.fields import Declaration

P = TypeVar("P", bound=Prior)
_NO_INPUTS = Design.standardized(torch.zeros((), dtype=torch.float64, device="cpu"), Logistic())


def row_axes(prior: Prior, design: Design | None) -> int:
    """How many trailing axes of θ one bound covers."""
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a Prior, such as Gaussian(1.0); got {prior!r:.80}")
    if design is None:
        return prior._event_axes
    if not isinstance(design, Design):
        raise ValueError(f"design must be a Design, such as Design.ball(…); got {design!r:.80}")
    return 2 if isinstance(design.likelihood, Softmax) else prior._event_axes


@dataclasses.dataclass(frozen=True)
class Layout:
    """How tensors are brought to one number of axes, and results are brought back."""

    batch: tuple[int, ...]
    row: tuple[int, ...]  # (n,) or (K, n)
    merged: bool  # whether a flat prior sees a softmax's (K, n) as one vector
    device: torch.device

    def pad(self, tensor: Tensor, kept: int = 0) -> Tensor:
        """The tensor with θ's number of axes after its first `kept`, and classes merged."""
        missing = len(self.batch) + len(self.row) + kept - tensor.ndim
        if missing:
            tensor = tensor.reshape(*tensor.shape[:kept], *(1,) * missing, *tensor.shape[kept:])
        if not self.merged:
            return tensor
        if tensor.shape[-2] * tensor.shape[-1] > 1:
            tensor = tensor.expand(*tensor.shape[:-2], *self.row)
        return tensor.flatten(-2)

    def wide(self, tensor: Tensor, kept: int = 0) -> Tensor:
        return widened(self.pad(tensor, kept), self.device)

    def width(self, phi: Tensor) -> Tensor:
        """A φ for each weight keeps its dtype, since it is as large as θ."""
        each = phi.numel() == math.prod((*self.batch, *self.row)) and self.row[-1] > 1
        kept = each and phi.device == self.device
        return self.pad(phi) if kept else self.wide(phi)

    def matrices(self, tensor: Tensor) -> Tensor:
        missing = len(self.batch) + 2 - tensor.ndim
        return widened(tensor, self.device).reshape(*(1,) * missing, *tensor.shape)

    def prior(self, prior: P) -> P:
        return prior._map(
            lambda name, value, declared: (
                self.matrices(value) if declared.is_matrix else self.wide(value, declared.stacked)
            )
        )

    def rows(self, part: Tensor) -> Tensor:
        """A value for each row, in the caller's shape."""
        part = part.reshape(part.shape[: len(self.batch)])
        return part if part.shape == self.batch else part.expand(self.batch).contiguous()

    def phi(self, phi: Tensor, dtype: torch.dtype) -> Tensor:
        """φ in the caller's shape and precision."""
        if self.merged:
            phi = phi.unflatten(-1, self.row if phi.shape[-1] > 1 else (1, 1))
        tasks = self.row[:-1] if not self.merged else phi.shape[len(self.batch) : -1]
        return phi.to(dtype).expand(*self.batch, *tasks, phi.shape[-1])


def plan(
    prior: Prior,
    shape: Sequence[int],
    design: Design | None,
    method: str,
    phi: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Layout, BoundSpec]:
    """Check that everything fits θ of this shape, and say what the prior is to be asked.

    With no design, only the KL is of use.
    """
    axes = row_axes(prior, design)
    if method not in get_args(Method):
        raise ValueError(f"method must be 'closed', 'exact' or 'tight'; got {method!r}")
    if method == "tight" and phi is not None:
        raise ValueError("method='tight' chooses Q itself; leave out phi, or use method='exact'")
    if len(shape) < axes or 0 in shape[-axes:]:
        wanted = "(…, n)" if axes == 1 else "(…, K, n), a weight vector for each task or class,"
        raise ValueError(f"theta must have shape {wanted} with n ≥ 1; got {tuple(shape)}")
    row, merged = tuple(shape[-axes:]), axes > prior._event_axes
    design = design or _NO_INPUTS
    curvature = design.horizon if design is _NO_INPUTS else curvature_of(design, row[-1], device)
    shapes = {name: _shape(name, v, d, row) for name, v, d in prior._hyperparameters()}
    shapes |= {"the design": curvature.shape} | ({} if phi is None else {"phi": phi.shape})
    common = broadcast_shape({"theta": shape} | shapes)
    if common[-axes:] != row:
        listed = ", ".join(f"{name} {tuple(s)}" for name, s in shapes.items() if len(s))
        raise ValueError(f"theta has rows of shape {row}, which is too small for {listed}")
    layout = Layout(common[:-axes], row, merged, device)
    ball, classes = design.kind == "ball", row[0] if isinstance(design.likelihood, Softmax) else 0
    varies = {
        name: len(shapes[name]) > 1 and shapes[name][-2] > 1
        for name, _, declared in prior._hyperparameters()
        if declared.units != "loc"
    }
    if merged:
        _check_shared_by_classes(prior, varies)
    spec = BoundSpec(
        method,
        features=row[-1] * (classes if merged else 1),
        tasks=row[0] if prior._event_axes == 2 else 1,
        ball=ball,
        curvature=layout.wide(curvature * classes if merged and ball else curvature),
        dtype=dtype,
        phi=None if phi is None else layout.width(phi),
        only_kl=design is _NO_INPUTS,
        classes=0 if any(varies.values()) else classes,
        by_class=tuple(name for name in varies if varies[name] and merged),
        predictors=classes if merged else layout_of(design.likelihood)[0],
    )
    if method == "tight" and design.inputs is not None and prior._event_axes == 1:
        root = widened(design.likelihood._curvature(), device).sqrt()
        inputs = widened(design.inputs, device) * root.unsqueeze(-1)
        spec = spec.using(inputs=layout.matrices(inputs))
    return layout, spec


def flattened(prior: P, row: Sequence[int], device: torch.device = HOST) -> P:
    """One prior on weights (n,), or on a softmax's (K, n) as one vector, in float64."""
    tasks = (1,) * (prior._event_axes - 1)
    if tasks and len(row) > 1:
        raise ValueError("a nested softmax needs the gaussian prior, not a hierarchical one")
    design = Design.standardized(0, Softmax()) if len(row) > 1 else None
    layout, _ = plan(prior, (*tasks, *row), design, "exact", None, torch.float64, device)
    if layout.batch:
        raise ValueError(
            f"expected one prior on weights of shape {tuple(row)}; got a batch of {layout.batch}"
        )
    return layout.prior(prior)


def _shape(name: str, value: Tensor, declared: Declaration, row: tuple[int, ...]) -> Sequence[int]:
    """The shape in which a hyperparameter broadcasts against θ."""
    if not declared.is_matrix:
        return value.shape[declared.stacked :]
    size = row[-1] * (row[0] if len(row) == 2 else 1)
    if value.shape[-2] != size:
        raise ValueError(f"{name} is for {value.shape[-2]} weights, but theta has {size} a row")
    return (*value.shape[:-2], *row)


def _check_shared_by_classes(prior: Prior, varies: dict[str, bool]) -> None:
    for name, value, declared in prior._hyperparameters():
        if not declared.per_feature and varies[name]:
            raise ValueError(
                f"{name} is shared by all classes of a softmax, so its last two axes must be 1; "
                f"got shape {tuple(value.shape)}"
            )
