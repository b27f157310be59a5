"""An estimate that closes most of the variational bound's gap, however many weights vary.

A Gaussian Q loses because each row skews the posterior of its own predictors. So each row may
reshape its predictors' distribution, if it keeps their mean and covariance, and pays the KL from
the Gaussian. Minimising over Q then gives expectation propagation's estimate of the log-loss:
Opper and Winther, "Expectation Consistent Approximate Inference".
"""

import torch
from torch import Tensor

from torchbounds.inference.rules import Rule, grid, shells
from torchbounds.likelihoods.base import ExpectedLoss, Likelihood
from torchbounds.numerics.algebra import identity_like, outer

_GRIDS = {1: 20, 2: 7}  # the nodes on each axis, by the number of axes
_SHELL_NODES = 512  # for more axes
_STEPS, _DAMPING, _CONVERGED = 5, 0.8, 0.02
_ENTRIES = 2**18


def loss_with_skew(
    likelihood: Likelihood, y: Tensor, mean: Tensor, covariance: Tensor
) -> ExpectedLoss:
    """min of E_q[loss] + KL(q‖Gaussian) over all q with these moments (tiles, length, K)."""
    axes = max(mean.shape[-1] - 1, 1)
    rule = (grid(axes, _GRIDS[axes]) if axes in _GRIDS else shells(axes, _SHELL_NODES)).to(y.device)
    tiles = max(1, _ENTRIES // (mean[0].numel() * len(rule.nodes)))
    pieces = zip(*(x.split(tiles) for x in (y, mean, covariance)), strict=True)
    parts = [_of_some_rows(likelihood, rule, *piece) for piece in pieces]
    return ExpectedLoss(*map(torch.cat, zip(*parts, strict=True)))


def _of_some_rows(
    likelihood: Likelihood, rule: Rule, y: Tensor, mean: Tensor, covariance: Tensor
) -> ExpectedLoss:
    # A softmax depends only on each class's distance from the first.
    moved = identity_like(covariance)[-rule.nodes.shape[1] :]
    contrasts = moved - (1 - moved.sum(0))
    with torch.enable_grad():
        covariance = covariance.detach().requires_grad_()
        own = contrasts @ covariance @ contrasts.T
        root = moved.T @ torch.linalg.cholesky_ex(own + 1e-10 * identity_like(own))[0]
    eta = mean.unsqueeze(-2) + (root.detach() @ rule.nodes.T).mT
    loss, slope = likelihood._loss_and_slope(y.unsqueeze(-1), eta)
    value, shares = _reshaped(loss, rule)
    slope = slope * shares.unsqueeze(-1)
    (half,) = torch.autograd.grad(root, covariance, slope.mT @ rule.nodes)
    return ExpectedLoss(value, slope.sum(-2), half + half.mT)


def _reshaped(loss: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The least value and q's share of each node, by Newton's method on Lagrange multipliers."""
    z, masses = rule.nodes, rule.log_weights.exp()
    first, second = torch.triu_indices(z.shape[1], z.shape[1], device=z.device)
    moments = torch.cat([z, z[:, first] * z[:, second] - (first == second).double()], 1)
    inverse = torch.linalg.inv_ex(moments.T @ (moments * masses.unsqueeze(-1)))[0]
    # The start takes the best quadratic off the loss.
    heights = rule.log_weights - loss + (loss * masses) @ moments @ inverse @ moments.T
    for _ in range(_STEPS):
        shares = heights.softmax(-1)
        error = shares @ moments
        step = _DAMPING * error @ inverse
        if z.shape[1] in _GRIDS:  # With more, each row's own curvature would cost too much.
            second_moments = shares @ outer(moments, moments).flatten(1)
            curvature = second_moments.unflatten(-1, inverse.shape) - outer(error, error)
            step = torch.linalg.solve_ex(curvature, error)[0]
        distance = (step * error).sum(-1, keepdim=True)
        heights = heights - (step / (1 + distance)) @ moments.T
    # A row that has not converged, far from the best Q, keeps the Gaussian's higher value.
    converged = distance.abs() < _CONVERGED
    value = (-heights.logsumexp(-1)).where(converged[..., 0], loss @ masses)
    return value, heights.softmax(-1).where(converged, masses)
