"""The plan of a call: lining up a prior, a design and φ with θ, by one broadcasting rule."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from torchbounds.bound import SPEC_TENSORS, BoundSpec, Method
from torchbounds.design import Design, curvature_of, examples_in
from torchbounds.devices import HOST
from torchbounds.likelihoods import Logistic, Softmax
from torchbounds.numerics.tensors import (
    broadcast_shape,
    filled,
    is_transforming,
    number_in,
    widened,
)
from torchbounds.priors.base import Prior
from torchbounds.priors.common.routes import Route, choose_route
from torchbounds.priors.fields import Declaration

P = TypeVar("P", bound=Prior)
_NO_INPUTS = Design.standardized(torch.zeros((), dtype=torch.float64, device="cpu"), Logistic())
_METHODS, _MOST_PLANS = get_args(Method), 4096
_plans: dict[Hashable, "Plan"] = {}


def row_axes(prior: Prior, design: Design | None) -> int:
    """How many trailing axes of θ one bound covers."""
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a Prior, such as Gaussian(1.0); got {prior!r:.80}")
    if design is None:
        return prior._event_axes
    if not isinstance(design, Design):
        raise ValueError(f"design must be a Design, such as Design.ball(…); got {design!r:.80}")
    return 2 if design.likelihood._has_classes else prior._event_axes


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

    def wide(self, tensor: Tensor | float, kept: int = 0) -> Tensor:
        """Padded, in float64 and on θ's device. For a float, other calls share the result."""
        if not isinstance(tensor, Tensor):
            return filled(tensor, len(self.batch) + len(self.row) - self.merged, self.device)
        return widened(self.pad(tensor, kept), self.device)

    def width(self, phi: Tensor) -> Tensor:
        """A φ for each weight keeps its dtype, since it is as large as θ."""
        each = phi.numel() == math.prod((*self.batch, *self.row)) and self.row[-1] > 1
        kept = each and phi.device == self.device
        return self.pad(phi) if kept else self.wide(phi)

    def matrices(self, tensor: Tensor) -> Tensor:
        missing = len(self.batch) + 2 - tensor.ndim
        return widened(tensor, self.device).reshape(*(1,) * missing, *tensor.shape)

    def prior(self, prior: P, read_only: bool = False) -> P:
        """The prior aligned with θ. A `read_only` one may share its scalars with other calls."""
        read_only = read_only and not is_transforming()

        def aligned(name: str, value: Tensor, declared: Declaration) -> Tensor:
            if declared.is_matrix:
                return self.matrices(value)
            number = number_in(value) if read_only else None
            return self.wide(value if number is None else number, declared.stacked)

        return prior._map(aligned)

    def rows(self, part: Tensor) -> Tensor:
        """A value for each row, in the caller's shape."""
        part = part.squeeze(-1) if part.ndim == len(self.batch) + 1 else part.squeeze((-2, -1))
        return part if part.shape == self.batch else part.expand(self.batch).contiguous()

    def phi(self, phi: Tensor, dtype: torch.dtype) -> Tensor:
        """φ in the caller's shape and precision."""
        if self.merged:
            phi = phi.unflatten(-1, self.row if phi.shape[-1] > 1 else (1, 1))
        tasks = self.row[:-1] if not self.merged else phi.shape[len(self.batch) : -1]
        phi, shape = (
            phi if phi.dtype == dtype else phi.to(dtype),
            (*self.batch, *tasks, phi.shape[-1]),
        )
        return phi if phi.shape == shape else phi.expand(shape)


class Plan(NamedTuple):
    """All that is known of a call without a look at θ's values."""

    layout: Layout
    spec: BoundSpec
    route: Route


