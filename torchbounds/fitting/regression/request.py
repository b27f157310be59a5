"""What was asked of `fit` or `compare`, checked."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from torchbounds.bounds.plan import flattened
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.interface import (
    require_one_of,
    require_tasks,
    require_whole,
)
from torchbounds.fitting.regression.any_family import Family
from torchbounds.fitting.regression.dataset import Dataset, varying_shape
from torchbounds.likelihoods import LIKELIHOODS, Likelihood
from torchbounds.likelihoods.base import checked_likelihood
from torchbounds.priors import LowRankGaussian, Prior
from torchbounds.priors.base import FAMILIES
from torchbounds.priors.fields import Declaration
from torchbounds.runs import stored
from torchbounds.tuning.tunable import moving_names

FEW_TASKS = 30
COVARIANCES = ("scalar", "diagonal", "full")
NOISES = ("pooled", "per-task")
WHITENED = ("gaussian", "student-t", "laplace", "hierarchical")
"""The families whose search has coordinates of its own, and whose stored form is their own."""
_RANK = 2  # of a low-rank Gaussian that is asked for by name


def on_the_host(prior: Prior) -> Prior:
    return prior.to("cpu")._map(lambda name, value, _: value.detach().double().clone())


def in_table_units(encoding: Encoding, prior: Prior, every_weight: bool = False) -> Encoding:
    """The encoding for a prior over the table's own weights: those that vary, or every one."""
    shape = encoding.shape if every_weight else varying_shape(encoding)
    try:
        flattened(prior, shape)
    except ValueError as error:
        names, kind = encoding.features, "weights"
        if shape != encoding.shape:
            names, kind = [names[at] for at in encoding.effects.varying], "varying weights"
        features = f"{len(names)} {kind}, {', '.join(names):.200}"
        classes = f", for each of {len(encoding.classes)} classes" if encoding.classes else ""
        raise ValueError(f"the prior must cover a task's {features}{classes}: {error}") from None
    for part in [part for _, part in prior._mixture_parts()] or [prior]:
        levels = part._gaussian_levels(shape[-1]) if part._event_axes == 2 else None
        if levels and len(levels) != len(encoding.task) + 1:
            raise ValueError(
                f"a hierarchical prior needs a scale for the root and for each task column, so "
                f"{len(encoding.task) + 1} here; got {len(levels)}. Groups come from the "
                "table, as in task='lea/school'"
            )
    nesting = "rooted" if prior._event_axes == 2 else "none"
    return dataclasses.replace(encoding, standardized=False, nesting=nesting)


