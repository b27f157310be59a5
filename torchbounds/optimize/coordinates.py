"""A prior as a vector without constraints or units, whose origin is a guess made from the data.

Measuring from the data is what makes a tuned prior follow the data's units.
"""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from torchbounds.optimize.lbfgs import Box
from torchbounds.optimize.search import Block
from torchbounds.priors.base import Prior
from torchbounds.priors.fields import Declaration, matrix, probability, shares

_SCALE_RANGE = 28.0  # in ln, on each side of the data's own spread
_LIMITS = {probability: ("0", "1"), shares: ("0", "1"), constraints.positive: ("0", "∞")}
_SHAPE_RANGE = math.log(1e8)  # for a field without units: accuracy is tested up to df = 1e8


@dataclass(frozen=True)
class Moments:
    """Each weight's mean and variance over the rows."""

    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class _FieldMap:
    """value = shift + unit × transform(origin + x), where None is no shift or no unit."""

    declared: Declaration
    place: slice
    origin: Tensor
    unit: Tensor | None = None
    shift: Tensor | None = None

    def value(self, x: Tensor) -> Tensor:
        free, constraint = self.origin + x.view(self.origin.shape), self.declared.constraint
        # torch's own transform would take three operations for this.
        value = free.exp() if constraint is constraints.positive else transform_to(constraint)(free)
        value = value if self.unit is None else self.unit * value
        return value if self.shift is None else self.shift + value

    def coordinates(self, value: Tensor) -> Tensor:
        value = value if self.shift is None else value - self.shift
        value = value if self.unit is None else value / self.unit
        return (transform_to(self.declared.constraint).inv(value) - self.origin).flatten()


class Coordinates:
    """Maps a vector x to the prior whose `moving` hyperparameters it sets, and back."""

    def __init__(self, prior: Prior, moving: list[str], moments: Moments) -> None:
        self.template = prior._map(lambda name, value, _: value.detach().cpu().double())
        self.moving, self.size = moving, 0
        self._axes: dict[str, _FieldMap] = {}
        fields = {name: (value, d) for name, value, d in self.template._hyperparameters()}
        logs = [_diagonal(*fields[n]).log().mean() for n in moving if fields[n][1].units == "scale"]
        common = torch.stack(logs).mean().exp() if logs and prior._keeps_ratios else None
        for name in self.moving:
            value, declared = fields[name]
            owner, dot, _ = name.rpartition(".")
            beside = f"{owner}{dot}loc"
            center = fields[beside][0] if beside in fields else value.new_zeros(())
            if beside in self.moving and not prior._keeps_ratios:
                center = _average(moments.mean, center.shape)
            squares = moments.variance + (moments.mean - center).square()
            place = slice(self.size, self.size + value.numel())
            self._axes[name] = _axis(value, declared, place, center, squares, common)
            self.size = place.stop

    def prior(self, x: Tensor) -> Prior:
        sizes = [axis.origin.numel() for axis in self._axes.values()]
        parts = x.split_with_sizes([*sizes, len(x) - self.size])
        pairs = zip(self._axes.items(), parts, strict=False)
        moved = {name: axis.value(part) for (name, axis), part in pairs}
        return self.template._map(lambda name, given, _: moved.get(name, given))

    def on(self, device: torch.device, ndim: int) -> "Coordinates":
        """The same map for x on a device, whose priors are aligned with θ of `ndim` axes."""

        def padded(value: Tensor, declared: Declaration) -> Tensor:
            first, spare = int(declared.stacked), ndim - len(declared.weights_shape(value))
            return value.reshape(*value.shape[:first], *(1,) * spare, *value.shape[first:]).to(
                device
            )

        twin = copy.copy(self)
        twin.template = self.template._map(lambda _, value, declared: padded(value, declared))
        twin._axes = {}
        for name, axis in self._axes.items():
            unit, shift = (x if x is None else x.to(device) for x in (axis.unit, axis.shift))
            twin._axes[name] = _FieldMap(
                axis.declared, axis.place, padded(axis.origin, axis.declared), unit, shift
            )
        return twin

    def of(self, prior: Prior) -> np.ndarray:
        """The coordinates of a prior that is shaped like the template."""
        x = np.zeros(self.size)
        for name, value, _ in prior._hyperparameters():
            if axis := self._axes.get(name):
                x[axis.place] = axis.coordinates(value).numpy()
        return x

    def flat_values(self, prior: Prior) -> Tensor:
        """The moving hyperparameters, one for each coordinate."""
        return torch.cat(
            [v.flatten() for name, v, _ in prior._hyperparameters() if name in self._axes]
        )

    def box(self) -> Box:
        """How far each coordinate may go, which keeps every hyperparameter a finite number."""
        low, high = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        for axis in self._axes.values():
            if axis.declared.constraint not in (constraints.real, matrix):
                plain = axis.declared.constraint is constraints.positive and not axis.declared.units
                reach = _SHAPE_RANGE if plain else _SCALE_RANGE
                origin = axis.origin.flatten().numpy()
                low[axis.place], high[axis.place] = -reach - origin, reach - origin
        return Box(low, high, np.ones(self.size))

    def blocks(self) -> list[Block]:
        """The coordinates of each hyperparameter, or of each level or triangle of one."""
        blocks = []
        for name, axis in self._axes.items():
            constraint, first = axis.declared.constraint, axis.place.start
            limits = _LIMITS.get(constraint)
            if axis.declared.is_matrix and constraint is not matrix:
                places = first + np.arange(axis.origin.numel()).reshape(axis.origin.shape)
                below = places[..., *np.tril_indices(places.shape[-1], -1)].flatten()
                blocks.append(
                    Block(f"{name}.diagonal", places.diagonal(0, -2, -1).flatten(), ("0", "∞"))
                )
                if len(below):
                    blocks.append(Block(f"{name}.below", below))
            elif axis.declared.stacked:
                width = axis.origin[0].numel()
                for level in range(len(axis.origin)):
                    place = slice(first + level * width, first + (level + 1) * width)
                    blocks.append(Block(f"{name}.{level}", place, limits))
            else:
                blocks.append(Block(name, axis.place, limits))
        return blocks


