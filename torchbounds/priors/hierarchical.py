"""Tasks that share statistical strength through a tree of Gaussian means."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.kernels import tree_sums
from torchbounds.numerics.primitives import precise, sum_up
from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import centered
from torchbounds.numerics.tree import Messages, Tree
from torchbounds.priors.base import Prior, normal_like, shifted
from torchbounds.priors.blocks import at_valid_phi, over_rows
from torchbounds.priors.covariance import Covariance, Diagonal
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.routes import kl_by_route
from torchbounds.priors.tree_widths import TreeCovariance, tree_width_cost, with_root

MAX_DEPTH = 64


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
    return with_root(variances, 1e40) if spec.method == "tight" and spec.classes else variances


def _with_width(quadratic: Tensor, tree: Tree, variances: Tensor, spec: BoundSpec) -> Bound:
    width = tree_width_cost(tree, variances, spec)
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
