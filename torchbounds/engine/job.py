"""A prior, a design and a source lined up once, so that each chunk needs only a slice of them."""

import math

import torch
from torch import Tensor

from torchbounds.bound import BoundSpec
from torchbounds.bounds.plan import Layout, Plan, plan
from torchbounds.design import Design
from torchbounds.engine.sources import READ_AHEAD, Source
from torchbounds.priors.base import Prior
from torchbounds.priors.common.blocks import batch_shape
from torchbounds.priors.common.routes import summarize, summary_reads
from torchbounds.priors.tight.known_inputs import bounds_at_once

_WORKING_BYTES = 96  # for each bound in a chunk: its summary, its results and their temporaries
_FEWEST_CONDENSED = 2**12  # Fewer rows would need as many points.


def plan_job(
    prior: Prior,
    design: Design,
    source: Source,
    method: str,
    dtype: torch.dtype,
    leading: tuple[int, ...] = (),
) -> Plan:
    """The plan for all of a source's rows, behind any `leading` axes of a grid."""
    shape = (*leading, source.rows or 1, *source.row_shape)
    try:
        layout, spec, route = plan(prior, shape, design, method, None, dtype, source.device)
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from error
    broadcast = (*layout.batch, *layout.row)
    if source.rows is None and len(broadcast) == len(shape):
        source.rows = broadcast[len(leading)] if broadcast[len(leading)] > 1 else None
        shape = (*leading, source.rows or 1, *source.row_shape)
    if broadcast != shape:
        raise ValueError(
            f"the prior and design must give one bound for each row of {source.name}, but they "
            f"broadcast its shape to {broadcast}; to try many settings, pass a grid to evaluate"
        )
    if differs_by_row(layout.prior(prior), spec, len(leading)):
        source.require_fixed_order("a prior or design with values for each row")
    return Plan(layout, spec, route)


def require_budget(memory: float) -> None:
    if not (isinstance(memory, int | float) and 0 < memory < math.inf):
        raise ValueError(f"memory must be a positive number of bytes; got {memory!r}")


def rows_per_chunk(
    source: Source, layout: Layout, memory: float, extra_bytes: int = 0, holds_weights: bool = True
) -> int:
    """How many rows fit the budget, beside the chunks being read ahead."""
    require_budget(memory)
    held = 0 if source.resident or not holds_weights else (READ_AHEAD + 2) * source.row_bytes
    return max(
        1, int(memory // (held + _WORKING_BYTES * bounds_per_row(source, layout) + extra_bytes))
    )


def within_working_room(
    rows: int, source: Source, layout: Layout, prior: Prior, spec: BoundSpec, memory: float
) -> int:
    """No more of these rows than fit the budget, where each bound solves a system of its own."""
    if not spec.loss or spec.inputs is None:
        return rows
    at_once = bounds_at_once(prior, spec, memory) // bounds_per_row(source, layout)
    return max(1, min(rows, at_once))


def bounds_per_row(source: Source, layout: Layout) -> int:
    """1, unless θ has several batch axes."""
    return math.prod(source.row_shape) // math.prod(layout.row)


def differs_by_row(prior: Prior, spec: BoundSpec, axis: int) -> bool:
    """Whether an aligned prior or the design has its own values for each row along this axis."""
    return batch_shape(prior, (1,) * spec.curvature.ndim, spec)[axis] > 1


def reusable_summary(
    prior: Prior, theta: Tensor, spec: BoundSpec, moving: set[str]
) -> Tensor | None:
    """A summary of θ that stays true while the named hyperparameters move."""
    if summary_reads(prior) & moving:
        return None
    return summarize(prior, theta, spec)


def can_condense(prior: Prior, summary: Tensor, spec: BoundSpec, row_axis: int) -> bool:
    """Whether the bound is one smooth, rising function of the summary for all of these rows."""
    alike = math.prod(batch_shape(prior, (1,) * summary.ndim, spec)[row_axis:]) == 1
    smooth = prior._norm_power is not None and spec.method != "tight"
    return smooth and alike and summary.numel() >= _FEWEST_CONDENSED
