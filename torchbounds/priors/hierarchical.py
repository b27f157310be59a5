"""Tasks that share statistical strength through a tree of Gaussian means."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec, lower_of
from torchbounds.kernels import tree_sums
from torchbounds.numerics import records
from torchbounds.numerics.primitives import precise, sum_up
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import centered
from torchbounds.numerics.tree import Messages, Tree
from torchbounds.priors.base import Prior, normal_like, shifted
from torchbounds.priors.common.blocks import at_valid_phi, over_rows
from torchbounds.priors.common.covariance import Covariance, Diagonal, Invertible
from torchbounds.priors.common.gaussian_widths import one_contrast, width_cost
from torchbounds.priors.common.routes import kl_by_route
from torchbounds.priors.fields import hyperparameter

MAX_DEPTH = 64


@dataclass(frozen=True, eq=False)
class TreeCovariance(Invertible):
    """The covariance of all K·n weights, task by task, as far as known inputs need it."""

    tree: Tree
    scales: Tensor  # (levels, …, 1, n or 1)

    def distance(self, offset: Tensor) -> Tensor:
        variances, tasks = self.scales.square(), offset.unflatten(-1, (self.tree.sizes[-1], -1))
        return self.tree.quadratic(tasks, self.tree.upward(variances, 1 / variances[-1])).sum(-1)

    def colored(self, inputs: Tensor) -> Tensor:
        """inputs · R for Σ = R Rᵀ. A node's own noise reaches the inputs of all tasks below it."""
        sums = [inputs.unflatten(-1, (self.tree.sizes[-1], -1))]
        for level in reversed(range(len(self.scales) - 1)):
            sums.insert(0, self.tree.gather(sums[0], level))
        pairs = zip(sums, self.scales, strict=True)
        return torch.cat([(total * scale.unsqueeze(-3)).flatten(-2) for total, scale in pairs], -1)