def _diagonal(value: Tensor, declared: Declaration) -> Tensor:
    if declared.constraint is matrix:
        return value.square().sum(-1).sqrt().clamp(min=1e-100)
    return value.diagonal(dim1=-2, dim2=-1) if declared.is_matrix else value


def _first_factor(given: Tensor) -> Tensor:
    """The given directions, nudged apart: a column of zeros, or two alike, would stay so."""
    nudge = torch.randn(given.shape, generator=torch.Generator().manual_seed(0), dtype=given.dtype)
    size = given.square().mean().sqrt().clamp(min=1e-300)
    return (given / size + 0.1 * nudge) * (0.5 / math.sqrt(given.shape[-1]))


def _average(values: Tensor, shape: torch.Size) -> Tensor:
    """The mean over the axes along which a hyperparameter of this shape is shared."""
    full = values.expand(torch.broadcast_shapes(values.shape, shape))
    return full.sum_to_size(shape) * (math.prod(shape) / full.numel())


def _axis(
    value: Tensor,
    declared: Declaration,
    place: slice,
    center: Tensor,
    squares: Tensor,
    common: Tensor | None,
) -> _FieldMap:
    """`common` is the typical given scale, where the scales are to keep their ratios."""
    zero = torch.zeros_like(value)
    free = transform_to(declared.constraint).inv
    if declared.units is None:
        start = (
            value
            if common is not None or declared.stacked
            else torch.full_like(value, declared.start)
        )
        return _FieldMap(declared, place, free(start))
    if declared.is_matrix:
        spread = squares.reshape(-1, value.shape[-2]).mean(0).unsqueeze(-1)
    else:
        spread = _average(squares, value.shape[declared.stacked :])
    typical = squares.mean() if squares.any() else value.square().mean() + (declared.units == "loc")
    unit = torch.where(spread > 0, spread, typical).sqrt()
    if declared.units == "loc":
        return _FieldMap(declared, place, zero, unit, center)
    if declared.constraint is matrix:
        return _FieldMap(declared, place, _first_factor(value), unit)
    if common is not None:
        return _FieldMap(declared, place, free(value / common), unit)
    return _FieldMap(declared, place, zero, unit / math.sqrt(len(value) if declared.stacked else 1))
