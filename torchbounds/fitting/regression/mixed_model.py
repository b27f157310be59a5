"""A fitted prior with all that is needed to use it on new rows."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.regression.dataset import (
    FALLBACK_SCALE,
    Dataset,
    fallback_for,
    on_one_vector,
    varying_shape,
)
from torchbounds.fitting.regression.request import WHITENED
from torchbounds.fitting.regression.whitening import as_gaussian, remapped
from torchbounds.inference.population import NestedGaussian, Population
from torchbounds.inference.solve import moments_of
from torchbounds.numerics import records
from torchbounds.numerics.algebra import diagonal, triangular
from torchbounds.priors import Gaussian, HierarchicalGaussian, Mixture, MultivariateGaussian, Prior

# The prior classes need positive scales. This one, relative to the noise, changes no prediction.
_LEAST_SCALE = 1e-8


@dataclasses.dataclass(frozen=True, eq=False)
class MixedModel:
    family: str
    population: Population  # in the encoding's units, without the fallback
    fallback: float
    encoding: Encoding

    @property
    def is_whitened(self) -> bool:
        return self.encoding.standardized and self.family in WHITENED

    @property
    def is_named_gaussian(self) -> bool:
        return self.is_whitened and self.family in ("gaussian", "hierarchical")

    @property
    def is_shifted(self) -> bool:
        """Whether the shared effects are kept apart from the prior."""
        return self.population.shared is not None

    @property
    def units(self) -> str:
        """Undoing the centring correlates the weights, which only one family can express."""
        own = self.encoding.standardized and self.family != "gaussian"
        return "standardized" if own else "table"

    @property
    def noise(self) -> float | None:
        scaled = self.population.noise.level * self.encoding.noise_scale
        return scaled if self.encoding.has_noise else None

    def tidied(self) -> "MixedModel":
        """The same model with triangular factors, and every scale and spread positive."""
        prior, noise, shared = self.population
        if self.is_whitened:
            factors = as_gaussian(prior).factors
            least = _LEAST_SCALE * min(noise.level, 1.0) * torch.ones_like(diagonal(factors))
            prior = remapped(prior, triangular(torch.cat([factors, least.diag_embed()], 2)))
        noise = dataclasses.replace(noise, spread=abs(noise.spread))
        return dataclasses.replace(self, population=Population(prior, noise, shared))

    def dataset(self, tasks: Tasks, device: torch.device) -> Dataset:
        return Dataset(tasks, self.encoding, device)

    def in_table_units(self, weights: np.ndarray) -> np.ndarray:
        """Encoded weights (…, D) as weights (…, n), or (…, K, n) for a softmax."""
        matrix, offset = self.encoding.to_table()
        return (weights @ matrix.T + offset).reshape(*weights.shape[:-1], *self.encoding.shape)

    @functools.cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The encoded weights' mean (D,), and what each level adds to their covariance."""
        mean, covariances = moments_of(
            on_one_vector(self.population, self.encoding), self.encoding.size
        )
        return mean.numpy(), covariances.numpy()

    @property
    def varies(self) -> np.ndarray:
        """Which weights each level moves, (levels, D)."""
        own = diagonal(self.encoding.pattern).numpy() > 0
        return own if self.is_whitened else np.tile(own.any(0), (len(self.encoding.levels), 1))

    @property
    def covered(self) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
        """The shape of the weights u that the prior covers, and A and b for encoded A u + b."""
        encoding, shared = self.encoding, self.population.shared
        if shared is None:
            return encoding.shape, np.eye(encoding.size), np.zeros(encoding.size)
        return varying_shape(encoding), np.eye(encoding.size)[:, self.varies[0]], shared.numpy()

    def gaussian(self) -> NestedGaussian:
        """The Gaussian with the same moments. An infinite variance gives way to scale²."""
        if self.is_named_gaussian:
            return as_gaussian(self.population.prior)
        flat = on_one_vector(self.population, self.encoding)
        mean, covariances = moments_of(flat, self.encoding.size, finite=True)
        values, vectors = torch.linalg.eigh(covariances)
        return NestedGaussian(vectors * values.clamp(min=0).sqrt()[:, None], mean)

    def level_covariances(self) -> dict[str, Tensor]:
        """In the table's units. A variance may be infinite."""
        matrix, covariances = self.encoding.to_table()[0], self.moments[1]
        if self.is_whitened:  # Tidying leaves a trace of spread in every direction.
            covariances = covariances * self.encoding.pattern.numpy()
        in_table = matrix @ np.nan_to_num(covariances, posinf=0.0) @ matrix.T
        unlimited = np.isinf(covariances.diagonal(axis1=1, axis2=2)) @ (matrix != 0).T
        in_table = torch.from_numpy((in_table + in_table.swapaxes(1, 2)) / 2)
        diagonal(in_table)[torch.from_numpy(unlimited)] = math.inf
        return dict(zip(self.encoding.levels, in_table, strict=True))

    def prior(self, groups: tuple[Any, ...] = ()) -> Prior:
        """The prior in `units`. A hierarchical one covers the tasks that `groups` labels."""
        tuned, shape = self.population.prior, self.encoding.shape
        if self.is_named_gaussian and self.family == "hierarchical":
            # The mean is known, so the root does not vary.
            loc, factors = as_gaussian(tuned).loc, as_gaussian(tuned).factors
            scales = torch.nn.functional.pad(diagonal(factors), (0, 0, 1, 0), value=_LEAST_SCALE)
            tuned = HierarchicalGaussian(scales, groups, loc.view(shape))
        elif self.is_named_gaussian:
            tuned = self._in_the_table(as_gaussian(tuned))
        elif self.family == "hierarchical":
            tuned = records.changed(tuned, groups=tuple(map(tuple, groups)))
        # Each group mixes in the fallback by itself, which no `Mixture` of whole trees does.
        if not self.fallback or tuned._event_axes == 2:
            return tuned
        wide = self.wide()
        center = wide.loc.view(self.covered[0]) if self.is_shifted else None
        other: Prior = Gaussian(wide.loc.new_tensor(FALLBACK_SCALE), center)
        if self.units == "table":
            other = self._in_the_table(wide)
        return Mixture(wide.loc.new_tensor([1 - self.fallback, self.fallback]), (tuned, other))

    def wide(self) -> NestedGaussian:
        """The fallback, on the weights that the prior covers."""
        wide = fallback_for(self.population, self.encoding)
        picked, shift = map(torch.from_numpy, self.covered[1:])
        return NestedGaussian(picked.T @ wide.factors @ picked, (wide.loc - shift) @ picked)

    def _in_the_table(self, prior: NestedGaussian) -> Prior:
        loc, factor = prior.loc, torch.cat([*prior.factors], 1)
        if self.encoding.standardized:
            matrix, offset = map(torch.from_numpy, self.encoding.to_table())
            loc, factor = loc @ matrix.T + offset, matrix @ factor
        lower = triangular(factor).contiguous()
        # Rounding can zero the pivot of a direction in which the covariance is singular.
        diagonal(lower).clamp_(min=1e-15 * lower.abs().amax(1))
        # Each step of a search makes one, and checking it would take longer than all the above.
        values = {"scale_tril": lower, "loc": loc.view(self.covered[0])}
        return records.build(MultivariateGaussian, values)
