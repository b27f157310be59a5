"""What goes into inference: the distribution that tasks are drawn from."""

import dataclasses
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.numerics.algebra import diagonal
from torchbounds.priors import Prior, hyperparameter
from torchbounds.priors.common.covariance import Covariance, Diagonal


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """In a linear model, each task's ln noise is N(ln `level`, `spread`²)."""

    level: float = 1.0
    spread: float = 0.0
    tracked: Tensor | None = None  # (ln level, spread), where a search wants their gradient


class Population(NamedTuple):
    """With `shared` effects (D,), the prior is of the varying weights' departures from them."""

    prior: Prior
    noise: Noise = Noise()
    shared: Tensor | None = None


class NestedGaussian(Prior, listed=False):
    """w = loc + Σ over levels of factor · z, so that a singular covariance is an ordinary point.

    Tasks in one group share the z of its level. It is only ever fitted, so it has no bounds.
    """

    factors: Tensor = hyperparameter(constraints.real)  # (levels, D, D), outermost first
    loc: Tensor = hyperparameter(constraints.real)  # (D,)

    def __post_init__(self) -> None:
        """A search may try any values."""


class Shifted(Prior, listed=False):
    """w = loc + u, where u has any prior at the positions `varying`, and is 0 at the others."""

    _nested = ("parts",)
    loc: Tensor = hyperparameter(constraints.real)  # (D,)
    varying: Tensor = hyperparameter(constraints.nonnegative_integer)  # (V,)
    parts: tuple[Prior, ...]  # only u's prior

    def __post_init__(self) -> None:
        """A search may try any values."""

    @classmethod
    def of(cls, prior: Prior, zeros: Tensor) -> Self:
        """Any prior on weights shaped as `zeros`, in this form."""
        if isinstance(prior, cls):
            return prior
        return cls(zeros, torch.arange(len(zeros), device=zeros.device), (prior,))

    @property
    def departures(self) -> Prior:
        return self.parts[0]

    def around(self, departures: Prior) -> Self:
        return dataclasses.replace(self, parts=(departures,))

    def _mixture_parts(self) -> list[tuple[Tensor, Prior]]:
        return [(weight, self.around(part)) for weight, part in self.departures._mixture_parts()]

    def padded(self, values: Tensor) -> Tensor:
        """From (…, V) to (…, D), with 0 for the weights that do not vary."""
        zeros = values.new_zeros(*values.shape[:-1], len(self.loc))
        return zeros.index_copy(-1, self.varying, values)

    def moments(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Those of w, from those of u. The second may also be a square root of a covariance."""
        return self.loc + self.padded(mean), self.padded(self.padded(covariance).mT).mT


class GaussianPrior(NamedTuple):
    """Any Gaussian prior in that form, which is how the solvers take it."""

    loc: Tensor
    factors: Tensor
    is_diagonal: bool = False

    @classmethod
    def of(cls, prior: Prior, size: int) -> Self | None:
        if isinstance(prior, NestedGaussian):
            return cls(prior.loc, prior.factors)
        if isinstance(prior, Shifted):
            own = cls.of(prior.departures, len(prior.varying))
            return own and cls(*prior.moments(own.loc, own.factors), own.is_diagonal)
        levels: list[Covariance] | None = prior._gaussian_levels(size)
        if levels is None:
            return None
        factors, loc = torch.stack([level.root() for level in levels]), getattr(prior, "loc", None)
        loc = factors.new_zeros(size) if loc is None else loc.flatten().expand(size)
        return cls(loc, factors, all(isinstance(level, Diagonal) for level in levels))

    def with_gradients(self, loss: Tensor, in_loc: Tensor, in_factors: Tensor) -> Tensor:
        """Each group's loss, joined to autograd by its gradients (G, D) and (G, levels, D, D)."""
        pair = self.factors, in_factors
        if self.is_diagonal:  # A mixture keeps every part's gradient, so it is worth shrinking.
            pair = diagonal(self.factors), diagonal(in_factors)
        return linearized(linearized(loss, self.loc, in_loc), *pair)


def linearized(loss: Tensor, tensor: Tensor | None, gradients: Tensor) -> Tensor:
    """The same losses (G,), whose gradients in the tensor autograd then takes to be these."""
    if tensor is None or not tensor.requires_grad:
        return loss
    change = (tensor - tensor.detach()).flatten().to(loss.device, non_blocking=True)
    return loss + gradients.flatten(1).nan_to_num(0.0, 0.0, 0.0) @ change
