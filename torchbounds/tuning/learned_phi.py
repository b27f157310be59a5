"""φ as something to descend on, with the analytic optimum as the yardstick."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from torchbounds.optimize.lbfgs import Box
from torchbounds.priors.base import Prior
from torchbounds.tuning.objective import BoundObjective
from torchbounds.tuning.tails import Criterion
from torchbounds.tuning.workload import Workload

_HEAD_START = 0.5  # A learned φ starts at this share of the first guess's optimum.


@torch.no_grad()
def optimal(work: Workload, prior: Prior) -> Tensor:
    """The best φ of every row, in the aligned shape that a spec takes."""
    aligned, spec, parts = work.layout.prior(prior), work.spec.using(wants_phi=True), []
    for batch in work.batches():
        phi = batch.bound(aligned, spec).phi
        if phi is None:
            raise ValueError(f"phi='learned' needs a Gaussian Q, and {prior.family} uses none here")
        parts.append(phi.expand(*batch.data.shape[:-1], phi.shape[-1]))
    return torch.cat(parts)


def start(work: Workload, prior: Prior) -> Tensor:
    """The same φ for every row, in the shape of `optimal`."""
    if work.streamed or work.ranks.size > 1:
        raise ValueError(
            "phi='learned' keeps a φ for every row in one process, so θ must fit in memory and "
            "cannot be distributed; phi='optimal' reaches the same prior"
        )
    best = optimal(work, prior)
    return (_HEAD_START * best.log().mean(0).exp()).expand_as(best).contiguous()


def where_it_matters(objective: BoundObjective) -> Tensor | None:
    """Which of the learned φ have any effect on the bounds. None if φ is not learned."""
    if (phi := objective.first_phi) is None:
        return None
    size = objective.coordinates.size
    mean = dataclasses.replace(objective, criterion=Criterion.parse("mean"))
    slopes = mean(np.zeros(size + phi.numel())).gradient[size:]
    return torch.from_numpy(slopes != 0).view(phi.shape).to(phi.device)


def _shares_like(work: Workload, phi: Tensor) -> Tensor:
    spare = (1,) * (phi.ndim - work.shares.ndim)
    shares = work.shares.reshape(*work.shares.shape, *spare).expand_as(phi)
    return shares / shares.sum()


def widened(box: Box, work: Workload, phi: Tensor) -> Box:
    """The box with an axis for each ln φ, along which the objective is flatter by its share."""
    shares = _shares_like(work, phi).flatten().cpu().numpy()
    reach, inverse_curvature = np.full(len(shares), 60.0), 1 / np.where(shares > 0, shares, 1.0)
    return Box.joined([box, Box(-reach, reach, inverse_curvature)])


def distance(work: Workload, phi: Tensor, best: Tensor) -> float:
    """The root mean square of ln(φ/φ*) over the rows."""
    gaps = (phi / best).log()
    return float((_shares_like(work, phi) * gaps.square()).sum().sqrt())
