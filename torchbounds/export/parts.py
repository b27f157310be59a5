"""A prior as plain arrays of known shapes, which every target writes out in its own words."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchbounds.numerics import algebra
from torchbounds.priors import Prior
from torchbounds.runs.stored import Stored

# Their densities have no closed form, or a point mass, so they are written as a Gaussian times a
# latent scale, with this name and distribution.
LATENT_SCALES = {"horseshoe": ("local", "half-cauchy"), "spike-and-slab": ("kept", "bernoulli")}
SHIFTED = "shifted"  # any prior plus shared effects, which has only a non-centred form
_THIN = 1e-3  # Below this ratio of spreads, NUTS fails on θ itself.
LARGEST_DENSE = 1024


class CannotExpress(ValueError):
    """The target has no exact form of this prior. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class Part:
    """A prior on a vector of shape (size,), or on a hierarchy's (K, n).

    A value that all weights share has no axes. `loc` is always present. Components and levels
    lie along the first axis of `weights`, `scales` and `nodes`.
    """

    family: str
    shape: tuple[int, ...]
    values: dict[str, np.ndarray]
    components: tuple["Part", ...] = ()
    distribution: dict[str, Any] | None = None  # a wrapped prior's description

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_latent(self) -> bool:
        return self.family in LATENT_SCALES

    @property
    def has_density(self) -> bool:
        known = not self.is_latent and self.family != SHIFTED
        return known and all(part.has_density for part in self.components)

    def full(self, name: str) -> np.ndarray:
        return np.broadcast_to(self.values[name], self.shape)

    def unknown(self) -> CannotExpress:
        return CannotExpress(f"no translation of the family {self.family!r} is known")


def row_shape(run: Stored) -> tuple[int, ...] | None:
    """The shape of one θ, if the run records it."""
    if shape := run.document.row_shape:
        return tuple(shape)
    if not (fit := run.document.fit):
        return None
    groups = getattr(getattr(run.prior, "components", [run.prior])[0], "groups", ())
    listed = [groups[0] if groups else fit.classes, fit.features]
    return tuple(len(names) for names in listed if names)


def part_of(prior: Prior, row: Sequence[int]) -> Part:
    """The prior on one row. A flat prior covers a softmax's (K, n) as one vector."""
    shape = tuple(row) if prior._event_axes == 2 else (math.prod(row),)
    if len(shape) != prior._event_axes:
        raise ValueError(f"a hierarchical prior needs a shape K,n; got {tuple(row)}")
    values = {"loc": np.zeros(())}
    for name, declared in prior._declared.items():
        if (tensor := getattr(prior, name)) is None:
            continue
        value = tensor.detach().cpu().double().numpy()
        if declared.is_matrix:
            if value.size != shape[0] * value.shape[-1] or value.shape[-2] != shape[0]:
                raise _wrong_shape(name, value, row)
            matrix = value.reshape(shape[0], -1)
            values[name] = np.tril(matrix) if name == "scale_tril" else matrix
        elif declared.stacked:
            levels = [_per_weight(name, level, row, shape) for level in value]
            values[name] = np.stack(np.broadcast_arrays(*levels))
        else:
            values[name] = _per_weight(name, value, row, shape)
    if prior.family == "hierarchical":
        values["nodes"] = _nodes(prior.groups, shape[0])  # type: ignore[attr-defined]
        values["scales"] = values["scales"][:, 0] if values["scales"].ndim > 1 else values["scales"]
    if values.get("df", np.zeros(())).ndim or (prior._nested and values["weights"].ndim > 1):
        raise ValueError("df and a mixture's weights must be the same for all classes")
    components = tuple(
        part_of(part, row) for name in prior._nested for part in getattr(prior, name)
    )
    return Part(prior.family, shape, values, components, prior._described().get("distribution"))


def is_thin(part: Part) -> bool:
    """Whether some direction is too narrow to sample beside the others."""
    if part.components:
        return any(map(is_thin, part.components))
    values = part.values
    if "scale_tril" in values:
        spreads = values["scale_tril"].diagonal()
    elif part.family == "hierarchical":
        spreads = values["scales"][-1]
    elif part.family == "scale-mixture":
        scales, weights = np.broadcast_arrays(values["scales"].T, values["weights"].T)
        spreads = scales[weights > _THIN]
    else:
        spreads = values.get("scale", np.ones(()))
    return bool(spreads.min() < _THIN * max(1.0, spreads.max()))


def triangular(factor: np.ndarray) -> np.ndarray:
    """The Cholesky factor of factor · factorᵀ, even where that product rounds to a singular one."""
    return algebra.triangular(torch.from_numpy(factor)).numpy()


def as_dense(part: Part) -> Part:
    """A low-rank Gaussian with a Cholesky factor."""
    if part.size > LARGEST_DENSE:
        raise CannotExpress(f"it is written as a full matrix, for up to {LARGEST_DENSE:,} weights")
    lower = triangular(np.c_[part.values["factor"], np.diag(part.full("scale"))])
    return Part(
        "multivariate-gaussian", part.shape, {"loc": part.values["loc"], "scale_tril": lower}
    )


def _per_weight(
    name: str, value: np.ndarray, row: Sequence[int], shape: tuple[int, ...]
) -> np.ndarray:
    """A value in the weights' shape, or with no axes if they all share it."""
    try:
        whole = np.broadcast_to(value, (1,) * (value.ndim - len(row)) + tuple(row))
    except ValueError:
        raise _wrong_shape(name, value, row) from None
    return np.array(value.flat[0]) if (value == value.flat[0]).all() else whole.reshape(shape)


def _wrong_shape(name: str, value: np.ndarray, row: Sequence[int]) -> ValueError:
    return ValueError(
        f"{name} has shape {value.shape}, which is not one prior on weights of shape {tuple(row)}"
    )


def _nodes(groups: Sequence[Sequence[Any]], tasks: int) -> np.ndarray:
    """Each task's node at each level, root and leaves included. A label is read in its parent."""
    if groups and len(groups[0]) != tasks:
        raise ValueError(f"groups label {len(groups[0])} tasks, but the shape has {tasks}")
    levels = [[0] * tasks]
    for labels in groups:
        numbers: dict[tuple[int, Any], int] = {}
        paths = zip(levels[-1], labels, strict=True)
        levels.append([numbers.setdefault(path, len(numbers)) for path in paths])
    return np.array([*levels, list(range(tasks))])


def gaussian_components(mixture: Part) -> dict[str, np.ndarray] | None:
    """The stacked means and Cholesky factors, if it is a mixture of full Gaussians."""
    families = {part.family for part in mixture.components}
    if families - {"gaussian"} != {"multivariate-gaussian"}:
        return None
    factors = [
        np.diag(part.full("scale")) if part.family == "gaussian" else part.values["scale_tril"]
        for part in mixture.components
    ]
    locs = [part.full("loc") for part in mixture.components]
    return {"locs": np.stack(locs), "scale_trils": np.stack(factors)}