def plan(
    prior: Prior,
    shape: Sequence[int],
    design: Design | None,
    method: str,
    phi: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Plan:
    """Check that everything fits θ of this shape, and say what the prior is asked, and how.

    With no design, only the KL is of use. All that follows from shapes is worked out once for
    each signature, and only the spec's tensors are new in a later call.
    """
    axes = row_axes(prior, design)
    if method not in _METHODS:
        raise ValueError(f"method must be 'closed', 'exact' or 'tight'; got {method!r}")
    if method == "tight" and phi is not None:
        raise ValueError("method='tight' chooses Q itself; leave out phi, or use method='exact'")
    if len(shape) < axes or 0 in shape[-axes:]:
        wanted = "(…, n)" if axes == 1 else "(…, K, n), a weight vector for each task or class,"
        raise ValueError(f"theta must have shape {wanted} with n ≥ 1; got {tuple(shape)}")
    design = design or _NO_INPUTS
    if not design.likelihood._is_smooth:
        if phi is not None:
            raise ValueError(f"a {design.likelihood.name} bound chooses Q itself; leave out phi")
        method = "tight"  # The other methods need a ceiling on the curvature.
    uses_inputs = _uses_the_loss(design, method, shape) and design.inputs is not None
    # With known inputs the curvature depends on θ, and the plan needs only the design's shape.
    curvature = (examples_in if uses_inputs else curvature_of)(design, shape[-1], device)
    arguments = prior, shape, design, method, phi, dtype, device, curvature
    if torch.compiler.is_compiling():
        return _new_plan(*arguments)
    fields = [(name, value.shape, declared) for name, value, declared in prior._hyperparameters()]
    of_prior = prior._event_axes, prior._is_traceable, *fields
    loss = type(design.likelihood), design.likelihood._layout
    of_design = design is _NO_INPUTS, design.kind, loss, getattr(curvature, "shape", ())
    of_call = tuple(shape), None if phi is None else phi.shape, method, dtype, device
    signature: Any = of_prior, of_design, of_call, torch.is_grad_enabled()
    if (known := _plans.get(signature)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        new = _new_plan(*arguments)
        _plans[signature] = new._replace(spec=new.spec.using(**dict.fromkeys(SPEC_TENSORS)))
        return new
    tensors = _spec_tensors(known.layout, prior, design, method, phi, curvature)
    return Plan(known.layout, known.spec.using(**tensors), known.route)


def _uses_the_loss(design: Design, method: str, shape: Sequence[int]) -> bool:
    """Whether the bound gains from the loss's shape. With one class there is no loss."""
    likelihood = design.likelihood
    if method != "tight" or not likelihood._has_width_cost:
        return False
    return not likelihood._has_classes or shape[-2] > 1


def _new_plan(
    prior: Prior,
    shape: Sequence[int],
    design: Design,
    method: str,
    phi: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
    curvature: Tensor | float,
) -> Plan:
    axes = row_axes(prior, design)
    row, merged = tuple(shape[-axes:]), axes > prior._event_axes
    shapes = {name: _shape(name, v, d, row) for name, v, d in prior._hyperparameters()}
    shapes["the design"] = curvature.shape if isinstance(curvature, Tensor) else ()
    shapes |= {} if phi is None else {"phi": phi.shape}
    common = broadcast_shape({"theta": shape} | shapes)
    if common[-axes:] != row:
        listed = ", ".join(f"{name} {tuple(s)}" for name, s in shapes.items() if len(s))
        raise ValueError(f"theta has rows of shape {row}, which is too small for {listed}")
    layout = Layout(common[:-axes], row, merged, device)
    ball, classes = design.kind == "ball", row[0] if design.likelihood._has_classes else 0
    varies = {
        name: len(shapes[name]) > 1 and shapes[name][-2] > 1
        for name, _, declared in prior._hyperparameters()
        if declared.units != "loc"
    }
    if merged:
        _check_shared_by_classes(prior, varies)
    uses_the_loss = _uses_the_loss(design, method, shape)
    spec = BoundSpec(
        method,
        features=row[-1] * (classes if merged else 1),
        tasks=row[0] if prior._event_axes == 2 else 1,
        ball=ball,
        dtype=dtype,
        only_kl=design is _NO_INPUTS,
        classes=0 if any(varies.values()) else classes,
        by_class=tuple(name for name in varies if varies[name] and merged),
        predictors=classes if merged else design.likelihood._layout[0],
        loss=design.likelihood.name if uses_the_loss else "",
        loss_classes=classes if uses_the_loss else 0,
        **_spec_tensors(layout, prior, design, method, phi, curvature),
    )
    rows = (*(1,) * (len(common) - len(shape)), *shape[:-axes])
    padded = (*rows, spec.features) if merged else (*rows, *row)
    return Plan(layout, spec, choose_route(prior, padded, layout.batch))


def _spec_tensors(
    layout: Layout,
    prior: Prior,
    design: Design,
    method: str,
    phi: Tensor | None,
    curvature: Tensor | float,
) -> dict[str, Any]:
    if layout.merged and design.kind == "ball":
        curvature = curvature * layout.row[0]  # Each class has the whole budget.
    tensors = {
        "curvature": layout.wide(curvature),
        "phi": None if phi is None else layout.width(phi),
    }
    if method == "tight" and design.kind == "ball":
        tensors["rank"] = _rank(layout, design)
    if _uses_the_loss(design, method, layout.row):
        if design.likelihood._is_one_choice:
            counts = design.horizon if design.inputs is None else curvature
            tensors["examples"] = _over_tasks(layout, design, layout.wide(counts))
        if design.inputs is not None:
            tensors["inputs"] = _inputs_as_given(layout, prior, design)
    elif method == "tight" and design.inputs is not None and prior._event_axes == 1:
        root = widened(design.likelihood._curvature(), layout.device).sqrt()
        tensors["inputs"] = layout.matrices(
            widened(design.inputs, layout.device) * root.unsqueeze(-1)
        )
    return tensors


def guessing_loss(layout: Layout, design: Design) -> Tensor | None:
    """For a classifier, each row's T ln K: the loss of giving all classes the same chance."""
    if not design.likelihood._is_one_choice:
        return None
    known = design.inputs is not None
    counts = examples_in(design, layout.row[-1], layout.device) if known else design.horizon
    classes = layout.row[0] if design.likelihood._has_classes else 2
    return layout.rows(_over_tasks(layout, design, layout.wide(counts))) * math.log(classes)


def _over_tasks(layout: Layout, design: Design, counts: Tensor) -> Tensor:
    """A row's count of examples. Each task has its own, while a softmax's classes share theirs."""
    if len(layout.row) == 1 or design.likelihood._has_classes:
        return counts
    return counts * layout.row[0] if counts.shape[-2] == 1 else counts.sum(-2, keepdim=True)


def _rank(layout: Layout, design: Design) -> Tensor | None:
    """How many directions of the weights T inputs can span, or None if it is known to be all."""
    (predictors, extras), features = design.likelihood._layout, layout.row[-1]
    horizon = None if is_transforming() else number_in(design.horizon)
    if horizon is not None and horizon * predictors + extras >= features:
        return None
    examples = _over_tasks(layout, design, layout.wide(design.horizon.detach()).ceil())
    rank = (examples * predictors + extras).clamp(1, features)
    return rank * layout.row[0] if layout.merged else rank


def _inputs_as_given(layout: Layout, prior: Prior, design: Design) -> Tensor:
    """x with θ's batch axes, and any task axis. It may be large, so it keeps its dtype."""
    assert design.inputs is not None
    inputs = design.inputs
    if inputs.device != layout.device:
        inputs = widened(inputs, layout.device)
    if not inputs.shape[-2]:
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, 1))
    if prior._event_axes == 2 and design.likelihood._has_classes:
        inputs = inputs.unsqueeze(-3)
    return inputs[(None,) * (len(layout.batch) + prior._event_axes + 1 - inputs.ndim)]


def flattened(prior: P, row: Sequence[int], device: torch.device = HOST) -> P:
    """One prior on weights (n,), or on a softmax's (K, n) as one vector, in float64."""
    tasks = (1,) * (prior._event_axes - 1)
    if tasks and len(row) > 1:
        raise ValueError("a nested softmax needs the gaussian prior, not a hierarchical one")
    design = Design.standardized(0, Softmax()) if len(row) > 1 else None
    layout = plan(prior, (*tasks, *row), design, "exact", None, torch.float64, device).layout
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
