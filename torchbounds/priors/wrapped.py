"""Any one-dimensional `torch.distributions` object on the real line, as a prior."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.devices import HOST
from torchbounds.numerics.primitives import precise
from torchbounds.numerics.quadrature import GAUSSIAN_NODES, gaussian_kl
from torchbounds.numerics.tensors import centered
from torchbounds.priors import scale_table
from torchbounds.priors.base import Prior, shifted
from torchbounds.priors.blocks import batch_shape, in_blocks, over_rows
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.routes import best_phi
from torchbounds.priors.wrapped_shape import describe, moved, rebuilt, shape_of

# torch.distributions draws only from the global generator, which samplers' threads must share.
_GLOBAL_GENERATOR = threading.Lock()
_SEARCH_WIDTH = 16.0  # in ln φ, which keeps the search on the table


class Wrapped(Prior):
    """θᵢ = locᵢ + scaleᵢ Xᵢ, with each Xᵢ drawn from `distribution`, for θ of shape (…, n).

    The distribution gives the shape and stays fixed. `scale` and `loc` are what gradients reach
    and `tune` moves. The KL comes from quadrature, with its estimated error added. That assumes a
    density which is smooth except perhaps at its `loc`, or its components' or base's, or at 0 if
    it has none. A bound is refused where a scan finds that it is not positive everywhere, has a
    mass above 1, or has a narrow dip elsewhere. Every method gives the exact bound.

    Example:
        >>> prior = tb.Wrapped(torch.distributions.Cauchy(0.0, 1.0), scale=2.0)
        >>> round(prior.log_prob(torch.tensor([0.0])).exp().item(), 4)  # 1/(2π)
        0.1592
    """

    family = "wrapped"
    factorized = True
    _traceable, _carried = True, ("distribution",)
    distribution: Distribution
    scale: Tensor = hyperparameter(constraints.positive, units="scale", default=1.0)
    loc: Tensor | None = hyperparameter(constraints.real, units="loc", default=None)

    def __post_init__(self) -> None:
        Prior.__post_init__(self)
        given: Any = self.distribution
        given = rebuilt(given) if isinstance(given, dict) else given
        if not isinstance(given, Distribution):
            raise ValueError(f"distribution must come from torch.distributions; got {given!r:.80}")
        support = getattr(given.support, "base_constraint", given.support)
        if given.batch_shape or given.event_shape or support is not constraints.real:
            raise ValueError(
                f"distribution must be one scalar distribution on the whole real line; got {given}"
            )
        # The compiler can hand the caller's own object to a kernel, but not a copy of it.
        given = given if torch.compiler.is_compiling() else moved(given, HOST)
        object.__setattr__(self, "distribution", given)

    def _described(self) -> dict[str, Any]:
        return {"distribution": describe(self.distribution)}

    def log_prob(self, theta: Tensor) -> Tensor:
        here, scale = moved(self.distribution, theta.device), self.scale.double()
        return (here.log_prob(centered(theta, self.loc) / scale) - scale.log()).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        seed = int(torch.randint(2**62, (), generator=generator, device=self.scale.device))
        with _GLOBAL_GENERATOR, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            draws = self.distribution.sample(torch.Size(shape))
        return shifted(draws.to(self.scale) * self.scale, self.loc)

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        return self._each_kl(theta, phi).sum(-1)

    def _each_kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        shape, mean = shape_of(self.distribution), centered(theta, self.loc) / self.scale
        here = shape.on(self.distribution, theta.device)
        return gaussian_kl(here.log_prob, mean, phi / self.scale, shape.peaks)

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        tabulated, shape = scale_table.serves(self, theta, spec), shape_of(self.distribution)
        if not tabulated or len(shape.peaks) > 1:
            shape.on(self.distribution, theta.device)  # which it keeps, if asked before the search
            cost = GAUSSIAN_NODES * len(shape.peaks) ** 2
            return in_blocks(_by_quadrature, self, theta, spec, cost, shape.has_several_scales)
        table = shape.table(self.distribution, theta.device)
        shared = table, shape.peaks[0], shape.has_several_scales
        return over_rows(_from_table, self, theta, spec, 64, *shared)


def _by_quadrature(prior: Wrapped, theta: Tensor, spec: BoundSpec, scan: bool) -> Bound:
    theta, phi = theta.double().expand(*batch_shape(prior, theta.shape, spec), -1), spec.phi
    if phi is None:
        phi = best_phi(Wrapped._each_kl, prior, theta, spec, scan=scan)
    return spec.at_width(prior._each_kl(theta, phi.double()).sum(-1, keepdim=True), phi)


def _from_table(
    prior: Wrapped,
    theta: Tensor,
    spec: BoundSpec,
    table: scale_table.CrossEntropy,
    peak: float,
    scan: bool,
) -> Bound:
    def kl(prior: Wrapped, theta: Tensor, phi: Tensor) -> Tensor:
        x = centered(theta, prior.loc) / prior.scale
        return table.kl(precise(x) - peak if peak else x, phi / prior.scale)

    phi = spec.phi
    if phi is None:
        phi = best_phi(kl, prior, precise(theta.double()), spec, _SEARCH_WIDTH, scan)
    return spec.at_width(kl(prior, theta, phi).sum(-1, keepdim=True), phi)
