"""What REML adds to the log-loss of linear tasks with one noise level. The sum is no log-loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchbounds.inference.few_varying import Woodbury, varying_columns
from torchbounds.inference.population import NestedGaussian, Population, linearized
from torchbounds.inference.solve import Batch
from torchbounds.inference.summaries import Summaries
from torchbounds.numerics.algebra import add_up, cholesky, identity_like, inverse_root
from torchbounds.numerics.special import LOG_2_PI

_WELL_CONDITIONED = 3e3  # signal to noise, up to which Woodbury's difference keeps its digits


def restriction(batches: Sequence[Batch], population: Population, basis: Tensor) -> Tensor:
    """½ ln det(Σ XᵀV⁻¹X) − (p/2) ln 2π, for the p shared effects in the columns of `basis`."""
    prior, noise, _ = population
    assert isinstance(prior, NestedGaussian)
    factors, count = prior.factors.detach(), basis.shape[1]
    free = factors.clone().requires_grad_(prior.factors.requires_grad)
    # Autograd keeps one batch's graph at a time, so all but the last are worked out twice.
    last = _information(batches[-1], free / noise.level)
    total = sum((_information(x, factors / noise.level) for x in batches[:-1]), last.detach())
    root, half_log_det = cholesky(basis.T @ total @ basis)
    value = (half_log_det - count * (math.log(noise.level) + LOG_2_PI / 2))[None]
    inverse, gradient = basis @ torch.cholesky_solve(basis.T, root), torch.zeros_like(factors)
    for batch in batches if free.requires_grad else ():
        own = last if batch is batches[-1] else _information(batch, free / noise.level)
        gradient += torch.autograd.grad(own, free, inverse / 2)[0]
    # Scaling the noise and the factors together changes the value at the rate −p.
    in_noise = torch.stack([-count - (gradient * factors).sum(), 0 * half_log_det])
    value = linearized(value, prior.factors, gradient[None])
    return linearized(value, noise.tracked, in_noise[None])[0]


def _information(batch: Batch, factors: Tensor) -> Tensor:
    """Σ XᵀV⁻¹X at noise 1, passed up the tree."""
    assert isinstance(batch.data, Summaries)
    reach = float(factors.detach().abs().max()) * batch.data.largest
    few = varying_columns(factors, 1.0) if reach < _WELL_CONDITIONED else None
    if few is not None and len(factors) == 1:
        return Woodbury.of(batch.data, factors[0][:, few]).total_information(batch.data)
    precision = batch.data.root.mT @ batch.data.root
    for level in reversed(range(len(factors))):
        if few is None:
            system = identity_like(factors) + precision @ (factors[level] @ factors[level].T)
            precision = torch.linalg.solve_ex(system, precision)[0]
        else:
            pulled = precision @ factors[level][:, few]
            seen = pulled.mT @ factors[level][:, few]
            explained = pulled @ inverse_root(seen + identity_like(seen))[0].mT
            precision = precision - explained @ explained.mT
        if level:
            forest = batch.forest
            precision = add_up(precision, forest.parents[level - 1], forest.sizes[level - 1])
    return precision.sum(0)