class HierarchicalGaussian(Prior):
    """K tasks' weights, (…, K, n), where each node of a tree is its parent plus Gaussian noise.

    `scales` holds len(groups) + 2 standard deviations and `groups` one vector of K labels for
    each inner level, both from root to leaf. A label is read within its parent. Each scale may
    itself broadcast against θ, except across tasks.

    Each feature has covariance Σ across tasks, where Σₖₗ sums the variances of the levels that k
    and l share. Under the ball, with φₖ⁻² = (Σ⁻¹)ₖₖ + Hₖ/n, the bound is
    ½ Σᵢ θᵢᵀΣ⁻¹θᵢ + (n/2) Σₖ ln φₖ⁻² + (n/2) ln det Σ, in O(Kn). `closed` and `exact` agree.
    `tight` replaces the last two terms with (n/2) ln det(I + Σ diag(Hₖ)/n).

    Example:
        >>> prior = tb.HierarchicalGaussian(scales=[1.0, 1.0])  # Σ = [[2, 1], [1, 2]]
        >>> round(prior.log_prob(torch.tensor([[0.0], [0.0]])).exp().item(), 4)  # 1/(2π √3)
        0.0919
    """

    family = "hierarchical"
    _event_axes = 2
    _traceable = True
    _is_gaussian = _has_contrast_form = True
    scales: Tensor = hyperparameter(constraints.positive, units="scale", stacked=True)
    groups: tuple[tuple[Any, ...], ...] = ()
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    kl = kl_by_route

    def __post_init__(self) -> None:
        Prior.__post_init__(self)
        object.__setattr__(self, "groups", _labels(self.groups))
        if len(self.scales) != len(self.groups) + 2:
            raise ValueError(
                f"scales must hold len(groups) + 2 = {len(self.groups) + 2} standard deviations, "
                f"from root to leaf; got {len(self.scales)}"
            )
        if self.scales.ndim > 2 and self.scales.shape[-2] != 1:
            raise ValueError(
                "a level's scale is shared by all tasks, so its task axis must be 1; "
                f"got shape {tuple(self.scales.shape[1:])}"
            )

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"scales": [1.0] * (len(_labels(given.get("groups", ()))) + 2)}

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log density at θ of shape (…, K, n), of shape (…)."""
        tasks = theta.shape[-2]
        variances = self._variances()
        tree, messages = self._messages(tasks, variances)
        log_det = messages.log_det + tasks * (variances[-1].log() + LOG_2_PI)
        return -(tree.quadratic(centered(theta, self.loc), messages) + log_det).sum((-2, -1)) / 2

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        tree = self._tree(shape[-2])
        draws = self.scales.new_zeros(1, 1)
        for level, (size, scale) in enumerate(zip(tree.sizes, self.scales, strict=True)):
            noise = normal_like(scale, (*shape[:-2], size, shape[-1]), generator)
            draws = tree.spread(draws, level - 1) + scale * noise
        return shifted(draws, self.loc)

    def _on_first_tasks(self, count: int) -> Self:
        return records.changed(self, groups=tuple(level[:count] for level in self.groups))

    def _gaussian_levels(self, size: int) -> list[Covariance]:
        return [Diagonal(scale.flatten().expand(size)) for scale in self.scales]

    def _covariance_of(self, spec: BoundSpec) -> TreeCovariance:
        return TreeCovariance(self._tree(spec.tasks), self.scales)

    def _variances(self) -> Tensor:
        scales = self.scales.double()
        return (scales if scales.ndim > 2 else scales.reshape(len(scales), 1, -1)).square()

    def _tree(self, tasks: int) -> Tree:
        if self.groups and len(self.groups[0]) != tasks:
            raise ValueError(f"groups label {len(self.groups[0])} tasks, but θ has {tasks}")
        return Tree(self.groups, tasks)

    def _messages(self, tasks: int, variances: Tensor) -> tuple[Tree, Messages]:
        tree = self._tree(tasks)
        return tree, tree.upward(variances, 1 / variances[-1])

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor, Tensor] | None:
        if self.groups or self.scales.shape[-1] > 1:
            return None
        return tree_sums.center_and_spread(theta, self.loc)

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        variances = self._variances()
        tree, messages = self._messages(spec.tasks, _for_distance(variances, spec))
        quadratic = summary[0] * messages.sent[0] + summary[1] * (1 / variances[-1])
        return _with_width(quadratic, tree, variances, spec)

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        if tree_sums.walks(theta, self.loc, self.scales):
            return at_valid_phi(HierarchicalGaussian._by_walking, self, theta, spec)
        return over_rows(HierarchicalGaussian._from_weights, self, theta, spec)

    def _by_walking(self, theta: Tensor, spec: BoundSpec) -> Bound:
        tree, variances = self._tree(spec.tasks), self._variances()
        quadratic = tree_sums.quadratic(theta, self.loc, tree, _for_distance(variances, spec))
        return _with_width(quadratic, tree, variances, spec)

    def _from_weights(self, theta: Tensor, spec: BoundSpec) -> Bound:
        tree, messages = self._messages(spec.tasks, _for_distance(self._variances(), spec))
        offset = theta.double() if self.loc is None else precise(centered(theta, self.loc))
        quadratic = sum_up(tree.quadratic(offset, messages), spec.features)
        return _with_width(quadratic, tree, self._variances(), spec)


def _for_distance(variances: Tensor, spec: BoundSpec) -> Tensor:
    """A softmax ignores a shift common to all classes, so under `tight` such a shift is free."""
    return _with_root(variances, 1e40) if spec.method == "tight" and spec.classes else variances


def _with_width(quadratic: Tensor, tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    width = _tree_width_cost(tree, variances, spec)
    return Bound(width.value + quadratic / 2, width.kl + quadratic / 2, width.phi)


def _labels(groups: Any) -> tuple[tuple[Any, ...], ...]:
    listed = groups if isinstance(groups, Iterable) else [groups]
    levels = [level.tolist() if hasattr(level, "tolist") else level for level in listed]
    if not all(isinstance(level, list | tuple | range) for level in levels):
        raise ValueError(
            "groups must hold one vector of labels for each inner level, such as "
            f"[[0, 0, 1, 1]]; got {groups!r:.80}"
        )
    if len(levels) > MAX_DEPTH:
        raise ValueError(f"groups has {len(groups)} levels; the limit is {MAX_DEPTH}")
    if len({len(level) for level in levels}) > 1:
        sizes = [len(level) for level in levels]
        raise ValueError(f"each level of groups must label every task; got lengths {sizes}")
    return tuple(tuple(_label(label) for label in level) for level in levels)


def _label(label: Any) -> Any:
    plain = label.item() if hasattr(label, "item") else label
    if not isinstance(plain, str | int | float) or plain != plain:
        raise ValueError(f"a label in groups must be a number or text, and not NaN; got {label!r}")
    return plain


def _tree_width_cost(tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    """What the prior costs at its own mean, for each way of choosing Q's covariance."""
    if spec.method != "tight":
        return _independent(tree, variances, spec)
    if spec.classes:
        # The learner's predictions do not depend on the root's scale, so take the best one.
        variances = _with_root(variances, 1e-40)
    if variances.shape[-1] == 1:
        spec = spec.within_rank()
    best = _correlated(tree, variances, spec)
    if spec.ball and variances.shape[-1] > 1:
        best = lower_of(_independent(tree, variances, spec), best)
    return lower_of(_by_contrasts(tree, variances, spec), best) if spec.classes > 1 else best


def _with_root(variances: Tensor, factor: float) -> Tensor:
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
