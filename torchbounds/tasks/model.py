"""A fitted prior with all that is needed to use it on new rows, and its stored form."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import torch

from torchbounds.inference.records import Parameters
from torchbounds.inference.solve import FALLBACK_SCALE
from torchbounds.priors import (
    Gaussian,
    HierarchicalGaussian,
    Laplace,
    Mixture,
    MultivariateGaussian,
    Prior,
    StudentT,
)
from torchbounds.runs.stored import Stored
from torchbounds.tasks.encoding import Encoding

# The prior classes need positive scales. This one, relative to the noise, changes no prediction.
_LEAST_SCALE = 1e-8


def _triangular(factor: np.ndarray) -> np.ndarray:
    """The Cholesky factor of factor · factorᵀ, without forming that product."""
    upper = np.linalg.qr(factor.T)[1]
    return upper.T * np.where(upper.diagonal() < 0, -1.0, 1.0) + 0.0


def tidied(parameters: Parameters) -> Parameters:
    """The same prior with triangular factors, and every scale positive."""
    least = _LEAST_SCALE * min(parameters.noise, 1.0) * np.eye(len(parameters.loc))
    factors = np.stack([_triangular(np.hstack([factor, least])) for factor in parameters.factors])
    return dataclasses.replace(parameters, factors=factors, spread=abs(parameters.spread))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    family: str
    parameters: Parameters
    fallback: float
    encoding: Encoding

    @property
    def units(self) -> str:
        """Undoing the centring correlates the weights, which only one family can express."""
        return "table" if self.family == "gaussian" else "standardized"

    @property
    def noise(self) -> float | None:
        scaled = self.parameters.noise * self.encoding.target_scale
        return scaled if self.encoding.has_noise else None

    def in_table_units(self, weights: np.ndarray) -> np.ndarray:
        """Standardised weights (…, D) as weights (…, n), or (…, K, n) for a softmax."""
        matrix, offset = self.encoding.to_table()
        return (weights @ matrix.T + offset).reshape(*weights.shape[:-1], *self.encoding.shape)

    def level_covariances(self) -> np.ndarray:
        matrix = self.encoding.to_table()[0]
        found = matrix @ self.parameters.covariances() @ matrix.T
        return (found + found.swapaxes(1, 2)) / 2

    def prior(self, groups: tuple[Any, ...] = ()) -> Prior:
        """The prior in `units`. A hierarchical one covers the tasks that `groups` labels."""
        parameters, shape = self.parameters, self.encoding.shape
        loc = torch.tensor(parameters.loc.reshape(shape), device="cpu")
        scales = torch.tensor(parameters.factors.diagonal(axis1=1, axis2=2).copy(), device="cpu")
        scales, wide_scale = scales.view(-1, *shape), loc.new_tensor(FALLBACK_SCALE)
        tuned: Prior
        wide: Prior = Gaussian(wide_scale)
        if self.family == "gaussian":
            tuned = self._gaussian(np.hstack(list(parameters.factors)), parameters.loc)
            if self.fallback:
                wide = self._gaussian(FALLBACK_SCALE * np.eye(loc.numel()), 0 * parameters.loc)
        elif self.family == "hierarchical":
            # The mean is known, so the root does not vary.
            levels = torch.cat([torch.full_like(scales[:1], _LEAST_SCALE), scales])
            # Each group mixes in the fallback by itself, which no `Mixture` of whole trees does.
            return HierarchicalGaussian(levels, groups, loc)
        elif self.family == "student-t":
            tuned = StudentT(loc.new_tensor(parameters.df), scales[0], loc)
        else:
            tuned = Laplace(scales[0], loc)
        if not self.fallback:
            return tuned
        return Mixture(loc.new_tensor([1 - self.fallback, self.fallback]), (tuned, wide))

    def _gaussian(self, factor: np.ndarray, loc: np.ndarray) -> Prior:
        lower = _triangular(self.encoding.to_table()[0] @ factor)
        # Rounding can zero the pivot of a direction in which the covariance is singular.
        np.fill_diagonal(lower, np.maximum(lower.diagonal(), 1e-15 * np.abs(lower).max(1)))
        arrays = np.ascontiguousarray(lower), self.in_table_units(loc)
        return MultivariateGaussian(*map(torch.from_numpy, arrays))

    def describe(self) -> dict[str, Any]:
        """The "fit" entry of `prior.json`."""
        encoding, parameters = self.encoding, self.parameters
        return {
            "features": encoding.features,
            "target": encoding.target,
            "task": encoding.task,
            "classes": encoding.classes,
            "categories": encoding.categories,
            "noise": self.noise,
            "noise_spread": parameters.spread,
            "fallback": self.fallback,
            "units": self.units,
            "standardization": {
                "center": encoding.center.tolist(),
                "scale": encoding.scale.tolist(),
                "target_center": encoding.target_center,
                "target_scale": encoding.target_scale,
            },
            "standardized_prior": {
                "family": self.family,
                "loc": parameters.loc.tolist(),
                "factors": parameters.factors.tolist(),
                "noise": parameters.noise,
                "df": parameters.df if math.isfinite(parameters.df) else None,
            },
        }

    @classmethod
    def read(cls, stored: Stored) -> Self:
        if "fit" not in stored.document:
            raise ValueError(f"{stored.folder} was not made by `fit`, so it cannot read a table")
        try:
            model = cls._from(stored.document["fit"], stored.assumptions["likelihood"])
            model._check()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            path = stored.folder / "prior.json"
            raise ValueError(f"{path} has a damaged 'fit' entry: {error!r}") from error
        return model

    @classmethod
    def _from(cls, facts: dict[str, Any], likelihood: str) -> Self:
        units, prior = facts["standardization"], facts["standardized_prior"]
        encoding = Encoding(
            likelihood,
            **{key: facts[key] for key in ("task", "target", "categories", "classes")},
            center=np.array(units["center"], dtype=float),
            scale=np.array(units["scale"], dtype=float),
            target_center=float(units["target_center"]),
            target_scale=float(units["target_scale"]),
        )
        parameters = Parameters(
            "gaussian" if prior["family"] == "hierarchical" else prior["family"],
            np.array(prior["loc"], dtype=float),
            np.array(prior["factors"], dtype=float),
            float(prior["noise"]),
            float(facts["noise_spread"]),
            float(prior["df"] or math.inf),
        )
        return cls(prior["family"], parameters, float(facts["fallback"]), encoding)

    def _check(self) -> None:
        encoding, parameters, size = self.encoding, self.parameters, self.encoding.size
        arrays = parameters.loc, parameters.factors, encoding.center, encoding.scale
        n = len(encoding.features)
        shapes = [(size,), (len(encoding.task), size, size), (n,), (n,)]
        if [a.shape for a in arrays] != shapes or not all(np.isfinite(a).all() for a in arrays):
            raise ValueError("its arrays do not match its features")
        positive = [*encoding.scale, encoding.target_scale, parameters.noise, parameters.df - 2]
        if not (min(positive) > 0 and 0 <= self.fallback < 1 and math.isfinite(parameters.spread)):
            raise ValueError("a scale or weight is out of range")
        if encoding.likelihood not in ("linear", "logistic", "poisson", "softmax") or (
            parameters.family not in ("gaussian", "student-t", "laplace")
        ):
            raise ValueError("the likelihood or family is unknown")
