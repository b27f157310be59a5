"""`fit` and `compare` for few-shot heads."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchbounds import runs
from torchbounds.devices import resolve_device
from torchbounds.engine.ranks import Ranks
from torchbounds.heads.classes import Pool
from torchbounds.heads.episodes import Episodes
from torchbounds.heads.fitted import Columns, FittedHeads, Outcome, write_prior
from torchbounds.heads.scatter import Scatter
from torchbounds.heads.search import (
    CLEAR,
    Blend,
    Heads,
    Score,
    Tuned,
    Tuner,
    centroid_logits,
    chosen,
    warmest,
)
from torchbounds.heads.validation import Validation
from torchbounds.optimize.checkpoint import Interrupted, SearchCheckpoint
from torchbounds.priors import MultivariateGaussian, Prior
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job
from torchbounds.runs.stored import Stored
from torchbounds.tasks.comparison import Comparison
from torchbounds.tasks.fitted import warn_of
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.request import likelihood_name, require_tasks

Say = Callable[[str], None] | None
_FITTED, _ISOTROPIC, _CENTROID = "fitted", "tuned isotropic", "nearest centroid"


def fit_heads(
    tasks: Tasks,
    likelihood: Any,
    others: dict[str, Any],
    run: str | os.PathLike[str] | None,
    resume: bool,
    max_steps: int,
    device: str | torch.device,
    progress: Say,
) -> FittedHeads:
    """`others` holds the options of `fit` that heads have no use for, which must be unset."""
    _require_whole(max_steps, "max_steps", 1)
    episodes, place = _episodes(tasks, likelihood, others), resolve_device(device)
    columns = Columns(list(tasks.task), str(tasks.target), list(tasks._columns))
    Validation.require_enough(episodes)  # Bad input should leave no folder.

    def settings() -> dict[str, Any]:
        data = {**vars(columns), "checksum": episodes.checksum()}
        return {"command": "fit", "exchangeable": True, "max_steps": max_steps, "data": data}

    search = functools.partial(_search, tasks, episodes, columns, max_steps, place, progress)
    job = Job(settings, search, lambda folder: FittedHeads._stored(Stored.read(folder.path)))
    result = run_job(job, run, resume)
    warn_of(result.warnings, depth=1)
    return result


def _search(
    tasks: Tasks,
    episodes: Episodes,
    columns: Columns,
    max_steps: int,
    device: torch.device,
    say: Say,
    folder: Run | None,
) -> tuple[FittedHeads, Store]:
    scatter, validation = _prepared(episodes, device, say)
    checkpoint = SearchCheckpoint(folder, Ranks(), None)

    def prior_of(blend: Prior) -> MultivariateGaussian:
        assert isinstance(blend, Blend)
        weights, intercept = (part.to(validation.gains.device) for part in blend.variances())
        return MultivariateGaussian(scatter.scale_tril(weights * validation.gains, intercept).cpu())

    def log(loss: float, blend: Blend) -> None:
        checkpoint.step(loss, blend, {})
        if say:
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
    outcome = Outcome(
        best.score.log_loss,
        warmest(validation, best.blend),
        len(tasks),
        tasks.rows,
        converged,
        message,
        "scalar" if best is plain else "full",
        (_basis(scatter, validation), _reason(plain, shaped, best)),
        (*tasks.warnings, *([] if converged else [f"the search {message}"])),
    )
    result = FittedHeads(prior_of(best.blend), columns, outcome, folder.path if folder else None)

    def store(folder: Run) -> "runs.documents.HeadsResult":
        write_prior(folder, result.prior, columns, converged)
        return result._document(history=checkpoint.history)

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


@dataclasses.dataclass(frozen=True, eq=False)
class HeadComparison(Comparison):
    """Log-losses are in nats a row, and each result also has its `accuracy`.

    `helped` says that the fitted prior beat both others by more than two standard errors.
    """

    def _lines(self) -> list[tuple[str, str]]:
        text = (
            "{log_loss:.4g} nats a row, {difference:+.3g} ± {standard_error:.2g} from the fitted; "
            "{accuracy:.1%} right"
        )
        ranked = [(entry["name"], text.format(**entry)) for entry in self.results]
        return [*ranked, ("Verdict", self.verdict), *(("Warning", w) for w in self.warnings)]


def compare_heads(
    tasks: Tasks,
    likelihood: Any,
    others: dict[str, Any],
    folds: int,
    seed: int,
    device: str | torch.device,
    progress: Say,
) -> HeadComparison:
    """Each episode is scored without its own classes, under settings tuned on the other folds."""
    _require_whole(folds, "folds", 2)
    _require_whole(seed, "seed", 0)
    episodes, place = _episodes(tasks, likelihood, others), resolve_device(device)
    Validation.require_enough(episodes)
    validation = _prepared(episodes, place, progress)[1]
    order, scores = np.random.default_rng(seed).permutation(len(validation)), []
    # A fold must leave two episodes to tune on.
    folds = min(int(folds), len(order)) if len(order) > 3 else 3
    for fold, held in enumerate(np.array_split(order, folds), 1):
        if progress:
            progress(f"comparing, fold {fold} of {folds}")
        tuner, test = Tuner(validation.take(np.setdiff1d(order, held))), validation.take(held)
        plain, shaped = tuner.both()
        blends = {_FITTED: chosen(plain, shaped).blend, _ISOTROPIC: plain.blend}
        logits = {name: Heads(test)(blend) for name, blend in blends.items()}
        logits[_CENTROID] = centroid_logits(test, tuner.centroids().blend)
        scores.append({name: Score.of(test, found) for name, found in logits.items()})
    totals = {
        name: Score(*map(np.concatenate, zip(*(fold[name] for fold in scores), strict=True)))
        for name in scores[0]
    }
    results: list[dict[str, Any]] = []
    for name, score in sorted(totals.items(), key=lambda pair: pair[1].log_loss):
        difference, error = score.above(totals[_FITTED])
        entry = {"name": name, "log_loss": score.log_loss, "difference": difference}
        results.append(entry | {"standard_error": error, "accuracy": score.accuracy})
    warn_of(tasks.warnings, depth=1)
    return HeadComparison(results, *_conclude(results), len(order), folds, tasks.warnings)


def _conclude(results: list[dict[str, Any]]) -> tuple[bool, str]:
    rivals = [entry for entry in results if entry["name"] != _FITTED]
    close = [x for x in rivals if x["difference"] <= CLEAR * x["standard_error"]]
    name, gain, error = ((close or rivals)[0][k] for k in ("name", "difference", "standard_error"))
    gap = f"{abs(gain):.3g} ± {error:.2g} nats a row"
    if not close:
        return True, f"Tuning helped: the fitted prior beats the next best, {name}, by {gap}."
    if gain < 0:
        return False, f"Tuning did not help: {name} does better, by {gap}."
    if gain == 0:
        return False, f"Tuning did not help: the fitted prior is the {name} one."
    return False, f"Tuning did not help measurably: its gain over {name}, {gap}, could be chance."


def _episodes(tasks: Tasks, likelihood: Any, others: dict[str, Any]) -> Episodes:
    require_tasks(tasks)
    if (name := likelihood_name(likelihood)) != "softmax":
        raise ValueError(f"exchangeable classes need the softmax likelihood; got {name!r}")
    unset = {"prior": ("gaussian",), "fallback": (None, 0)}
    for name, value in others.items():
        if value not in unset.get(name, (None, False)):
            raise ValueError(f"few-shot heads choose their own prior, so leave out {name}")
    return Episodes.of(tasks)


def _prepared(episodes: Episodes, device: torch.device, say: Say) -> tuple[Scatter, Validation]:
    if say:
        say("measuring the scatter of the past classes")
    scatter = Scatter(Pool.of(episodes), device)
    return scatter, Validation.of(episodes, scatter)


def _require_whole(value: Any, name: str, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")
