"""Every combination of some hyperparameters and horizons, as one batch of priors and designs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.design import Design
from torchbounds.numerics import records
from torchbounds.numerics.tensors import TensorLike, as_tensor, checked
from torchbounds.priors.base import Prior
from torchbounds.priors.fields import Declaration

MAX_SETTINGS = 2**20


def refuse_large_grid(settings: int) -> None:
    if settings > MAX_SETTINGS:
        raise ValueError(f"the grid has {settings:,} settings; the limit is {MAX_SETTINGS:,}")


@dataclass(frozen=True)
class Grid:
    axes: dict[str, Tensor]

    @classmethod
    def of(cls, entries: Mapping[str, TensorLike], prior: Prior, design: Design) -> "Grid":
        allowed: dict[str, constraints.Constraint] = {}
        for name, value, declared in prior._hyperparameters():
            if not declared.stacked and not declared.is_matrix:
                allowed[name] = declared.constraint
            elif declared.stacked and declared.units:
                allowed |= {f"{name}.{level}": declared.constraint for level in range(len(value))}
        if design.kind != "inputs":
            allowed["horizon"] = constraints.nonnegative
        axes = {}
        for name, values in entries.items():
            if name not in allowed:
                raise ValueError(f"grid names {name!r}, but can vary only {', '.join(allowed)}")
            axis = as_tensor(values, f"grid[{name!r}]").detach()
            if axis.ndim != 1 or not len(axis):
                raise ValueError(
                    f"grid[{name!r}] must be a list of numbers; got shape {tuple(axis.shape)}"
                )
            axes[name] = checked(axis, f"grid[{name!r}]", allowed[name]).cpu().double()
        grid = cls(axes)
        refuse_large_grid(grid.size)
        return grid

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.axes.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def batched(self, prior: Prior, design: Design, ndim: int) -> tuple[Prior, Design]:
        """The prior and design with the settings along a new axis, ahead of θ's `ndim`."""
        if not self.axes:
            return prior, design
        meshes = torch.meshgrid(*self.axes.values(), indexing="ij")
        columns = {n: m.reshape(-1, *(1,) * ndim) for n, m in zip(self.axes, meshes, strict=True)}
        horizon = columns.get("horizon", design.horizon)
        return varied(prior, columns), records.changed(design, horizon=horizon)


def varied(prior: Prior, values: Mapping[str, Any]) -> Prior:
    """The prior with the values of some grid axes put in."""

    def replace(name: str, value: Tensor, declared: Declaration) -> Tensor:
        if declared.stacked:
            return as_tensor(
                [values.get(f"{name}.{i}", part) for i, part in enumerate(value)], name
            )
        return as_tensor(values.get(name, value), name)

    return prior._map(replace)
