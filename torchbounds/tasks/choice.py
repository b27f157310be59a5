"""Choosing the covariance, the noise model and the fallback, where the caller has not."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from torchbounds.inference.records import Parameters
from torchbounds.likelihoods import Likelihood
from torchbounds.tasks.coordinates import Form
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.descent import ROUGH, Descent, first_guess
from torchbounds.tasks.grouped import Tasks

FEW_TASKS = 30
_LIKELIHOODS = ("linear", "logistic", "poisson", "softmax")
_FAMILIES = ("gaussian", "student-t", "laplace", "hierarchical")
_COVARIANCES = ("scalar", "diagonal", "full")
_NOISES = ("pooled", "per-task")
_MOST_VALIDATED = 3000  # tasks
_LEAST_GAIN = 0.003  # nats a task
_LARGEST_FULL = 32  # weights, beyond which a full covariance is fitted only on request


def _one_of(value: object, name: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        words = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise ValueError(f"{name} must be {words}; got {value!r:.80}")


@dataclass(frozen=True)
class Request:
    """What was asked of `fit` or `compare`. None leaves a choice open."""

    likelihood: str
    prior: str
    covariance: str | None
    noise: str | None
    fallback: float | None
    seed: int

    @classmethod
    def checked(
        cls,
        tasks: Tasks,
        likelihood: Likelihood | str,
        prior: str,
        covariance: str | None,
        noise: str | None,
        fallback: float | None,
        seed: int,
    ) -> Self:
        if not isinstance(tasks, Tasks):
            raise ValueError(
                f"tasks must be a Tasks, as from Tasks.from_frame; got {type(tasks).__name__}"
            )
        name = likelihood.name if isinstance(likelihood, Likelihood) else likelihood
        _one_of(name, "likelihood", _LIKELIHOODS)
        _one_of(prior, "prior", _FAMILIES)
        if covariance is not None:
            _one_of(covariance, "covariance", _COVARIANCES)
        if covariance == "full" and prior != "gaussian":
            raise ValueError(
                f"a {prior} prior has a scalar or diagonal covariance; for full, use the gaussian"
            )
        if noise is not None:
            _one_of(noise, "noise", _NOISES)
            if name != "linear" or tasks.target is None:
                what = f"the {name} likelihood has" if tasks.target else "coefficients have"
                raise ValueError(f"noise={noise!r} is for linear rows; {what} no noise to fit")
        nested = len(tasks.task) > 1
        if nested and prior in ("student-t", "laplace"):
            raise ValueError(f"nested tasks need a gaussian or hierarchical prior; got {prior!r}")
        if prior == "hierarchical" and not nested:
            raise ValueError("a hierarchical prior needs nested tasks, such as task='lea/school'")
        if prior == "hierarchical" and name == "softmax":
            raise ValueError("a nested softmax needs the gaussian prior, not the hierarchical")
        if fallback is not None and not (
            isinstance(fallback, numbers.Real) and 0 <= float(fallback) < 1
        ):
            raise ValueError(f"fallback must be a weight, 0 or more and below 1; got {fallback!r}")
        if not (isinstance(seed, numbers.Integral) and seed >= 0):
            raise ValueError(f"seed must be a whole number, 0 or more; got {seed!r}")
        weight = None if fallback is None else float(fallback)
        return cls(name, prior, covariance, noise, weight, int(seed))

    def fallback_for(self, tasks: int) -> float:
        if self.fallback is not None:
            return self.fallback
        return 1 / (tasks + 1) if tasks < FEW_TASKS else 0.0

    def form(self, covariance: str, noise: str | None) -> Form:
        return Form("gaussian" if self.prior == "hierarchical" else self.prior, covariance, noise)


class Choice(NamedTuple):
    covariance: str
    noise: str | None
    reasons: list[str]


def is_choice(saved: dict[str, Any]) -> bool:
    return (
        set(saved) == set(Choice._fields)
        and saved["covariance"] in _COVARIANCES
        and saved["noise"] in (None, *_NOISES)
        and isinstance(saved["reasons"], list)
    )


def choose(dataset: Dataset, request: Request, say: Callable[[str], None]) -> Choice:
    """The open choices with the lowest log-loss on held-out groups."""
    size = dataset.encoding.size
    shapes = 3 if request.prior == "gaussian" and size <= _LARGEST_FULL else 2
    covariances = [request.covariance] if request.covariance else _COVARIANCES[:shapes][: size**2]
    noises = [request.noise] if request.noise or not dataset.encoding.has_noise else _NOISES
    candidates = [(covariance, noise) for noise in noises for covariance in covariances]
    if len(candidates) == 1:
        return Choice(covariances[0], noises[0], [])
    if len(dataset.groups) < 2:
        reason = f"Chose {_words(*candidates[0])}, as nothing can be held out from one task."
        return Choice(covariances[0], noises[0], [reason])
    sample = dataset.sample(_MOST_VALIDATED, request.seed)
    folds = min(len(sample.groups), 5 if len(sample.groups) < 150 else 3)
    fallback, scores = request.fallback_for(len(dataset.chosen)), []
    for fold, (past, held) in enumerate(sample.folds(folds, request.seed), 1):
        fits: list[Parameters] = []
        for covariance, noise in candidates:
            say(f"validating {_words(covariance, noise)}, fold {fold} of {folds}")
            form, first = Form("gaussian", covariance, noise), covariance == covariances[0]
            start = first_guess(past, form, None if first else fits[-1])
            fits.append(Descent(past, form, ROUGH, 150).run(start).parameters)
        scores.append(np.stack([held.losses(fit, fallback, "bound") for fit in fits]))
    losses = np.nan_to_num(np.concatenate(scores, 1), nan=1e150, posinf=1e150)
    tasks, ranking = len(sample.chosen), np.argsort(losses.mean(1), kind="stable")
    best = ranking[0]
    # Noise per task takes many times as long, so it has to win clearly.
    pooled = next(at for at in ranking if candidates[at][1] == noises[0])
    gain, error = paired(losses[pooled] - losses[best], tasks)
    best = best if gain > max(error, _LEAST_GAIN) else pooled
    gaps = [
        "{} {:+.3g} ± {:.2g}".format(
            ", ".join(filter(None, candidates[at])), *paired(losses[at] - losses[best], tasks)
        )
        for at in ranking
        if at != best
    ]
    stand_in = ", with Gaussian priors" if request.prior in ("student-t", "laplace") else ""
    covariance, noise = candidates[best]
    reason = (
        f"Chose {_words(covariance, noise)} by {folds}-fold validation on {tasks:,} tasks"
        f"{stand_in}. The others' held-out log-loss above it, in nats a task: {'; '.join(gaps)}."
    )
    return Choice(covariance, noise, [reason])


def paired(differences: np.ndarray, tasks: int) -> tuple[float, float]:
    """The mean a task of independent groups' differences, and its standard error."""
    return float(differences.sum() / tasks), float(
        differences.std(ddof=1) * math.sqrt(len(differences)) / tasks
    )


def fallback_reasons(request: Request, tasks: int) -> list[str]:
    weight = request.fallback_for(tasks)
    if not weight:
        return []
    why = "As asked" if request.fallback else f"With fewer than {FEW_TASKS} tasks"
    return [
        f"{why}, a wide fallback prior, N(0, 2.5²) in standardised units, is mixed in with weight "
        f"{weight:.3g}. A new task then loses at most {-math.log(weight):.3g} nats to that prior, "
        f"and the mixing costs at most {-math.log1p(-weight):.2g}."
    ]


def _words(covariance: str, noise: str | None) -> str:
    return f"a {covariance} covariance" + (f" with {noise} noise" if noise else "")
