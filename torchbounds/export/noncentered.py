"""A prior as a linear map of unit variables, which a sampler can follow at any spread, even 0.

A mixture with a fallback has no such form, and NUTS cannot find a component that is nearly
singular. So the sampler moves an auxiliary vector, `free`, which is θ if the task falls back. If
not, `free` has the fitted component's thin directions widened, and θ is `free` narrowed again. Any
width leaves θ with exactly the mixture's distribution (Carlin and Chib's pseudo-prior). A width
near the posterior's lets the sampler pass between the components.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from torchbounds.export.parts import CannotExpress, Part, is_thin

_WORTH_WIDENING = 0.1  # of the least spread that `free` is given
_USUAL_WIDTH = 0.1  # that spread, as a share of the fallback's, where no data suggests one
# Without the likelihood, the component cannot be summed out. It is then the sign of a variable
# with unit normal modes at ± this: further apart, NUTS seldom crosses; nearer, its step collapses.
SWITCH_MODE = 2.0


class Step(NamedTuple):
    """factor · z for standard normal z. A factor with under two axes is a diagonal."""

    factor: np.ndarray
    level: int | None  # The tasks in a node of this level share z. With None, each has its own.


class Fallback(NamedTuple):
    """With this probability, all of an outermost group's tasks are N(loc, (WᵀW)⁻¹) instead."""

    weight: float
    loc: np.ndarray
    whitening: np.ndarray  # W
    least: np.ndarray  # the least spread of `free` along each unit variable
    log_volume: float  # ln |det(W · basis)|, less the standard normal's constant


