"""A wrapped distribution: copying it, storing it, and checking that it can be bounded."""

import contextvars
import copy
import functools
import inspect
import json
import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, transforms

from torchbounds.devices import HOST, entry_point
from torchbounds.numerics.tensors import is_capturing, is_transforming, widened
from torchbounds.priors import scale_table

_SHAPES: "weakref.WeakKeyDictionary[Distribution, tuple[Any, Shape]]" = weakref.WeakKeyDictionary()
_DECADES, _POINTS = 15, 2**17  # on each side of 1, and in all, on each side of a peak
_VANISHED = -600.0  # a log density below which it may overflow


class Shape:
    """What is worked out once for each distribution."""

    def __init__(self, distribution: Distribution) -> None:
        found = filter(math.isfinite, _centers(distribution).flatten().tolist())
        self.peaks = sorted(set(found)) or [0.0]
        sides = contextvars.Context().run(_scanned, moved(distribution, HOST), self.peaks)
        _require_a_smooth_density(distribution, sides)
        self.has_several_scales = len(self.peaks) > 1 or any(map(_has_several_scales, sides))
        self._tables: dict[torch.device, scale_table.CrossEntropy] = {}
        self._copies: dict[torch.device, Distribution] = {}

    def on(self, distribution: Distribution, device: torch.device) -> Distribution:
        """The distribution on a device. A search for φ would otherwise copy it at every step."""
        if device in self._copies:
            return self._copies[device]
        if is_transforming() or is_capturing(device):  # What is made now cannot be kept.
            return moved(distribution, device)
        with torch.inference_mode(False):
            return self._copies.setdefault(device, moved(distribution, device))

    def table(self, distribution: Distribution, device: torch.device) -> scale_table.CrossEntropy:
        if device not in self._tables:
            on_host = moved(distribution, HOST)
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


def shape_of(distribution: Distribution) -> Shape:
    """Equal distributions of torch's own share a shape, as a loop may wrap one at each step."""
    edition, known = _edition(distribution), _SHAPES.get(distribution)
    if known is None or known[0] != edition:
        try:
            description = json.dumps(describe(distribution))
        except ValueError:
            description = None
        shape = _described_shape(description) if description else Shape(distribution)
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
def _described_shape(description: str) -> Shape:
    return Shape(rebuilt(json.loads(description)))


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


def moved(value: Any, device: torch.device) -> Any:
    """A copy in float64 and without value checks, which transforms cannot trace."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(
                "gradients cannot reach a wrapped distribution's own parameters; pass them as "
                "scale and loc, or subclass Prior"
            )
        return widened(value, device).clone()  # The caller may go on to change their own.
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if not isinstance(value, Distribution | Transform):
        return value
    if isinstance(value, transforms._InverseTransform):
        return moved(value.inv, device).inv
    twin = copy.copy(value)  # A transform's copy drops its inverse, which points back at it.
    vars(twin).update({name: moved(item, device) for name, item in vars(twin).items()})
    vars(twin)["_validate_args"] = False
    return twin


def describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    name = type(value).__name__
    if getattr(distributions, name, None) is not type(value) or name == "TransformedDistribution":
        raise ValueError(f"a {name} cannot be stored in a run; leave out run, or subclass Prior")
    names = set(inspect.signature(type(value)).parameters) - {"validate_args", "logits"}
    return {"name": name, **{key: describe(getattr(value, key)) for key in sorted(names)}}


def rebuilt(description: Any) -> Any:
    if not isinstance(description, dict):
        return torch.tensor(description, dtype=torch.float64)
    kind = getattr(distributions, str(description.get("name")), None)
    if not (isinstance(kind, type) and issubclass(kind, Distribution)):
        raise ValueError(f"torch.distributions has no {description.get('name')!r}")
    return kind(**{key: rebuilt(value) for key, value in description.items() if key != "name"})
