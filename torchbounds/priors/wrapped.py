"""Any one-dimensional `torch.distributions` object on the real line, as a prior."""

import copy
import functools
import inspect
import json
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, constraints

from torchbounds.bound import Bound, BoundSpec
from torchbounds.devices import HOST
from torchbounds.numerics.primitives import precise
from torchbounds.numerics.quadrature import GAUSSIAN_NODES, gaussian_kl
from torchbounds.numerics.tensors import centered, widened
from torchbounds.priors import scale_table
from torchbounds.priors.base import Prior, shifted
from torchbounds.priors.blocks import over_rows
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.routes import best_phi, from_kl

# torch.distributions draws only from the global generator, which samplers' threads must share.
_GLOBAL_GENERATOR = threading.Lock()
_SHAPES: "weakref.WeakKeyDictionary[Distribution, _Shape]" = weakref.WeakKeyDictionary()
_SEARCH_WIDTH = 16.0  # in ln φ, which keeps the search on the table


class Wrapped(Prior):
    """θᵢ = locᵢ + scaleᵢ Xᵢ, with each Xᵢ drawn from `distribution`, for θ of shape (…, n).

    The distribution gives the shape and stays fixed. `scale` and `loc` are what gradients reach
    and `tune` moves. The KL comes from quadrature, with its estimated error added. That assumes a
    density which is smooth except perhaps at its `loc`, or its components' or base's, or at 0 if
    it has none. Every method gives the exact bound.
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
        given = _rebuilt(given) if isinstance(given, dict) else given
        if not isinstance(given, Distribution):
            raise ValueError(f"distribution must come from torch.distributions; got {given!r:.80}")
        support = getattr(given.support, "base_constraint", given.support)
        if given.batch_shape or given.event_shape or support is not constraints.real:
            raise ValueError(
                f"distribution must be one scalar distribution on the whole real line; got {given}"
            )
        # The compiler can hand the caller's own object to a kernel, but not a copy of it.
        given = given if torch.compiler.is_compiling() else _moved(given, HOST)
        object.__setattr__(self, "distribution", given)

    def _described(self) -> dict[str, Any]:
        return {"distribution": _describe(self.distribution)}

    def log_prob(self, theta: Tensor) -> Tensor:
        here, scale = _moved(self.distribution, theta.device), self.scale.double()
        return (here.log_prob(centered(theta, self.loc) / scale) - scale.log()).sum(-1)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        seed = int(torch.randint(2**62, (), generator=generator, device=self.scale.device))
        with _GLOBAL_GENERATOR, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            draws = self.distribution.sample(torch.Size(shape))
        return shifted(draws.to(self.scale) * self.scale, self.loc)

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        here = _moved(self.distribution, theta.device)
        mean = centered(theta, self.loc) / self.scale
        peaks = _shape_of(self.distribution).peaks
        return gaussian_kl(here.log_prob, mean, phi / self.scale, peaks).sum(-1)

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        tabulated, shape = scale_table.serves(self, theta), _shape_of(self.distribution)
        if not tabulated or len(shape.peaks) > 1:
            return from_kl(self, theta, spec, GAUSSIAN_NODES * len(shape.peaks) ** 2)
        table = shape.table(self.distribution, theta.device)
        return over_rows(_from_table, self, theta, spec, 64, table, shape.peaks[0])


def _from_table(
    prior: Wrapped, theta: Tensor, spec: BoundSpec, table: scale_table.CrossEntropy, peak: float
) -> Bound:
    def kl(prior: Wrapped, theta: Tensor, phi: Tensor) -> Tensor:
        x = centered(theta, prior.loc) / prior.scale
        return table.kl(precise(x) - peak if peak else x, phi / prior.scale)

    phi = spec.phi
    if phi is None:
        phi = best_phi(kl, prior, precise(theta.double()), spec, _SEARCH_WIDTH)
    return spec.at_width(kl(prior, theta, phi).sum(-1, keepdim=True), phi)


class _Shape:
    """What is worked out once for each distribution."""

    def __init__(self, distribution: Distribution) -> None:
        found = filter(math.isfinite, _centers(distribution).flatten().tolist())
        self.peaks = sorted(set(found)) or [0.0]
        self._tables: dict[torch.device, scale_table.CrossEntropy] = {}

    def table(self, distribution: Distribution, device: torch.device) -> scale_table.CrossEntropy:
        if device not in self._tables:
            on_host = _moved(distribution, HOST)
            self._tables[device] = scale_table.cross_entropy(
                lambda x: on_host.log_prob(x + self.peaks[0]), device
            )
        return self._tables[device]


def _shape_of(distribution: Distribution) -> _Shape:
    """Equal distributions of torch's own share a shape, as a loop may wrap one at each step."""
    if distribution not in _SHAPES:
        try:
            _SHAPES[distribution] = _described_shape(json.dumps(_describe(distribution)))
        except ValueError:
            _SHAPES[distribution] = _Shape(distribution)
    return _SHAPES[distribution]


@functools.lru_cache(16)
def _described_shape(description: str) -> _Shape:
    return _Shape(_rebuilt(json.loads(description)))


def _centers(distribution: Distribution) -> Tensor:
    """The `loc` of the distribution, or of each of its parts, after any transforms."""
    if hasattr(distribution, "loc"):
        return torch.as_tensor(distribution.loc)
    if isinstance(distribution, distributions.MixtureSameFamily):
        return _centers(distribution.component_distribution)
    if isinstance(distribution, distributions.TransformedDistribution):
        chain = distributions.ComposeTransform(distribution.transforms)
        return chain(_centers(distribution.base_dist))
    return torch.zeros((), dtype=torch.float64)


def _moved(value: Any, device: torch.device) -> Any:
    """A copy in float64 and without value checks, which transforms cannot trace."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(
                "gradients cannot reach a wrapped distribution's own parameters; pass them as "
                "scale and loc, or subclass Prior"
            )
        return widened(value, device)
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if not isinstance(value, Distribution | Transform):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _moved(item, device) for name, item in vars(twin).items()})
    vars(twin)["_validate_args"] = False
    return twin


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    name = type(value).__name__
    if getattr(distributions, name, None) is not type(value) or name == "TransformedDistribution":
        raise ValueError(f"a {name} cannot be stored in a run; leave out run, or subclass Prior")
    names = set(inspect.signature(type(value)).parameters) - {"validate_args", "logits"}
    return {"name": name, **{key: _describe(getattr(value, key)) for key in sorted(names)}}


def _rebuilt(description: Any) -> Any:
    if not isinstance(description, dict):
        return torch.tensor(description, dtype=torch.float64)
    kind = getattr(distributions, str(description.get("name")), None)
    if not (isinstance(kind, type) and issubclass(kind, Distribution)):
        raise ValueError(f"torch.distributions has no {description.get('name')!r}")
    return kind(**{key: _rebuilt(value) for key, value in description.items() if key != "name"})
