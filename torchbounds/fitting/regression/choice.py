"""Choosing the covariance, the noise model and the fallback, where the caller has not.

The richest model is taken unless a simpler one is clearly better: among close models, validation
on a few tasks picks at random, and the richer one loses least when it is not needed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchbounds.fitting.regression.any_family import fit_any_family
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.fitter import fit_in_stages
from torchbounds.fitting.regression.objective import ROUGH, Controls, Outcome
from torchbounds.fitting.regression.request import COVARIANCES, FEW_TASKS, WHITENED, Request
from torchbounds.fitting.regression.starts import first_guess, reshaped
from torchbounds.fitting.regression.whitening import Form, as_gaussian
from torchbounds.fitting.results import CLEAR
from torchbounds.inference.population import NestedGaussian, Population
from torchbounds.io.names import listed
from torchbounds.numerics.algebra import triangular

_MOST_VALIDATED = 3000  # tasks
_LEAST_GAIN = 0.003  # nats a task
_LARGEST_FULL = 32  # weights, beyond which a full covariance is fitted only on request
_DIAGONAL_WEIGHT, _MANY_TASKS = 20, 400  # tasks


class Choice(NamedTuple):
    covariance: str
    noise: str | None
    reasons: list[str]
    shrunk: bool = False  # towards the diagonal


def choose(dataset: Dataset, request: Request, say: Callable[[str], None]) -> Choice:
    """The open choices, made with Gaussian priors on a standardised dataset."""
    size, encoding = _varying(dataset), dataset.encoding
    if encoding.formula and request.covariance is None:
        tied = any(len(block) > 1 for level in encoding.effects.blocks for block in level)
        alone = request.prior != "gaussian" or "||" in encoding.formula.text
        return Choice("full" if tied or not alone else "diagonal", request.noise, [])
    shapes = 3 if request.prior == "gaussian" and size <= _LARGEST_FULL else 2
    covariances = [request.covariance] if request.covariance else [*COVARIANCES[:shapes][: size**2]]
    noise_is_open = request.noise is None and dataset.encoding.has_noise
    if len(covariances) == 1 and not noise_is_open:
        return Choice(covariances[0], request.noise, [])
    if len(dataset.groups) < 2:
        noise = "pooled" if noise_is_open else request.noise
        reason = f"Chose {_words(covariances[0], noise)}, as nothing can be held out from one task."
        return Choice(covariances[0], noise, [reason])
    sample, noise = dataset.sample(_MOST_VALIDATED, request.seed), request.noise
    choice, reasons = Choice(covariances[-1], noise, []), []
    if noise_is_open:
        say("comparing noise models")
        gain = _gain_from_own_noise(sample, covariances[0 if size > _LARGEST_FULL else -1])
        choice = choice._replace(noise="per-task" if gain > _LEAST_GAIN else "pooled")
        reasons.append(f"Noise per task gains {max(gain, 0):.2g} nats a past task.")
    if len(covariances) > 1:
        choice = _validated(dataset, sample, covariances, choice.noise, request, say)
    chose = f"Chose {_words(choice.covariance, choice.noise)}."
    return choice._replace(reasons=[" ".join([chose, *reasons, *choice.reasons])])


def _varying(dataset: Dataset) -> int:
    return len(dataset.encoding.effects.varying) * dataset.encoding.predictors


def _rough_fit(dataset: Dataset, form: Form, simpler: Population | None = None) -> Outcome:
    # With many weights the last steps cost most, and only fit the past tasks' own noise.
    steps = 150 if dataset.encoding.size <= _LARGEST_FULL else 12
    controls = Controls(ROUGH, steps, integrate=False)
    return fit_in_stages(dataset, first_guess(dataset, form, simpler), form, controls)


def _gain_from_own_noise(sample: Dataset, covariance: str) -> float:
    """On the past tasks, so new ones would gain less still. It is many times slower."""
    pooled, form = _rough_fit(sample, Form(covariance, "pooled")), Form(None, "per-task", loc=False)
    start = pooled.population._replace(noise=first_guess(sample, form).noise)
    own = fit_in_stages(sample, start, form, Controls(ROUGH * 3, 8))
    return (pooled.loss - own.loss) / len(sample.chosen)


def _validated(
    dataset: Dataset,
    sample: Dataset,
    covariances: list[str],
    noise: str | None,
    request: Request,
    say: Callable[[str], None],
) -> Choice:
    size, richest = _varying(dataset), covariances[-1]
    extra = (size * (size + 1) // 2 if richest == "full" else size) - 1
    # Each needless parameter costs new tasks about half a nat for as many as were fitted.
    if extra * dataset.depth / (2 * len(dataset.chosen)) < 3 * _LEAST_GAIN:
        return Choice(richest, noise, ["With this many tasks, no simpler covariance could gain."])
    sample, wide = sample.without_giants(), size > _LARGEST_FULL
    forms = [Form(covariance, "pooled" if noise and wide else noise) for covariance in covariances]
    folds = min(len(sample.groups), 5 if len(sample.groups) < 150 and not wide else 3)
    fallback, scores = request.fallback_for(len(dataset.chosen)), []
    for fold, (past, held) in enumerate(sample.folds(folds, request.seed), 1):
        fits: list[Population] = []
        for name, form in zip(covariances, forms, strict=True):
            say(f"validating {_words(name, form.noise)}, fold {fold} of {folds}")
            fits.append(_rough_fit(past, form, fits[-1] if fits else None).population)
        if richest == "full":
            fits.append(_shrunk(fits[-1], len(past.groups)))
        scores.append(np.stack([held.losses_and_means(fit, fallback)[0] for fit in fits]))
    losses = np.nan_to_num(np.concatenate(scores, 1), nan=1e150, posinf=1e150)
    tasks, simpler = len(sample.chosen), covariances[:-1]
    harm, doubt = paired(losses[-1] - losses[len(simpler)], tasks)
    shrunk = richest == "full" and harm < doubt and len(dataset.groups) < _MANY_TASKS
    base = losses[-1 if shrunk else len(simpler)]
    gaps = {name: paired(loss - base, tasks) for name, loss in zip(simpler, losses, strict=False)}
    clear = [name for name, (gap, error) in gaps.items() if -gap > max(CLEAR * error, _LEAST_GAIN)]
    best = min(clear, key=gaps.__getitem__, default=richest)
    proxy = "" if request.prior in ("gaussian", "hierarchical") else ", with Gaussian priors"
    reasons = [
        f"A simpler covariance must beat the {richest} one by {CLEAR:g} standard errors. Their "
        f"held-out log-loss above it, in nats a task, by {folds}-fold validation on {tasks:,} "
        f"tasks{proxy}: " + "; ".join(f"{x} {a:+.3g} ± {b:.2g}" for x, (a, b) in gaps.items()) + "."
    ]
    if shrunk := shrunk and best == richest:
        share = _DIAGONAL_WEIGHT / (_DIAGONAL_WEIGHT + len(dataset.groups))
        reasons.append(f"With so few tasks, the correlations are shrunk by {share:.0%}.")
    return Choice(best, noise, reasons, shrunk)


def _shrunk(population: Population, groups: int) -> Population:
    """The covariance averaged with its own diagonal, which counts as much as some tasks."""
    gaussian, share = as_gaussian(population.prior), _DIAGONAL_WEIGHT / (_DIAGONAL_WEIGHT + groups)
    own = torch.diag_embed(gaussian.factors.norm(dim=2))
    both = torch.cat([gaussian.factors * math.sqrt(1 - share), own * math.sqrt(share)], 2)
    return population._replace(prior=NestedGaussian(triangular(both), gaussian.loc))


def fit_choice(dataset: Dataset, request: Request, choice: Choice, controls: Controls) -> Outcome:
    """The chosen model's fit to a standardised dataset, in the request's own units."""
    encoding, form = dataset.encoding, Form(choice.covariance, choice.noise, reml=request.reml)
    if request.start is not None or request.prior not in WHITENED:
        family = request.family(choice.covariance, encoding)
        return fit_any_family(dataset, request.encoding(encoding), family, choice.noise, controls)
    simpler = None
    if choice.noise == "per-task" and encoding.size > _LARGEST_FULL and form.covariance != "full":
        pooled = Form(choice.covariance, "pooled")
        simpler = fit_in_stages(dataset, first_guess(dataset, pooled), pooled, Controls(ROUGH))[0]
    start = reshaped(first_guess(dataset, form, simpler), request.prior, encoding.shape)
    outcome = fit_in_stages(dataset, start, form, controls)
    if not choice.shrunk:
        return outcome
    return outcome._replace(population=_shrunk(outcome.population, len(dataset.groups)))


def paired(differences: np.ndarray, tasks: int) -> tuple[float, float]:
    """The mean a task of independent groups' differences, and its standard error."""
    error = differences.std(ddof=1) * math.sqrt(len(differences))
    return float(differences.sum() / tasks), float(error / tasks)


def other_reasons(request: Request, dataset: Dataset) -> list[str]:
    reasons, covariates = [], dataset.encoding.covariates
    if covariates:
        reasons.append(
            f"Constant within every task, so taken as a task covariate, with one effect for all "
            f"tasks: {listed(covariates, 20)}."
        )
    if request.reml:
        reasons.append("The spreads and the noise are REML's, which do not minimise the log-loss.")
    return reasons + _fallback_reasons(request, len(dataset.tasks))


def _fallback_reasons(request: Request, tasks: int) -> list[str]:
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
