"""What a hierarchical prior costs at its own mean, for each way of choosing Q's covariance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.numerics.tree import Tree
from torchbounds.priors.covariance import Invertible
from torchbounds.priors.gaussian_widths import one_contrast, width_cost


@dataclass(frozen=True, eq=False)
class TreeCovariance(Invertible):
    """The covariance of all K·n weights, task by task, as far as known inputs need it."""

    tree: Tree
    scales: Tensor  # (levels, …, 1, n or 1)

    def distance(self, offset: Tensor) -> Tensor:
        variances, tasks = self.scales.square(), offset.unflatten(-1, (self.tree.sizes[-1], -1))
        return self.tree.quadratic(tasks, self.tree.upward(variances, 1 / variances[-1])).sum(-1)

    def colored(self, inputs: Tensor) -> Tensor:
        """Each node's own noise reaches the inputs of all the tasks below it."""
        sums = [inputs.unflatten(-1, (self.tree.sizes[-1], -1))]
        for level in reversed(range(len(self.scales) - 1)):
            sums.insert(0, self.tree.gather(sums[0], level))
        pairs = zip(sums, self.scales, strict=True)
        return torch.cat([(total * scale.unsqueeze(-3)).flatten(-2) for total, scale in pairs], -1)


def tree_width_cost(tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    if spec.method != "tight":
        return _independent(tree, variances, spec)
    if spec.classes:
        # The learner's predictions do not depend on the root's scale, so take the best one.
        variances = with_root(variances, 1e-40)
    if variances.shape[-1] == 1:
        spec = spec.within_rank()
    best = _correlated(tree, variances, spec)
    if spec.ball and variances.shape[-1] > 1:
        best = lower_of(_independent(tree, variances, spec), best)
    return lower_of(_by_contrasts(tree, variances, spec), best) if spec.classes > 1 else best


def with_root(variances: Tensor, factor: float) -> Tensor:
    """The variances with the root's replaced by a multiple of the leaves'."""
    return torch.cat([factor * variances[-1:].detach(), variances[1:]])


def _over_tasks(terms: Tensor, spec: BoundSpec) -> Tensor:
    return terms * spec.tasks if terms.shape[-2] == 1 else terms.sum(-2, keepdim=True)


def _plus(width: Bound, extra: Tensor, phi: Tensor | None) -> Bound:
    extra = extra - extra.detach().clamp(max=0)
    return Bound(width.value + extra, width.kl + extra, phi)


def _independent(tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    """Q = N(θ, diag φ²), which pays ln det Σ + Σₖ ln (Σ⁻¹)ₖₖ for ignoring the correlation."""
    messages = tree.upward(variances, 1 / variances[-1])
    diagonal = tree.precision_given_others(variances, messages)
    each = width_cost(diagonal, spec)
    width = Bound(_over_tasks(each.value, spec), _over_tasks(each.kl, spec), None)
    ignored = messages.log_det + _over_tasks((diagonal * variances[-1]).log(), spec)
    return _plus(width, spec.sum(ignored) / 2, each.phi)


def _correlated(tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    """Q has covariance (Σ⁻¹ + diag h)⁻¹ across tasks, and costs ½ ln det(I + Σ diag h)."""
    h, leaf = spec.per_coordinate, variances[-1]
    messages = tree.upward(variances, h / (1 + leaf * h))
    variance = 1 / (h + tree.precision_given_others(variances, messages))
    kl = spec.sum(messages.log_det + _over_tasks((leaf * h).log1p() - h * variance, spec)) / 2
    kl = kl - kl.detach().clamp(max=0)
    return Bound(kl + _over_tasks(spec.variance_cost(variance), spec), kl, None)


def _by_contrasts(tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    """Q is round on the K − 1 contrasts between classes, which the trace form needs."""
    contrasts, leaf = spec.classes - 1, variances[-1]
    messages = tree.upward(variances, 1 / leaf)
    diagonal = tree.precision_given_others(variances, messages, flat_root=True)
    precision = _over_tasks(diagonal, spec) / contrasts
    each = width_cost(precision, one_contrast(spec))
    log_det = messages.log_det + (messages.received[0] * leaf).log() - math.log(spec.classes)
    uneven = spec.sum(contrasts * (precision * leaf).log() + log_det) / 2
    return _plus(Bound(contrasts * each.value, contrasts * each.kl, None), uneven, None)
