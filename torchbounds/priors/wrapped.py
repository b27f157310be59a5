"""Any one-dimensional `torch.distributions` object on the real line, as a prior."""

import contextvars
import copy
import functools
import inspect
import json
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, constraints, transforms

from torchbounds.bound import Bound, BoundSpec
from torchbounds.devices import HOST, entry_point
from torchbounds.numerics.primitives import precise
from torchbounds.numerics.quadrature import GAUSSIAN_NODES, gaussian_kl
from torchbounds.numerics.tensors import centered, is_capturing, is_transforming, widened
from torchbounds.priors.base import Prior, shifted
from torchbounds.priors.common.blocks import batch_shape, in_blocks, over_rows
from torchbounds.priors.common.routes import best_phi
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.independent import scale_table

# torch.distributions draws only from the global generator, which samplers' threads must share.
_GLOBAL_GENERATOR = threading.Lock()
_SEARCH_WIDTH = 16.0  # in ln φ, which keeps the search on the table
_SHAPES: "weakref.WeakKeyDictionary[Distribution, tuple[Any, _Shape]]" = weakref.WeakKeyDictionary()
_DECADES, _POINTS = 15, 2**17  # on each side of 1, and in all, on each side of a peak
_VANISHED = -600.0  # a log density below which it may overflow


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
        return self._each_kl(theta, phi).sum(-1)

    def _each_kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        shape, mean = _shape_of(self.distribution), centered(theta, self.loc) / self.scale
        here = shape.on(self.distribution, theta.device)
        return gaussian_kl(here.log_prob, mean, phi / self.scale, shape.peaks)

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound:
        tabulated, shape = scale_table.serves(self, theta, spec), _shape_of(self.distribution)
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


class _Shape:
    """What is worked out once for each distribution."""

    def __init__(self, distribution: Distribution) -> None:
        centers = filter(math.isfinite, _centers(distribution).flatten().tolist())
        self.peaks = sorted(set(centers)) or [0.0]
        sides = contextvars.Context().run(_scanned, _moved(distribution, HOST), self.peaks)
        _require_a_smooth_density(distribution, sides)
        self.has_several_scales = len(self.peaks) > 1 or any(map(_has_several_scales, sides))
        self._tables: dict[torch.device, scale_table.CrossEntropy] = {}
        self._copies: dict[torch.device, Distribution] = {}

    def on(self, distribution: Distribution, device: torch.device) -> Distribution:
        """The distribution on a device. A search for φ would otherwise copy it at every step."""
        if device in self._copies:
            return self._copies[device]
        if is_transforming() or is_capturing(device):  # What is made now cannot be kept.
            return _moved(distribution, device)
        with torch.inference_mode(False):
            return self._copies.setdefault(device, _moved(distribution, device))

    def table(self, distribution: Distribution, device: torch.device) -> scale_table.CrossEntropy:
        if device not in self._tables:
            on_host = _moved(distribution, HOST)
            self._tables[device] = scale_table.cross_entropy(
                lambda x: on_host.log_prob(x + self.peaks[0]), device
            )
        return self._tables[device]


@entry_point
@np.errstate(all="ignore")
def _scanned(distribution: Distribution, peaks: list[float]) -> list[np.ndarray]:
    """x, its distance from a peak and the log density, from each peak halfway to the next."""
    steps = np.logspace(-_DECADES, _DECADES, max(_POINTS // len(peaks), 2**14))
    gaps, sides = np.diff([-math.inf, *peaks, math.inf]) / 2, []
    for peak, *reaches in zip(peaks, gaps, gaps[1:], strict=False):
        for sign, reach in zip((-1, 1), reaches, strict=True):
            distance = steps[(steps < reach) & (steps > 1e-12 * abs(peak))]
            x = peak + sign * distance
            sides.append(
                np.stack([x, distance, distribution.log_prob(torch.from_numpy(x)).numpy()])
            )
    return [side for side in sides if side.size]


@np.errstate(all="ignore")
def _require_a_smooth_density(distribution: Distribution, sides: list[np.ndarray]) -> None:
    """`support` is only what a class declares, and a transform or an angle makes it false."""

    def refuse(reason: str) -> None:
        raise ValueError(f"no bound can be given for the wrapped {distribution}: {reason}")

    mass = 0.0
    for x, distance, logs in sides:
        lost = ~np.isfinite(logs)
        end = lost.argmax() if lost.any() else len(logs)
        if end < len(logs) and not (end and logs[end - 1] < _VANISHED):
            refuse(f"it has no positive density at {x[end]:.3g}, so its support is limited")
        logs = logs[:end]
        mass += float((np.exp(logs[1:]) + np.exp(logs[:-1])) @ np.diff(distance[:end])) / 2
        if (dips := _narrow_dips(logs, max(1, len(logs) // 7000))).any():
            refuse(f"its density dips near {x[dips.argmax()]:.3g}, too narrowly to integrate")
    if not mass < 1.0001:
        refuse(f"its density has a mass of {mass:.3g}, so its support must be limited")


def _narrow_dips(logs: np.ndarray, step: int) -> np.ndarray:
    """Points below where the trend on either side leads, which a plain kink is not."""
    padded = np.pad(logs, 2 * step, constant_values=np.nan)
    far_left, left, right, far_right = (padded[k * step :][: len(logs)] for k in (0, 1, 3, 4))
    expected = np.minimum.reduce([left, right, 2 * left - far_left, 2 * right - far_right])
    return (logs < expected - 0.05 * (1 + np.abs(expected - logs.max(initial=0)) / 10)) & (
        expected > _VANISHED
    )


@np.errstate(all="ignore")
def _has_several_scales(side: np.ndarray) -> bool:
    """Whether the mass at each order of magnitude rises again once it has fallen."""
    heights = (side[2] + np.log(side[1]))[::16]
    rises = np.diff(heights[heights > _VANISHED]) > 0
    return bool((rises[1:] & ~rises[:-1]).any())


def _shape_of(distribution: Distribution) -> _Shape:
    """Equal distributions of torch's own share a shape, as a loop may wrap one at each step."""
    edition, known = _edition(distribution), _SHAPES.get(distribution)
    if known is None or known[0] != edition:
        try:
            description = json.dumps(_describe(distribution))
        except ValueError:
            description = None
        shape = _described_shape(description) if description else _Shape(distribution)
        known = _SHAPES[distribution] = edition, shape
    return known[1]


def _edition(value: Any) -> Any:
    """Something that differs once a distribution's parameters have been changed or replaced."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, transforms._InverseTransform):
        return _edition(value.inv)
    if isinstance(value, Distribution | Transform):
        value = [item for name, item in vars(value).items() if name != "_inv"]
    if isinstance(value, list):
        return [_edition(item) for item in value]
    return value if isinstance(value, int | float) else None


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
    if isinstance(distribution, distributions.Uniform):
        return distribution.mean
    return torch.zeros((), dtype=torch.float64)


def _moved(value: Any, device: torch.device) -> Any:
    """A copy in float64 and without value checks, which transforms cannot trace."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(
                "gradients cannot reach a wrapped distribution's own parameters; pass them as "
                "scale and loc, or subclass Prior"
            )
        return widened(value, device).clone()  # The caller may go on to change their own.
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if not isinstance(value, Distribution | Transform):
        return value
    if isinstance(value, transforms._InverseTransform):
        return _moved(value.inv, device).inv
    twin = copy.copy(value)  # A transform's copy drops its inverse, which points back at it.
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