@dataclasses.dataclass(frozen=True)
class Request:
    """None leaves a choice open. `start` is the prior itself, if one was given."""

    likelihood: str
    prior: str
    covariance: str | None
    noise: str | None
    fallback: float | None
    seed: int
    start: Prior | None = None
    moving: Sequence[str] = ()
    reml: bool = False

    @classmethod
    def checked(
        cls,
        tasks: Tasks,
        likelihood: Likelihood | str,
        prior: Prior | str,
        freeze: str | Iterable[str],
        covariance: str | None,
        noise: str | None,
        fallback: float | None,
        seed: int,
        reml: bool | None = None,
    ) -> Self:
        require_tasks(tasks)
        name = checked_likelihood(likelihood).name
        formula, known = tasks._formula, _errors_are_known(tasks)
        has_noise = name == "linear" and not known
        if covariance is not None:
            require_one_of(covariance, "covariance", COVARIANCES)
        if noise is not None:
            require_one_of(noise, "noise", NOISES)
            if not has_noise:
                what = (
                    "estimates with standard errors have" if known else f"the {name} likelihood has"
                )
                raise ValueError(f"noise={noise!r} is for linear rows; {what} no noise to fit")
        if fallback is not None and not (
            isinstance(fallback, numbers.Real) and 0 <= float(fallback) < 1
        ):
            raise ValueError(f"fallback must be a weight, 0 or more and below 1; got {fallback!r}")
        require_whole(seed, "seed", 0)
        weight = None if fallback is None else float(fallback)
        if reml is None:
            reml = bool(formula) and name == "linear" and _reml_suits(prior, noise)
        if reml:
            _require_reml_suits(name if tasks.target else "linear", prior, noise)
        if has_noise and (formula or reml):
            noise = noise or "pooled"
        if formula:
            weight = weight or 0.0
        if isinstance(prior, Prior):
            if covariance is not None:
                raise ValueError("a Prior's own shapes say what is fitted, so leave out covariance")
            own = prior.family, _covariance_of(prior), noise or ("pooled" if has_noise else None)
            moving = moving_names(prior, freeze)
            return cls(name, *own, weight or 0.0, int(seed), on_the_host(prior), moving)
        if list(freeze):
            raise ValueError("freeze needs a Prior that holds the values, such as Laplace(1.0)")
        named = _named(prior, covariance, tasks, name)
        return cls(name, *named, noise, weight, int(seed), reml=bool(reml))

    def dataset(self, tasks: Tasks, device: torch.device) -> Dataset:
        """The tasks in standardised units, with the effects that are shared and that vary."""
        correlated = self.covariance == "full" if self.covariance and self.start is None else None
        covariates = self.start is None and self.covariance is None
        encoding = Encoding.learn(tasks, self.likelihood, True, covariates, correlated)
        tied = any(len(block) > 1 for level in encoding.effects.blocks for block in level)
        can_be_tied = self.start is not None or self.prior in ("gaussian", LowRankGaussian.family)
        if encoding.formula and tied and not can_be_tied:
            raise ValueError(f"a {self.prior} prior has no correlations, so write || for |")
        self.encoding(encoding)  # A prior of the wrong shape should leave no folder.
        return Dataset(tasks, encoding, device)

    def settings(self) -> dict[str, Any]:
        """What must be unchanged for a run to resume."""
        plain = {name: x for name, x in vars(self).items() if name not in ("start", "moving")}
        if not self.reml:  # as in format 1
            del plain["reml"]
        if self.start is None:
            return plain
        return plain | {"start": stored.describe(self.start), "moving": self.moving}

    def fallback_for(self, tasks: int) -> float:
        if self.fallback is not None:
            return self.fallback
        return 1 / (tasks + 1) if tasks < FEW_TASKS else 0.0

    def encoding(self, standardized: Encoding) -> Encoding:
        """The units and the nesting in which the prior is fitted."""
        return standardized if self.start is None else in_table_units(standardized, self.start)

    def family(self, covariance: str, encoding: Encoding) -> Family:
        """What to fit, for a prior that has no coordinates of its own."""
        prior = self.start or self._template(covariance, encoding)
        shared, varying = encoding.effects.shared, encoding.effects.varying
        if any(field.units == "loc" for *_, field in prior._hyperparameters()):
            shared = [at for at in shared if at not in varying]
        elif not encoding.formula:
            # Sparse slopes are mostly 0, which an intercept is not.
            has_intercept = self.start is None and encoding.target is not None
            shared = [at for at in shared if at not in varying or (has_intercept and at == 0)]
        moving = moving_names(prior, ()) if self.start is None else list(self.moving)
        return Family(prior, moving, shared)

    def _template(self, covariance: str, encoding: Encoding) -> Prior:
        kind, shape, effects = FAMILIES[self.prior], varying_shape(encoding), encoding.effects
        zeros = torch.zeros(shape, dtype=torch.float64, device="cpu")
        values = kind._defaults({}) or {"factor": zeros.new_zeros(zeros.numel(), _RANK), "scale": 1}
        has_mean = "loc" in kind._declared and set(effects.varying) <= set(effects.shared)
        prior = kind(**values | ({"loc": zeros} if has_mean else {}))

        def shaped(name: str, value: torch.Tensor, declared: Declaration) -> torch.Tensor:
            if covariance == "scalar" or declared.units != "scale" or declared.is_matrix:
                return value
            return (
                value.view(*value.shape, *(1,) * len(shape)) + zeros
                if declared.per_feature
                else value
            )

        return prior._map(shaped)


def _errors_are_known(tasks: Tasks) -> bool:
    return tasks.target is None or bool(tasks._formula and tasks._formula.standard_error)


def _reml_suits(prior: Prior | str, noise: str | None) -> bool:
    return noise != "per-task" and prior in ("gaussian", "multivariate-gaussian", "hierarchical")


def _require_reml_suits(likelihood: str, prior: Prior | str, noise: str | None) -> None:
    if likelihood != "linear":
        raise ValueError(f"REML is for linear models; got the {likelihood} likelihood")
    if not _reml_suits(prior, noise):
        raise ValueError("REML needs pooled noise and the prior named gaussian or hierarchical")


def _named(
    prior: str, covariance: str | None, tasks: Tasks, likelihood: str
) -> tuple[str, str | None]:
    offered = [name for name, kind in FAMILIES.items() if kind._defaults({}) is not None]
    require_one_of(prior, "prior", [*offered, "multivariate-gaussian", LowRankGaussian.family])
    if prior == "multivariate-gaussian":
        prior, covariance = "gaussian", covariance or "full"
    if covariance == "full" and prior != "gaussian":
        raise ValueError(
            f"a {prior} prior has a scalar or diagonal covariance; for full, use the gaussian"
        )
    nested = len(tasks.task) > 1
    if nested and prior not in ("gaussian", "hierarchical"):
        raise ValueError(f"nested tasks need a gaussian or hierarchical prior; got {prior!r}")
    if prior == "hierarchical" and not nested:
        raise ValueError("a hierarchical prior needs nested tasks, such as task='lea/school'")
    if prior == "hierarchical" and LIKELIHOODS[likelihood]._has_classes:
        raise ValueError("a nested softmax needs the gaussian prior, not the hierarchical")
    return prior, covariance


def _covariance_of(prior: Prior) -> str:
    scales = [(x, field) for _, x, field in prior._hyperparameters() if field.units == "scale"]
    if any(field.is_matrix for _, field in scales):
        return "full"
    return (
        "diagonal" if any(field.weights_shape(x).numel() > 1 for x, field in scales) else "scalar"
    )
