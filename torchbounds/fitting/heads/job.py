"""`fit` and `compare` for few-shot heads."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from torchbounds import runs
from torchbounds.data.tasks import Tasks
from torchbounds.engine.ranks import Ranks
from torchbounds.fitting.heads.episodes import Episodes, Pool
from torchbounds.fitting.heads.model import Columns, HeadModel, write_prior
from torchbounds.fitting.heads.scatter import Scatter
from torchbounds.fitting.heads.search import (
    Blend,
    Heads,
    Score,
    Tuned,
    Tuner,
    centroid_logits,
    chosen,
    select_temperature,
)
from torchbounds.fitting.heads.validation import Validation
from torchbounds.fitting.interface import Summary, require_tasks, require_whole
from torchbounds.fitting.results import CLEAR, Comparison, conclude
from torchbounds.likelihoods import Likelihood
from torchbounds.likelihoods.base import checked_likelihood
from torchbounds.optimize.checkpoint import Interrupted, SearchCheckpoint
from torchbounds.priors import MultivariateGaussian, Prior
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store
from torchbounds.runs.stored import Stored

Say = Callable[[str], None]
_FITTED, _ISOTROPIC, _CENTROID = "fitted", "tuned isotropic", "nearest centroid"
_WHITENED = "whitened logistic"


def checked_episodes(
    tasks: Tasks,
    likelihood: Likelihood | str,
    prior: Prior | str,
    freeze: str | Iterable[str],
    covariance: str | None,
    noise: str | None,
    fallback: float | None,
    seed: int,
    reml: bool | None,
) -> Episodes:
    """The tasks as episodes, if they suffice and no option for regression was set."""
    require_tasks(tasks)
    require_whole(seed, "seed", 0)
    if (name := checked_likelihood(likelihood).name) != "softmax":
        raise ValueError(f"exchangeable classes need the softmax likelihood; got {name!r}")
    options = {"covariance": covariance, "noise": noise, "fallback": fallback, "reml": reml}
    for name, is_set in (options | {"prior": prior != "gaussian", "freeze": list(freeze)}).items():
        if is_set:
            raise ValueError(f"few-shot heads choose their own prior, so leave out {name}")
    episodes = Episodes.of(tasks)
    Validation.require_enough(episodes)
    return episodes


def heads_job(
    tasks: Tasks, episodes: Episodes, max_steps: int, device: torch.device, say: Say
) -> Job[HeadModel]:
    columns = Columns(list(tasks.task), str(tasks.target), list(tasks._columns))

    def settings() -> dict[str, Any]:
        data = {**columns._asdict(), "checksum": episodes.checksum()}
        return {"command": "fit", "exchangeable": True, "max_steps": max_steps, "data": data}

    search = functools.partial(_search, tasks, episodes, columns, max_steps, device, say)
    return Job(settings, search, lambda folder: HeadModel.stored(Stored.read(folder.path)))


def _search(
    tasks: Tasks,
    episodes: Episodes,
    columns: Columns,
    max_steps: int,
    device: torch.device,
    say: Say,
    folder: Run | None,
) -> tuple[HeadModel, Store]:
    scatter, validation = _prepared(episodes, device, say)
    checkpoint = SearchCheckpoint(folder, Ranks(), None)

    def prior_of(blend: Prior) -> MultivariateGaussian:
        assert isinstance(blend, Blend)
        weights, intercept = (part.to(validation.gains.device) for part in blend.variances())
        return MultivariateGaussian(scatter.scale_tril(weights * validation.gains, intercept).cpu())

    def log(loss: float, blend: Blend) -> None:
        checkpoint.step(loss, blend, {})
        say(f"fitting: step {len(checkpoint.history) - 1}, log-loss {loss:.4g} a row")

    def save_best(folder: Run, blend: Prior) -> None:
        write_prior(folder, prior_of(blend), columns, converged=False)

    try:
        with checkpoint.recording(save_best):
            plain, shaped = Tuner(validation, max_steps, log, checkpoint.remembered).both()
            best = chosen(plain, shaped)
            checkpoint.finish({"likelihood": "softmax"}, best.blend, best.score.log_loss)
    except Interrupted as stop:
        raise Interrupted(prior_of(stop.prior)) from None
    converged = plain.converged and shaped.converged
    ending = "converged in {} steps" if converged else "stopped after {} steps, before converging"
    message = ending.format(plain.steps + shaped.steps)
    summary = Summary(
        best.score.log_loss,
        len(tasks),
        tasks.rows,
        converged,
        message,
        "scalar" if best is plain else "full",
        (_basis(scatter, validation), _reason(plain, shaped, best)),
        (*tasks.warnings, *([] if converged else [f"the search {message}"])),
        folder.path if folder else None,
    )
    temperature = select_temperature(validation, best.blend)
    result = HeadModel(prior_of(best.blend), summary, columns, temperature)

    def store(folder: Run) -> "runs.documents.HeadsResult":
        write_prior(folder, result.prior, columns, converged)
        return result.document(history=checkpoint.history)

    return result, store


def _basis(scatter: Scatter, validation: Validation) -> str:
    rows, classes = len(scatter.rows), len(scatter.sizes)
    return (
        f"The past tasks hold {rows:,} distinct rows of at most {classes:,} classes. The prior "
        f"was tuned on {len(validation):,} tasks, each with its own classes left out."
    )


def _reason(plain: Tuned, shaped: Tuned, best: Tuned) -> str:
    error = plain.score.above(shaped.score)[1]
    figures = (
        f"{shaped.score.log_loss:.3g} nats a row against {plain.score.log_loss:.3g} "
        f"(± {error:.2g} on the difference)"
    )
    if best is plain:
        return (
            f"The prior is isotropic: the past classes' shape did not clearly help, at {figures}."
        )
    return (
        f"The past classes' shape beat the best isotropic prior, at {figures}, and "
        f"{shaped.score.accuracy:.1%} right against {plain.score.accuracy:.1%}."
    )


def compare_heads(
    tasks: Tasks, episodes: Episodes, folds: int, seed: int, device: torch.device, say: Say
) -> Comparison:
    """Each episode is scored without its own classes, under settings tuned on the other folds."""
    validation = _prepared(episodes, device, say)[1]
    order, scores = np.random.default_rng(seed).permutation(len(validation)), []
    # A fold must leave two episodes to tune on.
    folds = min(folds, len(order)) if len(order) > 3 else 3
    for fold, held in enumerate(np.array_split(order, folds), 1):
        say(f"comparing, fold {fold} of {folds}")
        tuner, test = Tuner(validation.take(np.setdiff1d(order, held))), validation.take(held)
        plain, shaped = tuner.both()
        blends = {_FITTED: chosen(plain, shaped).blend, _ISOTROPIC: plain.blend}
        blends[_WHITENED] = tuner.whitened().blend
        logits = {name: Heads(test)(blend) for name, blend in blends.items()}
        logits[_CENTROID] = centroid_logits(test, tuner.centroids().blend)
        scores.append({name: Score.of(test, values) for name, values in logits.items()})
    totals = {
        name: Score(*map(np.concatenate, zip(*(fold[name] for fold in scores), strict=True)))
        for name in scores[0]
    }
    results: list[dict[str, Any]] = []
    for name, score in sorted(totals.items(), key=lambda pair: pair[1].log_loss):
        difference, error = score.above(totals[_FITTED])
        entry = {"name": name, "log_loss": score.log_loss, "difference": difference}
        results.append(entry | {"standard_error": error, "accuracy": score.accuracy})
    return Comparison(results, *_verdict(results), len(order), folds, tasks.warnings)


def _verdict(results: list[dict[str, Any]]) -> tuple[bool, str]:
    """Whitening is itself a prior learned from the past tasks, so a tie with it is no failure."""
    rivals = [entry for entry in results if entry["name"] != _FITTED]
    [whitened] = (entry for entry in rivals if entry["name"] == _WHITENED)
    if abs(whitened["difference"]) > CLEAR * whitened["standard_error"]:
        return conclude(rivals, "the next best", "row")
    rivals.remove(whitened)
    helped, verdict = conclude(rivals, "the best rival that learns no shape", "row")
    tie = " But whitening the features, and then plain logistic regression, does as well."
    return helped, verdict + tie * helped


def _prepared(episodes: Episodes, device: torch.device, say: Say) -> tuple[Scatter, Validation]:
    say("measuring the scatter of the past classes")
    scatter = Scatter(Pool.of(episodes), device)
    return scatter, Validation.of(episodes, scatter)