@dataclasses.dataclass(frozen=True)
class NonCentered:
    """θ = loc + Σ steps + basis · (scale ∘ unit) for each task, where `unit` is of the family.

    Attributes:
        unit: The family and any hyperparameters of its shape, on as many variables as `scale` has.
        basis: None is the identity.
        nodes: If the prior itself fixes the tasks, their node at each level, (levels, tasks).
    """

    size: int
    loc: np.ndarray
    unit: Part
    scale: np.ndarray
    basis: np.ndarray | None = None
    steps: tuple[Step, ...] = ()
    fallback: Fallback | None = None
    nodes: np.ndarray | None = None

    @classmethod
    def of(cls, part: Part, width: float) -> Self:
        """With a fallback, `width` is the least spread of `free`, as a share of the fallback's."""
        values, size = part.values, part.shape[-1]
        loc, normal = values["loc"], Part("gaussian", (size,), {})
        match part.family:
            case "gaussian" | "laplace" | "student-t" | "horseshoe" | "spike-and-slab":
                return cls(size, loc, part, values["scale"])
            case "scale-mixture":
                widest = values["scales"].max(0)
                relative = (values["scales"].T / widest[..., None]).T
                unit = dataclasses.replace(part, values=values | {"scales": relative})
                return cls(size, loc, unit, widest)
            case "multivariate-gaussian":
                return cls.gaussian(loc, [values["scale_tril"]])
            case "low-rank-gaussian":
                return cls(
                    size, loc, normal, values["scale"], None, (Step(values["factor"], None),)
                )
            case "hierarchical":
                *outer, scale = map(np.asarray, values["scales"])
                steps = tuple(Step(factor, level) for level, factor in enumerate(outer))
                return cls(size, loc, normal, scale, steps=steps, nodes=values["nodes"][:-1])
            case "mixture" if pair := _fitted_and_wide(part):
                fitted, wide, weight = pair
                root = wide.values.get("scale_tril")
                root = np.diag(wide.full("scale")) if root is None else root
                return cls.of(fitted, width).with_fallback(weight, wide.full("loc"), root, width)
            case "mixture":
                raise CannotExpress("only a mixture of one flat prior with a Gaussian is known")
        raise part.unknown()

    @classmethod
    def gaussian(cls, loc: np.ndarray, factors: Sequence[np.ndarray]) -> Self:
        """From a factor (D, any) of what each level adds to the covariance, outermost first."""
        *outer, own = (x[:, x.any(0)] if x.any() else x[:, :1] for x in factors)
        steps = tuple(Step(factor, level) for level, factor in enumerate(outer))
        unit = Part("gaussian", own.shape[1:], {})
        return cls(len(own), loc, unit, np.ones(()), own, steps)

    def with_fallback(self, weight: float, loc: np.ndarray, root: np.ndarray, width: float) -> Self:
        """Mixed with N(loc, root · rootᵀ)."""
        whitening, size, basis = np.linalg.inv(root), self.size, None
        scale, unit = np.broadcast_to(self.scale, self.unit.shape), self.unit
        if unit.family == "gaussian":
            # Along these directions both components are independent, so thin ones stand apart.
            rotation, scale, _ = np.linalg.svd(whitening @ self.factors()[-1])
            basis, scale = root @ rotation, np.pad(scale, (0, size - len(scale)))
            unit = dataclasses.replace(unit, shape=(size,))
        whitened_basis = whitening if basis is None else whitening @ basis
        log_volume = np.linalg.slogdet(whitened_basis)[1] - size / 2 * np.log(2 * np.pi)
        least = width / np.linalg.norm(whitened_basis, axis=0)
        steps = tuple(step for step in self.steps if step.level is not None)
        fallback = Fallback(weight, loc, whitening, least, log_volume)
        return type(self)(size, self.loc, unit, scale, basis, steps, fallback)

    def mapped(self, matrix: np.ndarray, shift: np.ndarray) -> Self:
        """The prior of matrix · θ + shift, which may have more entries than θ."""
        if np.array_equal(matrix, np.eye(self.size)) and not shift.any():
            return self

        def moved(factor: np.ndarray) -> np.ndarray:
            return matrix @ factor if factor.ndim == 2 else matrix * factor

        if fallback := self.fallback:
            # θ can be read back from the rows that it moves.
            moves, whitening = matrix.any(1), np.zeros((len(fallback.whitening), len(matrix)))
            whitening[:, moves] = fallback.whitening @ np.linalg.inv(matrix[moves])
            fallback = fallback._replace(loc=matrix @ fallback.loc + shift, whitening=whitening)
        return dataclasses.replace(
            self,
            size=len(matrix),
            loc=matrix @ np.broadcast_to(self.loc, self.size) + shift,
            basis=matrix if self.basis is None else matrix @ self.basis,
            steps=tuple(step._replace(factor=moved(step.factor)) for step in self.steps),
            fallback=fallback,
        )

    @property
    def depth(self) -> int:
        """How many levels lie above the tasks."""
        return sum(step.level is not None for step in self.steps)

    @property
    def is_scaled(self) -> bool:
        return self.basis is None or bool(self.scale.ndim or self.scale != 1)

    def factors(self) -> list[np.ndarray]:
        """For Gaussian unit variables, a factor (D, any) of each level's covariance."""
        own = (np.eye(self.size) if self.basis is None else self.basis) * self.scale
        levels = [step.factor for step in self.steps if step.level is not None]
        return [*levels, np.hstack([own, *(x.factor for x in self.steps if x.level is None)])]

    @property
    def is_widened(self) -> bool:
        """Whether `free` differs from θ."""
        if self.fallback is None:
            return False
        return self.unit.is_latent or any(self.scale < _WORTH_WIDENING * self.fallback.least)

    @property
    def width(self) -> np.ndarray:
        """The `scale` of `free`."""
        return np.maximum(self.scale, self.fallback.least * self.is_widened if self.fallback else 0)


def _fitted_and_wide(mixture: Part) -> tuple[Part, Part, float] | None:
    if len(mixture.components) != 2 or len(mixture.shape) > 1:
        return None
    weights = mixture.values["weights"] / mixture.values["weights"].sum()
    for at in sorted((1, 0), key=lambda at: is_thin(mixture.components[at])):
        fitted, wide = mixture.components[1 - at], mixture.components[at]
        known = wide.family in ("gaussian", "multivariate-gaussian") and 0 < weights[at] < 1
        if known and fitted.family not in ("mixture", "wrapped"):
            return fitted, wide, float(weights[at])
    return None


def form_to_sample(part: Part, width: float | None) -> NonCentered | None:
    """The non-centred form of a fitted prior, which has a `width`, or of one that needs it."""
    needed = part.is_latent or part.family == "low-rank-gaussian" or is_thin(part)
    known = part.family != "wrapped" and (part.family != "mixture" or _fitted_and_wide(part))
    if known and (needed or width):
        return NonCentered.of(part, width or _USUAL_WIDTH)
    return None
