"""A weighted choice between whole priors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec, mixed
from torchbounds.kernels.fusion import fused
from torchbounds.priors.base import Prior, one_draw_shape
from torchbounds.priors.common.routes import compute_bound, kl_by_route
from torchbounds.priors.fields import hyperparameter, shares


class Mixture(Prior):
    """P = Σⱼ wⱼ Pⱼ: the whole of θ comes from one component, chosen with the given weights.

    The bound is −ln Σⱼ wⱼ exp(−boundⱼ), so it is never more than ln(1/wⱼ) above component j's.
    Each component has its own Q, so `Bound.phi` is None unless one was given, and
    `kl_divergence` is an upper bound. Its Q has point masses only if every component has a spike.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> prior = tb.Mixture([0.5, 0.5], [tb.Gaussian(1.0), tb.Gaussian(4.0)])
        >>> bound = tb.regret_bound(prior, [0.0], design)
        >>> round(bound.value.item(), 4)  # −ln(½/√4 + ½/√49)
        1.135
    """

    family = "mixture"
    _nested = ("components",)
    _keeps_ratios = True
    weights: Tensor = hyperparameter(shares, per_feature=False, stacked=True)
    components: tuple[Prior, ...]

    kl = kl_by_route

    def __post_init__(self) -> None:
        Prior.__post_init__(self)
        parts = self.components
        if not isinstance(parts, list | tuple) or not all(isinstance(p, Prior) for p in parts):
            raise ValueError(f"components must be a list of priors; got {parts!r:.80}")
        if len(parts) != len(self.weights):
            raise ValueError(f"got {len(self.weights)} weights for {len(parts)} components")
        if len({part._event_axes for part in parts}) > 1:
            raise ValueError("components must be all hierarchical or all flat")
        object.__setattr__(self, "components", tuple(parts))

    @property
    def _event_axes(self) -> int:  # type: ignore[override]
        return self.components[0]._event_axes

    @property
    def _is_traceable(self) -> bool:
        return type(self) is Mixture and all(part._is_traceable for part in self.components)

    def _log_weights(self) -> Tensor:
        return self.weights.double().log().log_softmax(0)

    def _mixture_parts(self) -> list[tuple[Tensor, Prior]]:
        return list(zip(self._log_weights(), self.components, strict=True))

    def log_prob(self, theta: Tensor) -> Tensor:
        terms = [
            part.log_prob(theta) + weight.reshape(weight.shape[: -self._event_axes])
            for weight, part in zip(self._log_weights(), self.components, strict=True)
        ]
        return torch.stack(torch.broadcast_tensors(*terms)).logsumexp(0)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        pick = self.weights.new_empty(one_draw_shape(self, shape)).uniform_(generator=generator)
        draws = self.components[0].sample(shape, generator)
        for passed, part in zip(self.weights.cumsum(0), self.components[1:], strict=False):
            draws = torch.where(pick >= passed, part.sample(shape, generator), draws)
        return draws

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        agreed = spec.point_masses and (not spec.only_kl or _has_only_spikes(self))
        asked = spec.using(wants_phi=False, point_masses=agreed)
        bounds = [
            compute_bound(part, theta, _of_component(asked, f"components.{index}."))
            for index, part in enumerate(self.components)
        ]
        arguments = self.weights, [Bound(x.value, x.kl, None) for x in bounds]
        both = fused(_mixed, *arguments, like=bounds[0].value, axes=self._event_axes)
        return Bound(both.value, both.kl, spec.phi)


def _has_only_spikes(prior: Prior) -> bool:
    if isinstance(prior, Mixture):
        return all(map(_has_only_spikes, prior.components))
    return prior._has_point_mass


def _of_component(spec: BoundSpec, prefix: str) -> BoundSpec:
    """A component that treats a softmax's classes alike keeps its gain from that."""
    if not spec.by_class:
        return spec
    own = tuple(name.removeprefix(prefix) for name in spec.by_class if name.startswith(prefix))
    return spec.using(by_class=own, classes=0 if own else spec.predictors)


def _mixed(weights: Tensor, bounds: list[Bound]) -> Bound:
    values, kls = (
        torch.stack(torch.broadcast_tensors(*parts)).double()
        for parts in ([b.value for b in bounds], [b.kl for b in bounds])
    )
    return mixed(weights.log().log_softmax(0), Bound(values, kls, None), axis=0)
