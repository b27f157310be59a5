"""What a run keeps for plots, so that a report needs no access to the weights."""

import math
from typing import Any

import numpy as np
import torch

from torchbounds.priors.base import Prior
from torchbounds.runs.events import Events
from torchbounds.tuning.batch import WeightBatch
from torchbounds.tuning.objective import BoundObjective
from torchbounds.tuning.workload import Workload

_OFFSETS = (-2.0, -1.3, -0.7, -0.3, 0.0, 0.3, 0.7, 1.3, 2.0)
_BINS = 61
_MOST_WEIGHTS = 2**17
_MOST_CURVES = 8


def _thinned(work: Workload) -> list[WeightBatch]:
    """Enough of the sample for a picture."""
    step = math.ceil(sum(batch.data.numel() for batch in work.sample) / _MOST_WEIGHTS) | 1
    return [b.take(torch.arange(0, len(b.data), step, device=b.data.device)) for b in work.sample]


@torch.no_grad()
def log_histograms(events: Events, work: Workload, prior: Prior, step: int) -> None:
    """The bounds and φ of this rank's sample of rows."""
    aligned, spec = work.layout.prior(prior), work.spec.using(wants_phi=True)
    bounds = [batch.bound(aligned, spec) for batch in _thinned(work)]
    for tag, parts in ("bound", [b.value for b in bounds]), ("phi", [b.phi for b in bounds]):
        if values := [part.flatten() for part in parts if part is not None]:
            events.histogram(f"rows/{tag}", torch.cat(values), step)


def weight_histogram(work: Workload) -> dict[str, Any]:
    """Counts of the sampled weights, with exact zeros apart, out to four times their spread."""
    moments = work.moments()
    center = float(moments.mean.mean())
    spread = math.sqrt(float((moments.variance + (moments.mean - center).square()).mean())) or 1.0
    edges = np.linspace(center - 4 * spread, center + 4 * spread, _BINS + 1)

    def counts(theta: torch.Tensor) -> torch.Tensor:
        values = theta.flatten().double().cpu().numpy()
        binned = np.histogram(values[values != 0], edges)[0]
        return torch.tensor([*binned, (values == 0).sum(), len(values)], device=theta.device)

    *binned, zeros, total = work.total(
        (counts(b.data) for b in _thinned(work)), (_BINS + 2,)
    ).tolist()
    return {"edges": edges.tolist(), "counts": binned, "zeros": zeros, "total": total}


def curves(objective: BoundObjective, x: np.ndarray) -> dict[str, Any]:
    """The objective as each hyperparameter moves alone. One with many entries moves as a whole."""
    by_name = {}
    for block in objective.coordinates.blocks()[:_MOST_CURVES]:
        if block.limits is not None or block.name.endswith("loc"):
            points = []
            for offset in _OFFSETS:
                moved = x.copy()
                moved[block.axes] += offset
                prior = objective.coordinates.prior(torch.from_numpy(moved))
                values = objective.coordinates.flat_values(prior)[block.axes]
                points.append((float(values.mean()), objective(moved, gradient=False).value))
            if np.isfinite(points).all():
                entries = len(x[block.axes])
                by_name[block.name] = {
                    "points": points,
                    "tuned": _OFFSETS.index(0.0),
                    "entries": entries,
                }
    return by_name
